"""Streams a checkpoint's tensors, a slice at a time, to the places that a WeightLayout gives them."""

import math

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import FRAGMENT_BYTES
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.storage import BlockView, Storage

FRAGMENT_ELEMENTS = FRAGMENT_BYTES // 2


def elements(storage: Tensor, matrix: Matrix) -> Tensor:
    """The part of the flat storage that holds `matrix`."""
    return storage.narrow(0, matrix.offset * FRAGMENT_ELEMENTS, matrix.fragments * FRAGMENT_ELEMENTS)


def load(checkpoint: Checkpoint, layout: WeightLayout, device: torch.device, view: BlockView) -> Storage:
    """Every tensor, with each matrix arranged as `view` reads it."""
    storage = Storage(checkpoint.spec, layout, device, view)
    with _progress_bar() as progress:
        bar = progress.add_task("Loading weights", total=2 * sum(map(math.prod, storage.shapes.values())))
        for name, shape in storage.shapes.items():
            storage.write(name, checkpoint.slices(name, device))
            progress.advance(bar, 2 * math.prod(shape))
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the kernel will read them on a stream of its own
        torch.cuda.empty_cache()  # the allocator would keep the temporaries' memory
    return storage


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
