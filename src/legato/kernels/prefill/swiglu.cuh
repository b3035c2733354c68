// silu(gate) * up, where gates and ups alternate.
#pragma once
#include "prefill/piece.cuh"

DEVICE float silu(float x) { return x * ptx::reciprocal(1 + ptx::exp2(-LOG2_E * x)); }

// One thread for each of the `pieces` of the output.
KERNEL void swiglu(const Piece* __restrict__ gate_up, Piece* __restrict__ outputs, u32 pieces) {
  constexpr int PAIRS = PIECE_ELEMENTS / 2;
  const u32 piece = blockIdx.x * THREADS + threadIdx.x;
  if (piece >= pieces) {
    return;
  }
  const Floats first = widen(gate_up[2 * piece]);
  const Floats second = widen(gate_up[2 * piece + 1]);
  Floats gated;
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) {
    gated.at[i] = silu(first.at[2 * i]) * first.at[2 * i + 1];
    gated.at[PAIRS + i] = silu(second.at[2 * i]) * second.at[2 * i + 1];
  }
  outputs[piece] = narrow(gated);
}
