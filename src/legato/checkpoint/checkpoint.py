"""Opens a model: its spec, its generation settings and its tensors, all checked before a weight is loaded."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from legato.checkpoint import families, generation
from legato.checkpoint.config import describe, normalise
from legato.checkpoint.dummy import DummyWeights
from legato.checkpoint.files import read_json
from legato.checkpoint.source import CONFIG, Source, locate
from legato.checkpoint.spec import ModelSpec
from legato.checkpoint.stored import StoredWeights
from legato.errors import CheckpointError, InputError

LOAD_FORMATS = ("auto", "safetensors", "dummy")

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_PARTS = ("tokenizer.model", "vocab.json", "merges.txt")  # what tokenizer.json is built from
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path  # also holds the tokenizer, if the model has one
    spec: ModelSpec = field(repr=False)
    config: PreTrainedConfig = field(repr=False)
    end_tokens: frozenset[int]  # of both configs; the tokenizer may have another
    sampling_defaults: Mapping[str, float | int]  # whichever of temperature, top_p, top_k and min_p are set
    _weights: StoredWeights | DummyWeights = field(repr=False)

    @property
    def dummy(self) -> bool:
        return isinstance(self._weights, DummyWeights)

    def tensor(self, name: str, device: torch.device) -> torch.Tensor:
        """A fresh bf16 copy of one of `spec.tensor_shapes()`."""
        return self._weights.tensor(name, device)

    def stored_name(self, name: str) -> str:
        """The tensor's key in a transformers state dict."""
        return families.stored_name(name)


def open_checkpoint(model: str | os.PathLike[str], load_format: str = "auto") -> Checkpoint:
    """Open a folder or a Hugging Face id. With "dummy", weights are random and none is read or downloaded."""
    if load_format not in LOAD_FORMATS:
        raise InputError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {load_format!r}")
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be a folder or a Hugging Face id, not {model!r}")
    source = locate(os.fspath(model))

    # The small files come first, so that an unusable model is refused before a long download.
    settings = read_json(source.folder / CONFIG)
    with _blaming(source, CONFIG):
        config = normalise(settings)
        spec = describe(config)
        end_tokens = generation.end_tokens(settings, spec.vocab)
    source.fetch([_GENERATION_CONFIG])
    settings = read_json(source.folder / _GENERATION_CONFIG) if _GENERATION_CONFIG in source.files else {}
    with _blaming(source, _GENERATION_CONFIG):
        end_tokens |= generation.end_tokens(settings, spec.vocab)
        sampling_defaults = generation.sampling_defaults(settings)
    source.fetch([_TOKENIZER] if _TOKENIZER in source.files else _TOKENIZER_PARTS)
    source.fetch(_TOKENIZER_SETTINGS)

    weights: StoredWeights | DummyWeights
    if load_format == "dummy":
        weights = DummyWeights(spec)
    else:
        weights = StoredWeights(source, spec)
        spec = weights.spec
        config.tie_word_embeddings = spec.tied_head
    return Checkpoint(source.name, source.folder, spec, config, end_tokens, sampling_defaults, weights)


@contextmanager
def _blaming(source: Source, file: str) -> Iterator[None]:
    """Say which file a complaint about a setting refers to."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{os.path.join(source.name, file)}: {error}") from error
