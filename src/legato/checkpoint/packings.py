"""How each maker of four-bit checkpoints lays a matrix out in tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from legato.checkpoint.four_bit import INT4_GROUPS, MXFP4, NVFP4, Format, FourBit
from legato.checkpoint.tensor_files import BYTES, E4M3, WORDS, Entry

FLOATS = ("F16", "BF16", "F32")

_WORD_NIBBLES = 8
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that has each of a word's outputs


class Along(Enum):
    ROWS = "rows"
    COLUMNS = "columns"


@dataclass(frozen=True)
class Plane:
    """One of a module's tensors, which has some values for each row of the matrix."""

    suffix: str  # of its key
    dtypes: tuple[str, ...]
    packed: Along | None = None  # the values are nibbles, and an element's lowest comes first
    transposed: bool = False
    order: tuple[int, ...] = tuple(range(_WORD_NIBBLES))  # of the rows in a word
    addend: int = 0  # to each stored element, before it is unpacked

    def stored_shape(self, rows: int, width: int) -> tuple[int, int]:
        count = _WORD_NIBBLES if self.dtypes == (WORDS,) else 2
        rows = -(-rows // count) if self.packed is Along.ROWS else rows
        width = -(-width // count) if self.packed is Along.COLUMNS else width
        return (width, rows) if self.transposed else (rows, width)

    def read(self, entry: Entry, width: int, runs: Iterable[range], device: torch.device) -> Iterator[Tensor]:
        """Each run of rows as [row][value]. A transposed tensor has to be read whole, but stays packed."""
        whole = entry.read(device).T if self.transposed else None
        count = _WORD_NIBBLES if self.packed is Along.ROWS else 1
        for rows in runs:
            first, skipped = divmod(rows.start, count)
            stop = -(-rows.stop // count)
            stored = entry.only(range(first, stop)).read(device) if whole is None else whole[first:stop]
            stored = stored + self.addend if self.addend else stored
            if self.packed is Along.ROWS:
                by_column = _nibbles(stored.T)[..., self.order].flatten(1)
                stored = by_column[:, skipped : skipped + len(rows)].T
            elif self.packed is Along.COLUMNS:
                stored = _nibbles(stored).flatten(1)[:, :width]
            yield stored.contiguous()


def _nibbles(words: Tensor) -> Tensor:
    """They get an axis of their own."""
    pairs = words.flatten().unsqueeze(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=2).view(*words.shape, -1)


@dataclass(frozen=True)
class Packing:
    """One way to store a matrix: its scheme, and the tensors under its module's name."""

    title: str
    format: Format
    codes: Plane
    scales: Plane
    group: int | None = None  # None is a whole row
    symmetric: bool = True
    zeros: Plane | None = None
    zeros_less_one: bool = False
    zeros_borrow: bool = (
        False  # the packer is known to subtract from whole words, so a 0 borrows from the next
    )
    tensor_scale: str = ""  # the suffix of NVFP4's scale for the whole matrix
    tensor_scale_divides: bool = False
    column_groups: str = ""  # that of each column's group, which may be absent
    shape: str = ""  # that of the matrix's shape, which may be absent

    @property
    def suffixes(self) -> set[str]:
        planes = (plane.suffix for plane in (self.codes, self.scales, self.zeros) if plane)
        return {*planes, *filter(None, (self.tensor_scale, self.column_groups, self.shape))}

    def groups(self, columns: int) -> int:
        return -(-columns // (self.group or columns))

    def scheme(self, scale_dtype: torch.dtype) -> FourBit:
        """As it is held."""
        if self.format is not Format.INT4:
            return {Format.NVFP4: NVFP4, Format.MXFP4: MXFP4}[self.format]
        return FourBit(Format.INT4, math.gcd(self.group or 0, INT4_GROUPS[-1]), self.symmetric, scale_dtype)


_BY_GROUP = Plane(".scales", FLOATS, transposed=True)
_QZEROS = Plane(".qzeros", (WORDS,), Along.ROWS, transposed=True)

AWQ = Packing(
    "AWQ",
    Format.INT4,
    Plane(".qweight", (WORDS,), Along.ROWS, transposed=True, order=_AWQ_ORDER),
    _BY_GROUP,
    symmetric=False,
    zeros=replace(_QZEROS, order=_AWQ_ORDER),
)
GPTQ = Packing(
    "GPTQ",
    Format.INT4,
    Plane(".qweight", (WORDS,), Along.COLUMNS, transposed=True),
    _BY_GROUP,
    zeros=_QZEROS,
    column_groups=".g_idx",
)
COMPRESSED_INT4 = Packing(
    "symmetric int4",
    Format.INT4,
    Plane(".weight_packed", (WORDS,), Along.COLUMNS),
    Plane(".weight_scale", FLOATS),
    column_groups=".weight_g_idx",
    shape=".weight_shape",
)
COMPRESSED_ASYMMETRIC_INT4 = replace(
    COMPRESSED_INT4,
    title="asymmetric int4",
    symmetric=False,
    zeros=Plane(".weight_zero_point", (WORDS,), Along.ROWS),
)


def _fp4(scheme: FourBit, codes: str, scales: str = ".weight_scale") -> Packing:
    planes = Plane(codes, (BYTES,), Along.COLUMNS), Plane(scales, (E4M3 if scheme is NVFP4 else BYTES,))
    return Packing(scheme.format.upper(), scheme.format, *planes, scheme.group)


COMPRESSED_NVFP4 = replace(
    _fp4(NVFP4, ".weight_packed"), tensor_scale=".weight_global_scale", tensor_scale_divides=True
)
COMPRESSED_MXFP4 = _fp4(MXFP4, ".weight_packed")
MODELOPT_NVFP4 = replace(_fp4(NVFP4, ".weight"), tensor_scale=".weight_scale_2")
MODELOPT_MXFP4 = _fp4(MXFP4, ".weight")
GPT_OSS = _fp4(MXFP4, "_blocks", "_scales")
