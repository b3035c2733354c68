// EMBED: starts this worker's part of each residual stream from the token's row of the table.
#pragma once
#include "decode/consumer.cuh"
#include "decode/product.cuh"

DEVICE void embed(Consumer& me, const Task& task) {
  constexpr int AT_ONCE = 4;  // fragments
  constexpr int FRAGMENT_BLOCKS = FRAGMENT_COLUMNS / BLOCK_ROWS;  // a lane's 8 columns are one block of the stream
  me.for_own_rows([&](int row) {
    u32 token = me.shared.rows[row].token;
    int first = task.first / (AT_ONCE * FRAGMENT_BLOCKS) * AT_ONCE;
#pragma unroll 1
    for (; first * FRAGMENT_BLOCKS < task.first + task.count; first += AT_ONCE) {
      uint4 weights[AT_ONCE];
      read_weights(weights, tiles_of(task), task.packed, task.columns / FRAGMENT_COLUMNS, token / BLOCK_ROWS, first,
                   me.lane);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        int block = (first + i) * FRAGMENT_BLOCKS + me.lane % FRAGMENT_BLOCKS;
        if (me.lane / FRAGMENT_BLOCKS == token % BLOCK_ROWS && u32(block - task.first) < task.count) {
          float4* residual = reinterpret_cast<float4*>(me.shared.residual[row]) + 2 * (block - task.first);
          float4 low = scaled(unpack_bf16({weights[i].x, weights[i].y}), EMBEDDING_SCALE);
          float4 high = scaled(unpack_bf16({weights[i].z, weights[i].w}), EMBEDDING_SCALE);
          residual[0] = low;
          residual[1] = high;
          me.send(task, row, block * BLOCK_ROWS, low);
          me.send(task, row, block * BLOCK_ROWS + 4, high);
        }
      }
    }
  });
}
