"""Four-bit matrices in safetensors files. Headers are checked at once, and values as they load."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from legato.checkpoint.four_bit import SYMMETRIC_ZERO, Format, FourBit, FourBitTensor
from legato.checkpoint.packings import FLOATS, GPT_OSS, Packing, Plane
from legato.checkpoint.slicing import slice_shapes
from legato.checkpoint.tensor_files import BYTES, LONGS, TORCH_TYPES, WORDS, Entry
from legato.errors import CheckpointError

UNPERMUTED = "use a release that was quantised without desc_act or actorder, or one in AWQ"

_HOST = torch.device("cpu")
_E4M3_NAN = 0x7F  # the bytes above it are negative
_LARGEST_E8M0 = 127 + 33  # far beyond any trained weight's, and the most that a tile holds
_ONES = 0x11111111  # in each nibble of a word
_NOT_SYMMETRIC = (
    f"has zeros other than {SYMMETRIC_ZERO}, so sym, zero_point or checkpoint_format is wrong in config.json"
)
_ZEROS_IN_DOUBT = (
    "has a zero of 0, by which the packers of GPTQ's first format change its neighbours in different ways, "
    "and config.json names none that is known to keep them; use a symmetric release, or one in gptq_v2 or AWQ"
)


@dataclass(frozen=True)
class NibblesEntry:
    """`Entry`'s methods, for a module's tensors together."""

    module: str
    packing: Packing
    tensors: Mapping[str, Entry]  # by suffix
    shape: tuple[int, ...]  # of a matrix, or of one for each expert
    expert: int = 0
    rows: range = range(0)

    @property
    def scheme(self) -> FourBit:
        return self.packing.scheme(TORCH_TYPES[self.tensors[self.packing.scales.suffix].dtype])

    def at(self, first_row: int, shape: tuple[int, ...]) -> "NibblesEntry":
        expert, first = divmod(first_row, self.shape[-2])
        return replace(self, expert=expert, rows=range(first, first + shape[0]))

    def only(self, rows: range | None) -> "NibblesEntry":
        return self if rows is None else replace(self, rows=self.rows[rows.start : rows.stop])

    def slices(self, device: torch.device) -> Iterator[FourBitTensor]:
        """The rows of a result of `at`."""
        self._check_columns()
        packing, columns = self.packing, self.shape[-1]
        heights = [height for height, _ in slice_shapes((len(self.rows), columns))]
        runs = (self.rows[first : first + heights[0]] for first in range(0, len(self.rows), heights[0]))
        codes = packing.codes.read(self._matrix(packing.codes), columns, runs, device)
        others = (torch.split(plane.to(device), heights) for plane in self._scales_and_extra())
        return (FourBitTensor(self.scheme, *planes) for planes in zip(codes, *others, strict=True))

    def _scales_and_extra(self) -> tuple[Tensor, ...]:
        """On the host, where checking them does not wait for a GPU."""
        packing, scheme = self.packing, self.scheme
        scales = self._by_group(packing.scales)
        if scheme.format is Format.INT4:
            scales = scheme.held_scales(scales)
            self._require(scales.isfinite().all(), packing.scales.suffix, "has a scale that is not finite")
            starts = torch.arange(0, self.shape[-1], scheme.group) // (packing.group or self.shape[-1])
            planes = scales, self._zeros(scales)
            return planes if packing.group == scheme.group else tuple(plane[:, starts] for plane in planes)
        scales = scales.view(torch.uint8)
        if scheme.format is Format.MXFP4:
            self._require(scales.max() <= _LARGEST_E8M0, packing.scales.suffix, "has a NaN or a vast scale")
            return (scales,)
        self._require(scales.max() < _E4M3_NAN, packing.scales.suffix, "has a NaN or a negative scale")
        stored = self._flat(packing.tensor_scale).float()
        factor = stored[self.expert % len(stored)] ** (-1 if packing.tensor_scale_divides else 1)
        self._require(factor.isfinite() & (factor >= 0), packing.tensor_scale, "is not a positive number")
        return scales, factor.repeat(len(scales), 1)

    def _zeros(self, scales: Tensor) -> Tensor:
        if (plane := self.packing.zeros) is None:
            return torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        zeros = self._by_group(plane)
        if self.packing.symmetric:
            # Qwen3.5's releases store the 8 itself, whatever their format should.
            used, forms = zeros[scales != 0], (SYMMETRIC_ZERO, SYMMETRIC_ZERO - self.packing.zeros_less_one)
            self._require(any((used == form).all() for form in forms), plane.suffix, _NOT_SYMMETRIC)
            return zeros.fill_(SYMMETRIC_ZERO)
        if not self.packing.zeros_less_one:
            return zeros
        by_words = self._by_group(replace(plane, addend=_ONES))
        is_certain = self.packing.zeros_borrow or torch.equal(by_words, (zeros + 1) % 16)
        self._require(is_certain, plane.suffix, _ZEROS_IN_DOUBT)
        return by_words

    def _check_columns(self) -> None:
        packing, columns = self.packing, self.shape[-1]
        if packing.shape in self.tensors:
            stated = tuple(self._flat(packing.shape).tolist())
            complaint = f"is {stated}, but config.json calls for {self.shape}"
            self._require(stated[-2:] == self.shape[-2:], packing.shape, complaint)
        if packing.column_groups in self.tensors:
            groups = self._flat(packing.column_groups).view(-1, columns)
            in_order = groups == torch.arange(columns) // (packing.group or columns)
            complaint = f"permutes the columns, which is not supported; {UNPERMUTED}"
            self._require(in_order.all(), packing.column_groups, complaint)

    def _by_group(self, plane: Plane) -> Tensor:
        return next(plane.read(self._matrix(plane), self.packing.groups(self.shape[-1]), [self.rows], _HOST))

    def _matrix(self, plane: Plane) -> Entry:
        entry = self.tensors[plane.suffix]
        return entry.part(self.expert, entry.shape[-2:])

    def _flat(self, suffix: str) -> Tensor:
        entry = self.tensors[suffix]
        return replace(entry, shape=(entry.elements,)).read(_HOST)

    def _require(self, holds: Tensor | bool, suffix: str, complaint: str) -> None:
        if not holds:
            raise CheckpointError(f"{self.module}{suffix} in {self.tensors[suffix].file} {complaint}")


@dataclass(frozen=True)
class PackedModule:
    """A module's tensors. Only its matrix's shape can tell which of the declared `packings` is its own."""

    name: str
    packings: Sequence[Packing]
    tensors: Mapping[str, Entry]  # by suffix

    def sized(self, model: str, shape: tuple[int, ...]) -> NibblesEntry:
        if len(shape) < 2:
            raise CheckpointError(f"{model} stores {self.name} in four bits, which is only for matrices")
        found = ((packing, [*self._complaints(packing, shape)]) for packing in self.packings)
        packing, complaints = min(found, key=lambda pair: len(pair[1]))
        if complaints:
            grouped = f"in groups of {packing.group}" if packing.group else "by channel"
            raise CheckpointError(
                f"{model} {complaints[0]} for a matrix of {shape} in {packing.title} {grouped}"
            )
        return NibblesEntry(self.name, packing, self.tensors, shape)

    def _complaints(self, packing: Packing, shape: tuple[int, ...]) -> Iterator[str]:
        *experts, rows, columns = shape
        groups = packing.groups(columns)
        planes = (packing.codes, columns), (packing.scales, groups), (packing.zeros, groups)
        # Each tensor's types, and the shapes that it may have.
        wanted = {
            p.suffix: (p.dtypes, [(*experts, *p.stored_shape(rows, width))]) for p, width in planes if p
        }
        if packing.tensor_scale:
            wanted[packing.tensor_scale] = FLOATS, [(*experts,), (*experts, 1), (*experts, 1, 1), (), (1,)]
        for suffix, lengths in ((packing.column_groups, [columns]), (packing.shape, [2, len(shape)])):
            if suffix in self.tensors:
                wanted[suffix] = (WORDS, LONGS), [(*stack, n) for n in lengths for stack in ((), experts)]
        for suffix, (dtypes, shapes) in wanted.items():
            key = self.name + suffix
            if (entry := self.tensors.get(suffix)) is None:
                yield f"lacks {key}, which is needed"
            elif entry.dtype not in dtypes:
                yield f"stores {key} as {entry.dtype}, but {' or '.join(dtypes)} is needed"
            elif entry.shape not in shapes:
                yield f"stores {key} with shape {entry.shape}, but {shapes[0]} is needed"
        yield from (f"has {self.name}{own}, which has no use" for own in self.tensors if own not in wanted)


def take_packed(
    model: str, entries: dict[str, Entry], packings: Sequence[Packing]
) -> dict[str, PackedModule]:
    """Remove each four-bit module's tensors from `entries`, and give them under its weight's key."""
    found: dict[str, PackedModule] = {}
    for ending in dict.fromkeys(packing.codes.suffix for packing in packings):
        own = [packing for packing in packings if packing.codes.suffix == ending]
        suffixes = sorted({suffix for packing in own for suffix in packing.suffixes})
        is_plain = ending == ".weight"  # then only its type marks it
        for key in [
            k for k, e in entries.items() if k.endswith(ending) and (not is_plain or e.dtype == BYTES)
        ]:
            name = key.removesuffix(ending)
            tensors = {suffix: entries.pop(name + suffix) for suffix in suffixes if name + suffix in entries}
            if (weight := name if GPT_OSS in own else f"{name}.weight") in entries or weight in found:
                raise CheckpointError(f"{model} stores {weight} twice: once more as {key}")
            if GPT_OSS in own and len(shape := tensors[ending].shape) == 4:  # a group's bytes have an axis
                tensors[ending] = replace(tensors[ending], shape=(*shape[:2], shape[2] * shape[3]))
            found[weight] = PackedModule(name, own, tensors)
    return found
