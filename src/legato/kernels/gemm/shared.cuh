// What the roles of a block share: the problem, the order of its patches, and a ring of operands.
//
// A patch is the PATCH_ROWS x PATCH_TOKENS sums that a block makes at a time. The matrix's rows are wgmma's `a`, which
// the consumers decode into registers, and the inputs its `b`.
#pragma once
#include "codecs/matrix.cuh"
#include "common/pipeline.cuh"

using Codec = CODECS;  // a build has one

constexpr int CONSUMER_WARPS = CONSUMERS * ptx::WARPGROUP_THREADS / LANES;
constexpr int PATCH_BLOCKS = CONSUMER_WARPS * WARP_BLOCKS;
constexpr int PANEL_BLOCKS = WARP_BLOCKS > 1 ? 2 : 1;  // a warp's part of one `a`. With one, the other half is zero
constexpr int WARP_PANELS = WARP_BLOCKS / PANEL_BLOCKS;
constexpr int PATCH_ROWS = PATCH_BLOCKS * BLOCK_ROWS;
constexpr int SLAB_FRAGMENTS = ptx::SLAB_COLUMNS / FRAGMENT_COLUMNS;
constexpr int STEP_FRAGMENTS = STEP_SLABS * SLAB_FRAGMENTS;  // a slot of the ring holds one step of the depth

static_assert(PART_FRAGMENTS % STEP_FRAGMENTS == 0, "a step needs one part of a header");

// `_Problem` in ops/gemm_kernel.py.
struct Problem {
  const u8* matrix;
  const bf16* bias;  // or null
  void* outputs;
  u32 tokens, rows;
  u32 steps;  // of the depth, rounded up to an even number
  u32 runs;   // of PATCH_TOKENS tokens
  u32 spans;  // of PATCH_ROWS rows
  u32 band;   // the runs that cross the matrix together, so that both operands stay in L2
  Epilogue epilogue;
  u32 block_bytes;  // of the tiles of one block of rows
};

// What lies past the end of any of these is read as zeros, and is not written.
struct Maps {
  ptx::TensorMap codes, headers;  // the tiles, as [row block][8 bytes]
  ptx::TensorMap inputs, outputs;
};

struct alignas(ptx::SLAB_ALIGNMENT) Slot {
  u8 inputs[STEP_SLABS][PATCH_TOKENS * ptx::SLAB_ROW_BYTES];
  u8 weights[PATCH_BLOCKS * (STEP_FRAGMENTS * Codec::FRAGMENT + STEP_HEADER<Codec>)];

  DEVICE const u8* fragment(u32 block, u32 index) const {
    return weights + (block * STEP_FRAGMENTS + index) * Codec::FRAGMENT;
  }

  DEVICE const u8* header(u32 block) const { return fragment(PATCH_BLOCKS, 0) + block * STEP_HEADER<Codec>; }
};

using Cursor = RingCursor<SLOTS>;

struct Shared {
  Slot ring[SLOTS];
#if HAS_WGMMA
  u8 outboxes[CONSUMERS][2][OUTBOX_TOKENS * ptx::SLAB_ROW_BYTES];
#endif
  ptx::Mbarrier full[SLOTS], empty[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls visit(first token, first row) for each of this block's patches.
template <class Visit>
DEVICE void for_patches(const Problem& problem, Visit visit) {
  const u32 band_turns = problem.band * problem.spans;
#pragma unroll 1
  for (u32 turn = blockIdx.x; turn < problem.runs * problem.spans; turn += gridDim.x) {
    const u32 band = turn / band_turns, within = turn % band_turns;
    const u32 runs = min(problem.band, problem.runs - band * problem.band);
    const u32 run = band * problem.band + within % runs, nth = within / runs;
    // Every other band goes backwards, and starts on the rows that the last left in L2.
    const u32 span = band % 2 ? problem.spans - 1 - nth : nth;
    visit(run * PATCH_TOKENS, span * PATCH_ROWS);
  }
}
