// The main loop of a GEMV: a warp's columns of the ring's tiles, times its columns of the input.
#pragma once
#include "decode/ops/gemv/pairs.cuh"

DEVICE void multiply_turns(Consumer& me, const Task& task, const GemvTiles& tiles, Input& input, TilePair& pair, int group) {
  static_assert(!PAIRS_SPAN_CHUNKS || (WIDTH == 1 && !ANY_HAS_FACTOR<CODECS>));
  Turn turn(tiles, group);
  auto load_input = [&] { input.advance_to(me, task, tiles, group, min(turn.own(me.lane).chunk, tiles.chunks - 1)); };
  load_input();
#pragma unroll 1
  while (turn.group == group) {
    pair.accumulate(me, input.operands, turn, turn.second.chunk < tiles.chunks);
    turn.advance();
    if (turn.first.chunk >= tiles.chunks) {
      turn = Turn(tiles, group + GROUP_BLOCKS);
    }
    load_input();
    if (turn.group < tiles.end) {
      pair.take(me, tiles, turn);
    }
  }
}

DEVICE void multiply_pairs(Consumer& me, const Task& task, const GemvTiles& tiles, Input& input, TilePair& pair, int group) {
  if constexpr (PAIRS_SPAN_CHUNKS) {
    return multiply_turns(me, task, tiles, input, pair, group);
  }
  int end = min(group + GROUP_BLOCKS, tiles.end);
#pragma unroll 1
  for (int chunk = 0; chunk < tiles.chunks; ++chunk) {
    input.advance_to(me, task, tiles, group, chunk);
    bool is_last = chunk + 1 == tiles.chunks;
#pragma unroll 1
    for (int block = group; block < end; block += 2) {
      pair.accumulate(me, input.operands, block - group, chunk == 0);
      bool wraps = block + 2 >= end;
      int next = !wraps ? block + 2 : is_last ? end : group;
      if (next < tiles.end) {
        pair.take(me, tiles, next, !wraps ? chunk : is_last ? 0 : chunk + 1);
      }
    }
  }
}

// Up to NARROW_ROWS, a chunk of the input stays in registers while the tiles pass by.
struct NarrowLoop {
  Input input;
  TilePair pair = {};  // the next group's first tiles

  DEVICE NarrowLoop(Consumer& me, const Task& task, const GemvTiles& tiles) : input(me, task, tiles) {
    // The first tiles are decoded while the input is on its way.
    if (tiles.first < tiles.end) {
      pair.take_first(me, tiles);
    }
    me.tracer.await_inputs();
    input.await(me, task, tiles);
  }

  // Leaves this warp's partial sums for a group in shared memory.
  DEVICE void multiply(Consumer& me, const Task& task, const GemvTiles& tiles, int group) {
    if (!pair.as_quad(tiles, [&](auto& quad) __attribute__((always_inline)) { quad.multiply(me, task, tiles, input, group); })) {
      multiply_pairs(me, task, tiles, input, pair, group);
    }
    input.store_squares(me, task, tiles, group);
  }

  DEVICE static bool has_sums(int row) { return true; }

  // This lane's pair of outputs, added over the warps in their order, and normed.
  DEVICE static float2 total(const Consumer& me, int row, bool normed, float inverse_columns, float eps) {
    float2 y = {};
#pragma unroll
    for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
      float2 partial = reinterpret_cast<const float2*>(me.work<GemvWork>().sums[me.side][warp][row])[me.lane];
      y = {y.x + partial.x, y.y + partial.y};
    }
    if (!normed) {
      return y;
    }
    const float4* squares = reinterpret_cast<const float4*>(me.work<GemvWork>().squares[me.side][row]);
    float scale = norm_scale(squares[0], squares[1], inverse_columns, eps);
    return {y.x * scale, y.y * scale};
  }
};
