// The host twin of kernels/ptx/warp.cuh, defined in runtime/warp.cpp.
#pragma once
#include "ptx/types.cuh"
#include "runtime/fiber.h"

namespace emu {

// All lanes must reach these from the same `line`: the instructions are `.aligned`.
Words load_matrices(const void* row, bool transposed, int line);
Handover begin_mma(Words a, u32 b0, u32 b1, bool in_f16, int line);

// Ready once the handover has come back.
Floats mma_product();

}  // namespace emu

namespace ptx {

constexpr u32 ALL_LANES = 0xffffffffu;

void sync_warp();
float shuffle_xor(float value, int mask);
int shuffle(int value, int lane);
u32 ballot(bool mine);
u32 warp_max(u32 value);
u32 warp_min(u32 value);
u32 warp_add(u32 value);
u32 warp_or(u32 value);

template <bool IN_F16 = false>
DEVICE void mma(float (&d)[4], const uint4& a, u32 b0, u32 b1, int line = __builtin_LINE()) {
  // Most switches happen here, so they are made in the kernel's own code.
  emu::begin_mma(emu::Words{a.x, a.y, a.z, a.w}, b0, b1, IN_F16, line).make();
  emu::Floats product = emu::mma_product();
  d[0] += product[0];
  d[1] += product[1];
  d[2] += product[2];
  d[3] += product[3];
}

DEVICE uint4 load_matrices(const void* row, int line = __builtin_LINE()) {
  emu::Words m = emu::load_matrices(row, false, line);
  return {m[0], m[1], m[2], m[3]};
}

DEVICE uint4 load_matrices_transposed(const void* row, int line = __builtin_LINE()) {
  emu::Words m = emu::load_matrices(row, true, line);
  return {m[0], m[1], m[2], m[3]};
}

DEVICE u32 moved(u32 word) { return word; }

}  // namespace ptx
