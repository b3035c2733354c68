// The producer's side of ATTEND.
#pragma once
#include "decode/ops/attention/query_tile.cuh"
#include "decode/runtime/producer.cuh"

// Just so many positions, since other workers are writing the later ones.
DEVICE void copy_cached(Producer& me, const u8* strips, u32 positions) {
  u32 whole = positions / STRIP_POSITIONS * STRIP_BYTES;
  u32 rest = positions % STRIP_POSITIONS * HEAD_BYTES;
  u32 last_values = whole + STRIP_BYTES / 2;
  me.fill_slot({strips, whole + rest}, {strips + last_values, rest, last_values});
}

DEVICE void copy_kv(Producer& me, const Task& task, int step) {
  if constexpr (SPECULATIVE) {
    me.await_seal(step);
  }
#pragma unroll 1
  for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
#pragma unroll 1
    for (int row = 0; row < row_count(me.args) && !me.stopped(); ++row) {
      QueryTile query_tile(me.args, me.shared, step, row);
      if (!query_tile.needs(task, unit)) {
        continue;
      }
      if constexpr (!SPECULATIVE) {
        me.await_seal(step);
      }
      Context context = query_tile.context(task);
      context.for_each_tile(split_of(unit, row), [&](u32 start) {
        const u8* strips = strip_address(me.args, row, task.state, unit % KV_HEADS, start);
        if constexpr (SPECULATIVE) {
          copy_cached(me, strips, min(max(int(query_tile.fresh - start), 0), TILE_POSITIONS));
        } else {
          me.fill_slot({strips, context.tile_bytes(start)});
        }
      });
    }
  }
}
