// Happens-before: how synchronisation moves knowledge between threads.
#include "runtime/runtime.h"

namespace emu {

[[gnu::noinline]] static bool knows_by_signal(const Thread& me, Stamp earlier, Known how) {
  int signals = me.known->signals_of(earlier.block);
  return signals && machine->blocks[earlier.block].signals[signals - 1].covers(earlier, how);
}

DEVICE bool knows(const Thread& me, Stamp earlier, Known how) {
  return (earlier.block == me.block->index && me.known->covers(earlier, how)) || knows_by_signal(me, earlier, how);
}

bool is_ordered(Stamp earlier, const Thread& me) {
  return (earlier.agent == me.index && earlier.block == me.block->index) || knows(me, earlier, Known::HAPPENED);
}

bool is_signalled(Stamp earlier) {
  const std::vector<Clock>& signals = machine->blocks[earlier.block].signals;
  return !signals.empty() && signals.back().covers(earlier, Known::HAPPENED);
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

void release_to_blocks(Thread& me, Snapshot& counter) {
  std::vector<Clock>& signals = me.block->signals;
  signals.push_back(signals.empty() ? blank_clock() : signals.back());
  release(me, signals.back());
  auto joined = std::make_shared<Clock>(counter ? *counter : blank_clock());
  joined->join_signals(*me.known);
  joined->learn_signals(me.block->index, signals.size());
  counter = std::move(joined);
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
