"""What a checkpoint says about generating: where a text ends, and how to sample."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from legato.checkpoint.values import is_integer, is_number
from legato.errors import CheckpointError

_SAMPLING_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a number from 0 up", lambda value: is_number(value) and value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: is_number(value) and 0 < value <= 1),
    "top_k": ("a whole number from -1 up", lambda value: is_integer(value) and value >= -1),
    "min_p": ("from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1),
    "repetition_penalty": ("a number above 0", lambda value: is_number(value) and value > 0),
    **dict.fromkeys(
        ("presence_penalty", "frequency_penalty"),
        ("from -2 to 2", lambda value: is_number(value) and -2 <= value <= 2),
    ),
}

_MOST_BIAS = 1e18  # the logits must stay finite in float32

# The other keys with which transformers would reply differently, under the value that turns them off.
# These say how much is returned, which each request says for itself:
_NOT_APPLIED: dict[int | None, str] = {
    1: "num_return_sequences skip_special_tokens",
    0: "min_length min_new_tokens remove_invalid_values",
    None: "max_length max_new_tokens max_time forced_eos_token_id",
}
# And these choose other tokens:
_UNSUPPORTED = {
    1: "num_beams typical_p guidance_scale encoder_repetition_penalty",
    0: "epsilon_cutoff eta_cutoff encoder_no_repeat_ngram_size penalty_alpha token_healing",
    None: """top_h force_words_ids constraints dola_layers exponential_decay_length_penalty
        watermarking_config sequence_bias""",
}


class Rules(NamedTuple):
    """What a generation_config.json says that no request can change."""

    suppressed: frozenset[int]  # tokens that are never sampled
    suppressed_first: frozenset[int]  # and those that begin no reply
    bad_words: list[list[int]]  # runs of several tokens that are never completed
    bias: dict[int, float]  # added to these tokens' logits
    no_repeat: int  # no run of so many tokens comes twice; 0 is off
    forced_second: int | None  # the token after a prompt of one token
    stop_strings: list[str]
    not_applied: list[str]  # its keys that are left aside, and that change no token
    unsupported: list[str]  # those that would, and that Legato cannot apply


def rules(settings: dict[str, Any], vocab: int, ends: frozenset[int]) -> Rules:
    """As in transformers, `bad_words_ids` cannot rule out the end tokens, `ends`."""
    not_applied = _turned_on(_NOT_APPLIED, settings)
    unsupported = _turned_on(_UNSUPPORTED, settings | {"sequence_bias": None})
    suppressed, bad_words, bias = set(_tokens(settings, "suppress_tokens", vocab)), [], {}
    for key in ("bad_words_ids", "sequence_bias"):
        entries = settings.get(key) or []
        for entry in entries if isinstance(entries, list) else [None]:
            match key, entry:
                case "bad_words_ids", [int(token)] if 0 <= token < vocab:
                    suppressed |= {token} - ends
                case "bad_words_ids", [_, _, *_] if all(is_integer(t) and 0 <= t < vocab for t in entry):
                    bad_words.append(entry)
                case "sequence_bias", [[int(token)], int(amount) | float(amount)] if (
                    0 <= token < vocab and amount < _MOST_BIAS
                ):
                    bias[token] = float(amount) if amount > -_MOST_BIAS else -math.inf
                case "sequence_bias", [[_, _, *_], _]:
                    unsupported += [key] * (key not in unsupported)
                case _ if (note := f"{key} (in part)") not in not_applied:
                    not_applied.append(note)
    first = _tokens(settings, "begin_suppress_tokens", vocab)
    if not is_integer(no_repeat := settings.get("no_repeat_ngram_size") or 0) or no_repeat < 0:
        raise CheckpointError(f"no_repeat_ngram_size must be a whole number from 0 up, not {no_repeat!r}")
    forced = min(_tokens(settings, "forced_bos_token_id", vocab), default=None)
    stops = _stop_strings(settings.get("stop_strings") or [])
    return Rules(
        frozenset(suppressed), first, bad_words, bias, no_repeat, forced, stops, not_applied, unsupported
    )


def waivers(overrides: dict[str, Any]) -> set[str]:
    """The unsupported keys that these turn off."""
    known = {key for keys in _UNSUPPORTED.values() for key in keys.split()}
    return known.intersection(overrides).difference(_turned_on(_UNSUPPORTED, overrides))


def _turned_on(table: dict[int | None, str], settings: dict[str, Any]) -> list[str]:
    return [
        key for off, keys in table.items() for key in keys.split() if settings.get(key) not in (None, [], off)
    ]


def _stop_strings(value: object) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise CheckpointError(f"stop_strings must be a non-empty string or a list of them, not {value!r}")
    return texts


def end_tokens(settings: dict[str, Any], vocab: int) -> frozenset[int]:
    """The end tokens of a config.json or a generation_config.json that the model can produce."""
    return _tokens(settings, "eos_token_id", vocab)


def _tokens(settings: dict[str, Any], key: str, vocab: int) -> frozenset[int]:
    value = settings.get(key)
    if value is None:
        return frozenset()
    tokens = value if isinstance(value, list) else [value]
    if not all(map(is_integer, tokens)):
        raise CheckpointError(f"{key} must be a token id or a list of them, not {value!r}")
    return frozenset(token for token in tokens if 0 <= token < vocab)


def sampling_defaults(settings: dict[str, Any]) -> dict[str, float | int]:
    """The sampling values that a generation_config.json sets. One that omits do_sample still samples."""
    defaults = {key: settings[key] for key in _SAMPLING_RULES if settings.get(key) is not None}
    for key, value in defaults.items():
        rule, holds = _SAMPLING_RULES[key]
        if not holds(value):
            raise CheckpointError(f"{key} must be {rule}, not {value!r}")
    return defaults | {"temperature": 0} if settings.get("do_sample") is False else defaults
