"""The options that replace what a model's files say about prompts and sampling."""

import json
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateSyntaxError

from legato.checkpoint import generation
from legato.checkpoint.checkpoint import Checkpoint
from legato.checkpoint.files import read_json
from legato.checkpoint.source import GENERATION_CONFIG
from legato.config import EngineConfig
from legato.engine.prompts.tokenizer import Tokenizer
from legato.errors import CheckpointError, InputError, checks

_CAP = "max_new_tokens"


def with_generation_config(checkpoint: Checkpoint, config: EngineConfig) -> tuple[Checkpoint, int | None]:
    """Also the most tokens of any reply. Whichever file is chosen, the model keeps its end tokens."""
    overrides, cap = dict(config.override_generation_config or {}), None
    if config.generation_config != "auto":
        path = Path(config.generation_config).expanduser() / GENERATION_CONFIG
        if config.generation_config != "vllm" and not path.is_file():
            expected = f"auto, vllm or a folder that has a {GENERATION_CONFIG}"
            raise InputError(f"generation_config must be {expected}, and there is no {path}")
        settings = {} if config.generation_config == "vllm" else read_json(path)
        cap, vocab = settings.pop(_CAP, None), checkpoint.spec.vocab
        try:
            ends = checkpoint.end_tokens | generation.end_tokens(settings, vocab)
            defaults, rules = generation.sampling_defaults(settings), generation.rules(settings, vocab, ends)
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from None
        checkpoint = replace(checkpoint, end_tokens=ends, sampling_defaults=defaults, generation_rules=rules)
    cap, waived = overrides.pop(_CAP, cap), generation.waivers(overrides)
    try:
        defaults = generation.sampling_defaults(overrides)
    except CheckpointError as error:
        raise InputError(f"override_generation_config: {error}") from None
    if others := sorted(overrides.keys() - defaults.keys() - waived):
        raise InputError(
            f"override_generation_config cannot set {others[0]}: it takes a number for temperature, "
            f"top_p, top_k, min_p, the three penalties and {_CAP}. Send any other in each request"
        )
    if unsupported := {key: None for key in checkpoint.generation_rules.unsupported if key not in waived}:
        raise CheckpointError(
            f"{GENERATION_CONFIG} asks for {', '.join(unsupported)}, which Legato cannot apply. To generate "
            f"without, as vLLM does, set override_generation_config to {json.dumps(unsupported)}"
        )
    checkpoint = replace(checkpoint, sampling_defaults={**checkpoint.sampling_defaults, **defaults})
    return checkpoint, None if cap is None else checks.integer(_CAP, cap, 1)


def set_chat_template(tokenizer: Tokenizer | None, template: str) -> None:
    if tokenizer is None:
        raise InputError("this model has no tokenizer, which chat_template needs")
    tokenizer.inner.chat_template = template
    try:
        tokenizer.inner.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise InputError(f"chat_template is broken on line {error.lineno}: {error}") from None
    except Exception:  # it may want more than this chat has, and a real chat that fails is told why
        pass
