// Attention's gradients on the tensor cores. One block stays on each SM, and claims tiles until none is left.
#include "attention/backward/adder.cuh"
#include "attention/backward/loader.cuh"
#include "attention/backward/one_pass.cuh"
#include "attention/backward/two_passes.cuh"

constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

DEVICE void set_up_shared() {
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) {
      ptx::init(shared().tile_planned[i], 1);
      ptx::init(shared().seat_empty[i], CONSUMER_WARPS + ADDERS);
      ptx::init(shared().own_full[i], 1);
      ptx::init(shared().own_empty[i], CONSUMER_WARPS);
      ptx::init(shared().crossed[i], PASS == Pass::ALL ? CONSUMER_WARPS : GROUP_WARPS);
      ptx::init(shared().term_full[i], CONSUMER_WARPS);
      ptx::init(shared().term_empty[i], 1);
    }
    for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::init(shared().slot_full[slot], 1);
      ptx::init(shared().slot_empty[slot], CONSUMER_WARPS);
    }
    ptx::fence_barrier_init();
  }
  ptx::sync_block();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention_backward(const __grid_constant__ Maps maps,
                                                                            const __grid_constant__ Problem problem) {
  const u32 warp = uniform(threadIdx.x / LANES);
  set_up_shared();
  if (warp < CONSUMER_WARPS) {
    ptx::grow_registers<CONSUMER_REGISTERS>();
    if constexpr (PASS == Pass::ALL) {
      OnePass(problem, warp).run();
    } else if constexpr (PASS == Pass::KEYS) {
      KeysPass(problem, warp).run();
    } else {
      static_assert(PASS == Pass::ALL || PASS == Pass::KEYS || PASS == Pass::QUERIES);
      QueriesPass(problem, warp).run();
    }
  } else {
    ptx::shrink_registers<PRODUCER_REGISTERS>();
    if (warp < CONSUMER_WARPS + ADDERS && ptx::elect()) {
      add_terms(problem, warp - CONSUMER_WARPS);
    } else if (warp == CONSUMER_WARPS + ADDERS && ptx::elect()) {
      Loader{problem, maps}.run();
    }
  }
}
