"""Opens a model: its spec, its generation settings and its tensors, all checked before a weight is loaded."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from legato.checkpoint import generation
from legato.checkpoint.adapter import LoraConfig
from legato.checkpoint.config import describe, normalise, text_settings
from legato.checkpoint.declared import declared_quantization
from legato.checkpoint.draft_weights import DraftWeights
from legato.checkpoint.dummy import DummyWeights
from legato.checkpoint.families import FAMILIES
from legato.checkpoint.files import read_json
from legato.checkpoint.four_bit import Format, FourBit
from legato.checkpoint.kv_scales import KvScales, warn_of_unused, without_kv_declaration
from legato.checkpoint.merged import Adapter, MergedWeights
from legato.checkpoint.naming import FusedTensor, every_layout, full_key
from legato.checkpoint.overrides import overridden
from legato.checkpoint.quantized import (
    AT_LOAD,
    Quantized,
    QuantizedWeights,
    Scheme,
    chosen_at_load,
    holdable,
    quantizing,
    scale_columns,
)
from legato.checkpoint.refinements import for_quantized
from legato.checkpoint.shard import Shard
from legato.checkpoint.slicing import keep_rows
from legato.checkpoint.source import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Source, locate
from legato.checkpoint.stored import StoredWeights
from legato.checkpoint.tokenizer_files import fetch_tokenizer
from legato.config import LOAD_FORMATS, ModelConfig, check_quantization
from legato.errors import CheckpointError, InputError, checks
from legato.model.build import build_graph
from legato.model.graph import DRAFT_PREFIX, Graph
from legato.model.spec import ModelSpec, Split
from legato.vllm_options import STORED_QUANTIZATIONS

_GROUPED_MM_MULTIPLE = 8  # torch.grouped_mm needs rows of whole 16 bytes
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class OpenOptions:
    """Which version of a model to open, and with what changes."""

    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    fp8_kv: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        overrides = dict(config.hf_overrides or {})
        if config.rope_scaling is not None:
            if "rope_scaling" in overrides:
                raise InputError("rope_scaling is given twice: by itself, and in hf_overrides")
            overrides["rope_scaling"] = config.rope_scaling
        return cls(config.revision, config.download_dir, overrides, config.kv_cache_dtype == "fp8")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path  # opens the same model again, with the same `hf_overrides`
    weights_folder: Path = field(repr=False)  # these two may be those of an adapter's base model
    tokenizer_folder: Path = field(repr=False)
    spec: ModelSpec = field(repr=False)
    config: PreTrainedConfig = field(repr=False)
    end_tokens: frozenset[int]  # of both configs; the tokenizer may have another
    sampling_defaults: Mapping[str, float | int]  # the fields of SamplingParams that the model sets
    generation_rules: generation.Rules
    _weights: StoredWeights | MergedWeights | DummyWeights = field(repr=False)
    _quantized: QuantizedWeights | None = field(default=None, repr=False)  # in place of those of `_weights`
    quantization: str = "none"  # how a backend is to hold the weights: one of QUANTIZATIONS
    options: OpenOptions = field(default=OpenOptions(), repr=False)
    kv_scales: KvScales = field(default=KvScales(), repr=False)
    quantized_at_load: Mapping[str, Scheme] = field(default_factory=dict, repr=False)  # by `with_scheme`
    source: Source | None = field(default=None, repr=False)  # of `weights_folder`
    _draft: DraftWeights | None = field(default=None, repr=False)  # of `spec.draft`
    # For one rank's view: the model that it is a part of, and which part.
    whole: "Checkpoint | None" = field(default=None, repr=False)
    shard: Shard | None = field(default=None, repr=False)

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.spec)

    @property
    def dummy(self) -> bool:
        return isinstance(self._weights, DummyWeights)

    @property
    def merged_names(self) -> frozenset[str]:
        """Those of the graph's parameters that an adapter has changed."""
        return self._weights.names if isinstance(self._weights, MergedWeights) else frozenset()

    def with_quantization(self, name: str) -> "Checkpoint":
        """A view of the same files. Quantised weights keep their values under "none" and "lossless"."""
        if check_quantization("quantization", name) in STORED_QUANTIZATIONS:
            name = self._as_stored(name)
        if name in AT_LOAD and not (self._quantized and self._quantized.name == name):
            return self.with_scheme(AT_LOAD[name])
        return replace(self, quantization=name)

    def _as_stored(self, method: str) -> str:
        """The quantization that one of vLLM's names stands for."""
        if (stored := self._quantized.name if self._quantized else None) in STORED_QUANTIZATIONS[method]:
            return str(stored)
        kind = f"stored in {stored}" if stored else "not quantised"
        raise InputError(
            f"quantization {method!r} is for a checkpoint that is stored so, and {self.name} is {kind}; "
            f"leave it out, or quantise as it loads with one of {', '.join(AT_LOAD)}"
        )

    def with_scheme(self, scheme: Scheme) -> "Checkpoint":
        """A view whose weights are quantised as they load."""

        def read(name: str, device: torch.device, rows: range | None) -> Iterator[torch.Tensor]:
            return (run.bfloat16() for run in self._exact_slices(name, device, rows))

        spec = for_quantized(self.spec) if isinstance(scheme, FourBit) else self.spec
        schemes = chosen_at_load(spec, scheme)
        own = quantizing(read, schemes).over(self._quantized)
        return replace(self, spec=spec, _quantized=own, quantization=own.name, quantized_at_load=schemes)

    def with_draft(self, draft: DraftWeights) -> "Checkpoint":
        """A view whose graph has a trained draft too. Choose the quantization first."""
        return replace(self, spec=draft.spec, _draft=draft)

    def with_draft_in(self, scheme: Scheme) -> "Checkpoint":
        """A view whose trained draft is quantised at load. Four bits spare its head, as they do a model's."""
        assert self._draft
        shares = isinstance(scheme, FourBit) or self.graph.head_name in self.schemes
        slices = None if shares else partial(self._exact_slices, self.graph.head_name)
        return self.with_draft(self._draft.with_scheme(scheme, slices))

    def with_bf16_kv(self) -> "Checkpoint":
        options = replace(self.options, fp8_kv=False)
        return replace(self, spec=replace(self.spec, fp8_kv=False), options=options)

    def shard_spec(self, split: Split) -> ModelSpec:
        """Raises InputError if the model does not divide so."""
        return self.spec.shard(split, scale_columns(self.schemes.values()))

    def of_rank(self, split: Split, rank: int) -> "Checkpoint":
        """A view whose `spec` and tensors are one rank's shard. Choose the quantization first."""
        if (spec := self.shard_spec(split)) is self.spec:
            return self
        return replace(self, spec=spec, whole=self, shard=Shard(self.graph, build_graph(spec), rank))

    @property
    def packs_losslessly(self) -> bool:
        """Whether the matrices without a scheme are to be."""
        return self.quantization in ("lossless", *Format)

    @cached_property
    def schemes(self) -> Mapping[str, Scheme]:
        """Of the graph's parameters that are to be held quantised. A router stored so is not."""
        if self.whole and self.shard:
            return self.shard.schemes(self.whole.schemes)
        own = self._quantized if self._quantized and self.quantization == self._quantized.name else None
        held = [each.schemes for each in (own, self._draft and self._draft.quantized) if each]
        return {name: scheme for schemes in held for name, scheme in holdable(self.spec, schemes).items()}

    def scheme_of(self, parts: Iterable[str]) -> Scheme | None:
        """That of a fused matrix, if all its parts have the same."""
        first, *others = {self.schemes.get(part) for part in parts}
        return None if others else first

    def quantized_slices(
        self, name: str, device: torch.device, rows: range | None = None
    ) -> Iterator[Quantized]:
        """One of `schemes`, as fresh runs of rows. Only a whole model can be asked for some `rows`."""
        if self.whole and self.shard:
            return self.shard.quantized_slices(self.whole.quantized_slices, name, self.schemes[name], device)
        held = self._draft.quantized if self._draft and name.startswith(DRAFT_PREFIX) else self._quantized
        if held is None or name not in held.schemes:
            raise KeyError(f"{name} is not a quantised tensor of {self.name}")
        return held.slices(name, device, rows)

    def slices(self, name: str, device: torch.device) -> Iterator[torch.Tensor]:
        """One of the graph's parameters in bf16, as fresh runs of rows of a few dozen megabytes at most."""
        return (rows.bfloat16() for rows in self._exact_slices(name, device))

    def stored_slices(self, name: str, device: torch.device) -> Iterator[torch.Tensor]:
        """The same of the whole model, before any quantisation at load."""
        return self._weights.slices(name, device)

    def tensor(self, name: str, device: torch.device) -> torch.Tensor:
        """A fresh bf16 copy of one of the graph's parameters."""
        shape = self.graph.shapes[name]
        return self._gather(FusedTensor((name,), shape, shape[:1]), device, torch.bfloat16)

    @property
    def state_keys(self) -> Mapping[str, FusedTensor]:
        """What each key of a transformers state dict holds. Experts are fused, and a tied head is absent."""
        return self._layouts[0]

    def state_tensor(
        self, key: str, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> torch.Tensor:
        """A fresh copy of one of `state_keys`, however it is stored. float32 is exact if it is quantised."""
        return self._gather(self.state_keys[key], device, dtype)

    def fused_tensor(self, key: str) -> FusedTensor | None:
        """What a key holds in any layout of the model's family, or None if it has no such key."""
        key = full_key(key)
        return next((keys[key] for keys in self._layouts if key in keys), None)

    @cached_property
    def _layouts(self) -> list[dict[str, FusedTensor]]:
        """Of a trained draft, only MTP is a part of the model, with keys of the model's."""
        layouts = every_layout(self.spec, FAMILIES[self.config.model_type].expert_layouts)
        return [
            {key: own for key, own in keys.items() if not key.startswith(DRAFT_PREFIX)} for keys in layouts
        ]

    def _exact_slices(
        self, name: str, device: torch.device, rows: range | None = None
    ) -> Iterator[torch.Tensor]:
        if self.whole and self.shard:
            return self.shard.slices(self.whole._exact_slices, name, device)
        if scales := self.graph.kv_scales.get(name):
            return keep_rows([self.kv_scales.of(scales).to(device)], rows)
        if self._draft and name.startswith(DRAFT_PREFIX):
            return self._draft.slices(name, device, rows)
        if self._quantized and name in self._quantized.schemes:
            return (run.dequantize() for run in self._quantized.slices(name, device, rows))
        return self._weights.slices(name, device, rows)

    def _gather(self, fused_tensor: FusedTensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        if fused_tensor.transposed:
            experts, columns, height = fused_tensor.shape
            by_rows = replace(fused_tensor, shape=(experts, height, columns), transposed=False)
            return self._gather(by_rows, device, dtype).mT.contiguous()
        whole = torch.empty(fused_tensor.shape, dtype=dtype, device=device)
        unfilled = whole.flatten(0, 1) if fused_tensor.by_expert else whole
        for name in fused_tensor.names:
            for rows in self._exact_slices(name, device):
                unfilled[: len(rows)] = rows
                unfilled = unfilled[len(rows) :]
        return whole


def open_checkpoint(
    model: str | os.PathLike[str], load_format: str = "auto", options: OpenOptions | None = None
) -> Checkpoint:
    """Open a model or a LoRA adapter, by its folder or Hub id. "dummy" weights are random: none is read."""
    checks.one_of("load_format", load_format, LOAD_FORMATS)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be a folder or a Hugging Face id, not {model!r}")
    options = options or OpenOptions()
    source = base = locate(os.fspath(model), options.revision or "main", options.download_dir)
    if source.origin == "folder" and options.revision not in (None, "main"):
        raise InputError(f"revision is for a model on the Hub, and {source.name} is a folder: leave it out")
    dummy, lora = load_format == "dummy", None

    # The small files come first, so that an unusable model is refused before a long download.
    if ADAPTER_CONFIG in source.files:
        with reading(source, ADAPTER_CONFIG) as settings:
            lora = LoraConfig(settings)
            base = lora.locate_base(source, dummy, options.download_dir)
    with reading(base, CONFIG) as settings:
        settings = model_settings = overridden(settings, options.hf_overrides)
        config = normalise(settings)
        declared = declared_quantization(without_kv_declaration(settings))
        spec = describe(config)
    adapter = Adapter(source, lora) if lora and not dummy else None
    config.vocab_size = vocab = (adapter and adapter.vocab) or spec.vocab
    with _blaming(base, CONFIG):
        end_tokens = generation.end_tokens(settings, vocab)
        end_tokens |= generation.end_tokens(text_settings(settings), vocab)
    with reading(source if GENERATION_CONFIG in source.files else base, GENERATION_CONFIG) as settings:
        end_tokens |= generation.end_tokens(settings, vocab)
        sampling_defaults = generation.sampling_defaults(settings)
        rules = generation.rules(settings, vocab, end_tokens)
    fetch_tokenizer(tokenizer := _tokenizer_source(source, base))

    weights: StoredWeights | MergedWeights | DummyWeights
    layouts, quantized = FAMILIES[config.model_type].expert_layouts, None
    kv_scales = KvScales(dummy=dummy)
    if dummy:
        weights = DummyWeights(spec)
        with _blaming(base, CONFIG):
            if schemes := declared and holdable(spec, declared.schemes(every_layout(spec, layouts))):
                quantized = quantizing(weights.slices, schemes)
    else:
        stored = StoredWeights(base, spec, layouts, declared)
        weights = MergedWeights(stored, adapter, layouts) if adapter else stored
        spec, quantized = weights.spec, weights.quantized
        config.tie_word_embeddings = spec.tied_head
        if options.fp8_kv:
            kv_scales = KvScales.find(base.name, stored.kv_entries, model_settings)
        else:
            warn_of_unused(base.name, stored.kv_entries)
    if options.fp8_kv:
        spec = replace(spec, fp8_kv=True)
        for parameter in build_graph(spec).kv_scales.values():
            kv_scales.of(parameter)  # a wrong one should fail before a long load
    for each in (base, source):
        each.keep_for_offline(complete=not dummy)
    if quantized:
        spec = for_quantized(spec)
    if spec.experts and (spec.hidden % _GROUPED_MM_MULTIPLE or spec.experts.width % _GROUPED_MM_MULTIPLE):
        config._experts_implementation = "eager"  # transformers' default would fail on this model
    folders = source.folder, base.folder, tokenizer.folder
    return Checkpoint(
        source.name,
        *folders,
        spec,
        config,
        end_tokens,
        sampling_defaults,
        rules,
        weights,
        quantized,
        quantized.name if quantized else "none",
        options,
        kv_scales,
        source=base,
    )


def _tokenizer_source(source: Source, base: Source) -> Source:
    """An adapter's own tokenizer may have more tokens, or another chat template."""
    if source is base or any(file in source.files for file in _VOCABULARIES):
        return source
    if parts := [file for file in _TOKENIZER_SETTINGS if file in source.files]:
        raise CheckpointError(
            f"{source.name} has {parts[0]} but no tokenizer.json; copy in that of {base.name}"
        )
    return base


@contextmanager
def reading(source: Source, file: str) -> Iterator[dict[str, Any]]:
    """The settings in a file. An absent one has none."""
    source.fetch([file])
    settings = read_json(source.folder / file) if file in source.files else {}
    with _blaming(source, file):
        yield settings


@contextmanager
def _blaming(source: Source, file: str) -> Iterator[None]:
    """Say which file a complaint about a setting refers to."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{os.path.join(source.name, file)}: {error}") from error
