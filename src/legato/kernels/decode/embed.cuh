// EMBED: starts this worker's part of each residual stream from the token's row of the table.
#pragma once
#include "decode/consumer.cuh"

DEVICE void embed(Consumer& me, const Task& task) {
  me.for_own_rows([&](int row) {
    int token = me.shared.rows[row].token;
    u64 first_fragment = task.weights + token / BLOCK_ROWS * (task.columns / FRAGMENT_COLUMNS);
    const bf16* table_row = reinterpret_cast<const bf16*>(me.args.tiles + first_fragment * FRAGMENT_BYTES) +
                            token % BLOCK_ROWS * FRAGMENT_COLUMNS;
#pragma unroll 1
    for (int own = 2 * me.lane; own < task.count * BLOCK_ROWS; own += 2 * LANES) {
      int column = task.first * BLOCK_ROWS + own;
      int offset = column / FRAGMENT_COLUMNS * (FRAGMENT_BYTES / 2) + column % FRAGMENT_COLUMNS;
      u32 pair = ptx::read(reinterpret_cast<const u32*>(table_row + offset));
      float2 x = {ptx::low_bf16(pair) * EMBEDDING_SCALE, ptx::high_bf16(pair) * EMBEDDING_SCALE};
      *reinterpret_cast<float2*>(me.shared.residual[row] + own) = x;
      me.send(task, row, column, x);
    }
  });
}
