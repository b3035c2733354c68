// The host twin of kernels/ptx/sync.cuh.
#pragma once
#include "ptx/types.cuh"

namespace emu {

// In runtime/barriers.cpp. Returns whether any of the `count` threads voted true.
bool barrier(int id, int count, bool is_vote, bool vote);

}  // namespace emu

namespace ptx {

// In runtime/barriers.cpp.
void sync_block();
void store_release(u32& flag, u32 value);
u32 load_acquire(const u32& flag);

// Only the lookahead reads hints, and it touches nothing else, so the order that these add hides no race.
DEVICE void store_relaxed(u32& flag, u32 value) { store_release(flag, value); }

DEVICE u32 load_relaxed(const u32& flag) { return load_acquire(flag); }

template <int COUNT>
DEVICE void sync_threads() {
  emu::barrier(1, COUNT, false, false);
}

template <int COUNT>
DEVICE bool sync_threads_any(bool mine) {
  return emu::barrier(1, COUNT, true, mine);
}

template <int COUNT>
DEVICE void sync_team(int team) {
  emu::barrier(2 + team, COUNT, false, false);
}

struct alignas(8) Mbarrier {
  u64 state;
};

// In runtime/mbarriers.cpp.
void init(Mbarrier& barrier, u32 arrivals);
void arrive(Mbarrier& barrier);
DEVICE void arrive_after(Mbarrier& barrier, u32) { arrive(barrier); }  // here a load returns at once
void arrive_expecting(Mbarrier& barrier, u32 bytes);
bool try_wait(Mbarrier& barrier, u32 parity);

DEVICE bool test_wait(Mbarrier& barrier, u32 parity) { return try_wait(barrier, parity); }

// In runtime/polling.cpp.
void poll_failed();
void host_poll_failed();

DEVICE void poll_later() { poll_failed(); }

// In runtime/scheduler.cpp.
void enter_task(int step, int record);
void sleep(u32 nanoseconds);
u64 long_cycles();
u64 nanoseconds();

DEVICE u32 cycles() { return long_cycles(); }

// A fiber has no register budget.
template <int COUNT>
DEVICE void shrink_registers() {}

template <int COUNT>
DEVICE void grow_registers() {}

}  // namespace ptx
