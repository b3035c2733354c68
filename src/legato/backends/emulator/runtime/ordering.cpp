// Happens-before: how synchronisation moves knowledge between threads.
#include "runtime/runtime.h"

namespace emu {

// Nothing that the kernel does orders the accesses of two blocks.
static bool knows(const Thread& me, Stamp earlier, Known how) {
  return earlier.block == me.block->index && me.known->covers(earlier, how);
}

bool is_ordered(Stamp earlier, const Thread& me) {
  return knows(me, earlier, Known::HAPPENED) || (earlier.agent == me.index && earlier.block == me.block->index);
}

bool is_fenced(Stamp earlier, const Thread& me, Known fence) { return knows(me, earlier, fence); }

static void release_own_accesses(Thread& me, Clock& into) {
  into.learn(now(me));
  ++me.time;
}

void release(Thread& me, Clock& into) {
  into.join(*me.known);
  release_own_accesses(me, into);
}

void acquire(Thread& me, const Snapshot& released) {
  auto& last = me.warp->last_acquire;
  if (last.acquired == released && last.after == me.known) {
    return;
  }
  if (last.acquired != released || last.before != me.known) {
    auto joined = std::make_shared<Clock>(*me.known);
    joined->join(*released);
    last = {me.known, released, std::move(joined)};
  }
  me.known = last.after;
}

void synchronize(std::span<Thread* const> threads) {
  const Clock* previous = threads[0]->known.get();
  auto all = std::make_shared<Clock>(*previous);
  for (Thread* thread : threads) {
    if (thread->known.get() != previous) {
      previous = thread->known.get();
      all->join(*previous);
    }
    release_own_accesses(*thread, *all);
  }
  for (Thread* thread : threads) {
    thread->known = all;
  }
}

void fence(Thread& me, Known kind) {
  auto fenced = std::make_shared<Clock>(*me.known);
  release_own_accesses(me, *fenced);
  fenced->fence(kind);
  me.known = std::move(fenced);
}

}  // namespace emu
