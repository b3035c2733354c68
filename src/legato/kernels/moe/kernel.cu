// A layer of experts in one launch. Each SM's block groups, claims jobs until none is left, and combines.
#include "moe/combine.cuh"
#include "moe/grouping.cuh"
#include "moe/planner.cuh"
#include "moe/epilogue.cuh"

constexpr int PLANNER_WARP = CONSUMER_WARPS, ANNOUNCER_WARP = CONSUMER_WARPS + 1;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

DEVICE void set_up_barriers() {
  ptx::init(shared().job_wanted, 1);
  for (int seat = 0; seat < SEATS; ++seat) {
    ptx::init(shared().job_planned[seat], 1);
    ptx::init(shared().job_done[seat], CONSUMER_WARPS);
    ptx::init(shared().seat_empty[seat], 1);
  }
  for (int slot = 0; slot < SLOTS; ++slot) {
    ptx::init(shared().slot_full[slot], COPIER_THREADS + LOADER_THREADS);
    ptx::init(shared().slot_empty[slot], CONSUMER_WARPS);
  }
  ptx::fence_barrier_init();
}

DEVICE void run_jobs(const Problem& problem, u32 warp) {
  Multiplier multiplier{warp};
  for (u32 count = 0;; ++count) {
    wait(shared().job_planned, count);
    const Job& job = shared().jobs[count % SEATS];
    const u32 stage = uniform(job.stage);
    if (stage == FINISHED) {
      return;
    }
    const u32 rows = uniform(job.rows);
    Sums sums;
    multiplier.run(sums, problem.gemms[stage], job, rows);
    if constexpr (FACTORED) {
      load_factors(sums, problem.gemms[stage], job, warp);
    }
    if constexpr (BIASED) {
      load_biases(sums, problem.gemms[stage], job, warp);
    }
    if (stage == GATE_UP) {
      store_activations(sums, problem.gemms[GATE_UP], job, rows, warp);
    } else {
      store_terms(sums, problem.gemms[DOWN], job, rows, warp);
    }
    ptx::sync_warp();
    ptx::arrive_as_warp(shared().job_done[count % SEATS]);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void moe(const __grid_constant__ Maps maps,
                                                             const __grid_constant__ Problem problem) {
  const u32 warp = uniform(threadIdx.x / LANES);
  if (warp == PLANNER_WARP && ptx::elect()) {
    ptx::prefetch(maps.weights[GATE_UP]);
    set_up_barriers();
  }
  group_choices(problem);
  if (warp < CONSUMER_WARPS) {
    ptx::grow_registers<CONSUMER_REGISTERS>();
    run_jobs(problem, warp);
    combine(problem, warp);
  } else {
    ptx::shrink_registers<PRODUCER_REGISTERS>();
    if (warp == PLANNER_WARP) {
      plan_jobs(problem);
    } else if (warp > ANNOUNCER_WARP) {
      load_jobs(problem, maps, threadIdx.x % LOADER_THREADS);
    } else if (ptx::elect()) {
      announce_jobs();
    }
  }
}
