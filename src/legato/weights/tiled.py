"""Weights packed as the decode kernel streams them."""

import logging
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.checkpoint.fp8 import Scaling
from legato.plan.formats import Format
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.base import Weights
from legato.weights.packed import Packed, block_view
from legato.weights.parts import PartWriter, Source

_log = logging.getLogger("legato")


def format_of(checkpoint: Checkpoint) -> Format:
    """The one format, besides bf16, that its matrices may have."""
    if scaling := checkpoint.fp8_scaling:
        return Format.FP8_ROWS if scaling is Scaling.ROWS else Format.FP8_BLOCKS
    return Format.LOSSLESS if checkpoint.quantization == "lossless" else Format.BF16


def wanted_formats(checkpoint: Checkpoint, layout: WeightLayout) -> list[Format]:
    """For each of `layout.matrices`. FP8 takes a matrix only if it has all its parts."""
    own, fp8_names = format_of(checkpoint), checkpoint.fp8_names
    return [
        own if not own.is_fp8 or fp8_names.issuperset(m.parts) else Format.BF16
        for m in layout.matrices.values()
    ]


class TiledWeights(Weights):
    """Each matrix has an allocation of its own, which moves only if an update changes its format."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        super().__init__(checkpoint, layout, device)
        self.format = format_of(checkpoint)
        self._wanted = wanted_formats(checkpoint, layout)
        # All at once: made among the temporaries, they would fragment the allocator's memory.
        self.packed = {
            name: Packed(m, self._wanted[m.index], self._device) for name, m in layout.matrices.items()
        }
        self._by_index = [*self.packed.values()]
        self._load()
        mixed = (m for m in layout.matrices.values() if not self._wanted[m.index].is_fp8)
        if count := sum(not checkpoint.fp8_names.isdisjoint(matrix.parts) for matrix in mixed):
            _log.warning(f"{count} fused matrices are only partly FP8, so they are held dequantised, in bf16")

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes + sum(packed.data.nbytes for packed in self._by_index)

    def matrix(self, name: str) -> Tensor:
        return self.packed[name].unpack()

    def _write(self, source: Source, names: Collection[str], advance: Callable[[int], None]) -> None:
        super()._write(source, names, advance)
        if plain := sum(own.format is not self._wanted[own.matrix.index] for own in self._by_index):
            _log.warning(f"{plain} of {len(self._by_index)} matrices pack badly, and stay in bf16")

    def _write_matrix(self, matrix: Matrix, parts: Sequence[str], source: Source) -> None:
        packed, wanted = self._by_index[matrix.index], self._wanted[matrix.index]
        keeps = len(parts) < len(matrix.parts)
        if wanted.is_fp8:
            codes, scales = packed.read_fp8(keeps)
            for part in parts:
                to_codes = PartWriter(block_view(codes, matrix), matrix, part, self._shapes)
                to_scales = PartWriter(block_view(scales, matrix), matrix, part, self._shapes)
                for rows in source.fp8_slices(part, self._device):
                    to_codes.append(rows.codes.view(torch.uint8))
                    to_scales.append(rows.scales)
            packed.write_fp8(codes, scales)
            return
        fragments = packed.read_bf16(keeps)
        for part in parts:
            writer = PartWriter(block_view(fragments, matrix), matrix, part, self._shapes)
            writer.extend(source.slices(part, self._device))
        if wanted is Format.LOSSLESS:
            packed.write_lossless(fragments)
