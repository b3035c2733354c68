// Tiles become row-major bf16: a matrix for a GEMM, or some rows of the embedding. A warp takes
// UNPACK_FRAGMENTS of one block of rows, which keeps enough bytes in flight.
#pragma once
#include "prefill/shared.cuh"
#include "codecs/matrix.cuh"

constexpr int FRAGMENT_ROW_PIECES = FRAGMENT_COLUMNS / PIECE_ELEMENTS;

// Calls place(item) for this warp's item, to get a block and where this lane's row of it goes, if anywhere.
template <class Place>
DEVICE void unpack_items(const u8* tiles, u32 codec, u32 fragments, u32 items, Place place) {
  const u32 parts = (fragments + UNPACK_FRAGMENTS - 1) / UNPACK_FRAGMENTS;
  const u32 job = blockIdx.x * WARPS + warp();
  if (job >= items * parts) {
    return;
  }
  const u32 first = job % parts * UNPACK_FRAGMENTS;
  const auto [block, row] = place(job / parts);
  Piece weights[UNPACK_FRAGMENTS];
  read_weights(weights, tiles, codec, fragments, block, first, lane());
#pragma unroll
  for (int i = 0; i < UNPACK_FRAGMENTS; ++i) {
    if (row && first + i < fragments) {
      row[(first + i) * FRAGMENT_ROW_PIECES + lane() % ROW_LANES] = weights[i];
    }
  }
}

struct BlockAndRow {
  u32 block;
  Piece* row;
};

KERNEL void unpack(const u8* __restrict__ tiles, u32 codec, u32 fragments, u32 first_block, u32 blocks,
                   Piece* __restrict__ matrix) {
  unpack_items(tiles, codec, fragments, blocks, [&](u32 block) {
    const u64 row = block * BLOCK_ROWS + lane() / ROW_LANES;
    return BlockAndRow{first_block + block, matrix + row * fragments * FRAGMENT_ROW_PIECES};
  });
}

KERNEL void embed(const u8* __restrict__ tiles, u32 codec, u32 fragments, const long long* __restrict__ tokens,
                  u32 count, Piece* __restrict__ rows) {
  unpack_items(tiles, codec, fragments, count, [&](u32 index) {
    const u32 token = tokens[index];
    const bool holds_row = token % BLOCK_ROWS == lane() / ROW_LANES;
    return BlockAndRow{token / BLOCK_ROWS, holds_row ? rows + index * fragments * FRAGMENT_ROW_PIECES : nullptr};
  });
}
