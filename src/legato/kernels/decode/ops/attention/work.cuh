// ATTEND's shared memory, for one KV head and one query tile.
#pragma once
#include "decode/ops/attention/shape.cuh"

template <class H>
struct AttentionWork {
  // `heads` has the queries, then the keys of the sequence's rows, then their values, then any gates.
  // With FP8 KV the queries are f16, and keys and values are codes, as in the cache.
  static constexpr int KEYS = H::QUERIES;
  static constexpr int VALUES = KEYS + NEW_ROWS;
  static constexpr int GATES = VALUES + NEW_ROWS;
  static constexpr int STAGED = H::AHEAD ? KEYS : GATES;  // before the strips are read

  union {
    // Each warp's part, for the queries that are being joined.
    alignas(16) float outputs[CONSUMER_WARPS][H::JOINED_QUERIES][H::SLICE_DIM + HEAD_PADDING];
    // Before that, its part of a strip's dot products, for its team. Strips take the two sides in turn.
    float4 dots[2][H::TEAM_WARPS == 1 ? 1 : CONSUMER_WARPS][H::OCTETS][LANES];
  };
  alignas(16) bf16 heads[GATES + H::GATED * H::QUERIES][H::HEAD_DIM + HEAD_PADDING];
};
