// MERGE: joins the splits of a head's attention, in the splits' order. A warp takes 64 dimensions of one
// head. Lane s weighs split s, and each lane adds up two dimensions.
#pragma once
#include "decode/ops/attend.cuh"

// Adds N splits from `first` on. Lane s has the weight of split s.
template <int N>
DEVICE float2 add_splits(float2 y, const ulonglong2* words, float weight, int first) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float its_weight = __int_as_float(ptx::shuffle(__float_as_int(weight), first + i));
    y = {fmaf(its_weight, partials(words[i]).x, y.x), fmaf(its_weight, partials(words[i]).y, y.y)};
  }
  return y;
}

// Reads the first SPLITS splits, N at a time. `active` has a bit for each that is at work.
template <class H, int SPLITS, int N = SPLITS>
DEVICE void merge_part(Consumer& me, const Task& task, int row, int head, int part, u32 active) {
  constexpr u32 FIRST_ONES = ~0u >> (LANES - N);
  const ulonglong2* partials_of_head = partial_address<H>(me, task.source, row, head, 0);
  const ulonglong2* outputs = partials_of_head + part * LANES + me.lane;
  const ulonglong2* statistics = partials_of_head + me.lane * PARTIAL_PAIRS<H> + H::HEAD_DIM / 2;
  bool weighs = active >> me.lane & 1;
  int first = N < SPLITS && !(active & FIRST_ONES) ? N : 0;  // a window may leave the first ones idle
  ulonglong2 words[N + 1];
  me.receive(words, u64(weighs) << N | (N < SPLITS ? active >> first & FIRST_ONES : active), me.tag(task.source_tag),
             [&](int i) { return i < N ? outputs + (first + i) * PARTIAL_PAIRS<H> : statistics; });
  me.tracer.got_inputs();

  float2 softmax = weighs ? partials(words[N]) : float2{negative_infinity(), 0.0f};
  float weight = ptx::exp2(softmax.x - ordered_value(ptx::warp_max(ordered_bits(softmax.x))));
  float2 y = add_splits<N>({}, words, weight, first);
  if constexpr (N < SPLITS) {
    static_assert(SPLITS <= 2 * N);
    if (first == 0 && active >> N) {
      ulonglong2 later[SPLITS - N];
      me.receive(later, active >> N, me.tag(task.source_tag), [&](int i) { return outputs + (N + i) * PARTIAL_PAIRS<H>; });
      y = add_splits<SPLITS - N>(y, later, weight, N);
    }
  }
  float scale = ptx::reciprocal(sum_lanes<LANES>(weight * softmax.y));
  me.send(task, row, head * H::HEAD_DIM + 2 * (part * LANES + me.lane), float2{y.x * scale, y.y * scale});
}

template <class H>
DEVICE void merge(Consumer& me, const Task& task) {
  static_assert(H::SPLITS <= LANES);
  constexpr int MERGE_PARTS = H::HEAD_DIM / (2 * LANES);
  constexpr int FEW = H::SPLITS < 4 ? H::SPLITS : 4;
  // Beside what wide heads keep in registers, or in the fewer that there are before Hopper, 32 splits at once would spill.
  constexpr int MOST = (H::TEAM_WARPS > 1 || CAPABILITY < 90) && H::SPLITS > 16 ? 16 : H::SPLITS;
  int end = min(task.first + task.count, row_count(me.args) * H::HEADS) * MERGE_PARTS;
#pragma unroll 1
  for (u32 job = task.first * MERGE_PARTS + me.warp; int(job) < end; job += CONSUMER_WARPS) {
    int row = WIDTH == 1 ? 0 : job / MERGE_PARTS / H::HEADS;
    int head = job / MERGE_PARTS % H::HEADS;
    Context<H> context(task, me.position(row), sees_ahead(task) ? me.shared.proposals.block_ends[row] : me.position(row));
    if (!me.is_live(row) || !context.is_split()) {
      continue;
    }
    // Idle splits add exact zeros, so leaving them out changes nothing but the time.
    u32 active = ptx::ballot(me.lane < H::SPLITS && context.is_active(me.lane));
    if (active >> FEW == 0) {
      merge_part<H, FEW>(me, task, row, head, job % MERGE_PARTS, active);
    } else {
      merge_part<H, H::SPLITS, MOST>(me, task, row, head, job % MERGE_PARTS, active);
    }
  }
}

struct Merge : Op {
  DEVICE static void consume(Consumer& me, const Task& task) {
    with_heads(task, [&](auto heads) { merge<decltype(heads)>(me, task); });
  }
};
