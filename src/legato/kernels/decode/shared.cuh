// A worker's shared memory. plan/shared_memory.py budgets it.
#pragma once
#include "generated.cuh"
#include "ptx/sync.cuh"

constexpr int LANES = 32;
constexpr int CONSUMERS = CONSUMER_WARPS * LANES;
constexpr int GROUP_ROWS = GROUP_BLOCKS * BLOCK_ROWS;
constexpr int HEAD_PITCH = HEAD_DIM + HEAD_PADDING;

struct Shared {
  alignas(128) u8 ring[SLOTS][SLOT_BYTES];
  alignas(16) u8 scratch[CONSUMER_WARPS][SCRATCH_BYTES];

  // Each warp's share of a group of rows. Warp 0 adds up one side while the others fill the next.
  alignas(16) float sums[2][CONSUMER_WARPS][GROUP_ROWS];
  alignas(16) float squares[2][CONSUMER_WARPS];

  alignas(16) bf16 heads[QUERY_GROUP + 2][HEAD_PITCH];  // one KV head's queries, new key and new value
  alignas(8) float2 softmax[CONSUMER_WARPS][QUERY_GROUP];  // each warp's maximum and total
  alignas(8) float residual[RESIDUAL_ROWS];                // only warp 0 touches it

  ptx::Mbarrier full[SLOTS];   // the tile has landed
  ptx::Mbarrier empty[SLOTS];  // every consumer warp is done with it
  u32 sealed_steps;            // steps whose keys and values a bulk copy may read
  u32 leaving;                 // the consumers have left
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the planner's budget must cover Shared");

// A place in the ring. The producer and the consumers walk the same tiles in the same order.
struct Cursor {
  int slot = 0;
  u32 lap_parity = 0;

  DEVICE void advance() {
    if (++slot == SLOTS) {
      slot = 0;
      lap_parity ^= 1;
    }
  }
};
