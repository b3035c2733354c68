// Just enough of Hopper to run the GEMM, attention and the experts' kernel on a CPU. It stands in for kernels/ptx.
//
// For a card without TMA or wgmma it leaves those out, and kernels/portable runs on the rest.
//
// A block's threads are fibers, and copies and wgmmas finish at once. So it checks places, orders of sums and the
// counts of barriers, but finds no race with the copy engine or the tensor cores.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "../host_cuda.h"
#include "generated/architecture.cuh"

#define __grid_constant__
#define __shared__
#define __align__(bytes)

alignas(1024) u8 dynamic_memory[256 << 10];

template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
template <class T> T __ldg(const T* address) { return *address; }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __fadd_rd(float a, float b) { return std::floor(a) + b; }  // as exp2.cuh uses it
inline int __vimax3_s32(int a, int b, int c) { return std::max({a, b, c}); }
inline u32 __funnelshift_lc(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) << min(shift, 32) >> 32; }
inline u32 atomicAdd(u32* word, u32 value) { return std::exchange(*word, *word + value); }
inline u32 atomicInc(u32* word, u32 most) { return std::exchange(*word, *word >= most ? 0 : *word + 1); }
inline u32 atomicExch(u32* word, u32 value) { return std::exchange(*word, value); }
inline void __threadfence() {}
inline void __trap() { std::abort(); }
#define __log2f std::log2

namespace host {

inline u64 progress;

struct Barrier {
  u32 arrived, phase;

  void arrive(u32 threads) {
    ++progress;
    if (++arrived == threads) {
      arrived = 0;
      ++phase;
    }
  }
};

struct Fiber {
  void* resume[5];
  bool ended;
  u32 exchanges;
  std::vector<std::pair<uint4*, uint4>> copies;  // that have not landed
  char stack[1 << 16];
};

inline Fiber fibers[THREADS];
inline Barrier of_warps[THREADS / 32], named[16];
inline u32 current;
inline void (*kernel)(void**);
inline void** arguments;

inline void pause() { leave_for(scheduler, fibers[current].resume); }

inline void meet(Barrier& barrier, u32 threads) {
  const u32 phase = barrier.phase;
  for (barrier.arrive(threads); barrier.phase == phase;) {
    pause();
  }
}

inline void live() {
  for (pause();; pause()) {
    kernel(arguments);
    fibers[current].ended = true;
    ++progress;
  }
}

// Returns false on a deadlock. Each warp runs until it can get no further.
inline bool run_block() {
  std::memset(dynamic_memory, 0xff, SHARED_BYTES);  // NaN
  std::memset(named, 0, sizeof(named));
  std::for_each_n(fibers, THREADS, [](Fiber& fiber) { fiber.ended = false, fiber.exchanges = 0; });
  for (u64 before = ~progress; std::exchange(before, progress) != progress;) {
    for (u32 first = 0; first < THREADS; first += 32) {
      for (u64 seen = ~progress; std::exchange(seen, progress) != progress;) {
        for (current = first; current < first + 32; ++current) {
          if (threadIdx.x = current; !fibers[current].ended) {
            leave_for(fibers[current].resume, scheduler);
          }
        }
      }
    }
  }
  return std::all_of(fibers, fibers + THREADS, [](Fiber& fiber) { return fiber.ended; });
}

// Gives every lane's value. A lane is at most one exchange ahead of the others, so two tables suffice.
template <class T>
const T* exchange(T mine) {
  static T tables[THREADS / 32][2][32];
  T* table = tables[current / 32][fibers[current].exchanges++ % 2];
  table[current % 32] = mine;
  meet(of_warps[current / 32], 32);
  return table;
}

inline u32 swizzled(u32 address, u32 row_bytes) { return row_bytes ? address ^ (address >> 7) % (row_bytes / 16) * 16 : address; }

template <class... Parameters>
void call(void (*function)(Parameters...), void** values) {
  [&]<auto... I>(std::index_sequence<I...>) {
    function(*static_cast<Parameters*>(values[I])...);
  }(std::index_sequence_for<Parameters...>());
}

}  // namespace host

#define EXPORT(name) \
  void call_kernel(void** values) { host::call(name, values); }

void call_kernel(void** values);

extern "C" bool launch(void** arguments, u32 x, u32 y) {
  for (host::current = 0; !host::kernel && host::current < THREADS; ++host::current) {
    host::start(host::fibers[host::current].stack, host::live);
  }
  host::kernel = call_kernel, host::arguments = arguments, gridDim = {x, y, 1};
  for (u32 block = 0; block < x * y; ++block) {
    if (blockIdx = {block % x, block / x}; !host::run_block()) {
      return false;
    }
  }
  return true;
}

template <class T>
T __shfl_xor_sync(u32, T value, u32 mask) { return host::exchange(value)[host::current % 32 ^ mask]; }

template <class T>
T __shfl_sync(u32, T value, u32 lane) { return host::exchange(value)[lane % 32]; }

template <class T>
T __shfl_up_sync(u32 mask, T value, u32 distance) { return __shfl_sync(mask, value, max(host::current % 32, distance) - distance); }

namespace ptx {

constexpr u32 ALL_LANES = ~0u;
constexpr int WARPGROUP_THREADS = 128, WGMMA_ROWS = 64, WGMMA_DEPTH = 16;
constexpr int SLAB_COLUMNS = 64, SLAB_ROW_BYTES = 128, SLAB_ALIGNMENT = 1024;

inline u32 to_bf16(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline float low_bf16(u32 pair) { return std::bit_cast<float>(pair << 16); }
inline float high_bf16(u32 pair) { return std::bit_cast<float>(pair & 0xffff0000u); }
inline u32 multiply_bf16(u32 a, u32 b) { return pack_bf16(low_bf16(a) * low_bf16(b), high_bf16(a) * high_bf16(b)); }
inline u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  return pack_bf16(std::fma(low_bf16(a), low_bf16(b), low_bf16(c)), std::fma(high_bf16(a), high_bf16(b), high_bf16(c)));
}
inline u32 twice_low(u32 pair) { return u16(pair) * 0x10001u; }
inline u32 twice_high(u32 pair) { return twice_low(pair >> 16); }
inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline u8* shared_memory() { return dynamic_memory; }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - dynamic_memory; }
inline u8* shared_pointer(u32 address) { return dynamic_memory + address; }
inline void write_if(bool wanted, uint4* address, uint4 words) { wanted ? *address = words : words; }

inline u32 fresh_lane() { return host::current % 32; }
inline void sync_warp() { host::exchange(0); }
inline bool elect() { return sync_warp(), fresh_lane() == 0; }
inline int shuffle(int value, int lane) { return host::exchange(value)[lane]; }
inline float shuffle_xor(float value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }
inline u32 warp_max(u32 value) { const u32* all = host::exchange(value); return *std::max_element(all, all + 32); }
inline u32 warp_min(u32 value) { return ~warp_max(~value); }
inline bool any_lane(bool mine) { return warp_max(mine); }

inline void sync_block() { host::meet(host::named[0], THREADS); }
template <int COUNT> void meet_at(u32 id) { host::meet(host::named[id], COUNT); }
template <int COUNT> void pass_by(u32 id) { host::named[id].arrive(COUNT); }

struct Mbarrier {
  u64 arrivals : 12, pending : 12, parity : 1;
  long long bytes : 32;

  void update(u32 arrived, int expected) {
    ++host::progress;
    pending -= arrived, bytes += expected;
    if (!pending && !bytes) {
      pending = arrivals, parity ^= 1;
    }
  }
};

inline void init(Mbarrier& barrier, u32 arrivals) { barrier = {arrivals, arrivals, 0, 0}; }
inline void arrive(Mbarrier& barrier) { barrier.update(1, 0); }
inline void arrive_expecting(Mbarrier& barrier, u32 bytes) { barrier.update(1, bytes); }
inline void arrive_as_warp(Mbarrier& barrier) { barrier.update(elect(), 0); }

template <bool>
void wait(Mbarrier& barrier, u32 parity) {
  while (barrier.parity == parity) {
    host::pause();
  }
}

inline void check_bulk(const void* to, const void* from, u32 bytes) {
  if ((u64(to) | u64(from) | bytes) % 16) {
    std::abort();
  }
}

inline void bulk_store(void* to, const void* from, u32 bytes) { check_bulk(to, from, bytes), std::memcpy(to, from, bytes); }

inline void bulk_copy(void* to, const void* from, u32 bytes, Mbarrier& barrier, u64) {
  bulk_store(to, from, bytes), barrier.update(0, -bytes);
}

inline void bulk_add(void* to, const void* from, u32 bytes) {
  check_bulk(to, from, bytes);
  for (u32 i = 0; i < bytes / sizeof(float); ++i) {
    static_cast<float*>(to)[i] += static_cast<const float*>(from)[i];
  }
}

// Here an earlier tile has signalled whether it is awaited or not. This is the most signals that a wait has left out.
extern "C" { u32 most_unawaited; }

inline void follow_stores(const u32* counter, u32 signals) {
  while (*counter < signals) {
    host::pause();
  }
  most_unawaited = max(most_unawaited, *counter - signals);
}

#if HAS_TMA
// `tensor_map` in host_hopper.py writes it. Dimensions go innermost first.
struct TensorMap {
  u8* address;
  u64 element_bytes, swizzle_bytes, sizes[4], strides[4];
  u16 box[4];
  u64 unused[4];

  // Calls visit(its shared address, its place in the tensor or null) for each element, and returns their bytes.
  template <class Visit>
  int for_box(u32 shared, const int (&corner)[4], Visit visit) const {
    const int count = box[0] * box[1] * box[2] * box[3];
    for (int index = 0; index < count; ++index) {
      u8* place = address;
      for (int axis = 0, rest = index; axis < 4; rest /= box[axis++]) {
        const u64 at = corner[axis] + rest % box[axis];
        place = place && at < sizes[axis] ? place + at * strides[axis] : nullptr;
      }
      visit(host::swizzled(shared + index * element_bytes, swizzle_bytes), place);
    }
    if (shared % (swizzle_bytes ? 8 * swizzle_bytes : 128) || corner[0] * element_bytes % 16) {
      std::abort();  // the copy engine would fault, or swizzle otherwise
    }
    return count * element_bytes;
  }

  void copy(u32 to, Mbarrier& barrier, const int (&corner)[4]) const {
    barrier.update(0, -for_box(to, corner, [&](u32 own, const u8* place) {
      static const u64 zeros = 0;
      std::memcpy(dynamic_memory + own, place ? place : reinterpret_cast<const u8*>(&zeros), element_bytes);
    }));
  }
};

inline void tensor_copy(u32 to, const TensorMap& map, Mbarrier& barrier, int x, int y, int z = 0, int w = 0, u64 = 0) {
  map.copy(to, barrier, {x, y, z, w});
}

inline void tensor_copy_hinted(u32 to, const TensorMap& map, Mbarrier& barrier, int x, int y, u64) {
  tensor_copy(to, map, barrier, x, y);
}

inline void tensor_store(const TensorMap& map, u32 from, int x, int y) {
  map.for_box(from, {x, y}, [&](u32 own, u8* place) { place && std::memcpy(place, dynamic_memory + own, map.element_bytes); });
}

inline void prefetch(const TensorMap&, int = 0, int = 0, int = 0, int = 0) {}
inline void fence_barrier_init() {}
template <int> void wait_for_stores() {}
#endif

inline uint4 load_matrices(const void* row) {
  const auto* rows = host::exchange(static_cast<const u32*>(row)) + fresh_lane() / 4;
  const u32 pair = fresh_lane() % 4;
  return {rows[0][pair], rows[8][pair], rows[16][pair], rows[24][pair]};
}

inline uint4 load_matrices_transposed(const void* row) {
  const auto* rows = host::exchange(static_cast<const unsigned short*>(row)) + fresh_lane() % 4 * 2;
  const u32 column = fresh_lane() / 4;
  auto pair = [&](int matrix) { return rows[8 * matrix][column] | u32(rows[8 * matrix + 1][column]) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

enum class Type { BF16, F16 };

template <Type TYPE>
float low_of(u32 pair) { return TYPE == Type::F16 ? emu::F16::value(pair) : low_bf16(pair); }

template <Type TYPE = Type::BF16>
void mma(float (&d)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  const Operands* lanes = host::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const u32 lane = fresh_lane();
  for (u32 i = 0; i < 4; ++i) {
    for (u32 pair = 0; pair < 8; ++pair) {
      const u32 left = lanes[lane / 4 * 4 + pair % 4].a[i / 2 + pair / 4 * 2];
      const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + pair % 4].b[pair / 4];
      d[i] += low_of<TYPE>(left) * low_of<TYPE>(right) + low_of<TYPE>(left >> 16) * low_of<TYPE>(right >> 16);
    }
  }
}

inline void mma_f16(float (&d)[4], uint4 a, u32 b0, u32 b1) { mma<Type::F16>(d, a, b0, b1); }

// A copy spoils its place at once, and lands only when it is waited for.
inline void copy_piece_if(bool wanted, u32 to, const uint4* pieces, u32 index, u32 bytes) {
  if (uint4* place = reinterpret_cast<uint4*>(dynamic_memory + to); wanted) {
    *place = {~0u, ~0u, ~0u, ~0u};
    host::fibers[host::current].copies.emplace_back(place, bytes ? pieces[index] : uint4{});
  }
}

inline void copy_piece_or_zeros(bool exists, u32 to, const void* from) {
  check_bulk(dynamic_memory + to, from, sizeof(uint4));
  copy_piece_if(true, to, static_cast<const uint4*>(from), 0, exists * sizeof(uint4));
}

inline void wait_for_pieces() {
  for (auto [place, piece] : std::exchange(host::fibers[host::current].copies, {})) {
    *place = piece;
  }
}

#if CAPABILITY >= 90
template <bool TRANSPOSED = false>
void store_matrices(u32 row, uint4 matrices) {
  const u32* rows = host::exchange(row);
  for (u32 i = 0; i < 8; ++i) {
    const u32 own_row = fresh_lane() / 4, column = fresh_lane() % 4 * 2 + i % 2;
    const u32 address = rows[i / 2 * 8 + (TRANSPOSED ? column : own_row)] + 2 * (TRANSPOSED ? own_row : column);
    std::memcpy(dynamic_memory + address, reinterpret_cast<const bf16*>(&matrices) + i, sizeof(bf16));
  }
}

inline void store_matrices_transposed(u32 row, uint4 matrices) { store_matrices<true>(row, matrices); }
#endif

enum class Major { K, MN };

#if HAS_WGMMA
struct Operand {
  u32 address, slab_stride;

  static Operand at(u32 address, u32 slab_stride = 0) { return {address, slab_stride}; }

  Operand operator+(u32 bytes) const { return {address + bytes, slab_stride}; }

  bf16 element(Major major, u32 row, u32 depth) const {
    const u32 offset = major == Major::K ? row * 128 + 2 * depth : row / 64 * slab_stride + depth * 128 + row % 64 * 2;
    return *reinterpret_cast<const bf16*>(dynamic_memory + host::swizzled(address + offset, 128));
  }
};

template <Major MAJOR = Major::K, Type TYPE = Type::BF16, int COUNT, class A>
void wgmma(float (&sums)[COUNT], A a, Operand b, bool add) {
  float rows[2][WGMMA_DEPTH];
  const A* quad = host::exchange(a) + fresh_lane() / 4 * 4;
  for (u32 i = 0; i < 2 * WGMMA_DEPTH; ++i) {
    const u32 lower = i / WGMMA_DEPTH, depth = i % WGMMA_DEPTH;
    if constexpr (std::is_same_v<A, Operand>) {
      rows[lower][depth] = low_of<TYPE>(a.element(Major::K, threadIdx.x / 32 % 4 * 16 + 8 * lower + fresh_lane() / 4, depth));
    } else {
      rows[lower][depth] = low_of<TYPE>(reinterpret_cast<const bf16*>(quad + depth % 8 / 2)[depth / 8 * 4 + 2 * lower + depth % 2]);
    }
  }
  for (u32 i = 0; i < COUNT / 2; ++i) {
    float* own = sums + i / 2 * 4 + i % 2;
    float upper = add ? own[0] : 0, lower = add ? own[2] : 0;
    for (u32 depth = 0; depth < WGMMA_DEPTH; ++depth) {
      const float factor = low_of<TYPE>(b.element(MAJOR, i / 2 * 8 + fresh_lane() % 4 * 2 + i % 2, depth));
      upper += rows[0][depth] * factor, lower += rows[1][depth] * factor;
    }
    own[0] = upper, own[2] = lower;
  }
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}
inline void initialize(auto&) {}
template <int> void wgmma_wait() {}
#endif

// The experts' kernel needs these too. Its blocks wait only for work that a running block has claimed, so they may take turns.
inline void arrive_after_pieces(Mbarrier& barrier) { wait_for_pieces(), arrive(barrier); }
inline void write_if(bool wanted, uint2* address, uint2 words) { wanted ? *address = words : words; }
inline uint4 fetch_if(bool wanted, const uint4* address) { return wanted ? *address : uint4{}; }
inline u32 peek(const u32* address) { return *address; }
inline u32 count(const u32* counter) { return host::pause(), *counter; }
inline void signal(u32* counter) { ++*counter, ++host::progress; }
template <int COUNT> void sync_threads() { meet_at<COUNT>(1); }
inline u32 warp_add(u32 value) { const u32* all = host::exchange(value); return std::reduce(all, all + 32); }
inline u32 warp_or(u32 value) { const u32* all = host::exchange(value); return std::reduce(all, all + 32, 0u, std::bit_or()); }
inline u32 ballot(bool mine) { return warp_add(u32(mine) << fresh_lane()); }

// These only order or hint.
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }
inline void finish_loads() {}
inline void finish_stores() {}
inline void fence_shared_for_copies() {}
inline void admit_next_kernel() {}
inline void await_previous_kernel() {}
inline void pin(auto&) {}
template <int> void grow_registers() {}
template <int> void shrink_registers() {}

}  // namespace ptx
