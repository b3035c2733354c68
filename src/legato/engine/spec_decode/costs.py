"""What a pass takes, in microseconds: a model of how that follows the work, scaled by the card's own times.

The constants are an H100's. They count only until a kind of pass has been timed, and for how it then varies.
"""

import math
from collections import Counter
from collections.abc import Hashable
from functools import partial

from legato.engine.decoder import Passes
from legato.engine.memory import Footprint
from legato.engine.sequence import Sequence
from legato.engine.spec_decode.stopwatch import Stopwatch
from legato.model.build import build_graph
from legato.model.cost import (
    BF16_BYTES,
    kv_position_bytes,
    state_bytes_read,
    step_weight_bytes,
    weights_read,
)
from legato.model.graph import Nodes, TopK
from legato.plan.abi import BLOCK_ROWS, WIDE_GROUP_BLOCKS, WIDTHS, is_wide

READ_BYTES_A_MICROSECOND = 3.15e6
LAYER_MICROSECONDS = {1: 2.5, 8: 8.5, 16: 12.0}  # beyond its reads, by the width of the build
WIDE_LAYER_MICROSECONDS = 24.0  # an estimate, which no card has timed
L2_BYTES_A_MICROSECOND = 6.6e6  # a wide build reads each row's input again for each group of outputs
SPECULATIVE_LAYER_MICROSECONDS = 0.5  # what a speculative build adds to a plain one as wide
ROUTED_LAYER_MICROSECONDS = 7.0  # what a layer adds by waiting for its router
DRAFT_KV_SHARE = 0.2  # how much of its sequence's KV a draft reads again
DRAFT_EXPERT_SHARE = 1.0  # a draft's worth in rows that choose their experts independently

LAUNCH_MICROSECONDS = 150.0
LOOKUP_TOKEN_MICROSECONDS = 0.03  # a launch with a Lookup is handed its sequences' whole text
PREFILL_LAYER_MICROSECONDS = 180.0  # however few the tokens
PREFILL_WEIGHTS_A_MICROSECOND = 2.8e8  # for each token


class Costs:
    """`positions` is always the length of all sequences together. Without a stopwatch, the model decides."""

    def __init__(self, model: Footprint, stopwatch: Stopwatch | None = None) -> None:
        self.stopwatch = stopwatch
        spec, graph = model.spec, build_graph(model.spec)
        self._element_bytes = sizes = model.element_bytes
        self._token_weights = step_weight_bytes(graph) / BF16_BYTES
        self._shared_bytes = step_weight_bytes(graph, 0, sizes)
        every_expert = step_weight_bytes(graph, spec.experts.held if spec.experts else 0, sizes)
        self._expert_bytes = every_expert - self._shared_bytes
        self._chosen_share = spec.experts.top_k / spec.experts.count if spec.experts else 0.0
        self._layers = len(spec.layers)
        self._routed_layers = len(graph.of(TopK))
        self._position_bytes: Counter[float] = Counter()  # by the most positions that a layer reads
        for state in graph.kv_states:
            self._position_bytes[state.window or math.inf] += kv_position_bytes(state)
        self._sequence_bytes = sum(state_bytes_read(state, 0) for state in graph.recurrent_states)
        self._context_bytes = self._bytes_of(graph.context)
        self._most_drafts = spec.draft.drafts if spec.draft else 0
        self._draft_passes = [  # the bytes and the layers of each
            (self._bytes_of(nodes), sum(node.state is not None for node in nodes.values()))
            for nodes in graph.passes
        ]

    def step(self, seqs: int, positions: int) -> float:
        return self.check(seqs, positions, 0, 0)

    def check(self, seqs: int, positions: int, depth: int, drafts: float, trained: bool = False) -> float:
        """A pass with rows for `depth` drafts of each sequence, each of which has `drafts`.

        If they are `trained`, it is a whole round, with the passes of the model's trained draft.
        """
        return self.factor(_build(seqs, depth, trained)) * self.expected(
            seqs, positions, depth, drafts, trained
        )

    def factor(self, kind: Hashable) -> float:
        return self.stopwatch.factor(kind) if self.stopwatch else 1.0

    def timed(self, passes: Passes, batch: list[Sequence], depth: int, trained: bool = False) -> Passes:
        """The passes of one launch, from which it learns. Under a grammar they may wait for the host."""
        if not self.stopwatch or any(seq.constraint for seq in batch):
            return passes
        expected = partial(
            self.expected, len(batch), sum(seq.computed for seq in batch), depth, trained=trained
        )
        return self.stopwatch.time(_build(len(batch), depth, trained), passes, expected)

    def expected(
        self, seqs: int, positions: int, depth: int = 0, drafts: float = 0, trained: bool = False
    ) -> float:
        """A step or a check, by the model alone."""
        rows = seqs * (1 + drafts * DRAFT_EXPERT_SHARE)
        kv_bytes = self._kv_read(seqs, positions) * (1 + drafts * DRAFT_KV_SHARE)
        plain = self._pass(rows, build_width(seqs * (1 + depth)), kv_bytes + seqs * self._sequence_bytes)
        drafting = self._drafting(seqs, depth) if trained else 0
        return plain + drafting + bool(depth) * self._layers * SPECULATIVE_LAYER_MICROSECONDS

    def prefill(self, tokens: int) -> float:
        work = tokens * self._token_weights / PREFILL_WEIGHTS_A_MICROSECOND
        return self._layers * PREFILL_LAYER_MICROSECONDS + work

    @staticmethod
    def launch(lookup_positions: int = 0) -> float:
        return LAUNCH_MICROSECONDS + lookup_positions * LOOKUP_TOKEN_MICROSECONDS

    def _drafting(self, seqs: int, depth: int) -> float:
        """A block has one pass for all drafts, and any others are one for each."""
        passes = self._draft_passes[: max(1, depth + len(self._draft_passes) - self._most_drafts)]
        layer = _layer_time(build_width(seqs * (1 + depth)))
        return sum(read / READ_BYTES_A_MICROSECOND + (1 + layers) * layer for read, layers in passes)

    def _bytes_of(self, nodes: Nodes) -> float:
        read = (pair for node in nodes.values() for pair in weights_read(node).items())
        return sum(count * self._element_bytes.get(name, BF16_BYTES) for name, count in read)

    def _pass(self, rows: float, width: int, kv_bytes: float) -> float:
        read = self._weight_bytes(rows) + kv_bytes + self._context_bytes
        inputs = is_wide(width) * rows * self._token_weights * BF16_BYTES / (WIDE_GROUP_BLOCKS * BLOCK_ROWS)
        waits = self._layers * _layer_time(width) + self._routed_layers * ROUTED_LAYER_MICROSECONDS
        return max(read / READ_BYTES_A_MICROSECOND, (read + inputs) / L2_BYTES_A_MICROSECOND) + waits

    def _kv_read(self, seqs: int, positions: int) -> float:
        return sum(min(positions, seqs * most) * each for most, each in self._position_bytes.items())

    def _weight_bytes(self, rows: float) -> float:
        return self._shared_bytes + self._expert_bytes * (1 - math.pow(1 - self._chosen_share, rows))


def _layer_time(width: int) -> float:
    return WIDE_LAYER_MICROSECONDS if is_wide(width) else LAYER_MICROSECONDS[width]


def _build(seqs: int, depth: int, trained: bool) -> Hashable:
    return build_width(seqs * (1 + depth)), depth > 0, trained


def build_width(rows: int) -> int:
    return next(width for width in WIDTHS if width >= rows)
