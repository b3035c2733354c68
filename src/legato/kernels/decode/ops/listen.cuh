// LISTEN: one worker looks at the host's flag and the clock, while it would be waiting for the last layer anyway.
#pragma once
#include "decode/runtime/op.cuh"
#include "decode/sampling/logits.cuh"

struct Listen : Op {
  DEVICE static void consume(Consumer& me, const Task&) {
    if (threadIdx.x != 0) {
      return;
    }
    bool late = me.args.nanoseconds && ptx::nanoseconds() - me.shared.started > me.args.nanoseconds;
    if (late || ptx::peek<ptx::Scope::SYSTEM>(me.args.stop_flag)) {
      me.shared.rows[0].flags |= TIME_TO_LEAVE;
    }
  }
};
