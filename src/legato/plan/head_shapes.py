"""What the kernels are compiled for, of an attention node. Nodes that agree on it share their code."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from legato.model.graph import Graph, KvState, Node, StoreKv
from legato.model.spec import AttentionSpec, RopeSpec
from legato.plan.abi import MAX_SLICE_DIM, MAX_SPLITS, SPAN_POSITIONS, is_wide

MMA_ROWS = 16
_UNITS = 128  # not the worker count, which must never change the order of a sum


class HeadShape(NamedTuple):
    """In capitals, each field is a constant of the kernels. See `AttentionSpec` for most of them.

    A node's window, RoPE table, weights and KV are operands, and so is whether it has a QK norm.
    """

    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float  # gives log2 units
    qk_norm_whole: bool
    clip: float  # 0 clips nothing
    gated: bool
    value_norm: bool
    keys_as_values: bool
    sinks: bool
    query_scaling: float
    query_scaling_period: int  # 0 scales nothing
    rope_distance: int  # dimension i rotates with dimension i + this
    rope_pairs: int  # so many of those do, and the table has only them
    skips_rope: bool = False  # some node of this shape has no RoPE
    shares_kv: bool = False  # some node of this shape reads another's KV
    fp8_kv: bool = False
    ahead: bool = False  # it has only queries, and all its KV is cached: its own position's too

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def splits(self) -> int:
        """The ways that decode divides the positions of one KV head."""
        return max(1, min(MAX_SPLITS, _UNITS // self.kv_heads))

    @property
    def span(self) -> int:
        """Splits take so many positions in turn. Wide heads take fewer, since one SM has to read them all."""
        return SPAN_POSITIONS * MAX_SLICE_DIM // max(self.head_dim, MAX_SLICE_DIM)

    def query_tile_rows(self, most: int) -> int:
        """The rows of a sequence whose queries fit one mma."""
        return 1 if self.ahead else max(1, min(most, MMA_ROWS // self.group))

    def constants(self) -> dict[str, bool | int | float]:
        return {name.upper(): value for name, value in self._asdict().items()} | {"QUERY_GROUP": self.group}


def row_stride(splits: int, width: int) -> int:
    return max(1, splits // width)


def row_shift(row: int, splits: int, width: int) -> int:
    """Split s of a row is attended in slot (s + row_shift) % splits, which spreads short rows.

    Rows that are attended as a query tile all take the slot of its first. A wide build starts each lap of
    the slots one later, or those first rows would all fall in the same few.
    """
    return row * row_stride(splits, width) + is_wide(width) * (row // splits)


@lru_cache(maxsize=16)
def shapes_by_node(graph: Graph) -> dict[str, HeadShape]:
    stores = (replace(node, op=node.op.attention) for node in graph.all_of(StoreKv))  # type: ignore[arg-type]
    nodes: list[Node[Any]] = [*graph.all_of(AttentionSpec), *stores]
    ropes = {node.op.head_dim: node.op.rope for node in nodes if node.op.rope.pairs}
    # A node with no RoPE uses the code of those that have it.
    own = {node: _shape(node.op, ropes.get(node.op.head_dim, node.op.rope)) for node in nodes}
    skipping = {shape for node, shape in own.items() if not node.op.rope.pairs}
    sharing = {shape for node, shape in own.items() if node.op.kv_source is not None and not shape.ahead}
    return {
        node.name: shape._replace(
            skips_rope=shape in skipping,
            shares_kv=shape in sharing,
            fp8_kv=isinstance(node.state, KvState) and node.state.fp8,
        )
        for node, shape in own.items()
    }


@lru_cache(maxsize=16)
def head_shapes(graph: Graph) -> tuple[HeadShape, ...]:
    """Each once. The head alone has no attention, and gets one with which its unused code compiles."""
    shapes = tuple(dict.fromkeys(shapes_by_node(graph).values()))
    return shapes or (_shape(AttentionSpec(1, 1, 64, 1.0, RopeSpec(())), RopeSpec(())),)


def _shape(op: AttentionSpec, usual_rope: RopeSpec) -> HeadShape:
    rope, scaling = op.rope if op.rope.pairs else usual_rope, op.query_scaling
    return HeadShape(
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_dim=op.head_dim,
        score_scale=op.scale * math.log2(math.e),
        qk_norm_whole=op.whole_normed_width > 0,
        clip=float(op.clip or 0),
        gated=op.gated,
        value_norm=op.value_norm,
        keys_as_values=op.keys_as_values,
        sinks=op.sinks,
        query_scaling=float(scaling.beta if scaling else 0),
        query_scaling_period=scaling.period if scaling else 0,
        rope_distance=len(rope.inv_freq),
        rope_pairs=rope.pairs,
        ahead=op.ahead,
    )
