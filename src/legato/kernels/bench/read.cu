// The read ceiling: every byte once, and nothing else.
#include "ptx/types.cuh"

// This thread's part of `count` 16-byte vectors, folded into one word.
DEVICE u32 digest(const uint4* vectors, u64 count) {
  const u64 stride = u64(gridDim.x) * blockDim.x;
  u32 folded = 0;
#pragma unroll 8
  for (u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x; index < count; index += stride) {
    const uint4 vector = __ldcs(vectors + index);  // evict first, as the decode kernel's weights are
    folded ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  return folded;
}

// The search for `needle` costs no traffic, and keeps the compiler from dropping the loads.
extern "C" __global__ void read_all(const uint4* first, u64 first_count, const uint4* second, u64 second_count,
                                    u32 needle, u32* found) {
  if ((digest(first, first_count) ^ digest(second, second_count)) == needle) {
    *found = 1;
  }
}
