"""New values for some weights, from tensors under transformers' names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.checkpoint.naming import FusedTensor, full_key, is_unread
from legato.checkpoint.quantized import Quantized, quantizing
from legato.checkpoint.slicing import sliced
from legato.errors import InputError
from legato.model.build import EMBEDDING_KEY, HEAD_KEY
from legato.model.drafts import HEAD_COPY

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# No code of the caller's runs between their items.
_AT_HAND: tuple[type, ...] = (list, tuple, type({}.items()))


class UpdateSource:
    """A `checked_update`, as `checkpoint` would give those values if they were its own.

    A rank takes its shard of the whole model's update. `names` are those of its tensors that change.
    """

    def __init__(self, values: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
        if HEAD_COPY in checkpoint.graph.parameters and (head := checkpoint.graph.head_name) in values:
            values = {**values, HEAD_COPY: values[head]}
        self._values, self._shard = values, checkpoint.shard
        self.names = {*values}
        if self._shard:
            self.names = {name for name, cut in self._shard.cuts.items() if cut.name in values}
        self._schemes = checkpoint.schemes
        self._quantized = quantizing(self._read, (checkpoint.whole or checkpoint).schemes).slices

    def slices(self, name: str, device: torch.device) -> Iterator[Tensor]:
        if name in self._schemes:
            return (rows.dequantize().bfloat16() for rows in self.quantized_slices(name, device))
        return self._shard.slices(self._read, name, device) if self._shard else self._read(name, device)

    def quantized_slices(self, name: str, device: torch.device) -> Iterator[Quantized]:
        if self._shard:
            return self._shard.quantized_slices(self._quantized, name, self._schemes[name], device)
        return self._quantized(name, device, None)

    def _read(self, name: str, device: torch.device, rows: range | None = None) -> Iterator[Tensor]:
        tensor = self._values[name]
        return sliced(tensor if rows is None else tensor[rows.start : rows.stop], device)


def checked_update(checkpoint: Checkpoint, named_tensors: NamedTensors) -> dict[str, Tensor]:
    """The new values, under the names of the graph's parameters.

    Those of a dict or a list are views. An iterator may overwrite or free a tensor as soon as it is asked
    for the next, in ways that torch does not record, so its tensors are copied to the host as they come.
    """
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    values: dict[str, Tensor] = {}
    keys: dict[str, str] = {}
    views: list[tuple[str, Tensor]] = []
    for key, tensor in _checked_pairs(pairs):
        if is_unread(key) and not checkpoint.fused_tensor(key):  # MTP's are read if it drafts
            continue
        tied = key == HEAD_KEY and checkpoint.spec.tied_head
        fused_tensor = checkpoint.fused_tensor(EMBEDDING_KEY if tied else key)
        if fused_tensor is None:
            raise InputError(
                f"{checkpoint.name} has no weight named {key!r}; "
                f"names are those of its transformers state dict, such as {EMBEDDING_KEY!r}"
            )
        _check_tensor(key, tensor, fused_tensor.shape)
        tensor = tensor.detach()
        if isinstance(pairs, _AT_HAND) and type(tensor) is Tensor:  # a subclass may fail when it is read
            views.append((key, tensor))
        else:
            tensor = torch.empty(fused_tensor.shape, dtype=torch.bfloat16, device="cpu").copy_(tensor)
        for name, part in zip(fused_tensor.names, _parts(tensor, fused_tensor), strict=True):
            if name in values:
                _check_repeat(keys[name], values[name], key, part)
            values[name], keys[name] = part, key
    _check_overlap(views)
    return values


def state_keys_of(checkpoint: Checkpoint, names: Collection[str]) -> list[str]:
    """What a caller knows these parameters of the graph as."""
    return [key for key, fused in checkpoint.state_keys.items() if any(name in names for name in fused.names)]


def check_finite(checkpoint: Checkpoint, update: Mapping[str, Tensor]) -> None:
    """Only each tensor's extremes are copied, and those of a device all at once. A NaN is both extremes."""
    for device in {tensor.device for tensor in update.values()}:
        names = [name for name, tensor in update.items() if tensor.device == device]
        extremes = torch.stack([torch.stack(update[name].aminmax()).bfloat16() for name in names])
        for name, finite in zip(names, extremes.isfinite().all(1).tolist(), strict=True):
            if not finite:
                key = state_keys_of(checkpoint, {name})[0]
                raise InputError(
                    f"{key} has values that are not finite in bfloat16, so no weight was updated"
                )


def _checked_pairs(pairs: object) -> Iterable[tuple[str, Tensor]]:
    wanted = "named_tensors must be a mapping from names to tensors, or (name, tensor) pairs"
    if not isinstance(pairs, Iterable):
        raise InputError(f"{wanted}, not a {type(pairs).__name__}")
    for pair in pairs:
        match pair:
            case (str() as key, Tensor() as tensor):
                yield full_key(key), tensor
            case (str() as key, other):
                raise InputError(f"{key} must be a torch tensor, not a {type(other).__name__}")
            case _:
                raise InputError(f"{wanted}, but one item is a {type(pair).__name__} that is no such pair")


def _check_tensor(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in _DTYPES:
        raise InputError(
            f"{key} is {tensor.dtype}; weights must be bfloat16, float16, float32 or float64, not quantised"
        )
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise InputError(f"{key} must be a dense tensor that holds values, not a meta, nested or sparse one")
    if hasattr(tensor, "full_tensor"):
        raise InputError(f"{key} is a distributed tensor; pass its full_tensor()")
    if tensor.shape != shape:
        raise InputError(f"{key} has shape {tuple(tensor.shape)}, but the model's has {shape}")
    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + _span_bytes(tensor):
        raise InputError(f"the memory of {key} has been freed, as FSDP does; pass it while it is gathered")


def _check_overlap(views: list[tuple[str, Tensor]]) -> None:
    """A dict filled through one buffer holds only the last values, and torch may not have seen the writes."""
    reaching: list[tuple[str, Tensor]] = []
    for key, tensor in sorted(views, key=lambda pair: pair[1].data_ptr()):
        reaching = [(k, t) for k, t in reaching if t.data_ptr() + _span_bytes(t) > tensor.data_ptr()]
        for other_key, other in reaching:
            if {other_key, key} != {EMBEDDING_KEY, HEAD_KEY} and np.shares_memory(
                _place(other), _place(tensor)
            ):
                raise InputError(
                    f"{other_key} and {key} lie in one buffer, so one may have overwritten the other; "
                    "clone each tensor, or pass the iterator that fills the buffer"
                )
        reaching.append((key, tensor))


def _span_bytes(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize


def _place(tensor: Tensor) -> Any:
    """An array at the same addresses, which may be a GPU's, so it is never read."""
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"V{tensor.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (tensor.data_ptr(), True)}))


def _parts(tensor: Tensor, fused_tensor: FusedTensor) -> list[Tensor]:
    matrices = [*(tensor.mT if fused_tensor.transposed else tensor)] if fused_tensor.by_expert else [tensor]
    heights = list(fused_tensor.heights[: len(fused_tensor.names) // len(matrices)])
    return [part for matrix in matrices for part in torch.split(matrix, heights)]


def _check_repeat(first_key: str, first: Tensor, key: str, tensor: Tensor) -> None:
    """Only a tied pair may name one weight twice, as a state dict does."""
    if {first_key, key} != {EMBEDDING_KEY, HEAD_KEY}:
        also = "" if key == first_key else f", also as {first_key}"
        raise InputError(f"{key} is given twice{also}")
    if not all(map(torch.equal, sliced(first, first.device), sliced(tensor, first.device))):
        raise InputError(f"this model ties {HEAD_KEY} to {EMBEDDING_KEY}, but their new values differ")
