// Spare warps decode the next GEMM's matrix meanwhile, since this one leaves most of the memory's bandwidth unused.
#pragma once
#include "gemm/shared.cuh"
#include "codecs/matrix.cuh"

constexpr int DECODER_WARPS = THREADS / LANES - CONSUMER_WARPS - 1;
constexpr int FETCH_FRAGMENTS = 4;  // that share a scale in every format
constexpr int FETCHES = 4;          // that a warp has in flight

template <class Codec>
DEVICE void decode_matrix(const Decoding& next, u32 warp) {
  constexpr int PART_FRAGMENTS = FETCHES * FETCH_FRAGMENTS;
  const u32 lane = threadIdx.x % LANES, parts = (next.fragments + PART_FRAGMENTS - 1) / PART_FRAGMENTS;
#pragma unroll 1
  for (u32 job = blockIdx.x * DECODER_WARPS + warp; job < next.blocks * parts; job += gridDim.x * DECODER_WARPS) {
    const u32 block = job / parts, first = job % parts * PART_FRAGMENTS;
    uint4* pieces = next.pieces + (u64(block) * next.fragments + first) * LANES + lane;
    Fetched<Codec, FETCH_FRAGMENTS> fetched[FETCHES];
#pragma unroll
    for (int i = 0; i < FETCHES; ++i) {
      fetched[i].load(next.tiles, next.fragments, block, first + i * FETCH_FRAGMENTS, lane);
    }
#pragma unroll
    for (int done = 0; done < PART_FRAGMENTS; done += FETCH_FRAGMENTS) {
      uint4 weights[FETCH_FRAGMENTS];
      fetched[done / FETCH_FRAGMENTS].weights(weights, next.tiles, first + done, lane);
#pragma unroll
      for (int i = 0; i < FETCH_FRAGMENTS; ++i) {
        if (first + done + i < next.fragments) {
          __stcs(pieces + (done + i) * LANES, weights[i]);  // L2 is for this GEMM's operands
        }
      }
    }
  }
}
