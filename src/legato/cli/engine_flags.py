"""Gives a subcommand a flag for each of the engine's options."""

import json
from collections.abc import Callable, Collection
from dataclasses import Field
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Option

from legato.config import ModelConfig
from legato.distributed.environment import under_torchrun
from legato.errors import InputError, checks

_Command = Callable[..., None]

_SHORT_FLAGS = {"tensor_parallel_size": "-tp"}
# vLLM's shorthands for keys of --speculative-config: the key, its type and its help.
_SPEC_FLAGS = {
    "spec_method": ("method", str, "ngram drafts from the text itself, with no second model."),
    "spec_model": ("model", str, "Draft with this smaller model, of the same tokenizer."),
    "spec_tokens": (
        "num_speculative_tokens",
        int,
        "The most drafts in a pass, up to 15 (7; with experts, 3).",
    ),
}


def engine_flags(
    config: type[ModelConfig], without: Collection[str] = (), **defaults: object
) -> Callable[[_Command], _Command]:
    """The command gets the flags' values as its `**settings`. Typer makes flags from a signature."""

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            if "speculative_config" in arguments:
                shorthands = {key: arguments.pop(name) for name, (key, _, _) in _SPEC_FLAGS.items()}
                arguments["speculative_config"] = _speculation(arguments["speculative_config"], shorthands)
            command(**arguments)

        *parameters, _ = signature(command).parameters.values()
        for name, option in config.options().items():
            if name not in without:
                parameters += _flags(option, defaults.get(name, option.default))
        run.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        return run

    return decorate


def follow_under_torchrun(config: ModelConfig) -> None:
    """Call it before any other work. Under torchrun it returns only on rank 0, whom the others then serve."""
    if config.tensor_parallel_size > 1 and under_torchrun():
        from legato.backends.loader import SplitModel
        from legato.distributed.torchrun import lead_or_follow

        lead_or_follow(config.tensor_parallel_size, SplitModel)


def _flags(option: Field[Any], default: object) -> list[Parameter]:
    name, help = option.name, option.metadata["help"]
    shown = option.metadata["none"] if default is None else True
    if name == "speculative_config":
        return [
            _parameter(name, str | None, default, Option(metavar="JSON", help=help, show_default=shown)),
            *(
                _parameter(flag, kind | None, None, Option(help=text))
                for flag, (_, kind, text) in _SPEC_FLAGS.items()
            ),
        ]
    spellings = [f"--{name.replace('_', '-')}", _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
    return [_parameter(name, option.type, default, Option(*spellings, help=help, show_default=shown))]


def _parameter(name: str, kind: Any, default: object, flag: object) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _speculation(text: str | None, shorthands: dict[str, Any]) -> dict[str, Any] | None:
    """The `speculative_config` that --speculative-config and the --spec flags make together."""
    given = {key: value for key, value in shorthands.items() if value is not None}
    if text is None:
        return given or None
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--speculative-config is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise checks.must_be("--speculative-config", "a JSON object", text)
    if twice := sorted(given.keys() & settings.keys()):
        raise InputError(f"{twice[0]} is given both in --speculative-config and by a --spec flag")
    return settings | given
