// Counters in global memory: the only way in which one block's plain stores come before another's loads.
#include "ptx/memory.cuh"
#include "runtime/runtime.h"

namespace emu {

static void signal(Thread& me, u32* counter) {
  check_global(me, counter, sizeof *counter, sizeof *counter, Use::ATOMIC_WRITE);
  land_posts_within_rank(*me.block);
  release_to_blocks(me, machine->counters[counter]);
  ++*counter;
  changed(counter);
  maybe_end_turn(me);
}

static u32 count(Thread& me, const u32* counter) {
  u32 value;
  poll_global(me, counter, &value, sizeof value, ptx::Scope::GPU);
  if (auto released = machine->counters.find(counter); released != machine->counters.end()) {
    acquire(me, released->second);
  }
  return value;
}

void check_published(const void* address, u32 bytes) {
  Thread& me = caller();
  if (!machine->past_deadline && !is_stored(address, bytes)) {
    fail(me, "unwritten memory", "fetches " + name(address, *me.block) + " before any write");
  }
}

}  // namespace emu

void ptx::signal(u32* counter) { emu::signal(emu::caller(), counter); }

u32 ptx::count(const u32* counter) { return emu::count(emu::caller(), counter); }
