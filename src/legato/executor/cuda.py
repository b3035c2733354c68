"""The same walk on a GPU, over packed tiles and pages, with a kernel in place of each run of torch ops."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import c_uint32
from functools import cache, cached_property, partial
from itertools import product
from threading import Lock

import torch
from torch import Tensor

from legato.distributed.group import Group
from legato.executor.build import PrefillBuild
from legato.executor.chunk import Chunk, Segment
from legato.executor.kernels import LENGTHS, MAX_SEGMENTS, THREADS
from legato.executor.kv_cache import KvCache
from legato.executor.staging import Staging
from legato.executor.torch import Executor
from legato.jit.build import precompile
from legato.jit.launch import Kernel, architecture_of
from legato.model.spec import AttentionSpec
from legato.ops.attention_chunk import Splitter
from legato.plan.abi import PAGE_POSITIONS
from legato.plan.head_shapes import head_shapes
from legato.plan.layout import padded
from legato.weights.codec import Codec
from legato.weights.tiled import TiledWeights

_LONGEST_GRAPH = LENGTHS[-1]  # that is captured ahead of its use
# Of the chunks that long prompts are cut into. Nothing is sampled from those, so they get shorter graphs too.
_CUT_LENGTHS = range(1024, LENGTHS[-1] + 1, 512)
_NARROWED_FROM = 4 * MAX_SEGMENTS  # tokens. With fewer, reading the weights takes as long either way.
_CAPTURING = Lock()  # a capture starts by waiting for the GPU, which another engine's capture forbids


class CudaExecutor(Executor):
    """The kernels find a chunk's tokens and segments at fixed addresses, so chunks are CUDA graphs.

    It queues its work on torch's current stream, and does not wait for it. The residual is bf16.
    """

    ops = "cuda"
    chunk_positions = LENGTHS[-1]
    weights: TiledWeights
    kv: KvCache

    def __init__(
        self, weights: TiledWeights, kv: KvCache, ropes: Sequence[Tensor], group: Group | None = None
    ) -> None:
        super().__init__(weights, kv, ropes, group)
        epsilons = {self.graph.spec_of(node).norm_eps for node in self.graph.all_nodes.values()}
        self._kernels = {
            (shape, eps): self._load_kernels(PrefillBuild(self.graph, weights.codecs, shape, eps))
            for shape, eps in product(range(len(head_shapes(self.graph))), map(self._own_eps, epsilons))
        }
        self._staging = Staging(self.max_positions, self.device, keeps_next=bool(self.taps))
        self.chunk_words = self._staging.words
        shapes = [node.op for node in self.graph.of(AttentionSpec)]
        self.splitter = Splitter(
            max(spec.heads for spec in shapes), max(spec.q_width for spec in shapes), self.max_positions
        )
        self.has_splits = False  # in the staged chunk
        self._graphs: dict[tuple[int, bool, bool], torch.cuda.CUDAGraph] = {}
        self._loaded: set[tuple[int, bool, tuple[Codec, ...]]] = set()  # chunks whose kernels have run
        self._is_sealed = False  # a chunk that finds no graph then does without
        most_rows = LENGTHS[-1] if self._context else _NARROWED_FROM
        self._final_residuals = weights.vectors.new_empty(most_rows, padded(self.graph.spec.hidden))

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        *arguments: Tensor | int | None,
        shape: int = 0,
        eps: float | None = None,
        early: bool = False,
    ) -> None:
        """One of the kernels in kernels/prefill. Those of attention are built for each `shape` of heads.

        They and the norm are built for a draft's `eps` too. An `early` one must await the kernel before it.
        """
        values = (c_uint32(value) if isinstance(value, int) else value for value in arguments)
        self._kernels[shape, self._own_eps(eps)](name).launch(grid, THREADS, *values, early=early)

    def prefill(self, segments: Sequence[Segment]) -> Tensor:
        chunk = self.stage(segments)
        if not (rows := chunk.output_rows):
            self.write_state(chunk)
            return self.weights.vectors.new_empty(0, padded(self.graph.spec.hidden))
        if (
            self._has_graph(chunk)
            and self._narrows(chunk)
            and all(segment.outputs <= 1 for segment in segments)
        ):
            rows = [index for index, segment in enumerate(segments) if segment.outputs]
            residuals = self._replay(chunk)
        else:
            residuals = self.residuals(chunk)
        if rows[-1] - rows[0] == len(rows) - 1:
            return residuals[rows[0] : rows[-1] + 1].clone()
        return residuals.index_select(0, torch.tensor(rows).to(self.device, non_blocking=True))

    def stage(self, segments: Sequence[Segment]) -> Chunk:
        count = sum(len(segment.token_ids) for segment in segments)
        partials = self.splitter.assign([(len(each.token_ids), each.stop) for each in segments])
        return self._stage(segments, _padded_length(count), partials, any(place >= 0 for place in partials))

    def _stage(
        self, segments: Sequence[Segment], length: int, partials: Sequence[int], splits: bool
    ) -> Chunk:
        self.has_splits = splits
        if self._may_capture and (length, splits, True) not in self._graphs:
            # Kernels load on first use, which a capture forbids. Real tokens would advance their state twice.
            padding = self._write((), length, ())
            codecs = tuple(packed.codec for packed in self.weights.packed.values())
            if (length, splits, codecs) not in self._loaded:
                self._walk(padding, whole=True)
                self._loaded |= {(length, own, codecs) for own in (splits, False)}  # splits only add a kernel
            self._graph(padding, whole=True)
        return self._write(segments, length, partials)

    def _write(self, segments: Sequence[Segment], length: int, partials: Sequence[int]) -> Chunk:
        tokens = self._staging.write(segments, length, partials)
        return Chunk(tokens, segments, next_tokens=self._staging.next_tokens(length))

    def write_state(self, chunk: Chunk) -> None:
        whole = len(chunk.tokens) not in _CUT_LENGTHS
        if self._has_graph(chunk, whole):
            self._replay(chunk, whole)
        else:
            super().write_state(chunk)

    def residuals(self, chunk: Chunk) -> Tensor:
        """They last until the next chunk."""
        if self._has_graph(chunk) and not self._narrows(chunk):
            return self._replay(chunk)
        return super().residuals(chunk)

    @property
    def _is_graphed(self) -> bool:
        """Launching a chunk's kernels can outlast running them, but a graph holds no collective."""
        return not self.route_observer and self.group.size == 1

    @property
    def _may_capture(self) -> bool:
        return self._is_graphed and not self._is_sealed

    def _has_graph(self, chunk: Chunk, whole: bool = True) -> bool:
        is_captured = (len(chunk.tokens), self.has_splits, whole) in self._graphs
        return self._may_capture or (self._is_graphed and is_captured)

    def _narrows(self, chunk: Chunk) -> bool:
        """Whether its graph gives only each segment's last residual, which saves most of a layer."""
        return self._is_graphed and len(chunk.tokens) >= _NARROWED_FROM and not self._context

    @torch.no_grad()
    def capture_graphs(self) -> None:
        if not self._is_graphed:
            return
        # Several prompts may share a chunk, so it is the pool that bounds one.
        tokens = min(self.kv.pool_pages * PAGE_POSITIONS, _LONGEST_GRAPH)
        if not self._loaded:
            pairs = product([*self._layers[:-1], *self._context], _lengths_for(tokens))
            precompile({build for layer, length in pairs if (build := layer.build_for(length))})
        self._is_sealed = False
        try:
            for chunk in self._paddings(tokens):
                if len(chunk.tokens) in _CUT_LENGTHS:
                    self._graph(chunk, whole=False)
        finally:
            self._is_sealed = True

    @torch.no_grad()
    def warm_up(self) -> None:
        for chunk in self._paddings(min(self.max_positions, self.chunk_positions)):
            (self._replay if self._has_graph(chunk) else self.residuals)(chunk)
            if len(chunk.tokens) in _CUT_LENGTHS:
                self.write_state(chunk)

    def _paddings(self, tokens: int) -> Iterator[Chunk]:
        """Stage chunks that are all padding: of each length for so many, with and without shared splits."""
        for length in reversed(_lengths_for(tokens)):  # the shorter ones reuse the longest one's memory
            for splits in (True, False) if self.splitter.capacity else (False,):
                yield self._stage((), length, (), splits)

    def forget_addresses(self) -> None:
        self._graphs.clear()

    def _own_eps(self, eps: float | None) -> float | None:
        return None if eps == self.graph.spec.norm_eps else eps

    def _load_kernels(self, build: PrefillBuild) -> Callable[[str], Kernel]:
        build.on(architecture_of(self.device)).compile()  # now, and not in a request
        return cache(partial(Kernel, build, device=self.device))

    def _replay(self, chunk: Chunk, whole: bool = True) -> Tensor:
        self._graph(chunk, whole).replay()
        return self._final_residuals[: len(chunk.tokens)]

    def _graph(self, chunk: Chunk, whole: bool) -> torch.cuda.CUDAGraph:
        """Unless `whole`, it ends with the last node that has state."""
        if (shape := (len(chunk.tokens), self.has_splits, whole)) not in self._graphs:
            self._graphs[shape] = self._capture(partial(self._walk, chunk, whole))
        return self._graphs[shape]

    def _walk(self, chunk: Chunk, whole: bool) -> None:
        if not whole:
            super().write_state(chunk)
        elif self._narrows(chunk):
            rows = self._staging.last_rows(len(chunk.tokens))
            self._final_residuals[:MAX_SEGMENTS] = self.residuals_of(chunk, rows)
        else:
            self._final_residuals[: len(chunk.tokens)] = super().residuals(chunk)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
        # Other threads, such as a server's, may go on using CUDA meanwhile.
        with (
            _CAPTURING,
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, pool, self._capture_stream, "thread_local"),
        ):
            work()
        return graph

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def _start_residual(self, rows: Tensor, scale: float) -> Tensor:
        return rows if scale == 1 else rows.mul_(scale)

    def _add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1
    ) -> Tensor:
        """The kernel is built for the model's own `scale`: a draft's context adds nothing to its stream."""
        outputs = torch.empty_like(residual)
        self.launch("add_and_norm", len(residual), residual, update, weight, outputs, eps=eps, early=True)
        return outputs


def _lengths_for(count: int) -> Sequence[int]:
    """Those that chunks of up to so many tokens are padded to."""
    return LENGTHS[: LENGTHS.index(_padded_length(count)) + 1]


def _padded_length(count: int) -> int:
    return next(length for length in LENGTHS if length >= count)
