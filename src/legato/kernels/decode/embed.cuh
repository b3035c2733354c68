// EMBED: starts this worker's rows of the residual stream from the token's row of the table.
#pragma once
#include "decode/consumer.cuh"

DEVICE void embed(Consumer& me, const Task& task) {
  if (me.warp != 0) {
    return;
  }
  u64 first_fragment = task.weights + me.token / BLOCK_ROWS * (task.columns / FRAGMENT_COLUMNS);
  const bf16* table_row = reinterpret_cast<const bf16*>(me.args.tiles + first_fragment * FRAGMENT_BYTES) +
                          me.token % BLOCK_ROWS * FRAGMENT_COLUMNS;
  u32 tag = me.tag(task.target_tag);
#pragma unroll 1
  for (int own = 2 * me.lane; own < task.count * BLOCK_ROWS; own += 2 * LANES) {
    int column = task.first * BLOCK_ROWS + own;
    int offset = column / FRAGMENT_COLUMNS * (FRAGMENT_BYTES / 2) + column % FRAGMENT_COLUMNS;
    u32 pair = ptx::read(reinterpret_cast<const u32*>(table_row + offset));
    float2 x = {ptx::low_bf16(pair), ptx::high_bf16(pair)};
    *reinterpret_cast<float2*>(me.shared.residual + own) = x;
    ptx::post(me.mailbox<uint2>(task.target + column), {activation_word(x.x, tag), activation_word(x.y, tag)});
  }
}
