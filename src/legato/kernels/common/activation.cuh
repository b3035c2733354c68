// The build's activation, for every kernel that gates. ops/activation.py has the same in torch.
#pragma once
#include "common/arithmetic.cuh"
#include "generated.cuh"

DEVICE float sigmoid(float x) { return ptx::reciprocal(1.0f + fast_exp(-x)); }

template <Activation KIND = ACTIVATION>
DEVICE float activate(float x) {
  if constexpr (KIND == Activation::SILU) {
    return x * sigmoid(x);
  } else {
    static_assert(KIND != KIND, "the kernels lack this activation");
  }
}

DEVICE float gated(float gate, float up) { return activate(gate) * up; }
