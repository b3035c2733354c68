// ptx/wgmma.cuh for cards without wgmma. Each warp multiplies its own 16 rows by `mma`, and is done when it returns.
#pragma once
#include "generated/architecture.cuh"
#include "ptx/half.cuh"
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"

namespace ptx {

#if HAS_WGMMA
template <int COUNT, class A>
DEVICE void wgmmas(float (&sums)[1][COUNT], A a, Operand b, bool add) {
  wgmma(sums[0], a(0), b, add);
}
#else
struct Operand {
  u32 slab;  // a `shared_address`
  u32 slab_stride;
  u32 offset;  // known at compile time, and so kept apart: it then costs a load no arithmetic

  DEVICE static Operand at(u32 address, u32 slab_stride = 0) { return {address, slab_stride, 0}; }

  // By whole eights of rows, and along a row by whole depths.
  DEVICE Operand operator+(u32 bytes) const { return {slab, slab_stride, offset + bytes}; }

  // The first or the second piece from here on, in one of the rows.
  DEVICE const u8* piece(u32 row, u32 second) const {
    const u32 own = slab + row * SLAB_ROW_BYTES + (second ^ row % 8) * 16, along = offset % SLAB_ROW_BYTES;
    return shared_pointer(own ^ along) + (offset - along);
  }
};

DEVICE void wgmma_fence() {}

DEVICE void wgmma_commit() {}

// The caller may then let a copy overwrite the operands.
template <int PENDING>
DEVICE void wgmma_wait() {
  finish_loads();
}

template <int COUNT>
DEVICE void initialize(float (&)[COUNT]) {}

// The B operands of two mmas, for the 16 columns from `column` on.
template <Major MAJOR>
DEVICE uint4 load_columns(Operand b, int column) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (MAJOR == Major::K) {
    return load_matrices((b + column * SLAB_ROW_BYTES).piece(lane / 16 * 8 + lane % 8, lane / 8 % 2));
  } else {
    const u32 bytes = column / SLAB_COLUMNS * b.slab_stride + column % SLAB_COLUMNS * 2;
    return load_matrices_transposed((b + bytes).piece(lane % 16, lane / 16));
  }
}

// sums[i] += a(i) * b, for which `b` is loaded once. With a single panel, those loads take longer than the mmas.
template <Major MAJOR = Major::K, Type TYPE = Type::BF16, int PANELS, int COUNT, class A>
DEVICE void wgmmas(float (&sums)[PANELS][COUNT], A a, Operand b, bool add) {
  static_assert(COUNT % 8 == 0, "columns are loaded 16 at a time");
  if (!add) {
#pragma unroll
    for (int i = 0; i < PANELS * COUNT; ++i) {
      sums[i / COUNT][i % COUNT] = 0;
    }
  }
  auto multiply = [&](int first, u32 b0, u32 b1) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      auto& own = reinterpret_cast<float(&)[4]>(sums[panel][first]);
      TYPE == Type::F16 ? mma_f16(own, a(panel), b0, b1) : mma(own, a(panel), b0, b1);
    }
  };
#pragma unroll
  for (int first = 0; first < COUNT; first += 8) {
    const uint4 columns = load_columns<MAJOR>(b, 2 * first);
    multiply(first, columns.x, columns.y);
    multiply(first + 4, columns.z, columns.w);
  }
}

template <Major MAJOR = Major::K, Type TYPE = Type::BF16, int COUNT>
DEVICE void wgmma(float (&sums)[COUNT], uint4 a, Operand b, bool add) {
  wgmmas<MAJOR, TYPE>(reinterpret_cast<float(&)[1][COUNT]>(sums), [&](int) { return a; }, b, add);
}

template <Major MAJOR = Major::K, Type TYPE = Type::BF16, int COUNT>
DEVICE void wgmma(float (&sums)[COUNT], Operand a, Operand b, bool add) {
  const u32 row = threadIdx.x % WARPGROUP_THREADS / 32 * 16 + threadIdx.x % 16;
  wgmma<MAJOR, TYPE>(sums, load_matrices(a.piece(row, threadIdx.x / 16 % 2)), b, add);
}
#endif

}  // namespace ptx
