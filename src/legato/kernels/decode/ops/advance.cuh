// ADVANCE ends a section of a draft, once all workers have: the launch ends, or the next section's rows are placed.
#pragma once
#include "decode/runtime/op.cuh"
#include "decode/sampling/speculate.cuh"

DEVICE void advance(Consumer& me, const Task& task) {
  const int done = task.state;  // passes
  if (done == 0) {
    me.await_counter(task);
  }
  me.leaves = me.shared.proposals.leaves;
  if constexpr (SPECULATIVE) {
    if (me.leaves) {
      return;
    }
    if (done == me.args.draft_passes) {
      draft(me, me.step + 1);
    } else {
      place_rows(me, me.step, done + 1, [&](RowRun run) { return assign_pass(me, run, done + 1); });
    }
  }
}

struct Advance : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { advance(me, task); }

  DEVICE static void produce(Producer& me, const Task&, int) {
    if constexpr (SPECULATIVE) {
      me.finish_step(me.produced());
    }
  }
};
