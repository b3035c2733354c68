// A worker's own rows of the residual stream, and of the branches that wait to join it.
#pragma once
#include "decode/runtime/op.cuh"

template <int COLUMNS>
constexpr int BLOCKS_OF = (COLUMNS + FRAGMENT_COLUMNS - 1) / FRAGMENT_COLUMNS * FRAGMENT_COLUMNS / BLOCK_ROWS;
constexpr int RESIDUAL_BLOCKS = BLOCKS_OF<HIDDEN>;

// A draft's stream may be narrower.
DEVICE int stream_blocks(const Task& task) {
  return DRAFT_HIDDEN != HIDDEN && is_of_draft(task) ? BLOCKS_OF<DRAFT_HIDDEN> : RESIDUAL_BLOCKS;
}

// `output` and the next, of the stream for `which` 0, or else of that kept branch.
DEVICE float2& own_pair(const Consumer& me, const Task& task, int row, u32 output, int which = 0) {
  return *reinterpret_cast<float2*>(me.shared.residual[which * WIDTH + row] + output - task.first * BLOCK_ROWS);
}

DEVICE float2 normed_pair(float2 y, float scale, u32 weights) {
  return {y.x * scale * (ptx::low_bf16(weights) + NORM_OFFSET), y.y * scale * (ptx::high_bf16(weights) + NORM_OFFSET)};
}

// Adds to them, and hands them on.
DEVICE void add_to_residual(Consumer& me, const Task& task, int row, u32 output, float2 y, bool starts = false) {
  float2& residual = own_pair(me, task, row, output);
  if (!starts) {
    float scale = own_switch(task, RESIDUAL_SCALE, DRAFT_RESIDUAL_SCALE);
    y = {fmaf(y.x, scale, residual.x), fmaf(y.y, scale, residual.y)};
  }
  residual = y;
  me.send(task, row, output, y);
}

// With no norm of its own, a shared expert's pair is kept until the routed experts add it to theirs.
constexpr bool JOINS_SHARED_EXPERT = HAS_SHARED_EXPERT && !BRANCH_NORMS;

DEVICE void keep_shared_expert(const Consumer& me, const Task& task, int row, u32 output, float2 y) {
  float gate = SHARED_GATE ? me.shared.routing.weights[row][TOP_K + SHARED_GATE - 1] : 1.0f;
  own_pair(me, task, row, output, KEPT_BRANCHES) = {y.x * gate, y.y * gate};
}

DEVICE float2 with_shared_expert(const Consumer& me, const Task& task, int row, u32 output, float2 y) {
  if (!JOINS_SHARED_EXPERT || task.epilogue != Epilogue::EXPERT_RESIDUAL) {
    return y;
  }
  float2 kept = own_pair(me, task, row, output, KEPT_BRANCHES);
  return {y.x + kept.x, y.y + kept.y};
}

// Keeps a branch's pair, and posts the sum of each block's squares: a worker's own sum would depend on how
// many workers there are. The whole warp calls this, with the lanes of a block `present` alike.
DEVICE void keep_branch(Consumer& me, const Task& task, int row, u32 output, float2 y, bool present) {
  float squares = sum_lanes<BLOCK_ROWS / 2>(fmaf(y.x, y.x, y.y * y.y));
  if (present && output % BLOCK_ROWS == 0) {
    u32* word = me.mailbox<u32>(task.target + row * stream_blocks(task) + output / BLOCK_ROWS);
    ptx::post(word, activation_word(squares, me.tag(task.target_tag)));
  }
  if (present) {
    own_pair(me, task, row, output, task.state) = y;
  }
}
