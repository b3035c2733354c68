// `store_matrices` of ptx/wgmma.cuh for cards before Hopper, as plain stores.
#pragma once
#include "generated/architecture.cuh"
#include "ptx/roles.cuh"

#if CAPABILITY < 90
namespace ptx {

DEVICE void store_matrices(u32 row, uint4 m) {
  const u32 lane = fresh_lane(), pairs[] = {m.x, m.y, m.z, m.w};
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    reinterpret_cast<u32*>(shared_pointer(shuffle(row, 8 * matrix + lane / 4)))[lane % 4] = pairs[matrix];
  }
}

}  // namespace ptx
#endif
