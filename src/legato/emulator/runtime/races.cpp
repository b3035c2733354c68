// Remembers who touched each byte, and refuses two conflicting accesses that nothing orders.
// That catches a race on every schedule, and not only on those where it changes a result.
#include "runtime/runtime.h"

namespace emu {

constexpr size_t MANY_READS = 1024;
constexpr size_t PREFETCH_GRANULES = 4;
constexpr size_t PREFETCH_LINES = 3;
constexpr size_t HOST_LINE_BYTES = 64;

static bool writes(Use use) { return use >= Use::WRITE; }

static bool is_atomic(Use use) { return use == Use::ATOMIC_READ || use == Use::ATOMIC_WRITE; }

// The order of a mailbox's reuse may rest on a data dependency, which no clock sees. So another block may
// overwrite a store once it is signalled. If that is too early, the race is with the load that comes late.
static bool reuses_mailbox(const Access& earlier, const Access& later) {
  return earlier.use == Use::WRITE && later.use == Use::WRITE && earlier.stamp.block != later.stamp.block &&
         is_signalled(earlier.stamp);
}

static bool may_overlap(const Access& earlier, const Access& later) {
  return (is_atomic(earlier.use) && is_atomic(later.use)) || reuses_mailbox(earlier, later);
}

// Calls visit(granule's address, a bit for each byte of it that the range covers).
template <class Visit>
DEVICE void for_each_granule(const void* address, size_t bytes, Visit visit) {
  uintptr_t end = uintptr_t(address) + bytes;
  for (uintptr_t at = uintptr_t(address); at < end;) {
    uintptr_t granule = at - at % GRANULE_BYTES;
    uintptr_t stop = std::min(end, granule + GRANULE_BYTES);
    visit(granule, ~0ull >> (GRANULE_BYTES - (stop - at)) << (at - granule));
    at = stop;
  }
}

static std::string name_first_byte(uintptr_t granule, u64 bytes, const Block& block) {
  return name(reinterpret_cast<const void*>(granule + __builtin_ctzll(bytes)), block);
}

[[noreturn, gnu::cold]] static void refuse_race(Thread& me, uintptr_t granule, Access access, Access earlier) {
  std::string verb = access.use == Use::COPY ? "copies over " : writes(access.use) ? "writes " : "reads ";
  std::string what = verb + name_first_byte(granule, access.bytes & earlier.bytes, *me.block);
  if (earlier.use == Use::COPY) {
    fail(me, "tile in flight", what + " without having waited for " + name(earlier));
  }
  fail(me, "data race", what + ", and nothing orders that after " + name(earlier));
}

DEVICE void check_against(Thread& me, const std::vector<Access>& accesses, uintptr_t granule, const Access& access) {
  for (const Access& earlier : accesses) {
    if (earlier.bytes & access.bytes && !is_ordered(earlier.stamp, me) && !may_overlap(earlier, access)) {
      refuse_race(me, granule, access, earlier);
    }
  }
}

static void forget(std::vector<Access>& accesses, u64 bytes) {
  auto kept = accesses.begin();
  for (const Access& access : accesses) {
    if (u64 left = access.bytes & ~bytes) {
      *kept = access;
      kept++->bytes = left;
    }
  }
  accesses.erase(kept, accesses.end());
}

static void remember_write(History& history, const Access& write) {
  forget(history.reads, write.bytes);
  forget(history.writes, write.bytes);
  history.writes.push_back(write);
}

// A thread's later read stands for its earlier one. Searching on every read would cost too much, so this
// looks at the last alone, and at all only once they are many.
DEVICE void remember_read(std::vector<Access>& reads, const Thread& me, u64 bytes, Use use) {
  auto is_repeated = [&](const Access& earlier) {
    return earlier.stamp.agent == me.index && earlier.bytes == bytes && earlier.use == use;
  };
  if (reads.size() >= MANY_READS) {
    std::erase_if(reads, is_repeated);
  } else if (!reads.empty() && is_repeated(reads.back())) {
    reads.pop_back();
  }
  // Filled in place: copying a struct that was just built stalls the host.
  Access& read = reads.emplace_back();
  read.origin = me.origin;
  read.stamp = now(me);
  read.bytes = bytes;
  read.use = use;
}

static void check_fenced(Thread& me, const History& history, uintptr_t granule, const Access& copy) {
  for (const Access& earlier : history.writes) {
    u64 both = earlier.bytes & copy.bytes;
    if (both && earlier.use != Use::COPY && !is_fenced(earlier.stamp, me, Known::SHARED_FENCED)) {
      std::string where = name_first_byte(granule, both, *me.block);
      fail(me, "missing proxy fence", "copies over " + where + " with no fence after " + name(earlier));
    }
  }
}

// Accesses run through memory in order, and the lists lie all over the host's heap.
DEVICE History& shared_history(Block& block, uintptr_t granule) {
  size_t index = (granule - uintptr_t(block.shared)) / GRANULE_BYTES;
  const History& soon = block.histories[std::min(index + PREFETCH_GRANULES, block.histories.size() - 1)];
  __builtin_prefetch(soon.writes.data());
  for (size_t line = 0; line < PREFETCH_LINES; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(soon.reads.data()) + line * HOST_LINE_BYTES));
  }
  return block.histories[index];
}

void track_shared_read(Thread& me, const void* address, size_t bytes, Use use) {
  if (machine->past_deadline) {
    return;
  }
  for_each_granule(address, bytes, [&](uintptr_t granule, u64 touched) {
    History& history = shared_history(*me.block, granule);
    u64 unwritten = touched;
    for (const Access& write : history.writes) {
      if (write.bytes & touched && !is_ordered(write.stamp, me) && !(is_atomic(write.use) && is_atomic(use))) {
        refuse_race(me, granule, {me.origin, now(me), touched, use}, write);
      }
      unwritten &= ~write.bytes;
    }
    if (unwritten) {
      fail(me, "unwritten memory", "reads " + name_first_byte(granule, unwritten, *me.block) + " before any write");
    }
    remember_read(history.reads, me, touched, use);
  });
}

void track_shared_write(Thread& me, const void* address, size_t bytes, Access access) {
  if (machine->past_deadline) {
    return;
  }
  for_each_granule(address, bytes, [&](uintptr_t granule, u64 touched) {
    History& history = shared_history(*me.block, granule);
    access.bytes = touched;
    check_against(me, history.writes, granule, access);
    check_against(me, history.reads, granule, access);
    if (access.use == Use::COPY) {
      check_fenced(me, history, granule, access);
    }
    remember_write(history, access);
  });
}

// Only stores are remembered: most of global memory is read by everyone and written by no one.
void track_global(Thread& me, const void* address, size_t bytes, Access access) {
  if (machine->past_deadline) {
    return;
  }
  for_each_granule(address, bytes, [&](uintptr_t granule, u64 touched) {
    access.bytes = touched;
    if (auto found = machine->stores.find(granule); found != machine->stores.end()) {
      check_against(me, found->second.writes, granule, access);
    }
    if (writes(access.use)) {
      remember_write(machine->stores[granule], access);
    }
  });
}

bool is_stored(const void* address, size_t bytes) {
  bool stored = true;
  for_each_granule(address, bytes, [&](uintptr_t granule, u64 unwritten) {
    for (const Access& store : machine->stores[granule].writes) {
      unwritten &= ~store.bytes;
    }
    stored &= !unwritten;
  });
  return stored;
}

void check_copy_source(const Copy& copy, bool at_issue) {
  if (machine->past_deadline || !copy.source_is_writable) {
    return;
  }
  const Thread& issuer = *copy.issuer;
  for_each_granule(copy.from, copy.bytes, [&](uintptr_t granule, u64 touched) {
    auto found = machine->stores.find(granule);
    if (found == machine->stores.end()) {
      return;
    }
    for (const Access& store : found->second.writes) {
      if (store.bytes & touched && !is_fenced(store.stamp, issuer, Known::GLOBAL_FENCED)) {
        bool lacks_only_fence = at_issue && is_ordered(store.stamp, issuer);
        std::string kind = lacks_only_fence ? "missing proxy fence: " : "data race: ";
        std::string lack = lacks_only_fence ? ", and no fence" : ", and no release";
        std::string where = name_first_byte(granule, store.bytes & touched, *issuer.block);
        fail(kind + name(copy.access) + " reads " + where + lack + " orders that after " + name(store));
      }
    }
  });
}

}  // namespace emu
