// Synchronisation within a block, and time.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

DEVICE void sync_block() { __syncthreads(); }

// A barrier among the block's first COUNT threads.
template <int COUNT>
DEVICE void sync_threads() {
  asm volatile("barrier.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// The same barrier, which also tells every thread whether any passed true.
template <int COUNT>
DEVICE bool sync_threads_any(bool mine) {
  u32 any;
  asm volatile(
      "{ .reg .pred mine, any;\n"
      "  setp.ne.u32 mine, %1, 0;\n"
      "  barrier.red.or.pred any, 1, %2, mine;\n"
      "  selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(u32(mine)), "n"(COUNT)
      : "memory");
  return any;
}

// A barrier among one team of COUNT threads. A block has up to 14 teams.
template <int COUNT>
DEVICE void sync_team(int team) {
  asm volatile("barrier.sync %0, %1;" ::"r"(2 + team), "n"(COUNT) : "memory");
}

struct alignas(8) Mbarrier {
  u64 state;
};

DEVICE void init(Mbarrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Arrives only once the loads that `loaded` derives from have returned. A plain arrive can overtake a load from
// shared memory that is queued behind loads from global memory, and so can the bulk copy that it allows.
DEVICE void arrive_after(Mbarrier& barrier, u32 loaded) {
  u32 zero = gridDim.z - 1;  // which the compiler cannot know
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier) + loaded * zero) : "memory");
}

// Arrives, and keeps the phase open until bulk copies have delivered `bytes`.
DEVICE void arrive_expecting(Mbarrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Whether the latest finished phase has this parity. A new barrier counts as having finished an odd one.
DEVICE bool test_wait(Mbarrier& barrier, u32 parity) {
  u32 finished;
  asm volatile(
      "{ .reg .pred finished;\n"
      "  mbarrier.test_wait.parity.shared.b64 finished, [%1], %2;\n"
      "  selp.u32 %0, 1, 0, finished; }"
      : "=r"(finished)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return finished;
}

// The same, with a short sleep before it says no, which leaves the SM to other warps.
DEVICE bool try_wait(Mbarrier& barrier, u32 parity) {
#if CAPABILITY >= 90
  u32 finished;
  asm volatile(
      "{ .reg .pred finished;\n"
      "  mbarrier.try_wait.parity.shared.b64 finished, [%1], %2;\n"
      "  selp.u32 %0, 1, 0, finished; }"
      : "=r"(finished)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
#else
  const bool finished = test_wait(barrier, parity);
  if (!finished) {
    __nanosleep(20);
  }
#endif
  return finished;
}

// Until this thread's earlier loads have returned, which an arrival alone does not wait for.
DEVICE void finish_loads() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }

DEVICE void store_release(u32& flag, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&flag)), "r"(value) : "memory");
}

DEVICE u32 load_acquire(const u32& flag) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(&flag)) : "memory");
  return value;
}

// For a hint, which orders nothing.
DEVICE void store_relaxed(u32& flag, u32 value) { *static_cast<volatile u32*>(&flag) = value; }

DEVICE u32 load_relaxed(const u32& flag) { return *static_cast<const volatile u32*>(&flag); }

// Marks a poll that failed. The GPU just polls again; the emulator parks the thread until
// something that it polled has changed.
DEVICE void poll_failed() {}

// The same where nothing waits for this thread, which then leaves the issue slots to others for a while.
DEVICE void poll_later() { __nanosleep(40); }

// The same for a poll of host memory. The emulator lets the host run, rather than report a deadlock.
DEVICE void host_poll_failed() {}

// Names, for the emulator's reports, the record of the task table that this thread is running.
DEVICE void enter_task(int step, int record) {}

// Every thread of a warpgroup must make the same one of these two calls. Before Hopper, each keeps what it started with.
template <int COUNT>
DEVICE void shrink_registers() {
#if CAPABILITY >= 90
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

template <int COUNT>
DEVICE void grow_registers() {
#if CAPABILITY >= 90
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

DEVICE void sleep(u32 nanoseconds) { __nanosleep(nanoseconds); }

// This SM's clock.
DEVICE u32 cycles() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now)::"memory");
  return now;
}

DEVICE u64 long_cycles() {
  u64 now;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now)::"memory");
  return now;
}

// A coarse clock that all SMs share.
DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

}  // namespace ptx
