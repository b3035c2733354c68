// What the CPU's stand-ins for prefill and for Hopper share: CUDA's types, and the switch between fibers.
#pragma once
#include <ucontext.h>

#include <bit>
#include <span>

#include "../src/legato/emulator/cuda/narrow_floats.h"

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

using u8 = unsigned char;
using u16 = unsigned short;
using bf16 = u16;
using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct dim3 { u32 x, y, z; };

inline dim3 threadIdx, blockIdx, gridDim;

inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  }
  return picked;
}

namespace host {

// Unlike swapcontext, these builtins make no system call.
[[gnu::noinline]] inline void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] inline void leave_for(void** to, void** from) {
  if (!__builtin_setjmp(from)) {
    jump(to);
  }
}

inline void* scheduler[5];

// Runs `live` on that stack, until it first leaves for the scheduler.
[[gnu::noinline]] inline void start(std::span<char> stack, void (*live)()) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack.data(), .ss_size = stack.size()};
  makecontext(&context, live, 0);
  if (!__builtin_setjmp(scheduler)) {
    setcontext(&context);
  }
}

}  // namespace host
