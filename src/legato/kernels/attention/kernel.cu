// Attention on the tensor cores. One block stays on each SM, and claims tiles of queries until none is left.
#include "attention/consumer.cuh"
#include "attention/loader.cuh"
#include "attention/planner.cuh"

constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;

DEVICE void set_up_shared() {
  if (threadIdx.x == 0) {
    ptx::init(shared().tile_wanted, 1);
    for (int seat = 0; seat < 2; ++seat) {
      ptx::init(shared().tile_planned[seat], 1);
      ptx::init(shared().queries_full[seat], COPIER_THREADS);
      ptx::init(shared().seat_empty[seat], CONSUMER_WARPS);
    }
    for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::init(shared().slot_full[slot], FP8_KV ? WIDENERS : COPIER_THREADS);
      ptx::init(shared().slot_empty[slot], CONSUMER_WARPS);
      if constexpr (FP8_KV) {
        ptx::init(shared().slot_landed[slot], COPIER_THREADS);
      }
    }
    ptx::fence_barrier_init();
  }
  ptx::sync_block();
}

// With pages, `keys` and `values` are the two maps that PagedBlock describes.
extern "C" __global__ __launch_bounds__(THREADS, 1) void attention(const __grid_constant__ ptx::TensorMap queries,
                                                                   const __grid_constant__ ptx::TensorMap keys,
                                                                   const __grid_constant__ ptx::TensorMap values,
                                                                   const __grid_constant__ Problem problem) {
  const u32 warp = uniform(threadIdx.x / LANES);
  if (warp == CONSUMER_WARPS && ptx::elect()) {
    ptx::prefetch(queries);
    ptx::prefetch(keys);
    ptx::prefetch(values);
  }
  if constexpr (CHUNKED) {
    ptx::admit_next_kernel();
  }
  set_up_shared();
  if (warp < CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) {
      ptx::grow_registers<CONSUMER_REGISTERS>();
    }
    Consumer(problem, warp).run();
  } else {
    if constexpr (CONSUMERS > 1) {
      ptx::shrink_registers<PRODUCER_REGISTERS>();
    }
    if (FP8_KV && warp >= CONSUMER_WARPS + 4 - WIDENERS) {
      widen_blocks(warp % WIDENERS);
    } else if (warp == CONSUMER_WARPS && is_copier()) {
      plan_tiles(problem, queries);
    } else if (warp == CONSUMER_WARPS + 1 && is_copier()) {
      if constexpr (PAGED) {
        load_blocks<PagedBlock>(problem, keys, values);
      } else {
        load_blocks<PlainBlock>(problem, keys, values);
      }
    }
    retire_copier();
  }
}
