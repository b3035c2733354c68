"""New values for some weights, from tensors under transformers' names."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.checkpoint.fp8 import Fp8Tensor
from legato.checkpoint.naming import DERIVED_SUFFIX, EMBEDDING_KEY, HEAD_KEY, Bundle
from legato.checkpoint.quantized import quantizing
from legato.checkpoint.slicing import sliced
from legato.errors import InputError

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class UpdateSource:
    """A `checked_update`, as `checkpoint` would give those values if they were its own.

    A rank takes its share of the whole model's update. `names` are those of its tensors that change.
    """

    def __init__(self, values: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
        self._values, self._share = values, checkpoint.share
        self.names = {*values}
        if self._share:
            self.names = {name for name, cut in self._share.cuts.items() if cut.name in values}
        self._scaling, self._fp8_names = checkpoint.fp8_scaling, checkpoint.fp8_names

    def slices(self, name: str, device: torch.device) -> Iterator[Tensor]:
        if name in self._fp8_names:
            return (rows.dequantize().bfloat16() for rows in self.fp8_slices(name, device))
        return self._share.slices(self._read, name, device) if self._share else self._read(name, device)

    def fp8_slices(self, name: str, device: torch.device) -> Iterator[Fp8Tensor]:
        assert self._scaling
        read = quantizing(self._read, self._fp8_names, self._scaling).slices
        return self._share.fp8_slices(read, name, device) if self._share else read(name, device, None)

    def _read(self, name: str, device: torch.device, rows: range | None = None) -> Iterator[Tensor]:
        tensor = self._values[name]
        return sliced(tensor if rows is None else tensor[rows.start : rows.stop], device)


def checked_update(checkpoint: Checkpoint, named_tensors: NamedTensors) -> dict[str, Tensor]:
    """Views of the new values, under the names of `ModelSpec.tensor_shapes()`.

    It exhausts an iterator, which therefore must not reuse one buffer for several tensors.
    """
    values: dict[str, Tensor] = {}
    keys: dict[str, str] = {}
    for key, tensor in _collected(named_tensors):
        if key.endswith(DERIVED_SUFFIX):
            continue
        tied = key == HEAD_KEY and checkpoint.spec.tied_head
        bundle = checkpoint.bundle(EMBEDDING_KEY if tied else key)
        if bundle is None:
            raise InputError(
                f"{checkpoint.name} has no weight named {key!r}; "
                f"names are those of its transformers state dict, such as {EMBEDDING_KEY!r}"
            )
        _check_tensor(key, tensor, bundle.shape)
        for name, part in zip(bundle.names, _parts(tensor.detach(), bundle), strict=True):
            if name in values:
                _check_repeat(keys[name], values[name], key, part)
            values[name], keys[name] = part, key
    return values


def _collected(named_tensors: NamedTensors) -> list[tuple[str, Tensor]]:
    """Every pair, unless a tensor changed while the later ones were being made."""
    received = [(key, tensor, _version(tensor)) for key, tensor in _pairs(named_tensors)]
    for key, tensor, version in received:
        if _version(tensor) != version:
            raise InputError(
                f"{key} was overwritten before it could be used; give each tensor its own memory, "
                "or update the weights in several calls"
            )
    return [(key, tensor) for key, tensor, _ in received]


def _version(tensor: Tensor) -> int | None:
    """torch counts the in-place writes to any tensor that was not made in inference mode."""
    return None if tensor.is_inference() else tensor._version


def _pairs(named_tensors: NamedTensors) -> Iterable[tuple[str, Tensor]]:
    pairs: object = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    wanted = "named_tensors must be a mapping from names to tensors, or (name, tensor) pairs"
    if not isinstance(pairs, Iterable):
        raise InputError(f"{wanted}, not a {type(pairs).__name__}")
    for pair in pairs:
        match pair:
            case (str() as key, Tensor() as tensor):
                yield key, tensor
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


def _parts(tensor: Tensor, bundle: Bundle) -> list[Tensor]:
    if tensor.ndim < 3:
        return [tensor]
    return [part for expert in tensor for part in expert.chunk(len(bundle.names) // len(tensor))]


def _check_repeat(first_key: str, first: Tensor, key: str, tensor: Tensor) -> None:
    """Only a tied pair may name one weight twice, as a state dict does."""
    if {first_key, key} != {EMBEDDING_KEY, HEAD_KEY}:
        also = "" if key == first_key else f", also as {first_key}"
        raise InputError(f"{key} is given twice{also}")
    if not all(map(torch.equal, sliced(first, first.device), sliced(tensor, first.device))):
        raise InputError(f"this model ties {HEAD_KEY} to {EMBEDDING_KEY}, but their new values differ")
