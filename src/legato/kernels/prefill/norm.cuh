// The residual add and the RMS norm that follows it.
#pragma once
#include "prefill/shared.cuh"
#include "ptx/overlap.cuh"

constexpr int RESIDUAL_PIECES = PADDED_HIDDEN / PIECE_ELEMENTS;
constexpr int NORM_PASSES = (RESIDUAL_PIECES + THREADS - 1) / THREADS;

template <class Visit>
DEVICE void for_own_pieces(Visit visit) {
#pragma unroll
  for (int pass = 0; pass < NORM_PASSES; ++pass) {
    if (const u32 piece = pass * THREADS + threadIdx.x; piece < RESIDUAL_PIECES) {
      visit(pass, piece);
    }
  }
}

// residual += RESIDUAL_SCALE * update, unless that is null; outputs = norm(residual). One block for each position.
KERNEL void add_and_norm(Piece* residual, const Piece* update, const Piece* __restrict__ norm_weight, Piece* outputs) {
  ptx::admit_next_kernel();
  const u32 row = blockIdx.x * RESIDUAL_PIECES;
  Piece weights[NORM_PASSES], residuals[NORM_PASSES], updates[NORM_PASSES];
  for_own_pieces([&](int pass, u32 piece) { weights[pass] = norm_weight[piece]; });
  ptx::await_previous_kernel();
  for_own_pieces([&](int pass, u32 piece) {
    residuals[pass] = residual[row + piece];
    updates[pass] = update ? update[row + piece] : Piece{};
  });
  Floats sums[NORM_PASSES] = {};
  float squares = 0;
  for_own_pieces([&](int pass, u32 piece) {
    sums[pass] = widen(residuals[pass]);
    if (update) {
      add_scaled(sums[pass], widen(updates[pass]), RESIDUAL_SCALE);
      residual[row + piece] = narrow(sums[pass]);
    }
    squares += sum_of_squares(sums[pass]);
  });
  const float mean_square = sum_over_block(squares) / HIDDEN;  // the padding is zero
  for_own_pieces([&](int pass, u32 piece) { outputs[row + piece] = narrow(normed(sums[pass], mean_square, weights[pass])); });
}
