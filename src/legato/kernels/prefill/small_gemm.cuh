// A GEMM for a few positions, straight from the tiles. Their time is that of reading the
// weights, which unpacking them first would triple.
//
// The grid is [FEW_ROWS positions][FEW_BLOCKS row blocks of the matrix], and the warps divide the
// columns (split-K). As in the decode kernel, a lane's 8 adjacent columns stand in for the scattered ones of two mmas.
#pragma once
#include "prefill/unpack.cuh"

constexpr int FEW_OCTETS = FEW_ROWS / 8;
constexpr int FEW_FRAGMENTS = 4;  // that a warp has in flight

using FewSums = float[FEW_OCTETS / 2][FEW_BLOCKS][4];

// Adds this warp's fragments from `first` on, for the lane's rows of `inputs`. Past the last fragment the
// inputs are zeros, and the last row block stands in for those past the end.
template <class Codec>
DEVICE void multiply_few(FewSums& sums, const Piece* inputs, const u8* tiles, u32 first, u32 fragments, u32 blocks) {
  Piece x[FEW_FRAGMENTS][FEW_OCTETS];
  Fetched<Codec, FEW_FRAGMENTS> fetched[FEW_BLOCKS];
#pragma unroll
  for (int block = 0; block < FEW_BLOCKS; ++block) {
    fetched[block].load(tiles, fragments, min(blockIdx.y * FEW_BLOCKS + block, blocks - 1), first, lane());
  }
#pragma unroll
  for (int i = 0; i < FEW_FRAGMENTS; ++i) {
#pragma unroll
    for (int octet = 0; octet < FEW_OCTETS; ++octet) {
      const u32 place = (8 * octet * fragments + first + i) * FRAGMENT_ROW_PIECES;
      x[i][octet] = first + i < fragments ? inputs[place] : Piece{};
    }
  }
  Piece weights[FEW_BLOCKS][FEW_FRAGMENTS];
#pragma unroll
  for (int block = 0; block < FEW_BLOCKS; ++block) {
    fetched[block].weights(weights[block], tiles, first, lane());
  }
#pragma unroll
  for (int i = 0; i < FEW_FRAGMENTS; ++i) {
#pragma unroll
    for (int panel = 0; panel < FEW_OCTETS / 2; ++panel) {
      const Piece upper = x[i][2 * panel];
      const Piece lower = x[i][2 * panel + 1];
#pragma unroll
      for (int block = 0; block < FEW_BLOCKS; ++block) {
        const Piece w = weights[block][i];
        ptx::mma(sums[panel][block], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
        ptx::mma(sums[panel][block], {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
      }
    }
  }
}

// outputs = inputs @ matrix.T + bias, where the matrix has `blocks` row blocks of `fragments` each.
KERNEL void small_gemm(const u8* __restrict__ tiles, u32 codec_index, u32 fragments, u32 blocks,
                        const Piece* __restrict__ inputs, const Piece* __restrict__ bias, Piece* __restrict__ outputs) {
  __shared__ Floats partials[WARPS][FEW_ROWS][FEW_BLOCKS + 1];  // the spare keeps rows in different banks
  const u32 first_row = blockIdx.x * FEW_ROWS;
  const u32 first_block = blockIdx.y * FEW_BLOCKS;
  const u32 octet_row = lane() / ROW_LANES;
  inputs += (first_row + octet_row) * fragments * FRAGMENT_ROW_PIECES + lane() % ROW_LANES;
  FewSums sums = {};
  with_codec(codec_index, [&](auto codec) {
#pragma unroll 1
    for (u32 first = warp() * FEW_FRAGMENTS; first < fragments; first += WARPS * FEW_FRAGMENTS) {
      multiply_few<decltype(codec)>(sums, inputs, tiles, first, fragments, blocks);
    }
  });
#pragma unroll
  for (int octet = 0; octet < FEW_OCTETS; ++octet) {
#pragma unroll
    for (int block = 0; block < FEW_BLOCKS; ++block) {
      float* pair = partials[warp()][8 * octet + octet_row][block].at + lane() % ROW_LANES * 2;
      pair[0] = sums[octet / 2][block][octet % 2 * 2];
      pair[1] = sums[octet / 2][block][octet % 2 * 2 + 1];
    }
  }
  ptx::sync_block();  // every warp's partial sums are written before any is read

  const u32 row = threadIdx.x / FEW_BLOCKS;
  const u32 block = threadIdx.x % FEW_BLOCKS;
  if (row < FEW_ROWS && first_block + block < blocks) {
    Floats total = bias ? widen(bias[first_block + block]) : Floats{};
#pragma unroll
    for (int from = 0; from < WARPS; ++from) {
      add_scaled(total, partials[from][row][block], 1.0f);
    }
    outputs[(first_row + row) * blocks + first_block + block] = narrow(total);
  }
}
