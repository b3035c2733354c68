"""The embedding's lookup, and GEMMs with their epilogues."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.errors import CheckpointError
from legato.executor.arithmetic import ACTIVATIONS, elementwise, gated
from legato.executor.gemm import linear, linear_in_float32
from legato.executor.kernels import THREADS, UNPACK_FRAGMENTS
from legato.executor.layer import Chunk, Layer
from legato.executor.layers.experts import Routing, expert_linear, router_logits
from legato.jit.build import Build
from legato.model.graph import Embed, Epilogue, Linear
from legato.model.spec import Activation
from legato.ops import moe_variant
from legato.ops.gemm_kernel import multiply, variant_for
from legato.ops.moe_kernel import mix_tiles
from legato.plan.abi import FRAGMENT_COLUMNS
from legato.plan.layout import padded

if TYPE_CHECKING:
    from legato.executor.cuda import CudaExecutor  # noqa: F401 (a base class names it)
    from legato.executor.torch import Executor

_Executor = TypeVar("_Executor", bound="Executor")


class TorchEmbed(Layer[Embed, _Executor], runs=Embed):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        """A rank gives zeros for the tokens that it lacks."""
        group, shard = self.executor.group, self.executor.graph.spec.vocab_shard
        if group.size == 1:
            rows, scale = self._look_up(chunk.tokens), self.node.op.scale
            for block in inputs:
                rows = rows * F.pad(block[self.node.op.row], (0, rows.shape[1] - block.shape[1]))
            return rows if scale == 1 else rows * scale
        own = chunk.tokens - group.rank * shard
        held = own.clamp(0, shard - 1)
        return self._look_up(held).where((own == held)[:, None], 0)

    def _look_up(self, tokens: Tensor) -> Tensor:
        return self.executor.weights.matrix(self.node.weights["matrix"].name)[tokens]


class CudaEmbed(TorchEmbed["CudaExecutor"], runs=Embed, ops="cuda"):
    headers = ("prefill/embed.cuh",)

    def _look_up(self, tokens: Tensor) -> Tensor:
        weights = self.executor.weights
        packed = weights.packed[self.node.weights["matrix"].name]
        rows = weights.vectors.new_empty(len(tokens), packed.matrix.columns)
        fragments, codec = packed.matrix.columns // FRAGMENT_COLUMNS, weights.codecs.index(packed.codec)
        blocks = -(-len(tokens) * -(-fragments // UNPACK_FRAGMENTS) * 32 // THREADS)
        self.executor.launch("embed", blocks, packed.data, codec, fragments, tokens, len(tokens), rows)
        return rows


class TorchLinear(Layer[Linear, _Executor], runs=Linear):
    def __init__(self, node: Any, executor: _Executor) -> None:
        super().__init__(node, executor)
        self.name = self.node.weights["matrix"].name
        self.shape = executor.weights.layout.matrices[self.name]
        self.bias = self.vector("bias")

    def __call__(self, chunk: Chunk, *inputs: Any) -> Any:
        match self.node.epilogue:
            case Epilogue.STORE if len(inputs) > 1:
                own = self.node.width - self.executor.graph.all_nodes[self.node.inputs[1]].width
                return torch.cat((self._multiply(inputs[0])[:, :own], inputs[1]), dim=1)
            case Epilogue.START:
                started = self._multiply(F.pad(inputs[0], (0, self.shape.columns - inputs[0].shape[1])))
                return F.pad(started, (0, padded(self.node.width) - started.shape[1]))
            case Epilogue.STORE | Epilogue.RESIDUAL:
                rows = self._open_shared_gate(*inputs) if len(inputs) > 1 else inputs[0]
                missing = self.shape.columns - rows.shape[1]
                return self._multiply(F.pad(rows, (0, missing)) if missing else rows)
            case Epilogue.GATED:
                return self._gate(inputs[0])
            case Epilogue.INPUT_GATED:
                return self._gate_layer_input(*inputs)
            case Epilogue.FLOAT32:
                logits = self._router_logits(inputs[0])
                return logits if self.node.op.scale == 1 else logits.mul_(self.node.op.scale)
            case Epilogue.LOGITS if "norm" not in self.node.weights:  # a term that a draft adds to its head's
                return self._logits(inputs[0])
            case Epilogue.LOGITS:
                spec = self.executor.graph.spec_of(self.node)
                logits = self._logits(inputs[0]).mul_(spec.logit_scale)
                cap = spec.logit_cap
                return elementwise(torch.tanh, logits.div_(cap)).mul_(cap) if cap else logits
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

    def _open_shared_gate(self, inputs: Tensor, logits: Tensor) -> Tensor:
        """The shared expert's activations are fewer than its outputs, so they take the factor."""
        gate = logits[:, self.executor.graph.all_nodes[self.node.inputs[1]].width - 1, None]
        return (inputs * elementwise(torch.sigmoid, gate)).bfloat16()

    def _gate_layer_input(self, inputs: Tensor, layer_inputs: Tensor) -> Tensor:
        assert self.node.op.activation
        width = self.node.width
        activated = elementwise(ACTIVATIONS[self.node.op.activation], self._multiply(inputs))
        return activated[:, :width] * layer_inputs[:, self.node.layer * width :][:, :width]

    def _router_logits(self, inputs: Tensor) -> Tensor:
        logits = router_logits(inputs, self._matrix())
        return logits if self.bias is None else logits.add_(self.bias)

    def _logits(self, inputs: Tensor) -> Tensor:
        return linear_in_float32(inputs, self._matrix())

    def _by_expert(self, inputs: Tensor, routing: Routing) -> Tensor:
        return expert_linear(
            inputs, self._matrix().view(self.shape.experts, -1, self.shape.columns), routing.experts
        )

    def _expert_biases(self, routing: Routing) -> Tensor:
        """float32 [tokens, top_k, rows], with zeros for other ranks' experts."""
        assert self.bias is not None
        return F.pad(self.bias.view(self.shape.experts, -1), (0, 0, 0, 1))[routing.experts].float()

    def _gate_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        """[tokens, top_k, width]"""
        gate_up = self._by_expert(inputs[:, None].expand(-1, routing.experts.shape[1], -1), routing)
        if self.bias is not None:
            gate_up = gate_up + self._expert_biases(routing)
        return (gated(gate_up.float(), self.node.op.activation) * routing.weights[..., None]).bfloat16()

    def _combine_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        total, *terms = self._by_expert(inputs, routing).unbind(1)
        if self.bias is not None:
            terms += (self._expert_biases(routing) * routing.weights[..., None]).unbind(1)
        total = total.float()
        for term in terms:
            total += term
        return total


class CudaLinear(TorchLinear["CudaExecutor"], runs=Linear, ops="cuda"):
    def build_for(self, tokens: int) -> Build | None:
        if self.node.epilogue in (Epilogue.EXPERT_GATED, Epilogue.EXPERT_RESIDUAL):
            return None
        return variant_for(tokens, self.executor.weights.packed[self.name], self._activation)

    @property
    def _activation(self) -> Activation | None:
        return self.node.op.activation if self.node.epilogue is Epilogue.GATED else None

    def _multiply(self, inputs: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Every codec goes through the same GEMM, and so gives the bits of its weights in bf16."""
        packed = self.executor.weights.packed[self.name]
        return multiply(inputs, packed, self.bias, self._activation, dtype, early=True)

    def _gate(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs)

    def _router_logits(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs, torch.float32)

    def _logits(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs, torch.float32)

    def _gate_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        """One kernel does both of the experts' GEMMs, when the second one's turn comes."""
        return inputs

    def _combine_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        weights, gate_up = self.executor.weights, self.executor.graph.all_nodes[self.node.inputs[0]]
        matrices = weights.packed[gate_up.weights["matrix"].name], weights.packed[self.name]
        variant = moe_variant.Variant(weights.codecs, gate_up.op.activation, biased=self.bias is not None)
        mix = partial(mix_tiles, inputs, *routing, *matrices, variant, self.executor.chunk_words)
        if self.bias is None:
            return mix()
        first, experts = weights.vector(gate_up.weights["bias"].name), self.shape.experts
        return mix(biases=(first.view(experts, -1), self.bias.view(experts, -1)))
