// Synchronisation among the warps of a block that have different roles.
#pragma once
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"

namespace ptx {

// Named barrier `id`, from 1 to 15, opens once THREADS threads have met at it or passed it.
template <int THREADS>
DEVICE void meet_at(u32 id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int THREADS>
DEVICE void pass_by(u32 id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// True in one lane. The whole warp must call it.
DEVICE bool elect() {
  u32 elected;
  asm volatile(
      "{ .reg .pred elected;\n"
      "  elect.sync _|elected, 0xffffffff;\n"
      "  selp.u32 %0, 1, 0, elected; }"
      : "=r"(elected));
  return elected;
}

DEVICE bool any_lane(bool mine) { return __any_sync(ALL_LANES, mine); }

// Until `try_wait` holds. A BOUNDED wait ends the launch with an error after two seconds, for unproven kernels.
template <bool BOUNDED = false>
DEVICE void wait(Mbarrier& barrier, u32 parity) {
  if constexpr (BOUNDED) {
    if (try_wait(barrier, parity)) {
      return;
    }
    for (const u32 start = nanoseconds(); !try_wait(barrier, parity);) {
      if (u32(nanoseconds()) - start > 2'000'000'000u) {
        __trap();
      }
    }
  } else {
    while (!try_wait(barrier, parity)) {
    }
  }
}

}  // namespace ptx
