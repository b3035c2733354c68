"""The one walk over the graph, here with torch ops."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import legato.executor.layers  # noqa: F401 (they register themselves)
from legato.distributed.group import Group
from legato.executor.arithmetic import rms_norm
from legato.executor.chunk import Chunk, Row, Segment
from legato.executor.kv_cache import KvStore
from legato.executor.layer import Layer, Ops
from legato.executor.recurrent import RecurrentStore
from legato.model.graph import Embed, Epilogue, Join, Node, Nodes, Weight
from legato.plan.layout import padded
from legato.weights.base import Weights

# Hears a node, the label of what it has just done, and its output: with ranks, before the sum and after.
Observer = Callable[[Node[Any], str, Any], None]
# Hears an expert layer's index, the position of a segment's first token, and each token's experts.
RouteObserver = Callable[[int, int, Tensor], None]


class Interrupted(Exception):  # noqa: N818 (it is no error)
    """`should_stop` has ended a chunk half way."""


@dataclass
class Walk:
    """What the nodes so far have left of a chunk. A draft's sections go on from the model's."""

    values: dict[str, Any] = field(default_factory=dict)  # that a later node reads
    residual: Tensor = field(init=False)
    scale: float = 1.0  # of what is added to it
    update: Tensor | None = None  # its addition waits for the next norm
    norm: Weight | None = None
    normed: Tensor | None = None  # by that weight

    def only(self, rows: Tensor) -> "Walk":
        """With just those rows of each activation."""

        def take(value: Tensor | None) -> Tensor | None:
            return None if value is None else value.index_select(0, rows)

        values = {name: take(value) for name, value in self.values.items()}
        walk = Walk(values, self.scale, take(self.update))
        walk.residual = self.residual.index_select(0, rows)
        return walk


class Executor:
    """As in the decode kernel, the residual is float32 and what a node reads is bf16."""

    ops: ClassVar[Ops] = "torch"
    chunk_positions = 1024  # bounds the activations' memory

    def __init__(
        self, weights: Weights, kv: KvStore, ropes: Sequence[Tensor], group: Group | None = None
    ) -> None:
        self.weights, self.kv, self.ropes, self.group = weights, kv, ropes, group or Group()
        self.graph = weights.layout.graph
        self.device = weights.vectors.device
        self.max_positions = len(ropes[0])
        self.recurrent = RecurrentStore(self.graph, self.device)
        self.observer: Observer | None = None
        self.route_observer: RouteObserver | None = None
        self.should_stop: Callable[[], bool] | None = None  # asked before each node
        nodes = [*self.graph.nodes.values()]
        self._layers = self._layers_of(self.graph.nodes)
        self._context = self._layers_of(self.graph.context)
        self._passes: list[list[Layer[Any, Any]]] = []  # only a backend that drafts here needs them
        joined = {name for node in self.graph.all_of(Join) for name in node.inputs}
        self._tapped = {name for name in joined if self.graph.all_nodes[name].writes_residual}
        # A context that reads next tokens may have to be written again, from these rows of the last chunk.
        reads_next = any(isinstance(node.op, Embed) for node in self.graph.context.values())
        shape = self.chunk_positions, padded(self.graph.spec.hidden)
        kept = (name for name in self.graph.nodes if reads_next and name in self._tapped)
        self.taps = {name: weights.vectors.new_zeros(shape) for name in kept}
        self._last_with_state = max(index for index, node in enumerate(nodes) if node.writes_state)
        self._last_mixer = max(index for index, node in enumerate(nodes) if node.state is not None)

    def prefill(self, segments: Sequence[Segment]) -> Tensor:
        """Write the state of up to `chunk_positions` tokens. Gives the final residuals of their `outputs`."""
        chunk = self.stage(segments)
        if chunk.output_rows:
            return self.residuals(chunk)[chunk.output_rows]
        self.write_state(chunk)
        return self.weights.vectors.new_empty(0, padded(self.graph.spec.hidden))

    def step(self, row: Row, token: int, walk: Walk | None = None) -> Tensor:
        """Decode one token, and give its final residual. Any draft's context waits for `follow`."""
        chunk = self._unpadded(Segment(row, [token]))
        residual: Tensor = self._inputs_of(len(self._layers) - 1, chunk, walk or Walk())[0]
        return residual

    def follow(self, row: Row, next_token: int, walk: Walk) -> None:
        """Write the draft's context of that step."""
        if self._context:
            self._run(self._context, self._unpadded(Segment(row, [next_token])), walk)

    def draft_pass(self, index: int, segment: Segment, walk: Walk) -> Tensor:
        """The float32 logits of one of the graph's `passes`. `walk` has been through those before it."""
        self._passes = self._passes or [*map(self._layers_of, self.graph.passes)]
        self._run(self._passes[index], self._unpadded(segment), walk)
        head = self._passes[index][-1].node
        logits: Tensor = walk.values.pop(head.name)
        return logits[:, : self.graph.spec_of(head).vocab]

    def rewrite_context(
        self, segments: Sequence[Segment], taps: Mapping[str, Tensor], next_tokens: Tensor
    ) -> None:
        """Of positions whose `next_tokens` prefill did not know, from their rows of `self.taps`."""
        chunk = self.stage(segments)
        assert chunk.next_tokens is not None
        chunk.next_tokens[: chunk.count].copy_(next_tokens)
        padding = 0, 0, 0, len(chunk.tokens) - chunk.count
        self._write_context(chunk, Walk({name: F.pad(rows, padding) for name, rows in taps.items()}))

    def stage(self, segments: Sequence[Segment]) -> Chunk:
        """Move a chunk to the device."""
        token_ids = [token for segment in segments for token in segment.token_ids]
        padding = [0] * (len(token_ids) == 1)  # a single row would be taken for a decode step
        chunk = Chunk(torch.tensor(token_ids + padding).to(self.device), segments)
        if not self.taps:
            return chunk
        next_ids = [token for segment in segments for token in segment.next_token_ids]
        return replace(chunk, next_tokens=torch.tensor(next_ids + padding).to(self.device))

    def write_state(self, chunk: Chunk) -> None:
        """What follows the last node with state feeds only the head and any draft, and may be left out."""
        if self._context:
            Executor.residuals(self, chunk)
            return
        last = self._last_with_state
        self._layers[last].write_state(chunk, *self._inputs_of(last, chunk, Walk()))

    def residuals(self, chunk: Chunk) -> Tensor:
        """Write the chunk's state, and give each row's final residual, as bf16."""
        residuals: Tensor = self._inputs_of(len(self._layers) - 1, chunk, walk := Walk())[0]
        for name, kept in self.taps.items():
            kept[: len(residuals)] = walk.values[name]
        self._write_context(chunk, walk)
        return residuals

    def residuals_of(self, chunk: Chunk, rows: Tensor) -> Tensor:
        """Those of some rows: the others stop after the last mixer. It writes no draft's context."""
        self._run(self._layers[: self._last_mixer + 1], chunk, walk := Walk())
        self._run(self._layers[self._last_mixer + 1 : -1], Chunk(rows), walk := walk.only(rows))
        return self._peek(walk)

    def logits(self, residuals: Tensor) -> Tensor:
        """float32 [rows, vocab], from any final residuals."""
        head = self._layers[-1]
        logits = head(Chunk(residuals[:, 0]), self.norm(residuals, head.node.weights["norm"]))
        if self.observer:
            self.observer(head.node, head.node.label, logits)
        return self.group.join(logits)[:, : self.graph.spec.vocab]

    def norm(self, rows: Tensor, weight: Weight, eps: float | None = None) -> Tensor:
        """The RMS norm of rows as wide as the residual."""
        return self._add_and_norm(rows, None, self._unpadded_vector(weight), eps or self.graph.spec.norm_eps)

    def wait(self) -> None:
        """Return when the chunks so far are done, or nearly. Later work would otherwise queue behind them."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def capture_graphs(self) -> None:
        """Capture every CUDA graph that it lacks, and from then on none elsewhere. Here there are none."""

    def warm_up(self) -> None:
        """Do now whatever a chunk would otherwise do on first use, which here is nothing. Writes no state."""

    def forget_addresses(self) -> None:
        """A tensor has moved: a matrix, a pool, or after sleep any at all."""

    def _layers_of(self, nodes: Nodes) -> list[Layer[Any, Any]]:
        owner = weakref.proxy(self)  # a cycle would keep the weights until the next garbage collection
        return [Layer.type_of(node, self.ops)(node, owner) for node in nodes.values()]

    def _unpadded(self, segment: Segment) -> Chunk:
        return Chunk(torch.tensor(segment.token_ids, device=self.device), [segment])

    def _unpadded_vector(self, norm: Weight) -> Tensor:
        """Its length is the stream's, which for a draft may not be the model's."""
        return self.weights.vector(norm.name)[: norm.parts[0].shape[0]]

    def _write_context(self, chunk: Chunk, walk: Walk) -> None:
        following = chunk if chunk.next_tokens is None else replace(chunk, tokens=chunk.next_tokens)
        self._run(self._context, following, walk)

    def _inputs_of(self, last: int, chunk: Chunk, walk: Walk) -> list[Any]:
        """Run the nodes before that one."""
        self._run(self._layers[:last], chunk, walk)
        if last == len(self._layers) - 1:  # `logits` norms only the rows that it is given
            return [self._peek(walk)]
        return self._inputs(self._layers[last].node, walk)

    def _run(self, layers: Sequence[Layer[Any, Any]], chunk: Chunk, walk: Walk) -> None:
        for layer in layers:
            if self.should_stop and self.should_stop():
                raise Interrupted
            node = layer.node
            output, label = layer(chunk, *self._inputs(node, walk)), node.label
            if node.is_summed and self.group.size > 1:
                if self.observer:
                    self.observer(node, label, output)
                output, label = self.group.sum(output), node.sum_label
            if node.epilogue is Epilogue.START:
                spec = self.graph.spec_of(node)
                output = self._start_residual(output, spec.embedding_scale if type(node.op) is Embed else 1)
                walk.residual, walk.update, walk.norm, walk.scale = output, None, None, spec.residual_scale
            elif node.writes_residual:
                self._defer(walk, output, layer.vector("scalar"))
                output = self._peek(walk) if self.observer else None
            if node.name in self._tapped:
                output = self._peek(walk).clone()  # the stream goes on changing in place
            if self.observer:
                self.observer(node, label, output)
            walk.values[node.name] = output

    def _inputs(self, node: Node[Any], walk: Walk) -> list[Any]:
        values, graph = walk.values, self.graph
        inputs = [values[name] for name in node.inputs]
        for name in node.inputs:
            if graph.readers[name] is node:
                values.pop(name, None)  # a draft may name a tap twice
        if norm := node.weights.get("norm"):
            if norm is not walk.norm:
                weight, eps = self._unpadded_vector(norm), graph.spec_of(node).norm_eps
                walk.normed = self._add_and_norm(walk.residual, walk.update, weight, eps, walk.scale)
                walk.norm, walk.update = norm, None
            inputs[0] = walk.normed
        elif inputs and type(node.op) is not Join and graph.all_nodes[node.inputs[0]].writes_residual:
            inputs[0] = self._peek(walk)
        return inputs

    def _start_residual(self, rows: Tensor, scale: float) -> Tensor:
        return rows.float().mul_(scale)

    def _defer(self, walk: Walk, update: Tensor, scalar: Tensor | None) -> None:
        """Add to the residual whatever cannot wait for the next norm."""
        if walk.update is not None:
            walk.residual.add_(_scaled(walk.update, walk.scale))
        walk.update = update if scalar is None else None
        if scalar is not None:
            walk.residual.add_(_scaled(update, walk.scale)).mul_(scalar)

    def _peek(self, walk: Walk) -> Tensor:
        if walk.update is None:
            return walk.residual.bfloat16()
        return torch.add(walk.residual, _scaled(walk.update, walk.scale)).bfloat16()

    def _add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1
    ) -> Tensor:
        """Add `update` times `scale` to `residual` in place, and return the norm of the sum."""
        offset, padding = self.graph.spec.norm_offset, residual.shape[1] - len(weight)
        gain = weight.float() + offset if offset else weight
        if update is not None:
            residual.add_(_scaled(update, scale))
        return rms_norm(residual.bfloat16(), F.pad(gain, (0, padding)) if padding else gain, len(weight), eps)


def _scaled(update: Tensor, scale: float) -> Tensor:
    """Not as the `alpha` of an addition, which torch fuses for some elements and not for others."""
    return update if scale == 1 else update.float() * scale
