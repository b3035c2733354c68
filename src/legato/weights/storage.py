"""The memory of a model's weights, and the place in it of each of the checkpoint's tensors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.spec import ModelSpec
from legato.plan.abi import FRAGMENT_COLUMNS
from legato.plan.layout import Matrix, WeightLayout

# Shows a matrix within the flat storage as [expert][row block][row][fragment][column], without copying.
BlockView = Callable[[Tensor, Matrix], Tensor]


class _Place(NamedTuple):
    blocks: Tensor  # a BlockView of only the rows that the tensor may fill: all, or every other one
    expert: int
    first_row: int


class Storage:
    """`matrices` and `vectors` are flat bf16, at the layout's offsets. They start as zeros and never move."""

    def __init__(self, spec: ModelSpec, layout: WeightLayout, device: torch.device, view: BlockView) -> None:
        self.shapes = spec.tensor_shapes()
        elements = layout.nbytes // 2 - layout.vector_elements
        self.matrices = torch.zeros(elements, dtype=torch.bfloat16, device=device)
        self.vectors = self.matrices.new_zeros(layout.vector_elements)
        self.named_vectors = {
            name: self.vectors.narrow(0, vector.offset, vector.length)
            for name, vector in layout.vectors.items()
        }
        self._places: dict[str, _Place] = {}
        for matrix in layout.matrices.values():
            self._place_matrix(matrix, view(self.matrices, matrix))
        self._vector_places: dict[str, Tensor] = {}
        for name, vector in layout.vectors.items():
            lengths = [self.shapes[part][0] for part in vector.parts]
            used = self.named_vectors[name][: sum(lengths)]
            views = (
                used.view(-1, len(lengths)).unbind(1) if vector.interleaved else torch.split(used, lengths)
            )
            self._vector_places |= zip(vector.parts, views, strict=True)

    def write(self, name: str, slices: Iterable[Tensor]) -> None:
        """Set one of `ModelSpec.tensor_shapes()` from its runs of rows, which are on this device."""
        if name in self._vector_places:
            self._vector_places[name].copy_(torch.cat(list(slices)))
            return
        blocks, expert, start = self._places[name]
        for rows in slices:
            _write_rows(blocks[expert], start, rows)
            start += len(rows)

    def _place_matrix(self, matrix: Matrix, blocks: Tensor) -> None:
        count = len(matrix.parts) // matrix.experts
        first_row = 0
        for index in range(count):
            parts = matrix.parts[index::count]  # the same one of each expert
            lane = blocks[:, :, index::count] if matrix.interleaved else blocks
            self._places |= {part: _Place(lane, expert, first_row) for expert, part in enumerate(parts)}
            first_row += 0 if matrix.interleaved else self.shapes[parts[0]][0]


def _write_rows(blocks: Tensor, start: int, rows: Tensor) -> None:
    """One strided copy for all whole blocks, and one for a ragged block at either end."""
    _, height, fragments, _ = blocks.shape
    count, columns = rows.shape
    if padding := fragments * FRAGMENT_COLUMNS - columns:
        rows = F.pad(rows, (0, padding))
    done = 0
    while done < count:
        block, row = divmod(start + done, height)
        if whole := 0 if row else (count - done) // height:
            target, length = blocks[block : block + whole], whole * height
        else:
            length = min(height - row, count - done)
            target = blocks[block, row : row + length]
        target.copy_(rows[done : done + length].reshape(target.shape))
        done += length
