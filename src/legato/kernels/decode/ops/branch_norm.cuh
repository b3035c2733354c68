// The norm after a branch. It needs the whole vector, but only its squares: those cross the SMs, and each
// worker norms the rows that it has kept.
#pragma once
#include "decode/ops/residual.cuh"

constexpr int LANE_QUADS = (RESIDUAL_BLOCKS / 4 + LANES - 1) / LANES;

// One over the RMS of a row's branch. The whole warp calls this.
DEVICE float branch_scale(Consumer& me, const Task& task, int mailbox, int tag, int row) {
  const int quads = stream_blocks(task) / 4;
  uint4 words[LANE_QUADS];
  const uint4* source = me.mailbox<uint4>(mailbox) + row * quads + me.lane;
  u32 wanted = low_bits((quads - me.lane + LANES - 1) / LANES);
  me.receive(words, wanted, me.tag(tag), [&](int i) { return source + i * LANES; });
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < LANE_QUADS; ++i) {
    float4 blocks = activations(words[i]);
    squares += (blocks.x + blocks.y) + (blocks.z + blocks.w);
  }
  return ptx::rsqrt(fmaf(sum_lanes<LANES>(squares), inverse_hidden(task), norm_eps(task)));
}

// What a lane needs of the weights for one pair of outputs.
struct BranchWeights {
  u32 first = 0;
  u32 second = 0;

  DEVICE BranchWeights(const Consumer& me, const Task& task, int own) {
    auto pair_of = [&](int weight) {
      return ptx::read(reinterpret_cast<const u32*>(me.args.vectors + weight + task.first * BLOCK_ROWS + own));
    };
    if (own < task.count * BLOCK_ROWS) {
      first = pair_of(task.norm_weight);
      second = KEPT_BRANCHES > 1 && task.other_source != NONE ? pair_of(task.other_norm_weight) : 0;
    }
  }
};

DEVICE void branch_norm(Consumer& me, const Task& task) {
  me.for_own_rows([&](int row) {
    // These loads are in flight during the wait.
    BranchWeights weights(me, task, 2 * me.lane);
    bool scales_stream = LAYER_SCALARS && task.bias != NONE;
    u32 scalar = scales_stream ? ptx::read(reinterpret_cast<const u32*>(me.args.vectors + task.bias)) : 0;

    bool has_two = KEPT_BRANCHES > 1 && task.other_source != NONE;
    float scale = branch_scale(me, task, task.source, task.source_tag, row);
    float other_scale = has_two ? branch_scale(me, task, task.other_source, task.other_tag, row) : 0.0f;
    me.tracer.got_inputs();
#pragma unroll 1
    for (int first = 0; first < task.count * BLOCK_ROWS; first += 2 * LANES) {
      int own = first + 2 * me.lane;
      u32 output = task.first * BLOCK_ROWS + own;
      bool present = own < task.count * BLOCK_ROWS;
      float2 y = present ? normed_pair(own_pair(me, task, row, output, 1), scale, weights.first) : float2{};
      if (has_two && present) {
        float2 other = normed_pair(own_pair(me, task, row, output, KEPT_BRANCHES), other_scale, weights.second);
        y = {y.x + other.x, y.y + other.y};
      }
      if (KEPT_BRANCHES > 1 && task.state) {
        keep_branch(me, task, row, output, y, present);
      } else if (present) {
        float2& residual = own_pair(me, task, row, output);
        float factor = scales_stream ? ptx::low_bf16(scalar) : 1.0f;
        float share = own_switch(task, RESIDUAL_SCALE, DRAFT_RESIDUAL_SCALE);
        y = {fmaf(y.x, share, residual.x) * factor, fmaf(y.y, share, residual.y) * factor};
        residual = y;
        me.send(task, row, output, y);
      }
      weights = BranchWeights(me, task, own + 2 * LANES);
    }
  });
}

struct BranchNorm : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { branch_norm(me, task); }
};
