// What the roles of a block share: the problem, the order of its patches, and a ring of operands.
//
// A patch is the PATCH_TOKENS x PATCH_ROWS sums that a block makes at a time. The inputs are wgmma's `a`, and the
// matrix's rows its `b`. A cluster's blocks take the same rows for different tokens, and each loads a part for all.
#pragma once
#include "common/pipeline.cuh"
#include "ptx/cluster.cuh"

constexpr int CONSUMER_WARPS = PATCH_TOKENS / WARP_TOKENS;
constexpr int STEP_COLUMNS = ptx::SLAB_COLUMNS;  // a slot of the ring holds one step of the depth
constexpr int STEP_FRAGMENTS = STEP_COLUMNS / FRAGMENT_COLUMNS;
constexpr int FRAGMENT_BYTES = BLOCK_ROWS * FRAGMENT_COLUMNS * sizeof(bf16);

// These two are mirrored in ops/gemm_kernel.py.
struct Decoding {
  const u8* tiles;  // in the build's one codec
  uint4* pieces;    // the same tiles in bf16
  u32 blocks, fragments;
};

struct Problem {
  Decoding next;    // of no blocks, if there is none
  const u32* bias;  // in pairs, or null
  u32 rows, steps;
  u32 runs;   // of a cluster's tokens
  u32 spans;  // of PATCH_ROWS rows
  u32 band;   // the runs that cross the matrix together, so that both operands stay in L2
  u32 gated;  // gates and ups alternate, and only activation(gate) * up is stored
};

struct Slot {
  u8 inputs[PATCH_TOKENS * ptx::SLAB_ROW_BYTES];
  u8 weights[PATCH_ROWS / BLOCK_ROWS][STEP_FRAGMENTS][FRAGMENT_BYTES];
};

using Cursor = RingCursor<SLOTS>;

struct Shared {
  Slot ring[SLOTS];
  u8 outboxes[CONSUMER_WARPS][OUTBOXES][WARP_TOKENS * ptx::SLAB_ROW_BYTES];
  ptx::Mbarrier full[SLOTS], empty[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Slot) % ptx::SLAB_ALIGNMENT == 0);

DEVICE u32 cluster_rank() { return blockIdx.x % CLUSTER; }

// Calls visit(first token, first row) for each of this block's patches.
template <class Visit>
DEVICE void for_patches(const Problem& problem, Visit visit) {
  const u32 band_turns = problem.band * problem.spans;
#pragma unroll 1
  for (u32 turn = blockIdx.x / CLUSTER; turn < problem.runs * problem.spans; turn += gridDim.x / CLUSTER) {
    const u32 band = turn / band_turns, within = turn % band_turns;
    const u32 runs = min(problem.band, problem.runs - band * problem.band);
    const u32 run = band * problem.band + within % runs, span = within / runs;
    // Every other band goes backwards, and starts on the rows that the last left in L2.
    visit((run * CLUSTER + cluster_rank()) * PATCH_TOKENS, (band % 2 ? problem.spans - 1 - span : span) * PATCH_ROWS);
  }
}
