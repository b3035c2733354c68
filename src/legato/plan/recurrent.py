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
    """Position p has entry `p % length` of the log and of the history."""
    key_dim, value_dim, conv_inputs = state.key_dim, state.value_dim, state.conv_inputs
    fields, offset = dict[str, Field](), 0
    for name, field in {
        "matrix": Field(0, 0, "float32", (value_dim, key_dim)),
        "updates": Field(0, 0, "float32", (LOG_POSITIONS, value_dim)),
        "keys": Field(0, 0, "bfloat16", (LOG_POSITIONS, key_dim)),
        "history": Field(0, 0, "bfloat16", (LOG_POSITIONS + conv_inputs, 2 * key_dim + value_dim)),
        "decays": Field(0, 0, "float32", (LOG_POSITIONS,)),
        "position": Field(0, 0, "int32", (1,)),
    }.items():
        nbytes = math.prod(field.shape) * _ELEMENT_BYTES[field.dtype]
        fields[name] = field._replace(offset=offset, nbytes=nbytes)
        offset += round_up(nbytes, 16)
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
