"""Weights in safetensors files, checked against a ModelSpec before any is used."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from legato.checkpoint.declared import Declared, common_scaling
from legato.checkpoint.kv_scales import take_kv_entries
from legato.checkpoint.naming import ExpertKeys, FusedTensor, every_layout, idle_keys
from legato.checkpoint.nibbles import NibblesEntry, PackedModule, take_packed
from legato.checkpoint.packings import GPT_OSS, MODELOPT_NVFP4
from legato.checkpoint.quantized import Quantized, QuantizedWeights, name_of
from legato.checkpoint.scaled import ScaledEntry, pair_with_scales
from legato.checkpoint.source import Source
from legato.checkpoint.tensor_files import DTYPES, Entry, read_entries
from legato.checkpoint.transposed import TransposedEntry
from legato.checkpoint.values import some
from legato.errors import CheckpointError
from legato.model.build import EMBEDDING_KEY, HEAD_KEY, build_graph
from legato.model.graph import DRAFT_PREFIX
from legato.model.spec import ModelSpec

_Stored = Entry | ScaledEntry | PackedModule
_Coded = ScaledEntry | NibblesEntry
_Place = Entry | TransposedEntry | _Coded

# These serve engines that quantise activations too.
_UNUSED_SCALES = (
    "activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
)

_log = logging.getLogger("legato")


class StoredWeights:
    def __init__(
        self,
        source: Source,
        spec: ModelSpec,
        layouts: Sequence[ExpertKeys],
        declared: Declared | None,
        of_draft: dict[str, Entry] | None = None,
    ) -> None:
        """Fetch and check the files. `self.spec` is `spec`, untied if they hold a distinct head.

        Given the tensors `of_draft`, it is for the parameters of `spec.draft` alone.
        """
        stored = read_entries(source) if of_draft is None else of_draft
        self.kv_entries = take_kv_entries(stored)
        # ModelOpt's older releases declare NVFP4 only in a file of their own.
        packings = declared.packings if declared else [MODELOPT_NVFP4]
        packed = take_packed(source.name, stored, [*dict.fromkeys((*packings, GPT_OSS))])
        _check_dtypes(source.name, stored)
        entries: dict[str, _Stored] = {**pair_with_scales(source.name, stored, declared), **packed}
        if not all(isinstance(entry, Entry) for entry in entries.values()):
            _drop_unused_scales(source.name, entries)
        # gpt-oss is often saved again in bf16 with its old config, and quantisers often spare MTP.
        elif declared and packings != [GPT_OSS] and of_draft is None:
            raise CheckpointError(
                f"{source.name} stores no quantised tensor, though its config.json declares some; "
                "if the weights were dequantised, remove its quantization_config"
            )
        self.spec = _settle_tie(spec, entries)
        places = _match(source.name, self.spec, layouts, entries)
        self._entries = {name: entry for name, entry in places.items() if not isinstance(entry, _Coded)}
        self.quantized = _quantized({name: own for name, own in places.items() if isinstance(own, _Coded)})
        if any(isinstance(entry, NibblesEntry) and entry.scheme.rounds_scales for entry in places.values()):
            _log.warning("Rounding the float32 scales of %s from 24 bits to 20.", source.name)
        if dtypes := {DTYPES[entry.dtype] for entry in self._entries.values()} - {torch.bfloat16}:
            rounded = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
            _log.warning("Rounding the %s weights of %s to bfloat16.", rounded, source.name)

    def slices(self, name: str, device: torch.device, rows: range | None = None) -> Iterator[torch.Tensor]:
        return (run.bfloat16() for run in self.exact_slices(name, device, rows))

    def exact_slices(self, name: str, device: torch.device, rows: range | None) -> Iterator[torch.Tensor]:
        """Of any tensor: in its stored type, or float32 if it is quantised."""
        if self.quantized and name in self.quantized.schemes:
            return (run.dequantize() for run in self.quantized.slices(name, device, rows))
        return self._entries[name].only(rows).slices(device)


def _quantized(entries: dict[str, _Coded]) -> QuantizedWeights | None:
    scaling = common_scaling(entry.strategy for entry in entries.values() if isinstance(entry, ScaledEntry))
    schemes = {
        name: own.scheme if isinstance(own, NibblesEntry) else scaling for name, own in entries.items()
    }

    def slices(name: str, device: torch.device, rows: range | None) -> Iterator[Quantized]:
        entry = entries[name].only(rows)
        return entry.slices(device) if isinstance(entry, NibblesEntry) else entry.slices(scaling, device)

    return QuantizedWeights(name_of(schemes.values()), schemes, slices) if entries else None


def _drop_unused_scales(model: str, entries: dict[str, _Stored]) -> None:
    if unused := [key for key in entries if key.endswith(_UNUSED_SCALES)]:
        shown = some(unused, shown=1)
        _log.warning("Activations stay in bfloat16, so %s's scales for them are ignored: %s.", model, shown)
    for key in unused:
        del entries[key]


def _check_dtypes(model: str, entries: dict[str, Entry]) -> None:
    for key, entry in entries.items():
        if entry.dtype not in DTYPES:
            raise CheckpointError(
                f"{model} stores {key} as {entry.dtype}; only BF16, F16, F32 and F8_E4M3 are supported, "
                "and four-bit weights as the quantization_config of its config.json declares them"
            )


def _settle_tie(spec: ModelSpec, entries: dict[str, _Stored]) -> ModelSpec:
    """Follow transformers where a tied model stores a head. If it stays tied, `entries` loses the head."""
    if not spec.tied_head or HEAD_KEY not in entries:
        return spec
    head = entries[HEAD_KEY]
    embedding = entries.setdefault(EMBEDDING_KEY, head)  # some savers keep the pair under the head's name
    if embedding is head or _same_values(embedding, head):
        del entries[HEAD_KEY]
        return spec
    _log.warning("The config ties the head to the embedding, but the stored head differs, so it is used.")
    return replace(spec, tied_head=False)


def _same_values(one: _Stored, other: _Stored) -> bool:
    """The one question that headers cannot answer."""
    if not isinstance(one, Entry) or not isinstance(other, Entry):
        return False  # each was quantised on its own
    if one.shape != other.shape or len(one.shape) != 2 or 0 in one.shape:
        return False  # `_match` will refuse them
    host = torch.device("cpu")
    return all(map(torch.equal, one.slices(host), other.slices(host)))


def _match(
    model: str, spec: ModelSpec, layouts: Sequence[ExpertKeys], entries: dict[str, _Stored]
) -> dict[str, _Place]:
    """Where each of the spec's tensors lies, by the layout that explains most of the files' keys."""
    expected = max(every_layout(spec, layouts), key=lambda keys: len(keys.keys() & entries.keys()))
    if spec.draft:
        expected = {key: own for key, own in expected.items() if own.names[0].startswith(DRAFT_PREFIX)}
    if missing := [key for key in expected if key not in entries]:
        raise CheckpointError(f"{model} lacks tensors that its config.json calls for: {some(missing)}")
    idle = idle_keys(spec)
    others = (key for key in entries if key not in expected and key not in idle)
    if unexplained := [key for key in others if not _is_needless_bias(key, entries)]:
        raise CheckpointError(
            f"{model} has tensors that its config.json does not explain: {some(unexplained)}"
        )
    shapes = build_graph(spec).shapes
    places: dict[str, _Place] = {}
    for key, fused_tensor in expected.items():
        whole = _by_rows(model, key, entries[key], fused_tensor)
        places |= {name: whole.at(row, shapes[name]) for name, row in fused_tensor.places()}
    return places


def _is_needless_bias(key: str, entries: dict[str, _Stored]) -> bool:
    """AutoGPTQ gives every module that it packs a bias, of zeros if it had none."""
    module, entry = key.removesuffix(".bias"), entries[key]
    if not isinstance(entries.get(f"{module}.weight"), PackedModule) or not isinstance(entry, Entry):
        return False
    return len(entry.shape) == 1 and entry.elements > 0 and not entry.read(torch.device("cpu")).float().any()


def _by_rows(model: str, key: str, entry: _Stored, wanted: FusedTensor) -> _Place:
    if isinstance(entry, PackedModule):  # its codes are never transposed, though the weights may be
        shape = wanted.shape
        return entry.sized(model, (shape[0], shape[2], shape[1]) if wanted.transposed else shape)
    if entry.shape != wanted.shape:
        raise CheckpointError(
            f"{model} stores {key} with shape {entry.shape}, but its config.json calls for {wanted.shape}"
        )
    if not wanted.transposed:
        return entry
    if isinstance(entry, ScaledEntry):
        raise CheckpointError(f"{model} stores {key} in FP8, which its family cannot")
    return TransposedEntry(entry)
