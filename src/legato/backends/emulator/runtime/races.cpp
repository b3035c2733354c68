// Remembers who touched each byte, and refuses two conflicting accesses that nothing orders.
// That catches a race on every schedule, and not only on those where it changes a result.
#include "runtime/runtime.h"

namespace emu {

static bool writes(Use use) { return use >= Use::WRITE; }

static bool is_atomic(Use use) { return use == Use::ATOMIC_READ || use == Use::ATOMIC_WRITE; }

static bool conflict(const Access& a, const Access& b) {
  return a.bytes & b.bytes && (writes(a.use) || writes(b.use)) && !(is_atomic(a.use) && is_atomic(b.use));
}

// Calls visit(granule's address, a bit for each byte of it that the range covers).
template <class Visit>
static void for_each_granule(const void* address, size_t bytes, Visit visit) {
  uintptr_t end = uintptr_t(address) + bytes;
  for (uintptr_t at = uintptr_t(address); at < end;) {
    uintptr_t granule = at - at % GRANULE_BYTES;
    uintptr_t stop = std::min(end, granule + GRANULE_BYTES);
    visit(granule, u16((1u << (stop - granule)) - (1u << (at - granule))));
    at = stop;
  }
}

static std::string name_first_byte(uintptr_t granule, u16 bytes, const Block& block) {
  return name(reinterpret_cast<const void*>(granule + __builtin_ctz(bytes)), block);
}

[[noreturn, gnu::cold]] static void refuse_race(Thread& me, uintptr_t granule, Access access, Access earlier) {
  std::string verb = access.use == Use::COPY ? "copies over " : writes(access.use) ? "writes " : "reads ";
  std::string what = verb + name_first_byte(granule, access.bytes & earlier.bytes, *me.block);
  if (earlier.use == Use::COPY) {
    fail(me, "tile in flight", what + " without having waited for " + name(earlier));
  }
  fail(me, "data race", what + ", and nothing orders that after " + name(earlier));
}

// Returns which of the accessed bytes have ever been written.
static u16 check_history(Thread& me, const History& history, uintptr_t granule, const Access& access) {
  u16 written = 0;
  for (const Access& earlier : history) {
    if (conflict(earlier, access) && !is_ordered(earlier.stamp, me)) {
      refuse_race(me, granule, access, earlier);
    }
    written |= writes(earlier.use) ? earlier.bytes : 0;
  }
  return written & access.bytes;
}

// A write stands for all earlier accesses to its bytes, and a read for the reads that it follows.
static void remember(Thread& me, History& history, const Access& access) {
  for (size_t i = 0; i < history.size();) {
    Access& earlier = history[i];
    if (writes(access.use) || (earlier.use == access.use && is_ordered(earlier.stamp, me))) {
      earlier.bytes &= ~access.bytes;
    }
    if (earlier.bytes) {
      ++i;
    } else {
      earlier = history.back();
      history.pop_back();
    }
  }
  history.push_back(access);
}

static void check_fenced_before_overwrite(Thread& me, const History& history, uintptr_t granule) {
  for (const Access& earlier : history) {
    if (earlier.use == Use::WRITE && !is_fenced(earlier.stamp, me, Known::SHARED_FENCED)) {
      std::string where = name_first_byte(granule, earlier.bytes, *me.block);
      fail(me, "missing proxy fence", "copies over " + where + " with no fence after " + name(earlier));
    }
  }
}

void track_shared(Thread& me, const void* address, size_t bytes, Access access) {
  if (machine->past_deadline) {
    return;
  }
  for_each_granule(address, bytes, [&](uintptr_t granule, u16 touched) {
    History& history = me.block->histories[(granule - uintptr_t(me.block->shared)) / GRANULE_BYTES];
    access.bytes = touched;
    u16 unwritten = touched & ~check_history(me, history, granule, access);
    if (unwritten && !writes(access.use)) {
      fail(me, "unwritten memory", "reads " + name_first_byte(granule, unwritten, *me.block) + " before any write");
    }
    if (access.use == Use::COPY) {
      check_fenced_before_overwrite(me, history, granule);
    }
    remember(me, history, access);
  });
}

// Only stores are remembered: most of global memory is read by everyone and written by no one.
void track_global(Thread& me, const void* address, size_t bytes, Access access) {
  if (machine->past_deadline) {
    return;
  }
  for_each_granule(address, bytes, [&](uintptr_t granule, u16 touched) {
    access.bytes = touched;
    if (auto found = machine->stores.find(granule); found != machine->stores.end()) {
      check_history(me, found->second, granule, access);
    }
    if (writes(access.use)) {
      remember(me, machine->stores[granule], access);
    }
  });
}

void check_copy_source(const Copy& copy, bool at_issue) {
  if (machine->past_deadline) {
    return;
  }
  const Thread& issuer = *copy.issuer;
  for_each_granule(copy.from, copy.bytes, [&](uintptr_t granule, u16) {
    auto found = machine->stores.find(granule);
    if (found == machine->stores.end()) {
      return;
    }
    for (const Access& store : found->second) {
      if (!is_fenced(store.stamp, issuer, Known::GLOBAL_FENCED)) {
        bool ordered = at_issue && is_ordered(store.stamp, issuer);
        fail(std::string(ordered ? "missing proxy fence: " : "data race: ") + name(copy.access) + " reads " +
             name_first_byte(granule, store.bytes, *issuer.block) + ", and no " + (ordered ? "fence" : "release") +
             " orders that after " + name(store));
      }
    }
  });
}

}  // namespace emu
