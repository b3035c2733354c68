// activation(gate) * up, where gates and ups alternate.
#pragma once
#include "common/activation.cuh"
#include "prefill/shared.cuh"

// One thread for each of the `pieces` of the output.
KERNEL void gate(const Piece* __restrict__ gate_up, Piece* __restrict__ outputs, u32 pieces) {
  constexpr int PAIRS = PIECE_ELEMENTS / 2;
  const u32 piece = blockIdx.x * THREADS + threadIdx.x;
  if (piece >= pieces) {
    return;
  }
  const Floats first = widen(gate_up[2 * piece]);
  const Floats second = widen(gate_up[2 * piece + 1]);
  Floats results;
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) {
    results.at[i] = gated(first.at[2 * i], first.at[2 * i + 1]);
    results.at[PAIRS + i] = gated(second.at[2 * i], second.at[2 * i + 1]);
  }
  outputs[piece] = narrow(results);
}
