"""Prefill's walk over packed tiles and pages, with a kernel in place of each run of torch operators."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import c_uint32

import torch
from torch import Tensor

from legato.backends.prefill import Chunk, Prefill
from legato.backends.prefill_kernels import (
    FEW_BLOCKS,
    FEW_ROWS,
    THREADS,
    TILE_ROWS,
    UNPACK_FRAGMENTS,
)
from legato.backends.ranks.group import Group
from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.jit.launch import Kernel
from legato.ops.attention_kernel import Pages, Window, attend_paged
from legato.ops.attention_variant import best_variant
from legato.ops.experts import Routing
from legato.ops.kv_cache import PIECE_ELEMENTS, KvCache
from legato.ops.layer import project_in_float32, split_heads
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS, PAGE_POSITIONS
from legato.plan.formats import Format
from legato.weights.tiled import TiledWeights

# A chunk is padded to one of these, so that every shape can be met before the first request.
SHORT_LENGTHS = (32, 64, 128, 256, 512)  # as later chunks, their launches do not depend on the start
MEDIUM_LENGTHS = tuple(range(640, 2049, 128))
LONG_LENGTHS = (2560, 3072, 3584, 4096)
_LENGTHS = SHORT_LENGTHS + MEDIUM_LENGTHS + LONG_LENGTHS
FEW_POSITIONS = 2 * FEW_ROWS  # the most that `project_few` takes

_KERNELS = (
    "embed",
    "unpack",
    "project_few",
    "add_and_norm",
    "rotate_and_store",
    "attend_pages",
    "merge_splits",
    "swiglu",
)

_FEWEST_TILES = 64  # with fewer for the wgmma kernel, splitting the past among SMs is faster
_ATTENTION_BLOCKS = 256  # enough to fill a GPU; not its SM count, which must never change the order of a sum
_MAX_SPLITS = 16


class FusedPrefill(Prefill):
    """The kernels find a chunk's tokens, place and pages at fixed addresses, and the host never waits.

    There is no room to unpack a layer's experts, so a subclass must mix them.
    """

    chunk_positions = _LENGTHS[-1]
    _attend_paged = staticmethod(attend_paged)

    def __init__(
        self,
        spec: ModelSpec,
        weights: TiledWeights,
        kv: KvCache,
        rope_table: Tensor,
        load_kernel: Callable[[str], Kernel],
        group: Group | None = None,
    ) -> None:
        super().__init__(spec, weights, kv, rope_table, group)
        names = (*_KERNELS, "route") if spec.experts else _KERNELS
        self._kernels = {name: load_kernel(name) for name in names}
        self._pages = kv.data.unbind()
        self._matrices = weights.layout.matrices
        self._packed = weights.packed
        self._dense = {
            name: matrix
            for name, matrix in self._matrices.items()
            if name.startswith("layers.") and ".expert_" not in name
        }
        self._unpacked = weights.vectors.new_empty(self._most_unpacked())
        self._tokens = rope_table.new_zeros(_LENGTHS[-1], dtype=torch.int64)
        # The lengths that `Pages` needs, then the Chunk of chunk.cuh: start, count and the page table.
        self._words = rope_table.new_zeros(5 + _ceil_div(len(rope_table), PAGE_POSITIONS), dtype=torch.int32)
        self._chunk = self._words[3:]
        self._sequence = self._chunk[None, 2:], self._words[:2], self._words[2:3]

    @torch.no_grad()
    def warm_up(self) -> None:
        """Run chunks of every length that are all padding, both first and later ones."""
        longest = _padded_length(min(len(self._rope), self.chunk_positions))
        # Capturing a short one empties torch's cache. The rest go longest first, and reuse its memory.
        for length in (*reversed(SHORT_LENGTHS), *reversed(MEDIUM_LENGTHS + LONG_LENGTHS)):
            if length <= longest:
                self._write_kv(self._stage_padded((), length, start=0, pages=[0]))
                self._write_kv(self._stage_padded((), length, start=1, pages=[0]))

    def _most_unpacked(self) -> int:
        """The elements that must be unpacked at a time."""
        return max(matrix.elements for matrix in self._dense.values())

    def _stage(self, token_ids: Sequence[int], start: int, pages: Sequence[int]) -> Chunk:
        return self._stage_padded(token_ids, _padded_length(len(token_ids)), start, pages)

    def _stage_padded(self, token_ids: Sequence[int], length: int, start: int, pages: Sequence[int]) -> Chunk:
        """Padding comes last, so no token attends to it."""
        padded = array("q", token_ids)
        padded.frombytes(bytes(padded.itemsize * (length - len(token_ids))))
        tokens = torch.frombuffer(padded, dtype=torch.int64)  # torch.tensor takes several times as long
        count = len(token_ids)
        words = torch.tensor([0, count, start + count, start, count, *pages], dtype=torch.int32)
        self._tokens[:length].copy_(tokens, non_blocking=True)
        self._words[: len(words)].copy_(words, non_blocking=True)
        return Chunk(self._tokens[:length], count, start, pages)

    def _launch(self, name: str, grid: int | tuple[int, ...], *arguments: Tensor | int | None) -> None:
        values = (c_uint32(value) if isinstance(value, int) else value for value in arguments)
        self._kernels[name].launch(grid, THREADS, *values)

    def _tiles(self, name: str) -> tuple[Tensor, int]:
        """A matrix as the kernels take it: its bytes, and whether it is in their packed format."""
        return self._packed[name].data, self._packed[name].format is not Format.BF16

    def _embed(self, tokens: Tensor) -> Tensor:
        rows = self._unpacked.new_empty(len(tokens), self._matrices["embedding"].columns)
        self._launch_unpacking("embed", "embedding", tokens, len(tokens), rows)
        return rows

    def _project(self, inputs: Tensor, name: str) -> Tensor:
        if len(inputs) > FEW_POSITIONS:
            return super()._project(inputs, name)
        matrix, bias = self._matrices[name], self._weights.vector(name + "_bias")
        outputs = inputs.new_empty(len(inputs), matrix.rows)
        grid = len(inputs) // FEW_ROWS, _ceil_div(matrix.blocks, FEW_BLOCKS), 1
        sizes = matrix.columns // FRAGMENT_COLUMNS, matrix.blocks
        self._launch("project_few", grid, *self._tiles(name), *sizes, inputs.contiguous(), bias, outputs)
        return outputs

    def _matrix(self, name: str) -> Tensor:
        return self._unpack(name, range(self._matrices[name].blocks))

    def _unpack(self, name: str, blocks: range) -> Tensor:
        """It lasts until the next one is asked for."""
        columns = self._matrices[name].columns
        rows = self._unpacked[: len(blocks) * BLOCK_ROWS * columns].view(-1, columns)
        self._launch_unpacking("unpack", name, blocks.start, len(blocks), rows)
        return rows

    def _launch_unpacking(
        self, kernel: str, name: str, which: Tensor | int, count: int, rows: Tensor
    ) -> None:
        fragments = self._matrices[name].columns // FRAGMENT_COLUMNS
        grid = _ceil_div(count * _ceil_div(fragments, UNPACK_FRAGMENTS) * 32, THREADS)
        self._launch(kernel, grid, *self._tiles(name), fragments, which, count, rows)

    def _head(self, inputs: Tensor) -> Tensor:
        """In slabs of row blocks, since it may be far larger than any matrix of a layer."""
        head = self._matrices["head"]
        most = max(matrix.elements for matrix in self._dense.values())  # as in bf16, so cuBLAS sums alike
        blocks, step = range(head.blocks), most // (BLOCK_ROWS * head.columns)
        slabs = (self._unpack("head", blocks[first : first + step]) for first in blocks[::step])
        return torch.cat([project_in_float32(inputs, slab) for slab in slabs], dim=1)

    def _add_and_norm(self, stream: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        outputs = torch.empty_like(stream)
        self._launch("add_and_norm", len(stream), stream, update, gain, outputs)
        return outputs

    def _rotate_and_store(self, qkv: Tensor, gains: Tensor | None, layer: int, chunk: Chunk) -> None:
        self._launch("rotate_and_store", len(qkv), qkv, gains, self._rope, self._chunk, self._pages[layer])

    def _attend(self, qkv: Tensor, layer: int, chunk: Chunk) -> Tensor:
        mixer = self._spec.layers[layer].mixer
        tiles = mixer.heads * _ceil_div(len(qkv), best_variant(mixer.head_dim, paged=True).tile_queries)
        if chunk.start and len(qkv) in SHORT_LENGTHS and tiles < _FEWEST_TILES:
            return self._attend_in_splits(qkv, layer)
        pages, window = Pages(self._pages[layer], *self._sequence), Window((mixer.window or 0) - 1, 0)
        return self._attend_paged(split_heads(qkv, mixer)[0], pages, mixer.scale, window)

    def _attend_in_splits(self, qkv: Tensor, layer: int) -> Tensor:
        mixer = self._spec.layers[layer].mixer
        tiles = _ceil_div(len(qkv) * mixer.group, TILE_ROWS)
        splits = min(_ceil_div(_ATTENTION_BLOCKS, tiles * mixer.kv_heads), _MAX_SPLITS)
        partials = qkv.new_empty(len(qkv), mixer.heads, splits, mixer.head_dim, dtype=torch.float32)
        softmaxes = partials.new_empty(len(qkv), mixer.heads, splits, 2)
        window = min(mixer.window or 0, len(self._rope))
        grid = tiles, mixer.kv_heads, splits
        self._launch("attend_pages", grid, qkv, self._pages[layer], self._chunk, partials, softmaxes, window)
        outputs = qkv.new_empty(len(qkv), mixer.heads, mixer.head_dim)
        pieces = outputs.numel() // PIECE_ELEMENTS
        blocks = _ceil_div(pieces, THREADS)
        self._launch("merge_splits", blocks, partials, softmaxes, self._chunk, outputs, pieces, splits)
        return outputs

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        outputs = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        pieces = outputs.numel() // PIECE_ELEMENTS
        self._launch("swiglu", _ceil_div(pieces, THREADS), gate_up, outputs, pieces)
        return outputs

    def _route(self, logits: Tensor, experts: ExpertsSpec) -> Routing:
        weights = logits.new_empty(len(logits), experts.chosen)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        self._launch("route", len(logits) * 32 // THREADS, logits, chosen, weights)
        return Routing(chosen, weights)


def _padded_length(count: int) -> int:
    return next(length for length in _LENGTHS if length >= count)


def _ceil_div(count: int, each: int) -> int:
    return -(-count // each)
