// Just enough of CUDA to run kernels/prefill on a CPU. It stands in for kernels/ptx.
//
// A block's threads are fibers. Each warp runs all the way to the block's next barrier before another
// warp starts, so a missing barrier gives a wrong answer.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "../host_cuda.h"

#define __shared__ static

inline u32 min(u32 a, u32 b) { return b < a ? b : a; }

inline int max(int a, int b) { return a < b ? b : a; }

inline int __popc(u32 bits) { return std::popcount(bits); }

namespace host {

constexpr u32 LANES = 32;

enum class Stop { WITH_WARP, WITH_BLOCK, ENDED };

struct Fiber {
  void* resume[5];
  Stop stop;
  u32 exchanges;
  char stack[1 << 16];
};

inline Fiber fibers[THREADS];
inline void (*kernel)(void**);
inline void** arguments;

inline void pause(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  leave_for(scheduler, fibers[threadIdx.x].resume);
}

inline void live() {
  for (;; kernel(arguments)) {
    pause(Stop::ENDED);
  }
}

// Returns whether the threads kept together: a warp at each exchange, and the block at each barrier.
inline bool run_block() {
  do {
    for (u32 first = 0; first < THREADS; first += LANES) {
      do {
        for (threadIdx.x = first; threadIdx.x < first + LANES; ++threadIdx.x) {
          leave_for(fibers[threadIdx.x].resume, scheduler);
          if (fibers[threadIdx.x].stop != fibers[first].stop) {
            return false;
          }
        }
      } while (fibers[first].stop == Stop::WITH_WARP);
      if (fibers[first].stop != fibers[0].stop) {
        return false;
      }
    }
  } while (fibers[0].stop != Stop::ENDED);
  return true;
}

// Gives every lane's value. A lane is at most one exchange ahead of the others, so two tables suffice.
template <class T>
const T* exchange(T mine) {
  static T tables[2][LANES];
  T* table = tables[fibers[threadIdx.x].exchanges++ % 2];
  table[threadIdx.x % LANES] = mine;
  pause(Stop::WITH_WARP);
  return table;
}

template <class... Parameters>
void call(void (*function)(Parameters...), void** values) {
  [&]<auto... I>(std::index_sequence<I...>) {
    function(*static_cast<Parameters*>(values[I])...);
  }(std::index_sequence_for<Parameters...>());
}

}  // namespace host

#define EXPORT(name) \
  extern "C" void call_##name(void** values) { host::call(name, values); }

extern "C" bool launch(void (*kernel)(void**), void** arguments, u32 x, u32 y, u32 z) {
  for (threadIdx.x = 0; !host::kernel && threadIdx.x < THREADS; ++threadIdx.x) {
    host::start(host::fibers[threadIdx.x].stack, host::live);
  }
  host::kernel = kernel;
  host::arguments = arguments;
  gridDim = {x, y, z};
  for (u32 block = 0; block < x * y * z; ++block) {
    blockIdx = {block % x, block / x % y, block / x / y};
    if (!host::run_block()) {
      return false;
    }
  }
  return true;
}

namespace ptx {

inline u32 to_bf16(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline float low_bf16(u32 pair) { return std::bit_cast<float>(pair << 16); }
inline float high_bf16(u32 pair) { return std::bit_cast<float>(pair & 0xffff0000u); }
inline u32 multiply_bf16(u32 a, u32 b) { return pack_bf16(low_bf16(a) * low_bf16(b), high_bf16(a) * high_bf16(b)); }
u32 multiply_add_bf16(u32, u32, u32), twice_low(u32), twice_high(u32);  // only four bits need these, and no table has them
inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline void admit_next_kernel() {}
inline void await_previous_kernel() {}
inline void sync_block() { host::pause(host::Stop::WITH_BLOCK); }
inline float shuffle_xor(float value, int mask) { return host::exchange(value)[threadIdx.x % host::LANES ^ mask]; }

inline int shuffle(int value, int lane) { return host::exchange(value)[lane]; }

inline u32 ballot(bool mine) {
  const bool* lanes = host::exchange(mine);
  u32 bits = 0;
  for (u32 lane = 0; lane < host::LANES; ++lane) {
    bits |= u32(lanes[lane]) << lane;
  }
  return bits;
}

inline u32 warp_max(u32 value) {
  const u32* lanes = host::exchange(value);
  return *std::max_element(lanes, lanes + host::LANES);
}

inline u32 warp_min(u32 mine) {
  const u32* lanes = host::exchange(mine);
  for (u32 lane = 0; lane < host::LANES; ++lane) {
    mine = min(mine, lanes[lane]);
  }
  return mine;
}

inline void mma(float (&d)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  const Operands* lanes = host::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const u32 lane = threadIdx.x % host::LANES;
  for (u32 i = 0; i < 4; ++i) {
    for (u32 pair = 0; pair < 8; ++pair) {
      const u32 left = lanes[lane / 4 * 4 + pair % 4].a[i / 2 + pair / 4 * 2];
      const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + pair % 4].b[pair / 4];
      d[i] += low_bf16(left) * low_bf16(right) + high_bf16(left) * high_bf16(right);
    }
  }
}

void mma_f16(float (&d)[4], uint4 a, u32 b0, u32 b1);  // only attention has a use for it

inline uint4 load_matrices(const void* row) {
  const auto* rows = host::exchange(static_cast<const u32*>(row)) + threadIdx.x % host::LANES / 4;
  return {rows[0][threadIdx.x % 4], rows[8][threadIdx.x % 4], rows[16][threadIdx.x % 4], rows[24][threadIdx.x % 4]};
}

inline uint4 load_matrices_transposed(const void* row) {
  const auto* rows = host::exchange(static_cast<const unsigned short*>(row)) + threadIdx.x % 4 * 2;
  const u32 column = threadIdx.x % host::LANES / 4;
  auto pair = [&](int matrix) { return rows[8 * matrix][column] | u32(rows[8 * matrix + 1][column]) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace ptx
