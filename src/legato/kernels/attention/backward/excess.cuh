// A query's dS sums to zero, unless it has a sink or its log-sum-exp has a gradient. What rounding leaves over would
// reach dQ times whatever the keys have in common, which may be large. So it is taken off the key of most weight.
#pragma once
#include "attention/backward/consumer.cuh"

// Of one of a lane's two rows, over the lane's columns.
template <int HALF>
struct Excess {
  static constexpr u32 SCORE_BITS = SCORES - 1;
  float sum = 0;
  u32 most = SCORE_BITS;  // a weight, with its score's index in the lowest bits
  int block = 0;          // the first row of that score's keys

  DEVICE void add(const Scores& weights, const Fragments& rounded, int first_key) {
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < SCORES / 2; ++i) {
      const int score = i / 2 * 4 + 2 * HALF + i % 2;
      own = max(own, __float_as_uint(weights[score]) & ~SCORE_BITS | score);
    }
    block = own > most ? first_key : block;
    most = max(most, own);
#pragma unroll
    for (const uint4& fragment : rounded) {
      const u32 left = HALF ? fragment.y : fragment.x, right = HALF ? fragment.w : fragment.z;
      sum += (ptx::low_bf16(left) + ptx::high_bf16(left)) + (ptx::low_bf16(right) + ptx::high_bf16(right));
    }
  }

  DEVICE void remove_from(Sums& sums, const Problem& problem, const Tile& tile) {
    const u32 score = most & SCORE_BITS, quarter = lane() % ROW_LANES;
    int key = block + score / 4 * 8 + 2 * quarter + score % 2;
#pragma unroll
    for (int mask = 1; mask < ROW_LANES; mask *= 2) {
      const u32 other = __shfl_xor_sync(ptx::ALL_LANES, most, mask);
      const int its_key = __shfl_xor_sync(ptx::ALL_LANES, key, mask);
      key = other > most ? its_key : other == most ? min(key, its_key) : key;
      most = max(most, other);
      sum += ptx::shuffle_xor(sum, mask);
    }
    // A row that sees nothing has no such key. With NaN for weights, it may have chosen one past the end.
    if (most > SCORE_BITS && key < tile.streamed_rows) {
      const Piece* row = problem.key_rows.pieces + tile.first_key + key * problem.key_rows.row_stride;
#pragma unroll
      for (int i = 0; i < HEAD_PIECES; ++i) {
        const u32 pair = reinterpret_cast<const u32*>(row + i)[quarter];
        sums[4 * i + 2 * HALF] = fmaf(-sum, ptx::low_bf16(pair), sums[4 * i + 2 * HALF]);
        sums[4 * i + 2 * HALF + 1] = fmaf(-sum, ptx::high_bf16(pair), sums[4 * i + 2 * HALF + 1]);
      }
    }
  }
};
