"""Moves a checkpoint's tensors, one at a time, to the places that a WeightLayout gives them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_BYTES
from legato.plan.layout import Matrix, WeightLayout

FRAGMENT_ELEMENTS = FRAGMENT_BYTES // 2

_WHOLE_TENSOR_BYTES = 3 << 29  # a larger tensor waits in host memory, and crosses slice by slice
_SLICE_BYTES = 64 << 20

# Shows a matrix within the flat storage as [row block][row][fragment][column], without copying.
BlockView = Callable[[Tensor, Matrix], Tensor]


def elements(storage: Tensor, matrix: Matrix) -> Tensor:
    """The part of the flat storage that holds `matrix`."""
    return storage.narrow(0, matrix.offset * FRAGMENT_ELEMENTS, matrix.fragments * FRAGMENT_ELEMENTS)


def load_matrices(
    checkpoint: Checkpoint, layout: WeightLayout, device: torch.device, view: BlockView
) -> Tensor:
    """One flat tensor of every matrix, each arranged as `view` reads it."""
    storage = torch.zeros(layout.fragments * FRAGMENT_ELEMENTS, dtype=torch.bfloat16, device=device)
    matrices = dict.fromkeys(layout.matrices.values())  # a tied head is listed twice
    shapes = checkpoint.spec.tensor_shapes()
    sizes = {part: 2 * math.prod(shapes[part]) for matrix in matrices for part in matrix.parts}
    with _progress_bar() as progress:
        bar = progress.add_task("Loading weights", total=sum(sizes.values()))
        for matrix in matrices:
            places = _places([shapes[part][0] for part in matrix.parts], matrix.interleaved, device)
            for part, rows in zip(matrix.parts, places, strict=True):
                # Dummy weights are always drawn on the device: the host would draw other values.
                whole = sizes[part] <= _WHOLE_TENSOR_BYTES or checkpoint.dummy
                via = device if whole else torch.device("cpu")
                _copy_rows(checkpoint.tensor(part, via), view(storage, matrix), rows)
                progress.advance(bar, sizes[part])
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the allocator would keep the temporaries' memory
    return storage


def load_vectors(
    checkpoint: Checkpoint, layout: WeightLayout, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """One flat tensor of every gain and bias, and a view of each by name."""
    storage = torch.zeros(layout.vector_elements, dtype=torch.bfloat16, device=device)
    views = {}
    for name, vector in layout.vectors.items():
        views[name] = storage.narrow(0, vector.offset, vector.length)
        parts = [checkpoint.tensor(part, device) for part in vector.parts]
        joined = torch.stack(parts, dim=1).flatten() if vector.interleaved else torch.cat(parts)
        views[name][: len(joined)] = joined
    return storage, views


def _places(lengths: list[int], interleaved: bool, device: torch.device) -> tuple[Tensor, ...]:
    """For each part, the rows of the fused matrix that it fills."""
    rows = torch.arange(sum(lengths), device=device)
    return rows.view(-1, len(lengths)).unbind(1) if interleaved else torch.split(rows, lengths)


def _copy_rows(source: Tensor, blocks: Tensor, rows: Tensor) -> None:
    fragments = blocks.shape[2:]
    padding = fragments.numel() - source.shape[1]
    step = max(1, _SLICE_BYTES // (2 * fragments.numel()))
    for values, places in zip(torch.split(source, step), torch.split(rows, step), strict=True):
        padded = F.pad(values.to(blocks.device), (0, padding))
        blocks[places // BLOCK_ROWS, places % BLOCK_ROWS] = padded.reshape(-1, *fragments)


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
