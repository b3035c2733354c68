"""Where each tensor lies once it is fused, padded and packed. It depends on the model alone."""

import math
from dataclasses import dataclass
from typing import assert_never

from legato.model.graph import Epilogue, Graph, Linear, Weight
from legato.model.spec import ExpertsSpec
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS, NONE, TILE_COLUMNS

_RESIDUAL_NORMS = ("norm", "branch_norm", "other_branch_norm")  # the roles of those as wide as the stream


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded(length: int) -> int:
    """The length of an activation in its mailbox: whole fragments, the tail being zeros."""
    return round_up(length, FRAGMENT_COLUMNS)


def expert_pitch(experts: ExpertsSpec) -> int:
    """The values from one routed expert's activation to the next in their mailbox: whole tiles."""
    return round_up(experts.width, TILE_COLUMNS)


@dataclass(frozen=True)
class Matrix:
    """Checkpoint tensors joined by rows and padded with zeros at the end of both axes."""

    parts: tuple[str, ...]
    interleaved: bool  # the parts' rows alternate, instead of following one another
    rows: int
    columns: int
    index: int  # among `WeightLayout.matrices`
    experts: int = 1  # so many such matrices follow one another; `parts` lists each one's in turn

    @property
    def blocks(self) -> int:
        """Of one expert, like `rows`."""
        return self.rows // BLOCK_ROWS

    @property
    def elements(self) -> int:
        return self.experts * self.rows * self.columns


@dataclass(frozen=True)
class Vector:
    """Any other tensors, flat in bf16. Biases are joined and padded like the rows of their Matrix."""

    parts: tuple[str, ...]
    interleaved: bool
    length: int
    offset: int  # in bf16 elements
    experts: int = 1  # they have equal parts of `length`


class WeightLayout:
    """A place for each of the graph's weights, under its name."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, Vector] = {}
        self.vector_elements = 0
        for node in graph.all_nodes.values():
            for role, weight in node.weights.items():
                if weight.name not in self.matrices and weight.name not in self.vectors:
                    starts = node.epilogue is Epilogue.START and isinstance(node.op, Linear)
                    self._place(weight, role, Epilogue.RESIDUAL if starts else node.epilogue)  # as many rows

    @property
    def nbytes(self) -> int:
        """In bf16."""
        return 2 * (sum(matrix.elements for matrix in self.matrices.values()) + self.vector_elements)

    def offset(self, vector: Weight | None) -> int:
        return self.vectors[vector.name].offset if vector else NONE

    def _place(self, weight: Weight, role: str, epilogue: Epilogue) -> None:
        names = tuple(part.name for part in weight.parts)
        if role == "matrix":
            rows = sum(part.shape[0] for part in weight.parts[: len(names) // weight.experts])
            sizes = _padded_rows(rows, epilogue), padded(weight.parts[0].shape[1]), len(self.matrices)
            self.matrices[weight.name] = Matrix(names, weight.interleaved, *sizes, weight.experts)
            return
        length = sum(math.prod(part.shape) for part in weight.parts)
        if role == "bias":
            length = weight.experts * _padded_rows(length // weight.experts, epilogue)
        elif role in _RESIDUAL_NORMS or role.startswith("norm_"):  # or one of a `Join`
            length = padded(length)
        self.vectors[weight.name] = Vector(
            names, weight.interleaved, length, self.vector_elements, weight.experts
        )
        self.vector_elements += padded(length)


def _padded_rows(rows: int, epilogue: Epilogue) -> int:
    """Outputs that feed another matrix must fill its padded columns."""
    match epilogue:
        case Epilogue.GATED | Epilogue.EXPERT_GATED:
            return 2 * padded(rows // 2)
        case Epilogue.RESIDUAL | Epilogue.EXPERT_RESIDUAL | Epilogue.INPUT_GATED:
            return padded(rows)
        case Epilogue.STORE | Epilogue.FLOAT32 | Epilogue.LOGITS | Epilogue.START:
            return round_up(rows, BLOCK_ROWS)
    assert_never(epilogue)
