"""The same walk on Hopper, over packed tiles and pages, with a kernel in place of each run of torch ops."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import c_uint32
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from legato.distributed.group import Group
from legato.executor.build import PrefillBuild
from legato.executor.kernels import LENGTHS, SHORT_LENGTHS, THREADS
from legato.executor.kv_cache import KvCache
from legato.executor.layer import Chunk
from legato.executor.torch import Executor
from legato.executor.unpacking import Unpacker
from legato.jit.launch import Kernel
from legato.plan.abi import PAGE_POSITIONS
from legato.weights.tiled import TiledWeights


class CudaExecutor(Executor):
    """The kernels find a chunk's tokens, place and pages at fixed addresses, so short chunks are CUDA graphs.

    It queues its work on torch's current stream, and does not wait for it. The residual is bf16.
    Torch keeps cuBLAS handles for each thread, so warm up on the thread that will prefill.
    """

    ops = "cuda"
    chunk_positions = LENGTHS[-1]
    weights: TiledWeights
    kv: KvCache

    def __init__(
        self, weights: TiledWeights, kv: KvCache, ropes: Sequence[Tensor], group: Group | None = None
    ) -> None:
        super().__init__(weights, kv, ropes, group)
        self._kernels = self._load_kernels(PrefillBuild(self.graph, weights.codecs))
        self.unpacker = Unpacker(weights)
        self._tokens = torch.zeros(LENGTHS[-1], dtype=torch.int64, device=self.device)
        # The lengths that `Pages` needs, then the Chunk of chunk.cuh: start, count and the page table.
        self._words = self._tokens.new_zeros(5 + -(-self.max_positions // PAGE_POSITIONS), dtype=torch.int32)
        self.chunk_words = self._words[3:]
        self.paged_sequence = self.chunk_words[None, 2:], self._words[:2], self._words[2:3]
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}

    def launch(self, name: str, grid: int | tuple[int, ...], *arguments: Tensor | int | None) -> None:
        """One of the kernels in kernels/prefill."""
        values = (c_uint32(value) if isinstance(value, int) else value for value in arguments)
        self._kernels(name).launch(grid, THREADS, *values)

    def stage(self, token_ids: Sequence[int], start: int, pages: Sequence[int]) -> Chunk:
        return self._stage_padded(token_ids, _padded_length(len(token_ids)), start, pages)

    def write_state(self, chunk: Chunk) -> None:
        """Launching a short chunk's kernels outlasts running them, but a graph holds no collective."""
        if len(chunk.tokens) not in SHORT_LENGTHS or self.route_observer or self.group.size > 1:
            super().write_state(chunk)
            return
        shape = len(chunk.tokens), chunk.start > 0
        with torch.cuda.device(self.device):
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(chunk)
            self._graphs[shape].replay()

    @torch.no_grad()
    def warm_up(self) -> None:
        """Run chunks of every length that are all padding, both first and later ones."""
        longest = _padded_length(min(self.max_positions, self.chunk_positions))
        # Capturing a short one empties torch's cache. The rest go longest first, and reuse its memory.
        for length in (*reversed(SHORT_LENGTHS), *reversed(LENGTHS[len(SHORT_LENGTHS) :])):
            if length <= longest:
                self.write_state(self._stage_padded((), length, start=0, pages=[0]))
                self.write_state(self._stage_padded((), length, start=1, pages=[0]))

    def forget_addresses(self) -> None:
        self._graphs.clear()

    def _load_kernels(self, build: PrefillBuild) -> Callable[[str], Kernel]:
        build.compile()  # now, and not in a request
        return cache(partial(Kernel, build, device=self.device))

    def _stage_padded(self, token_ids: Sequence[int], length: int, start: int, pages: Sequence[int]) -> Chunk:
        """Padding comes last, so no token attends to it."""
        padded = array("q", token_ids)
        padded.frombytes(bytes(padded.itemsize * (length - len(token_ids))))
        tokens = torch.frombuffer(padded, dtype=torch.int64)  # torch.tensor takes several times as long
        count = len(token_ids)
        words = torch.tensor([0, count, start + count, start, count, *pages], dtype=torch.int32)
        self._tokens[:length].copy_(tokens, non_blocking=True)
        self._words[: len(words)].copy_(words, non_blocking=True)
        return Chunk(self._tokens[:length], count, start, self._tokens[:0])

    def _capture(self, chunk: Chunk) -> torch.cuda.CUDAGraph:
        super().write_state(chunk)  # libraries set themselves up on first use, which a capture forbids
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
        # Other threads, such as a server's, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, pool, self._capture_stream, "thread_local"):
            super().write_state(chunk)
        return graph

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def _start_residual(self, rows: Tensor) -> Tensor:
        scale = self.graph.spec.embedding_scale
        return rows if scale == 1 else rows.mul_(scale)

    def _add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        outputs = torch.empty_like(residual)
        self.launch("add_and_norm", len(residual), residual, update, weight, outputs)
        return outputs


def _padded_length(count: int) -> int:
    return next(length for length in LENGTHS if length >= count)
