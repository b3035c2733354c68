"""The embedding's lookup, and GEMMs with their epilogues."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.errors import CheckpointError
from legato.executor.arithmetic import gated, linear, linear_in_float32
from legato.executor.kernels import FEW_BLOCKS, FEW_ROWS, THREADS, UNPACK_FRAGMENTS
from legato.executor.layer import Chunk, Layer
from legato.executor.layers.experts import Routing, expert_linear, router_logits
from legato.model.graph import Embed, Epilogue, Linear
from legato.ops import moe_variant
from legato.ops.gemm_kernel import Decoding, as_fragments, multiply
from legato.ops.kv_cache import PIECE_ELEMENTS
from legato.ops.moe_kernel import mix_tiles
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.weights.codecs import BF16

if TYPE_CHECKING:
    from legato.executor.cuda import CudaExecutor
    from legato.executor.torch import Executor

_Executor = TypeVar("_Executor", bound="Executor")

FEW_POSITIONS = 2 * FEW_ROWS  # the most that `small_gemm` takes


class TorchEmbed(Layer[Embed, _Executor], runs=Embed):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        """A rank gives zeros for the tokens that it lacks."""
        group, shard = self.executor.group, self.executor.graph.spec.vocab_shard
        if group.size == 1:
            return self._look_up(chunk.tokens)
        own = chunk.tokens - group.rank * shard
        held = own.clamp(0, shard - 1)
        return self._look_up(held).where((own == held)[:, None], 0)

    def _look_up(self, tokens: Tensor) -> Tensor:
        return self.executor.weights.matrix(self.node.weights["matrix"].name)[tokens]


class CudaEmbed(TorchEmbed["CudaExecutor"], runs=Embed, ops="cuda"):
    headers = ("prefill/unpack.cuh",)

    def _look_up(self, tokens: Tensor) -> Tensor:
        weights, name = self.executor.weights, self.node.weights["matrix"].name
        rows = weights.vectors.new_empty(len(tokens), weights.layout.matrices[name].columns)
        _launch_unpacking(self.executor, "embed", name, tokens, len(tokens), rows)
        return rows


class TorchLinear(Layer[Linear, _Executor], runs=Linear):
    def __init__(self, node: Any, executor: _Executor) -> None:
        super().__init__(node, executor)
        self.name = self.node.weights["matrix"].name
        self.shape = executor.weights.layout.matrices[self.name]
        self.bias = self.vector("bias")

    def __call__(self, chunk: Chunk, *inputs: Any) -> Any:
        match self.node.epilogue:
            case Epilogue.STORE | Epilogue.RESIDUAL:
                missing = self.shape.columns - inputs[0].shape[1]
                return self._multiply(F.pad(inputs[0], (0, missing)) if missing else inputs[0])
            case Epilogue.GATED:
                return self._gate(inputs[0])
            case Epilogue.FLOAT32:
                return self._router_logits(inputs[0])
            case Epilogue.LOGITS:
                return self._logits(inputs[0]).mul_(self.executor.graph.spec.logit_scale)
            case Epilogue.EXPERT_GATED:
                return self._gate_experts(*inputs)
            case Epilogue.EXPERT_RESIDUAL:
                return self._combine_experts(*inputs)
        raise CheckpointError(f"{self.node.name} cannot end in {self.node.epilogue.name}")

    def _matrix(self) -> Tensor:
        return self.executor.weights.matrix(self.name)

    def _multiply(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self._matrix(), self.bias)

    def _gate(self, inputs: Tensor) -> Tensor:
        return gated(self._multiply(inputs), self.node.op.activation)

    def _router_logits(self, inputs: Tensor) -> Tensor:
        return router_logits(inputs, self._matrix())

    def _logits(self, inputs: Tensor) -> Tensor:
        return linear_in_float32(inputs, self._matrix())

    def _by_expert(self, inputs: Tensor, routing: Routing) -> Tensor:
        return expert_linear(
            inputs, self._matrix().view(self.shape.experts, -1, self.shape.columns), routing.experts
        )

    def _gate_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        """[tokens, top_k, width]"""
        gate_up = self._by_expert(inputs[:, None].expand(-1, routing.experts.shape[1], -1), routing)
        return (gated(gate_up.float(), self.node.op.activation) * routing.weights[..., None]).bfloat16()

    def _combine_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        total, *terms = self._by_expert(inputs, routing).unbind(1)
        total = total.float()
        for term in terms:
            total += term
        return total


class CudaLinear(TorchLinear["CudaExecutor"], runs=Linear, ops="cuda"):
    headers = ("prefill/gate.cuh", "prefill/small_gemm.cuh", "prefill/unpack.cuh")

    def _matrix(self) -> Tensor:
        return self._unpack(range(self.shape.blocks))

    def _unpack(self, blocks: range) -> Tensor:
        """It lasts until the next one is asked for."""
        rows = self.executor.unpacker.scratch[: len(blocks) * BLOCK_ROWS * self.shape.columns]
        _launch_unpacking(self.executor, "unpack", self.name, blocks.start, len(blocks), rows)
        return rows.view(-1, self.shape.columns)

    def _multiply(self, inputs: Tensor) -> Tensor:
        if len(inputs) > FEW_POSITIONS:
            return self._gemm(inputs)
        outputs = inputs.new_empty(len(inputs), self.shape.rows)
        grid = len(inputs) // FEW_ROWS, -(-self.shape.blocks // FEW_BLOCKS), 1
        tiles = _tiles(self.executor, self.name)
        sizes = self.shape.columns // FRAGMENT_COLUMNS, self.shape.blocks
        self.executor.launch("small_gemm", grid, *tiles, *sizes, inputs.contiguous(), self.bias, outputs)
        return outputs

    def _gate(self, inputs: Tensor) -> Tensor:
        if len(inputs) > FEW_POSITIONS:
            return self._gemm(inputs)
        outputs = inputs.new_empty(len(inputs), self.shape.rows // 2)
        pieces = outputs.numel() // PIECE_ELEMENTS
        self.executor.launch("gate", -(-pieces // THREADS), self._multiply(inputs), outputs, pieces)
        return outputs

    def _gemm(self, inputs: Tensor) -> Tensor:
        """Every codec goes through the same GEMM, and so gives the bits of its weights in bf16."""
        weights, unpacker = self.executor.weights, self.executor.unpacker
        packed, following, meanwhile = weights.packed[self.name], unpacker.following.get(self.name), None
        if packed.codec is BF16:
            (fragments,) = packed.read()
        else:
            fragments = (
                unpacker.ahead[self.name] if self.name in unpacker.ahead else as_fragments(self._matrix())
            )
        if following and weights.packed[following].codec is not BF16:
            meanwhile = Decoding(weights.packed[following], unpacker.ahead[following])
        # With nothing to decode, it still runs a build that warming up has loaded.
        codec = weights.wanted[following or self.name] if unpacker.following else BF16
        return multiply(
            inputs, fragments, self.bias, self.node.op.activation, meanwhile=meanwhile, codec=codec
        )

    def _router_logits(self, inputs: Tensor) -> Tensor:
        return linear_in_float32(inputs, self._matrix())

    def _logits(self, inputs: Tensor) -> Tensor:
        """In slabs, since the head may be far larger than any other matrix. All codecs cut it alike."""
        blocks = range(self.shape.blocks)
        step = self.executor.unpacker.slab_elements // (BLOCK_ROWS * self.shape.columns)
        slabs = (self._unpack(blocks[first : first + step]) for first in blocks[::step])
        return torch.cat([linear_in_float32(inputs, slab) for slab in slabs], dim=1)

    def _gate_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        """One kernel does both of the experts' GEMMs, when the second one's turn comes."""
        return inputs

    def _combine_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        weights, gate_up = self.executor.weights, self.executor.graph.nodes[self.node.inputs[0]]
        matrices = weights.packed[gate_up.weights["matrix"].name], weights.packed[self.name]
        variant = moe_variant.Variant(weights.codecs, gate_up.op.activation)
        return mix_tiles(inputs, *routing, *matrices, variant, live_tokens=self.executor.chunk_words[1:])


def _tiles(executor: "CudaExecutor", name: str) -> tuple[Tensor, int]:
    """A matrix as the kernels take it: its bytes, and the index of its codec."""
    packed = executor.weights.packed[name]
    return packed.data, executor.weights.codecs.index(packed.codec)


def _launch_unpacking(
    executor: "CudaExecutor", kernel: str, name: str, which: Tensor | int, count: int, rows: Tensor
) -> None:
    fragments = executor.weights.layout.matrices[name].columns // FRAGMENT_COLUMNS
    warps = count * -(-fragments // UNPACK_FRAGMENTS)
    executor.launch(kernel, -(-warps * 32 // THREADS), *_tiles(executor, name), fragments, which, count, rows)
