// The residual add and the RMS norm that follows it.
#pragma once
#include "prefill/piece.cuh"
#include "ptx/sync.cuh"

constexpr int STREAM_PIECES = PADDED_HIDDEN / PIECE_ELEMENTS;
constexpr int NORM_PASSES = (STREAM_PIECES + THREADS - 1) / THREADS;

DEVICE float sum_over_block(float value) {
  constexpr int WARPS = THREADS / WARP_LANES;
  __shared__ float warp_sums[WARPS];
  value = sum_over_lanes<WARP_LANES>(value);
  if (threadIdx.x % WARP_LANES == 0) {
    warp_sums[threadIdx.x / WARP_LANES] = value;
  }
  ptx::sync_block();  // every warp's sum is written before any is read
  return sum_over_lanes<WARPS>(warp_sums[threadIdx.x % WARPS]);
}

// stream += update, unless that is null; outputs = norm(stream). One block for each position.
KERNEL void add_and_norm(Piece* __restrict__ stream, const Piece* __restrict__ update,
                         const Piece* __restrict__ gain, Piece* __restrict__ outputs) {
  const u32 row = blockIdx.x * STREAM_PIECES;
  Floats sums[NORM_PASSES] = {};
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < NORM_PASSES; ++pass) {
    const u32 piece = pass * THREADS + threadIdx.x;
    if (piece >= STREAM_PIECES) {
      continue;
    }
    sums[pass] = widen(stream[row + piece]);
    if (update) {
      const Floats added = widen(update[row + piece]);
#pragma unroll
      for (int i = 0; i < PIECE_ELEMENTS; ++i) {
        sums[pass].at[i] += added.at[i];
      }
      stream[row + piece] = narrow(sums[pass]);
    }
    squares += sum_of_squares(sums[pass]);
  }
  const float mean_square = sum_over_block(squares) / HIDDEN;  // the padding is zero
#pragma unroll
  for (int pass = 0; pass < NORM_PASSES; ++pass) {
    const u32 piece = pass * THREADS + threadIdx.x;
    if (piece < STREAM_PIECES) {
      outputs[row + piece] = narrow(normed(sums[pass], mean_square, gain[piece]));
    }
  }
}
