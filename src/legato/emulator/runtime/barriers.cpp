// A block's barriers, and its flags in shared memory.
#include "runtime/runtime.h"

namespace emu {

static void open(Barrier& barrier, Thread& last) {
  // In thread order, neighbours share their clocks, which makes the join cheap.
  std::ranges::sort(barrier.arrived);
  synchronize(barrier.arrived);
  for (Thread* thread : barrier.arrived) {
    thread->barrier_vote = barrier.any;
    --thread->warp->away;
    if (thread != &last) {
      resume(*thread);
    }
  }
  barrier.arrived.clear();
}

static bool meet(Thread& me, int id, int count, bool is_vote, bool vote) {
  Barrier& barrier = me.block->barriers[id];
  if (barrier.arrived.empty()) {
    barrier.count = count;
    barrier.is_vote = is_vote;
    barrier.any = false;
  } else if (barrier.count != count || barrier.is_vote != is_vote) {
    const Thread& first = *barrier.arrived.front();
    fail(me, "mismatched barrier",
         "joins barrier " + std::to_string(id) + " with another count or operation than " + name(first, first.origin));
  }
  leave_collectives(me, "waits at a barrier");
  barrier.any |= vote;
  barrier.arrived.push_back(&me);
  if (int(barrier.arrived.size()) == count) {
    open(barrier, me);
    maybe_end_turn(me);
  } else {
    suspend(me, Waiting::BARRIER);
  }
  return me.barrier_vote;
}

bool barrier(int id, int count, bool is_vote, bool vote) { return meet(caller(), id, count, is_vote, vote); }

}  // namespace emu

void ptx::sync_block() { emu::meet(emu::caller(), 0, emu::machine->launch.threads, false, false); }

void ptx::store_release(u32& flag, u32 value) {
  emu::Thread& me = emu::caller();
  emu::check_shared(me, &flag, sizeof flag, sizeof flag, emu::Use::ATOMIC_WRITE);
  auto released = std::make_shared<emu::Clock>(emu::blank_clock());
  emu::release(me, *released);
  me.block->flags[&flag] = std::move(released);
  flag = value;
  emu::changed(&flag);
  emu::maybe_end_turn(me);
}

u32 ptx::load_acquire(const u32& flag) {
  emu::Thread& me = emu::caller();
  emu::maybe_yield(me);
  emu::check_shared(me, &flag, sizeof flag, sizeof flag, emu::Use::ATOMIC_READ);
  if (auto released = me.block->flags.find(&flag); released != me.block->flags.end()) {
    emu::acquire(me, released->second);
  }
  emu::watch(me, &flag);
  if (emu::machine->diagnosing) {
    emu::machine->failed_polls[&me].push_back(emu::name(&flag, *me.block) + " to change from " + std::to_string(flag));
  }
  return flag;
}
