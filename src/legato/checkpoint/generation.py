"""What a checkpoint says about generating: where a text ends, and how to sample."""

from collections.abc import Callable
from typing import Any

from legato.checkpoint.values import is_integer, is_number
from legato.errors import CheckpointError

_SAMPLING_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a number from 0 up", lambda value: is_number(value) and value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: is_number(value) and 0 < value <= 1),
    "top_k": ("a whole number from -1 up", lambda value: is_integer(value) and value >= -1),
    "min_p": ("from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1),
    "repetition_penalty": ("a number above 0", lambda value: is_number(value) and value > 0),
}


def end_tokens(settings: dict[str, Any], vocab: int) -> frozenset[int]:
    """The end tokens of a config.json or a generation_config.json that the model can produce."""
    value = settings.get("eos_token_id")
    if value is None:
        return frozenset()
    tokens = value if isinstance(value, list) else [value]
    if not all(map(is_integer, tokens)):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return frozenset(token for token in tokens if 0 <= token < vocab)


def sampling_defaults(settings: dict[str, Any]) -> dict[str, float | int]:
    """The sampling values that a generation_config.json sets. As in vLLM, do_sample plays no part."""
    defaults = {key: settings[key] for key in _SAMPLING_RULES if settings.get(key) is not None}
    for key, value in defaults.items():
        rule, holds = _SAMPLING_RULES[key]
        if not holds(value):
            raise CheckpointError(f"{key} must be {rule}, not {value!r}")
    return defaults
