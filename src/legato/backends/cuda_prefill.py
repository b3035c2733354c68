"""Prefill on Hopper: CUDA graphs for short chunks, and wgmma kernels for the matrices and the experts."""

from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from legato.backends.dense_kernel import Decoding, as_fragments, multiply
from legato.backends.fused_prefill import FEW_POSITIONS, SHORT_LENGTHS, FusedPrefill
from legato.backends.prefill import Chunk
from legato.backends.prefill_kernels import compile_prefill
from legato.backends.ranks.group import Group
from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.jit.launch import Kernel
from legato.ops.experts import Routing
from legato.ops.kv_cache import KvCache
from legato.ops.moe_kernel import mix_tiles
from legato.ops.moe_variant import Variant
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.plan.formats import Format
from legato.weights.tiled import TiledWeights


class CudaPrefill(FusedPrefill):
    """It queues its work on torch's current stream, and does not wait for it.

    Torch keeps cuBLAS handles for each thread, so warm up on the thread that will prefill.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: TiledWeights,
        kv: KvCache,
        rope_table: Tensor,
        group: Group | None = None,
    ) -> None:
        self._device, self._format = rope_table.device, weights.format
        with torch.cuda.device(self._device):
            super().__init__(
                spec, weights, kv, rope_table, partial(Kernel, compile_prefill(spec, weights.format)), group
            )
            self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._decoded = {name: self._place(name, turn) for turn, name in enumerate(self._following.values())}

    def forget_addresses(self) -> None:
        self._graphs.clear()
        self._graph_pool = torch.cuda.graph_pool_handle()

    @cached_property
    def _following(self) -> dict[str, str]:
        """The matrix that each product decodes meanwhile. Beside experts, it is not worth the memory."""
        return {} if self._format is Format.BF16 or self._spec.experts else dict(pairwise(self._dense))

    def _most_unpacked(self) -> int:
        pairs = (sum(self._dense[name].elements for name in pair) for pair in self._following.items())
        return max(pairs, default=super()._most_unpacked())

    def _place(self, name: str, turn: int) -> Tensor:
        """The two ends of the scratch take turns. The very first matrix is unpacked to its start."""
        matrix = self._dense[name]
        place = self._unpacked[: matrix.elements] if turn % 2 else self._unpacked[-matrix.elements :]
        return place.view(matrix.blocks, -1, BLOCK_ROWS, FRAGMENT_COLUMNS)

    def _write_kv(self, chunk: Chunk) -> None:
        """Launching a short chunk's kernels outlasts running them, but a graph holds no collective."""
        if len(chunk.tokens) not in SHORT_LENGTHS or self.route_observer or self._group.size > 1:
            super()._write_kv(chunk)
            return
        shape = len(chunk.tokens), chunk.start > 0
        with torch.cuda.device(self._device):
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(chunk)
            self._graphs[shape].replay()

    def _capture(self, chunk: Chunk) -> torch.cuda.CUDAGraph:
        super()._write_kv(chunk)  # libraries set themselves up on first use, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a server's, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
            super()._write_kv(chunk)
        return graph

    def _project(self, inputs: Tensor, name: str) -> Tensor:
        if len(inputs) <= FEW_POSITIONS:
            return super()._project(inputs, name)
        return self._multiply(inputs, name, gated=False)

    def _activate(self, inputs: Tensor, name: str) -> Tensor:
        if len(inputs) <= FEW_POSITIONS:
            return super()._activate(inputs, name)
        return self._multiply(inputs, name, gated=True)

    def _multiply(self, inputs: Tensor, name: str, gated: bool) -> Tensor:
        """Every format goes through the same product, and so gives the bits of its weights in bf16."""
        packed, following, meanwhile = self._packed[name], self._following.get(name), None
        if packed.format is Format.BF16:
            fragments = packed.read_bf16()
        else:
            fragments = self._decoded[name] if name in self._decoded else as_fragments(self._matrix(name))
        if following and self._packed[following].format is not Format.BF16:
            meanwhile = Decoding(self._packed[following], self._decoded[following])
        format = self._format if self._following else Format.BF16  # the builds that warming up loads
        bias = self._weights.vector(name + "_bias")
        return multiply(inputs, fragments, bias, gated, meanwhile=meanwhile, format=format)

    def _router_logits(self, inputs: Tensor, router: Tensor) -> Tensor:
        return torch.mm(inputs, router.T, out_dtype=torch.float32)

    def _mix_experts(self, inputs: Tensor, routing: Routing, at: str, experts: ExpertsSpec) -> Tensor:
        gate_up, down = self._packed[at + "expert_gate_up"], self._packed[at + "expert_down"]
        return mix_tiles(inputs, *routing, gate_up, down, Variant(self._format), live_tokens=self._chunk[1:])
