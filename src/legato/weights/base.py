"""A model's weights, however its matrices are stored: loading them, replacing them, and reading them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.parts import Source, place_vectors
from legato.weights.update import UpdateSource


class Weights:
    """Names and shapes are those of the WeightLayout: fused, and padded with zeros.

    `vectors` holds every norm weight and bias: flat bf16, at the layout's offsets.
    """

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        self.layout = layout
        self.vectors = torch.zeros(layout.vector_elements, dtype=torch.bfloat16, device=device)
        self._device = self.vectors.device
        self._checkpoint = checkpoint
        self._updated: set[str] = set()
        self._shapes = checkpoint.graph.shapes
        self._vector_places = place_vectors(self.vectors, layout, self._shapes)
        self._named_vectors = {
            name: self.vectors.narrow(0, vector.offset, vector.length)
            for name, vector in layout.vectors.items()
        }

    def matrix(self, name: str) -> Tensor:
        """Row-major bf16 [experts * rows, columns]."""
        raise NotImplementedError

    def vector(self, name: str) -> Tensor:
        return self._named_vectors[name]

    def gain(self, name: str) -> Tensor:
        """What an RMS norm with this weight multiplies by. Do not keep it, as an update would miss it."""
        weight, offset = self._named_vectors[name], self.layout.graph.spec.norm_offset
        return weight.float() + offset if offset else weight

    def update(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite some or all weights with a `checked_update`, rounded or quantised as at load.

        Nothing may be reading the weights meanwhile, and the writes are complete on return.
        """
        with torch.inference_mode():  # the weights may have been made in this mode
            source = UpdateSource(values, self._checkpoint)
            self._updated |= source.names
            self._write(source, source.names, lambda nbytes: None)

    def reload(self) -> None:
        """Read again those that are still the checkpoint's. The others are left as they are."""
        with torch.inference_mode():
            self._write(self._checkpoint, self._shapes.keys() - self._updated, lambda nbytes: None)

    def _load(self) -> None:
        shard = self._checkpoint.shard
        with _progress_bar(quiet=bool(shard and shard.rank)) as progress:
            bar = progress.add_task("Loading weights", total=self._bf16_bytes(self._shapes))
            self._write(self._checkpoint, self._shapes, lambda nbytes: progress.advance(bar, nbytes))
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # the allocator would keep the temporaries' memory

    def _write(self, source: Source, names: Collection[str], advance: Callable[[int], None]) -> None:
        for name, place in self._vector_places:
            if name in names:
                place.copy_(torch.cat(list(source.slices(name, self._device))).flatten())
        for name, matrix in sorted(self.layout.matrices.items(), key=lambda each: is_in_a_layer(each[0])):
            if parts := [part for part in matrix.parts if part in names]:
                self._write_matrix(name, matrix, parts, source)
                advance(self._bf16_bytes(parts))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the kernel will read them on a stream of its own

    def _write_matrix(self, name: str, matrix: Matrix, parts: Sequence[str], source: Source) -> None:
        """Take these parts from `source`, and keep the others."""
        raise NotImplementedError

    def _bf16_bytes(self, names: Collection[str]) -> int:
        return sum(2 * math.prod(self._shapes[name]) for name in names)


def is_in_a_layer(matrix: str) -> bool:
    """The others, such as the head, are far larger, so they are loaded while there is room."""
    return matrix.startswith("layers.")


def _progress_bar(quiet: bool) -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=quiet or not console.is_terminal,
    )
