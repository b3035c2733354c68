// What the 32 lanes of a warp do together. All of them must make each call.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE void sync_warp() { __syncwarp(); }

DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }

DEVICE int shuffle(int value, int lane) { return __shfl_sync(ALL_LANES, value, lane); }

// Bit i is lane i's answer.
DEVICE u32 ballot(bool mine) { return __ballot_sync(ALL_LANES, mine); }

DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }

DEVICE u32 warp_min(u32 value) { return __reduce_min_sync(ALL_LANES, value); }

DEVICE u32 warp_add(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

DEVICE u32 warp_or(u32 value) { return __reduce_or_sync(ALL_LANES, value); }

// d[16 x 8] += a[16 x 16] * b[16 x 8], in bf16 with float32 sums. With g = lane / 4 and t = lane % 4:
//   a.x: row g, columns 2t and 2t + 1    a.y: row g + 8    a.z, a.w: the same, 8 columns on
//   b0:  column g, rows 2t and 2t + 1    b1: 8 rows on
//   d[0], d[1]: row g, columns 2t and 2t + 1    d[2], d[3]: row g + 8
DEVICE void mma(float (&d)[4], uint4 a, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same word in a register of its own. An mma's operand needs four adjacent registers, and the compiler would rather
// gather them before every mma than once.
DEVICE u32 moved(u32 word) { return word ^ (gridDim.z - 1); }

// Four 8 x 8 bf16 matrices from shared memory. Lane 8m + r points at row r of matrix m, and each
// lane gets columns 2t and 2t + 1 of row g of every matrix.
DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// The same, but each lane gets rows 2t and 2t + 1 of column g.
DEVICE uint4 load_matrices_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// An 8 x 8 matrix of 16-bit values, held as one of those is.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace ptx
