"""Reads `speculative_config`, whose keys are spelled as in vLLM."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from legato.backends.protocol import Lookup
from legato.config import check_quantization
from legato.errors import InputError, checks
from legato.model.spec import ModelSpec
from legato.plan.abi import MAX_DEPTH

MAX_DRAFTS = MAX_DEPTH - 1
MAX_NGRAM = 16

# By whether the model has experts. If it has, every draft reads more of them, so drafts are fewer and surer.
_DEFAULT_DRAFTS = {False: 7, True: 3}
_DEFAULT_SHORTEST = {False: 1, True: 4}

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_COMMON_KEYS = ("method", "model", "num_speculative_tokens", "adaptive")
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_MTP_NAMES = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp", "gemma4_mtp")
_KEYS = {
    "none": ("method",),
    "ngram": (*_COMMON_KEYS, *_LOOKUP_KEYS),
    "draft_model": (*_COMMON_KEYS, "quantization"),
    **dict.fromkeys(("mtp", "dflash", "dspark", "eagle3"), (*_COMMON_KEYS, "quantization", *_LOOKUP_KEYS)),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    """None stands for a default that depends on the model."""

    method: str | None = "ngram"  # None leaves it to the config of `draft_model`
    draft_model: str | os.PathLike[str] | None = None
    quantization: str | None = None  # of the draft
    drafts: int | None = None
    shortest: int | None = None
    longest: int = MAX_NGRAM
    adaptive: bool = True  # otherwise every pass has as many drafts as fit

    @property
    def source(self) -> str:
        """In words."""
        return str(self.draft_model or ("MTP" if self.method == "mtp" else "n-grams"))

    def most_drafts(self, spec: ModelSpec) -> int:
        return self.drafts or _DEFAULT_DRAFTS[spec.experts is not None]

    def lookup(self, spec: ModelSpec) -> Lookup:
        shortest = self.shortest or min(_DEFAULT_SHORTEST[spec.experts is not None], self.longest)
        return Lookup(self.most_drafts(spec), shortest, self.longest)


def read_config(config: Mapping[str, Any]) -> SpeculativeConfig | None:
    """None is no speculation."""
    settings = {key: value for key, value in config.items() if value is not None}
    method = _method(settings.get("method"), settings.get("model"))
    keys = _KEYS[method or "draft_model"]
    if unknown := [key for key in settings if key not in keys]:
        raise InputError(
            f"speculative_config has no key {unknown[0]!r} for {method or 'draft_model'}; "
            f"its keys are {', '.join(keys)}"
        )
    if method == "none":
        return None
    adaptive = checks.flag("adaptive", settings.get("adaptive", True))
    drafts = _count(settings, "num_speculative_tokens", MAX_DRAFTS)
    if (quantization := settings.get("quantization")) is not None:
        check_quantization("quantization", quantization)
    longest = _count(settings, "prompt_lookup_max", MAX_NGRAM) or MAX_NGRAM
    shortest = _count(settings, "prompt_lookup_min", MAX_NGRAM)
    if shortest and shortest > longest:
        raise InputError(f"prompt_lookup_min is {shortest}, which is above prompt_lookup_max, {longest}")
    model = None if method == "ngram" else settings.get("model")
    return SpeculativeConfig(method, model, quantization, drafts, shortest, longest, adaptive)


def _method(method: object, model: object) -> str | None:
    method = "mtp" if method in _MTP_NAMES else method
    if method not in (None, *_NGRAM_NAMES):
        checks.one_of("the speculative method", method, _KEYS)
    if method == "none" or (method == "mtp" and model is None):
        return str(method)
    if method in _NGRAM_NAMES or (method is None and model in _NGRAM_NAMES):
        if model not in (None, *_NGRAM_NAMES):
            raise InputError(f"the speculative method {method!r} takes no model, and was given {model!r}")
        return "ngram"
    if model is None:
        raise InputError('speculative_config needs "method": "ngram" or "mtp", or a draft "model"')
    if not isinstance(model, str | os.PathLike) or model in ("", *_NGRAM_NAMES):
        raise checks.must_be("the draft model", "a folder or a Hugging Face id", model)
    return None if method is None else str(method)


def _count(settings: Mapping[str, Any], key: str, maximum: int) -> int | None:
    return checks.integer(key, settings[key], 1, maximum) if key in settings else None
