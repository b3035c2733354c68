// What the decode loop asks of an op. Each in decode/ops has a class of the same name in plan/ops.
#pragma once
#include "decode/runtime/consumer.cuh"
#include "decode/runtime/lookahead.cuh"
#include "decode/runtime/producer.cuh"

DEVICE bool is_of_draft(const Task& task) { return HAS_DRAFT && task.stage >= FIRST_DRAFT_STAGE; }

// Of a switch that a trained draft has for itself. It costs nothing where the two agree.
DEVICE float own_switch(const Task& task, float models, float drafts) { return drafts != models && is_of_draft(task) ? drafts : models; }

DEVICE float norm_eps(const Task& task) { return own_switch(task, NORM_EPS, DRAFT_NORM_EPS); }

// The mean of a row's squares is their sum times this.
DEVICE float inverse_hidden(const Task& task) { return own_switch(task, 1.0f / HIDDEN, 1.0f / DRAFT_HIDDEN); }

// Adds two values over all consumers, in one order. No warp may still be reading the last call's partial sums.
DEVICE float2 sum_consumers(Consumer& me, float2 values) {
  values = {sum_lanes<LANES>(values.x), sum_lanes<LANES>(values.y)};
  if (me.lane == 0) {
    me.shared.qk_squares[me.warp] = values;
  }
  // Every warp's partial sum is written.
  me.sync();
  values = {};
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    values = {values.x + me.shared.qk_squares[warp].x, values.y + me.shared.qk_squares[warp].y};
  }
  return values;
}

// An op has `static void consume(Consumer&, const Task&)`, which all consumer warps call. If it takes tiles
// from the ring, it also has a `produce` that copies them in the same order.
struct Op {
  DEVICE static void produce(Producer&, const Task&, int step) {}

  DEVICE static void look_ahead(Lookahead&, const Task&) {}
};
