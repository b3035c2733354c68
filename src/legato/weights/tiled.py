"""Weights packed as the decode kernel streams them."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.base import Weights, is_in_a_layer
from legato.weights.codecs import build_codecs, wanted_codecs
from legato.weights.packed import Packed, block_view
from legato.weights.parts import PartWriter, Source

_log = logging.getLogger("legato")


class TiledWeights(Weights):
    """Each matrix has an allocation of its own, which moves only if an update changes its codec."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        super().__init__(checkpoint, layout, device)
        self.codecs = build_codecs(checkpoint)
        self.wanted = wanted_codecs(checkpoint, layout)
        self.packed: dict[str, Packed] = {}
        self._load()
        self.packed = {name: self.packed[name] for name in layout.matrices}
        wide = (matrix for name, matrix in layout.matrices.items() if self.wanted[name].bits > 8)
        if parts := [m.parts[0] for m in wide if not checkpoint.schemes.keys().isdisjoint(m.parts)]:
            _log.warning(
                f"{len(parts)} fused matrices are not quantised in one way throughout, such as that of "
                f"{parts[0]}, so they are held dequantised"
            )

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes + sum(packed.data.nbytes for packed in self.packed.values())

    def matrix(self, name: str) -> Tensor:
        return self.packed[name].unpack()

    def _write(self, source: Source, names: Collection[str], advance: Callable[[int], None]) -> None:
        super()._write(source, names, advance)
        if plain := sum(packed.codec is not self.wanted[name] for name, packed in self.packed.items()):
            _log.warning(f"{plain} of {len(self.packed)} matrices pack badly, and stay in bf16")

    def _allocate(self, names: Iterable[str]) -> None:
        """Made among the temporaries, they would fragment the allocator's memory."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        for name in names:
            self.packed[name] = Packed(self.layout.matrices[name], self.wanted[name], self._device)

    def _write_matrix(self, name: str, matrix: Matrix, parts: Sequence[str], source: Source) -> None:
        if name not in self.packed:
            self._allocate(filter(is_in_a_layer, self.layout.matrices) if is_in_a_layer(name) else [name])
        packed, codec = self.packed[name], self.wanted[name]
        planes = packed.read(keep=len(parts) < len(matrix.parts))
        for part in parts:
            writers = [PartWriter(block_view(plane, matrix), matrix, part, self._shapes) for plane in planes]
            for runs in codec.slices(source, part, self._device):
                for writer, rows in zip(writers, runs, strict=True):
                    writer.append(rows)
        codec.write(packed, *planes)
