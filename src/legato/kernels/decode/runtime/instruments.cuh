// The oracle's compile-time variants. With TRACE and JITTER off, nothing here leaves an instruction.
#pragma once
#include "decode/sampling/noise.cuh"
#include "decode/runtime/ranks.cuh"
#include "decode/runtime/shared.cuh"

// Times each task in each consumer warp. Every step overwrites the one before it. Moments come from
// the common clock, since each SM's own drifts; the waits for tiles are too short for it.
struct Tracer {
  u32 start = 0;
  u32 inputs_ready = 0;
  u32 tile_wait = 0;
  u32 head_start = 0;  // what it did before it asked for its inputs counts as coming after them

  DEVICE void begin_task() {
    if constexpr (TRACE) {
      start = ptx::nanoseconds();
      inputs_ready = start;
      tile_wait = 0;
      head_start = 0;
    }
  }

  DEVICE void await_inputs() {
    if constexpr (TRACE) {
      head_start = ptx::nanoseconds() - start;
    }
  }

  DEVICE void got_inputs() {
    if constexpr (TRACE) {
      inputs_ready = ptx::nanoseconds() - head_start;
    }
  }

  template <class Wait>
  DEVICE void time_tile_wait(Wait wait) {
    if constexpr (TRACE) {
      tile_wait -= ptx::cycles();
    }
    wait();
    if constexpr (TRACE) {
      tile_wait += ptx::cycles();
    }
  }

  DEVICE void end_task(const Arguments& args, int record) {
    if constexpr (TRACE) {
      uint4 times = {start, inputs_ready, tile_wait, u32(ptx::nanoseconds())};
      if (threadIdx.x % LANES == 0) {
        ptx::write(reinterpret_cast<uint4*>(args.trace) + record * CONSUMER_WARPS + threadIdx.x / LANES, times);
      }
    }
  }

  // Gives the rate of this SM's clock, by pairing it with the common one at the launch's start (0) or end (1).
  DEVICE static void align_clocks(const Arguments& args, int which) {
    if constexpr (TRACE) {
      if (threadIdx.x == 0) {
        ulonglong2 clocks = {ptx::nanoseconds(), ptx::long_cycles()};
        ptx::write(reinterpret_cast<ulonglong2*>(args.trace_clocks) + 2 * worker() + which, clocks);
      }
    }
  }
};

// Delays warps at random, to bring out orders that an undisturbed GPU almost never takes.
struct Jitter {
  static constexpr u32 ONE_IN = 32;
  static constexpr u32 LONGEST_NANOSECONDS = 1 << 15;
  u32 calls = 0;

  DEVICE void maybe_pause(const Arguments& args) {
    if constexpr (JITTER) {
      u64 warp = blockIdx.x * THREADS + threadIdx.x / LANES;
      u64 bits = noise(noise(args.jitter_seed, warp), calls++);
      if (bits % ONE_IN == 0) {
        ptx::sleep((bits >> 32) % LONGEST_NANOSECONDS);
      }
    }
  }
};
