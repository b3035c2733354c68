// NORM: in a wide build, the first half of a GEMV's norm is done once for each row, and not by every worker. The row
// goes on times its gains, followed by each warp's sum of squares. A thread has the columns that it has at width 1.
#pragma once
#include "decode/ops/gemv/input.cuh"

static_assert(CONSUMER_WARPS * sizeof(float) <= NORM_TAIL * sizeof(bf16));

DEVICE void norm(Consumer& me, const Task& task) {
  auto is_present = [&](int chunk) { return int(chunk * TILE_COLUMNS + 4 * threadIdx.x) < task.columns; };
  const uint2* norm_weight = reinterpret_cast<const uint2*>(me.args.vectors + task.norm_weight) + threadIdx.x;
  uint2 weights[HIDDEN_CHUNKS];
#pragma unroll
  for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
    weights[i] = is_present(i) ? ptx::read_once(norm_weight + i * CONSUMERS) : uint2{};
  }
  me.await_counter(task);
  me.tracer.got_inputs();
#pragma unroll 1
  for (int row = task.first; row < task.first + task.count; ++row) {
    if (!me.is_live(row)) {
      continue;
    }
    const uint2* source = me.mailbox<uint2>(task.source + row * task.columns / 2) + threadIdx.x;
    uint2 pairs[HIDDEN_CHUNKS];
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      pairs[i] = is_present(i) ? ptx::fetch(source + i * CONSUMERS) : uint2{};
    }
    const int target = task.target + row * task.pitch / 2;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      squares = add_squares(squares, unpack_bf16(pairs[i]));
      if (is_present(i)) {
        uint2 scaled = {times_gains(pairs[i].x, weights[i].x), times_gains(pairs[i].y, weights[i].y)};
        ptx::publish(me.mailbox<uint2>(target) + i * CONSUMERS + threadIdx.x, scaled);
      }
    }
    squares = sum_lanes<LANES>(squares);
    if (me.lane == 0) {
      ptx::publish(me.mailbox<float>(target + task.columns / 2) + me.warp, squares);
    }
  }
}

struct Norm : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { norm(me, task); }
};
