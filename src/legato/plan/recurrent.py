"""The bytes of a recurrent state, which every backend lays out alike. So has kernels/common/recurrent.cuh.

A matrix cannot be rewound, yet a pass does not know which of its rows will be kept. So the stored matrix
lags behind: a pass only logs each row's decay, key and update, and the next applies those that were kept.
A sequence can therefore go on from the stored `position`, or from any later one that has been logged.
"""

import math
from typing import Literal, NamedTuple

from legato.model.graph import Graph, RecurrentState
from legato.model.spec import DeltaNetSpec
from legato.plan.abi import BLOCK_ROWS, MAX_DEPTH, NONE
from legato.plan.layout import round_up

LOG_POSITIONS = MAX_DEPTH  # a pass logs all of a sequence's rows

_ALIGNMENT = 128
_ELEMENT_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2}


class Field(NamedTuple):
    offset: int  # in bytes
    nbytes: int
    dtype: Literal["float32", "int32", "bfloat16"]
    shape: tuple[int, ...]


def head_fields(state: RecurrentState) -> dict[str, Field]:
    fields, offset = dict[str, Field](), 0
    for name, dtype, entry, log in state.fields:
        shape = entry if log is None else (LOG_POSITIONS + log, *entry)
        fields[name] = Field(offset, math.prod(shape) * _ELEMENT_BYTES[dtype], dtype, shape)
        offset += round_up(fields[name].nbytes, 16)
    return fields


def head_bytes(state: RecurrentState) -> int:
    return round_up(max(field.offset + field.nbytes for field in head_fields(state).values()), _ALIGNMENT)


def slot_bytes(graph: Graph) -> int:
    """All that one sequence, or one snapshot, keeps: each state's heads, one after another."""
    return sum(state.heads * head_bytes(state) for state in graph.recurrent_states)


def delta_constants(op: DeltaNetSpec, graph: Graph) -> dict[str, int]:
    """What kernels/common/recurrent.cuh needs of a build."""
    return {
        "BLOCK_ROWS": BLOCK_ROWS,
        "NONE": NONE,
        "DELTA_HEADS": op.value_heads,
        "DELTA_KEY_HEADS": op.key_heads,
        "DELTA_DIM": op.key_dim,
        "LOG_POSITIONS": LOG_POSITIONS,
        "RECURRENT_STATES": len(graph.recurrent_states),
        "RECURRENT_HEAD_BYTES": head_bytes(graph.recurrent_states[0]),
    }
