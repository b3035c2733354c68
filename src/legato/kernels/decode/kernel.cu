// The decode loop. Each block is a worker that runs its queue of tasks once for every token:
// eight consumer warps compute, and a third warpgroup streams weights and KV to them.
#include "generated/ops.cuh"

// Each of the three warpgroups starts with 168 a thread. The consumers of the most demanding builds would spill with 232.
constexpr bool IS_DEMANDING =
    IS_WIDE || (((SPLITS_EXPERTS && SPECULATIVE) || ANY_IS_FOUR_BIT<CODECS>) && WIDTH > 8) || (HAS_WIDE_HEADS && WIDTH > 1);
constexpr int CONSUMER_REGISTERS = IS_DEMANDING ? 240 : 232;
constexpr int PRODUCER_REGISTERS = 3 * 168 - 2 * CONSUMER_REGISTERS;

// The compiler would leave a lambda of this size as a call, and so put the Consumer on the stack.
#define INLINED __attribute__((always_inline))

// A thread's own copy of a task.
struct WholeRecord {
  Task fields;

  DEVICE explicit WholeRecord(const Task* address) : fields(ptx::read(address)) {}

  DEVICE Task task() const { return fields; }
};

// A task spread over a warp, a word to a lane. It takes one register, and the shuffles tell the compiler
// that all lanes agree on every field.
struct SpreadRecord {
  int word;

  DEVICE explicit SpreadRecord(const Task* address)
      : word(ptx::read(reinterpret_cast<const int*>(address) + min(int(threadIdx.x % LANES), TASK_WORDS - 1))) {}

  DEVICE Task task() const {
    return make_task([&](int index) { return ptx::shuffle(word, index); });
  }
};

// Calls run(task, step, record, its Record) on this worker's tasks, step after step, until it returns true.
template <class Record, class Run>
DEVICE void walk_queue(const Arguments& args, Watchdog& watchdog, Run run) {
  int begin = ptx::read(args.queue_starts + worker());
  int end = ptx::read(RUNS_DRAFT ? args.queue_ends + worker() : args.queue_starts + worker() + 1);
  Record next(args.tasks + begin);
#pragma unroll 1
  for (int step = 0; step < args.steps; ++step) {
#pragma unroll 1
    for (int record = begin; record < end; ++record) {
      // Fetched a task early, so that the load is never on the path between two hand-offs.
      Task task = next.task();
      const Record current = next;
      next = Record(args.tasks + (record + 1 < end ? record + 1 : begin));
      watchdog.enter(step, begin, record);
      if (run(task, step, record, current)) {
        watchdog.report();
        return;
      }
    }
  }
}

DEVICE void produce(const Arguments& args, Shared& shared) {
  Producer me{args, shared};
  walk_queue<WholeRecord>(args, me.watchdog, [&](const Task& task, int step, int, const WholeRecord&) {
    visit_type<OPS>(task.kind, [&](auto op) { op.produce(me, task, step); });
    return me.stopped();
  });
  me.drain();
}

DEVICE void look_ahead(const Arguments& args, Shared& shared) {
  Lookahead me{shared};
  Watchdog unused{args};  // the consumers' waits are bounded, and they dismiss it
  walk_queue<WholeRecord>(args, unused, [&](const Task& task, int, int, const WholeRecord&) {
    visit_type<OPS>(task.kind, [&](auto op) { op.look_ahead(me, task); });
    return ptx::load_relaxed(shared.leaving);
  });
}

DEVICE void consume(const Arguments& args, Shared& shared, int warp) {
  Consumer me{args, shared, warp};
  start_rows(me);
  Tracer::align_clocks(args, 0);
  walk_queue<SpreadRecord>(args, me.watchdog, [&](const Task& task, int step, int record, SpreadRecord spread) INLINED {
    me.leaves = false;
    me.task_word = spread.word;
    me.step = step;
    if constexpr (CAPABILITY < 90 || IS_WIDE || ((HAS_WIDE_HEADS || ANY_IS_FOUR_BIT<CODECS>) && WIDTH > 1)) {
      me.renew_lane();
    }
    me.jitter.maybe_pause(args);
    me.tracer.begin_task();
    visit_type<OPS>(task.kind, [&](auto op) INLINED { op.consume(me, task); });
    if (const Task& done = me.renewed(task); WIDTH > 1 && done.signal != NONE) {
      me.signal(done);
    }
    me.tracer.end_task(args, record);
    return me.leaves;
  });
  Tracer::align_clocks(args, 1);
  if (threadIdx.x == 0) {
    ptx::store_release(shared.leaving, 1);
  }
}

// The loop for four-bit tiles reads a whole slot, however little of it a copy has filled.
DEVICE void clear_ring(Shared& shared) {
#pragma unroll 1
  for (u32 piece = threadIdx.x; piece < sizeof(shared.ring) / sizeof(uint4); piece += THREADS) {
    reinterpret_cast<uint4*>(shared.ring)[piece] = {};
  }
  ptx::fence_shared_for_copies();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) decode(const __grid_constant__ Launch launch) {
  const Arguments& args = own_arguments(launch);
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::init(shared.full[slot], PRODUCERS);
      ptx::init(shared.empty[slot], CONSUMER_WARPS);
    }
    ptx::init(shared.routed, 1);
    shared.started = args.nanoseconds ? ptx::nanoseconds() : 0;
    shared.sealed_steps = 0;
    for (int warp = 0; warp < PRODUCER_WARPS; ++warp) {
      shared.produced_steps[warp] = 0;
    }
    shared.copied_tiles = 0;
    shared.leaving = 0;
    ptx::fence_shared_for_copies();
  }
  if constexpr (ANY_IS_FOUR_BIT<CODECS>) {
    clear_ring(shared);
  }
  if (IS_WIDE && !SPECULATIVE && threadIdx.x < WIDTH) {
    shared.drafts.positions[threadIdx.x] = args.rows[threadIdx.x].position;
  }
  // The barriers and flags exist before any thread or copy uses them.
  ptx::sync_block();
  // The shuffle tells the compiler that all lanes agree, so that it need not plan for their parting.
  int warp = ptx::shuffle(threadIdx.x / LANES, 0);
  if (warp < CONSUMER_WARPS) {
    ptx::grow_registers<CONSUMER_REGISTERS>();
    consume(args, shared, warp);
  } else {
    ptx::shrink_registers<PRODUCER_REGISTERS>();
    if (LOOKAHEAD_TILES > 0 && warp == CONSUMER_WARPS + 1) {
      if (threadIdx.x == CONSUMERS + LANES) {
        look_ahead(args, shared);
      }
    } else if (PRODUCERS > 1 || threadIdx.x == CONSUMERS) {
      produce(args, shared);
    }
  }
}
