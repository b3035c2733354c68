// A counter-based generator: SplitMix64, indexed instead of stepped. backends/sampling/noise.py has its twin.
#pragma once
#include "ptx/types.cuh"

// Number `index` of the sequence that starts from `key`.
DEVICE u64 noise(u64 key, u64 index) {
  u64 z = key + (index + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// Adding this to each logit over the temperature, and taking the largest, samples the softmax exactly.
DEVICE float gumbel(u64 seed, int position, int token) {
  u32 bits = noise(noise(noise(seed, 0), position), token) >> 32;
  // Small uniforms give the winning tail, and float32 resolves those finely.
  float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}
