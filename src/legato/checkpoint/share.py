"""One rank's part of each of a model's tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.fp8 import BLOCK, Fp8Tensor
from legato.checkpoint.slicing import slice_shapes
from legato.checkpoint.spec import ExpertsSpec, ModelSpec

_Rows = TypeVar("_Rows", Tensor, Fp8Tensor)

# Gives some rows of one of the whole model's tensors, in runs.
Reader = Callable[[str, torch.device, range], Iterable[_Rows]]

_CUT_BY_COLUMNS = ("out", "down")
_ADDED_ONCE = ("out_bias", "down_bias")  # to a sum over the ranks


class Cut(NamedTuple):
    """Where a tensor of the share lies in the whole model. It may be smaller, and zeros make up the rest."""

    name: str
    rows: range
    first_column: int = 0


class Share:
    """`spec` is the `share_spec` of `whole`."""

    def __init__(self, whole: ModelSpec, spec: ModelSpec, rank: int) -> None:
        self._spec, self.rank = spec, rank
        self._whole_shapes, self._shapes = whole.tensor_shapes(), spec.tensor_shapes()
        self.cuts = {name: self._cut(name) for name in self._shapes}

    def slices(self, read: Reader[Tensor], name: str, device: torch.device) -> Iterator[Tensor]:
        cut, (height, *width) = self.cuts[name], self._shapes[name]
        for rows in read(cut.name, device, cut.rows) if cut.rows else ():
            yield _columns(rows, cut.first_column, *width) if width else rows
        for shape in slice_shapes((height - len(cut.rows), *width)):
            yield torch.zeros(shape, dtype=torch.bfloat16, device=device)

    def fp8_slices(self, read: Reader[Fp8Tensor], name: str, device: torch.device) -> Iterator[Fp8Tensor]:
        cut, (height, width) = self.cuts[name], self._shapes[name]
        for codes, scales in read(cut.name, device, cut.rows) if cut.rows else ():
            if scales.shape[1] > 1:
                scales = _columns(scales, cut.first_column // BLOCK, -(-width // BLOCK))
            codes = _columns(codes.view(torch.uint8), cut.first_column, width)
            yield Fp8Tensor(codes.view(torch.float8_e4m3fn), scales)
        for shape in slice_shapes((height - len(cut.rows), width)):
            codes = torch.zeros(shape, dtype=torch.uint8, device=device)
            yield Fp8Tensor(codes.view(torch.float8_e4m3fn), torch.zeros(shape[0], 1, device=device))

    def _cut(self, name: str) -> Cut:
        shape, role, rank = self._shapes[name], name.rpartition(".")[2], self.rank
        layer = int(name.split(".")[1]) if name.startswith("layers.") else 0
        mlp = self._spec.layers[layer].mlp
        if ".experts." in name and isinstance(mlp, ExpertsSpec) and mlp.holders > 1:
            expert = rank * mlp.held + int(name.split(".")[3])
            rows = range(shape[0] if expert < mlp.count else 0)
            return Cut(f"layers.{layer}.experts.{min(expert, mlp.count - 1)}.{role}", rows)
        if role in _CUT_BY_COLUMNS:
            return Cut(name, range(shape[0]), rank * shape[1])
        if role in _ADDED_ONCE:
            return Cut(name, range(0 if rank else shape[0]))
        height = self._whole_shapes[name][0]
        if role.partition("_")[0] in ("k", "v", "q"):  # ranks that outnumber the heads take each in turn
            rank = rank * (height // shape[0]) // self._spec.split.ranks
        elif role == "router" or role.endswith("_norm"):
            rank = 0
        return Cut(name, range(height)[rank * shape[0] : (rank + 1) * shape[0]])


def _columns(rows: Tensor, first: int, count: int) -> Tensor:
    own = rows[:, first : first + count]
    return F.pad(own, (0, count - own.shape[1])) if own.shape[1] < count else own
