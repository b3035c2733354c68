"""Prefill on Hopper: cuBLAS and fused attention, with small fused kernels between them."""

from collections.abc import Sequence
from ctypes import c_uint32

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from legato.backends.prefill import Chunk, Prefill
from legato.backends.protocol import Row
from legato.checkpoint.spec import ModelSpec
from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.launch import Kernel
from legato.ops.kv_cache import PIECE_ELEMENTS, SWIZZLE_PERIOD, KvCache
from legato.ops.layer import split_heads
from legato.plan import abi
from legato.plan.layout import padded
from legato.weights.loading import elements
from legato.weights.tiled import TiledWeights

_THREADS = 256
_UNPACK_PIECES = 4  # that one thread moves
_NO_SLOT = -1

# A sequence's first chunk is padded to one of a few lengths, where a fixed shape pays.
_GRAPH_LENGTHS = (32, 64, 128, 256, 512)  # launching the kernels would take longer than running them
_CUDNN_LENGTHS = (2560, 3072, 3584, 4096)  # cuDNN's attention is the fastest, but plans anew for each shape
_CUDNN_ABOVE = 2048


def prefill_header(spec: ModelSpec) -> str:
    """The constants of the kernels in kernels/prefill."""
    mixer = spec.layers[0].mixer  # KvCache has checked that all layers agree on these two
    integers = {
        "HIDDEN": spec.hidden,
        "PADDED_HIDDEN": padded(spec.hidden),
        "KV_HEADS": mixer.kv_heads,
        "HEAD_DIM": mixer.head_dim,
        "THREADS": _THREADS,
        "UNPACK_PIECES": _UNPACK_PIECES,
        "NO_SLOT": _NO_SLOT,
        "PIECE_ELEMENTS": PIECE_ELEMENTS,
        "SWIZZLE_PERIOD": SWIZZLE_PERIOD,
        "BLOCK_ROWS": abi.BLOCK_ROWS,
        "FRAGMENT_COLUMNS": abi.FRAGMENT_COLUMNS,
        "STRIP_POSITIONS": abi.STRIP_POSITIONS,
        "PAGE_POSITIONS": abi.PAGE_POSITIONS,
    }
    lines = [f"constexpr int {name} = {value};" for name, value in integers.items()]
    return "\n".join(["#pragma once", *lines, f"constexpr float NORM_EPS = {spec.norm_eps!r};", ""])


def compile_prefill(spec: ModelSpec) -> Cubin:
    return compile_kernel("prefill/prefill.cu", prefill_header(spec))


class FusedPrefill(Prefill):
    """Prefill's walk, with one kernel in place of each run of torch operators."""

    chunk_positions = 4096

    def __init__(self, spec: ModelSpec, weights: TiledWeights, kv: KvCache, rope_table: Tensor) -> None:
        super().__init__(spec, weights, kv, rope_table)
        cubin = compile_prefill(spec)
        names = ("unpack", "add_and_norm", "rotate_and_store", "gather_kv", "swiglu")
        self._kernels = {name: Kernel(cubin, name) for name in names}
        self._pages = kv.data.unbind()
        self._packed = {
            name: (elements(weights.tiles, matrix), matrix.columns)
            for name, matrix in weights.layout.matrices.items()
            if name.startswith("layers.")
        }
        self._unpacked = weights.tiles.new_empty(max(len(tiles) for tiles, _ in self._packed.values()))
        mixer = spec.layers[0].mixer
        self._gathered = kv.data.new_empty(0, 2, mixer.kv_heads, mixer.head_dim)

    def _matrix(self, name: str) -> Tensor:
        """It lasts until the next one is asked for."""
        tiles, columns = self._packed[name]
        pieces = tiles.numel() // PIECE_ELEMENTS
        sizes = c_uint32(pieces), c_uint32(columns // abi.FRAGMENT_COLUMNS)
        blocks = -(-pieces // (_THREADS * _UNPACK_PIECES))
        self._kernels["unpack"].launch(blocks, _THREADS, tiles, self._unpacked, *sizes)
        return self._unpacked[: tiles.numel()].view(-1, columns)

    def _add_and_norm(self, stream: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        outputs = torch.empty_like(stream)
        self._kernels["add_and_norm"].launch(len(stream), _THREADS, stream, update, gain, outputs)
        return outputs

    def _rotate_and_store(self, qkv: Tensor, layer: int, chunk: Chunk) -> None:
        tensors = qkv, self._weights.vector(f"layers.{layer}.qk_norm"), self._rope, chunk.slots
        sizes = c_uint32(chunk.start), c_uint32(self._spec.layers[layer].mixer.heads)
        self._kernels["rotate_and_store"].launch(len(qkv), _THREADS, *tensors, self._pages[layer], *sizes)

    def _read_kv(self, layer: int, first: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        slots = chunk.slots[first : chunk.stop]
        if len(self._gathered) < len(slots):
            # Room for the whole prompt: growing by chunks would leave every smaller size in torch's cache.
            capacity = 1 << (len(chunk.slots) - 1).bit_length()
            self._gathered = self._gathered.new_empty(capacity, *self._gathered.shape[1:])
            torch.cuda.empty_cache()
        self._kernels["gather_kv"].launch(len(slots), _THREADS, self._pages[layer], slots, self._gathered)
        keys, values = self._gathered[: len(slots)].unbind(1)
        return keys, values

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        outputs = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        pieces = outputs.numel() // PIECE_ELEMENTS
        self._kernels["swiglu"].launch(-(-pieces // _THREADS), _THREADS, gate_up, outputs, c_uint32(pieces))
        return outputs


class CudaPrefill(FusedPrefill):
    """Adds what needs fixed shapes: CUDA graphs for short prompts, and cuDNN's attention for long ones.

    It queues its work on torch's current stream, and does not wait for it.
    """

    def __init__(self, spec: ModelSpec, weights: TiledWeights, kv: KvCache, rope_table: Tensor) -> None:
        self._device = rope_table.device
        with torch.cuda.device(self._device):
            super().__init__(spec, weights, kv, rope_table)
            self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._graph_pool = torch.cuda.graph_pool_handle()
        # The graphs read their inputs from here.
        self._padded_tokens = torch.zeros(_CUDNN_LENGTHS[-1], dtype=torch.int64, device=self._device)
        self._padded_slots = torch.zeros_like(self._padded_tokens)

    def __call__(self, row: Row, token_ids: Sequence[int]) -> None:
        with torch.cuda.device(self._device):
            super().__call__(row, token_ids)

    def _run(self, chunk: Chunk) -> None:
        count = len(chunk.tokens)
        if chunk.start or _GRAPH_LENGTHS[-1] < count <= _CUDNN_ABOVE:
            super()._run(chunk)
            return
        # Padding comes last, so no token attends to it. Any token id will do there.
        length = next(length for length in _GRAPH_LENGTHS + _CUDNN_LENGTHS if length >= count)
        self._padded_tokens[:count] = chunk.tokens
        self._padded_slots.fill_(_NO_SLOT)[:count] = chunk.slots[:count]
        chunk = Chunk(self._padded_tokens[:length], 0, self._padded_slots[:length])
        if length in _CUDNN_LENGTHS:
            super()._run(chunk)
            return
        if length not in self._graphs:
            self._graphs[length] = self._capture(chunk)
        self._graphs[length].replay()

    def _capture(self, chunk: Chunk) -> torch.cuda.CUDAGraph:
        super()._run(chunk)  # libraries set themselves up on first use, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a server's, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
            super()._run(chunk)
        return graph

    def _attend(self, qkv: Tensor, layer: int, chunk: Chunk) -> Tensor:
        mixer = self._spec.layers[layer].mixer
        windowed = mixer.window is not None and mixer.window < len(qkv)
        if chunk.start or len(qkv) not in _CUDNN_LENGTHS or windowed:
            return super()._attend(qkv, layer, chunk)
        queries, keys, values = (heads[None].transpose(1, 2) for heads in split_heads(qkv, mixer))
        # A torch that was built without cuDNN still has FlashAttention.
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            outputs = F.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=mixer.scale, enable_gqa=True
            )
        return outputs[0].transpose(0, 1)
