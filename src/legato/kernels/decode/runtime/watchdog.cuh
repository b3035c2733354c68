// Bounds every wait.
//
// A thread that gives up runs on through the step, skipping its waits, so that it still meets every
// barrier. The step's vote then discards the result and makes everyone leave.
#pragma once
#include "decode/runtime/ranks.cuh"
#include "ptx/sync.cuh"

constexpr int QUIET_TICKS = 2;  // a short wait may span these, and must not pay for a load from the host

struct Watchdog {
  const Arguments& args;
  int patience = args.patience;  // 0 once this thread has given up
  u32 place = 0;                 // the step above, the task's index in this worker's queue below

  DEVICE bool gave_up() const { return patience == 0; }

  DEVICE void give_up() { patience = 0; }

  DEVICE bool has_lost_a_rank() const { return ptx::peek<ptx::Scope::SYSTEM>(args.stop_flag + 1); }

  DEVICE void enter(int step, int queue_start, int record) {
    place = gave_up() ? place : step << PLACE_BITS | (record - queue_start);
    ptx::enter_task(step, record);
  }

  // Calls `ready` until it returns true. Lanes that call this together give up together.
  //
  // A wait FOR_RANKS also ends once the host has lost one. The thread goes on with stale words but keeps its
  // other waits, so that its own rank reaches the vote in good order. The host discards what comes of that.
  template <bool FOR_RANKS = false, class Ready>
  DEVICE void wait(Ready ready) {
    u32 last = 0;
    int ticks = 0;
    while (!ready()) {
      // However long another process held the GPU, that counts as one tick.
      u32 now = ptx::cycles();
      bool ticked = (now ^ last) >= TICK_CYCLES;
      ticks += ticked;
      last = now;
      if (ticks > patience) {
        give_up();
        return;
      }
      if (FOR_RANKS && ticked && ticks > QUIET_TICKS && has_lost_a_rank()) {
        return;
      }
      ptx::poll_failed();
    }
  }

  // Tells the host where this thread gave up, if it did. The complement keeps the earliest place.
  DEVICE void report() const {
    if (gave_up()) {
      ptx::post_max(args.stalls + worker(), ~place);
    }
  }
};
