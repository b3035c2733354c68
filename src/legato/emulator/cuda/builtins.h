// What NVRTC gives a kernel without any header.
#pragma once
#include "cuda/poison.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ DEVICE
#define __noinline__ __attribute__((noinline))

namespace emu {

// `const` holds because a call of the kernel stays on one fiber.
__attribute__((const)) u32 thread_index();
__attribute__((const)) u32 block_index();

struct Index {
  u32 x;
};

}  // namespace emu

#define threadIdx (emu::Index{emu::thread_index()})
#define blockIdx (emu::Index{emu::block_index()})

template <class A, class B>
DEVICE auto min(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
DEVICE auto max(A a, B b) {
  return a < b ? b : a;
}

DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

DEVICE u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

DEVICE float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

DEVICE int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

// Saturates, and turns a NaN into 0.
DEVICE u32 __float2uint_rn(float x) { return x >= 0x1p32f ? ~0u : x > 0.0f ? u32(__builtin_rintf(x)) : 0; }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u64 bytes = u64(high) << 32 | low;
  return u8(bytes >> 8 * (selector & 7)) | u8(bytes >> 8 * (selector >> 4 & 7)) << 8 |
         u8(bytes >> 8 * (selector >> 8 & 7)) << 16 | u32(u8(bytes >> 8 * (selector >> 12 & 7))) << 24;
}

DEVICE int __popc(u32 bits) { return __builtin_popcount(bits); }

DEVICE int __ffs(u32 bits) { return __builtin_ffs(bits); }

DEVICE float __fmul_rn(float a, float b) { return a * b; }

DEVICE float __fadd_rn(float a, float b) { return a + b; }

DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

DEVICE float fabsf(float x) { return __builtin_fabsf(x); }

DEVICE float logf(float x) { return __builtin_logf(x); }

DEVICE float log1pf(float x) { return __builtin_log1pf(x); }

DEVICE bool isfinite(float x) { return __builtin_isfinite(x); }

// These two drop a NaN, but not poison, which could have been any number.
DEVICE float fmaxf(float a, float b) { return emu::is_poison(a) || emu::is_poison(b) ? a + b : __builtin_fmaxf(a, b); }

DEVICE float fminf(float a, float b) { return emu::is_poison(a) || emu::is_poison(b) ? a + b : __builtin_fminf(a, b); }
