// EMBED: starts this worker's part of each row's residual from the token's row of the table.
// With several ranks, the one that holds that row has the only term that is not zero. A draft may only send the row.
#pragma once
#include "decode/ops/gemv/tiles.cuh"
#include "decode/ops/all_reduce.cuh"

// With four weights, from `output` on.
DEVICE void start_residual(Consumer& me, const Task& task, int row, u32 output, uint2 weights) {
  float4 values = scaled(unpack_bf16(weights), own_switch(task, EMBEDDING_SCALE, DRAFT_EMBEDDING_SCALE));
  if (HAS_DRAFT && task.epilogue == Epilogue::STORE) {
    me.send(task, row, output, scaled(unpack_bf16(weights), STORED_EMBEDDING_SCALE));
  } else if constexpr (RANKS > 1) {
    post_terms(me, task, row, output, {values.x, values.y});
    post_terms(me, task, row, output + 2, {values.z, values.w});
  } else {
    *reinterpret_cast<float4*>(me.shared.residual[row] + output - task.first * BLOCK_ROWS) = values;
    me.send(task, row, output, values);
  }
}

DEVICE bool has_factors(const Task& task) { return RUNS_DRAFT && DRAFT_TOP_K && task.source != NONE; }

// A block of weights times the same of the task's input, whose rows are `state` long.
DEVICE uint4 times_factors(const Consumer& me, const Task& task, int row, int output, uint4 weights) {
  uint4 by = output < task.state ? ptx::fetch(me.mailbox<uint4>(task.source + (row * task.state + output) / 2)) : uint4{};
  return {ptx::multiply_bf16(weights.x, by.x), ptx::multiply_bf16(weights.y, by.y), ptx::multiply_bf16(weights.z, by.z),
          ptx::multiply_bf16(weights.w, by.w)};
}

DEVICE void embed(Consumer& me, const Task& task) {
  constexpr int AT_ONCE = 4;  // fragments
  constexpr int FRAGMENT_BLOCKS = FRAGMENT_COLUMNS / BLOCK_ROWS;  // a lane's 8 columns are one block of the residual
  if (has_factors(task)) {
    me.await_counter(task);
  }
  me.for_own_rows([&](int row) {
    u32 token = me.shared.rows[row].token - first_token(me.args);
    if (RANKS > 1 && token >= VOCAB_SHARD) {
      post_zero_terms(me, task, row);
      return;
    }
    int first = task.first / (AT_ONCE * FRAGMENT_BLOCKS) * AT_ONCE;
#pragma unroll 1
    for (; first * FRAGMENT_BLOCKS < task.first + task.count; first += AT_ONCE) {
      uint4 weights[AT_ONCE];
      read_weights(weights, tiles_of(task), task.codec % (1 << CODEC_BITS), task.columns / FRAGMENT_COLUMNS, token / BLOCK_ROWS, first,
                   me.lane);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        int block = (first + i) * FRAGMENT_BLOCKS + me.lane % FRAGMENT_BLOCKS;
        if (me.lane / FRAGMENT_BLOCKS == token % BLOCK_ROWS && u32(block - task.first) < task.count) {
          if (has_factors(task)) {
            weights[i] = times_factors(me, task, row, block * BLOCK_ROWS, weights[i]);
          }
          start_residual(me, task, row, block * BLOCK_ROWS, {weights[i].x, weights[i].y});
          start_residual(me, task, row, block * BLOCK_ROWS + 4, {weights[i].z, weights[i].w});
        }
      }
    }
  });
}

struct Embed : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { embed(me, task); }
};
