"""Which of a model's matrices are FP8, and how to make them so as they load."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from operator import itemgetter

import torch
from torch import Tensor

from legato.checkpoint.fp8 import BLOCK, Fp8Tensor, Scaling, quantize
from legato.checkpoint.slicing import keep_rows
from legato.model.build import build_graph
from legato.model.graph import Epilogue, Linear
from legato.model.spec import ModelSpec


@dataclass(frozen=True)
class Fp8Weights:
    scaling: Scaling
    names: frozenset[str]  # among the graph's parameters
    slices: Callable[[str, torch.device, range | None], Iterator[Fp8Tensor]]  # None is all the rows


def quantizable(spec: ModelSpec) -> frozenset[str]:
    """The matrices that every step reads, but for the routers, where rounding would change a choice."""
    nodes = (node for node in build_graph(spec).of(Linear) if node.epilogue is not Epilogue.FLOAT32)
    return frozenset(part.name for node in nodes for part in node.weights["matrix"].parts)


def quantizing(
    read: Callable[[str, torch.device, range | None], Iterator[Tensor]],
    names: frozenset[str],
    scaling: Scaling,
) -> Fp8Weights:
    """Those of the bf16 matrices that `read` gives, quantised a run of rows at a time."""

    def slices(name: str, device: torch.device, rows: range | None) -> Iterator[Fp8Tensor]:
        if scaling is Scaling.ROWS:
            return (quantize(run, scaling) for run in read(name, device, rows))
        # A block's scale depends on all its rows, wanted or not.
        halves = tee(quantize(run, scaling) for run in _in_whole_blocks(read(name, device, None)))
        codes, scales = (keep_rows(map(itemgetter(i), half), rows) for i, half in enumerate(halves))
        return map(Fp8Tensor, codes, scales)

    return Fp8Weights(scaling, names, slices)


def _in_whole_blocks(runs: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same rows, cut so that no block lies in two runs."""
    left: list[Tensor] = []
    for run in runs:
        rows = torch.cat([*left, run]) if left else run
        whole = len(rows) // BLOCK * BLOCK
        if whole:
            yield rows[:whole]
        left = [rows[whole:]] if whole < len(rows) else []
    yield from left
