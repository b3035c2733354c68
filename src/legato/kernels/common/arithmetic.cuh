// Small pieces of arithmetic that several ops share.
#pragma once
#include "ptx/warp.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float fast_exp(float x) { return ptx::exp2(x * LOG2_E); }

DEVICE u32 low_bits(int count) { return (1u << min(max(count, 0), 31)) - 1; }

// Bits whose unsigned order is the float's order.
DEVICE u32 ordered_bits(float value) {
  u32 bits = __float_as_uint(value + 0.0f);  // the sum turns -0 into 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float ordered_value(u32 bits) { return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits); }

// Butterflies over each run of COUNT lanes. They leave the same bits in every lane of the run.
template <int COUNT>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < COUNT; mask *= 2) {
    value += ptx::shuffle_xor(value, mask);
  }
  return value;
}

template <int COUNT>
DEVICE float max_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < COUNT; mask *= 2) {
    value = fmaxf(value, ptx::shuffle_xor(value, mask));
  }
  return value;
}

DEVICE float add_squares(float sum, float4 v) {
  return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, sum))));
}

DEVICE float4 scaled(float4 v, float factor) { return {v.x * factor, v.y * factor, v.z * factor, v.w * factor}; }

DEVICE uint2 pack_bf16(float4 v) { return {ptx::pack_bf16(v.x, v.y), ptx::pack_bf16(v.z, v.w)}; }

DEVICE float4 unpack_bf16(uint2 pairs) {
  return {ptx::low_bf16(pairs.x), ptx::high_bf16(pairs.x), ptx::low_bf16(pairs.y), ptx::high_bf16(pairs.y)};
}
