// MERGE: joins the splits of a head's attention. Lane s holds split s, and each warp some dimensions.
#pragma once
#include "decode/attend.cuh"

constexpr int MERGE_PAIRS = HEAD_DIM / CONSUMER_WARPS / 2;  // for each warp

static_assert(SPLITS <= LANES);

DEVICE void merge_head(Consumer& me, const Task& task, int row, int head, bool active) {
  const ulonglong2* partial = partial_address(me, task.source, row, head, me.lane);
  ulonglong2 words[MERGE_PAIRS + 1];  // this warp's outputs, then the maximum and total
  me.receive(words, active ? ~0u : 0, me.tag(task.source_tag),
             [&](int i) { return partial + (i < MERGE_PAIRS ? me.warp * MERGE_PAIRS + i : HEAD_DIM / 2); });
  me.tracer.got_inputs();

  float2 softmax = active ? partials(words[MERGE_PAIRS]) : float2{negative_infinity(), 0.0f};
  float weight = ptx::exp2(softmax.x - max_lanes<LANES>(softmax.x));
  weight *= ptx::reciprocal(sum_lanes<LANES>(weight * softmax.y));
#pragma unroll
  for (int i = 0; i < MERGE_PAIRS / 2; ++i) {
    float2 low = partials(words[2 * i]);
    float2 high = partials(words[2 * i + 1]);
    float4 y = {sum_lanes<LANES>(weight * low.x), sum_lanes<LANES>(weight * low.y),
                sum_lanes<LANES>(weight * high.x), sum_lanes<LANES>(weight * high.y)};
    if (me.lane == 0) {
      me.send(task, row, head * HEAD_DIM + me.warp * 2 * MERGE_PAIRS + 4 * i, y);
    }
  }
}

DEVICE void merge(Consumer& me, const Task& task) {
  int end = min(task.first + task.count, row_count(me.args) * HEADS);
#pragma unroll 1
  for (u32 item = task.first; item < end; ++item) {
    int row = WIDTH == 1 ? 0 : item / HEADS;
    Context context(task, me.position(row));
    if (context.is_split()) {
      merge_head(me, task, row, item % HEADS, me.lane < SPLITS && context.is_active(me.lane));
    }
  }
}
