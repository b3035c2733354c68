// The main loop. One thread fills the ring, and each consumer warpgroup multiplies 64 of a patch's tokens from it.
#pragma once
#include "gemm/shared.cuh"

// Four for each block of rows: two adjacent rows for token lane / 4 of the warp, then for the token 8 later.
using Sums = float[PATCH_ROWS / 2];

// `weights` is [row block][fragment][row][column]. What lies past either tensor arrives as zeros.
DEVICE void load_patches(const Problem& problem, const ptx::TensorMap& inputs, const ptx::TensorMap& weights) {
  const u32 own_part = cluster_rank() * (PATCH_ROWS / BLOCK_ROWS / CLUSTER);
  Cursor cursor;
  for_patches(problem, [&](u32 token, u32 row) {
    const u32 block = row / BLOCK_ROWS + own_part;
#pragma unroll 1
    for (u32 step = 0; step < problem.steps; ++step, cursor.advance()) {
      Slot& slot = shared().ring[cursor.index];
      ptx::Mbarrier& full = shared().full[cursor.index];
      wait(shared().empty[cursor.index], cursor.parity ^ 1);
      ptx::arrive_expecting(full, sizeof(Slot));
      const u32 part = ptx::shared_address(slot.weights[own_part]);
      if constexpr (CLUSTER > 1) {
        ptx::tensor_multicast<CLUSTER>(part, weights, full, 0, 0, step * STEP_FRAGMENTS, block);
      } else {
        ptx::tensor_copy(part, weights, full, 0, 0, step * STEP_FRAGMENTS, block);
      }
      ptx::tensor_copy(ptx::shared_address(slot.inputs), inputs, full, step * STEP_COLUMNS, token);
    }
  });
}

// sums += a * b, where `b` is the `shared_address` of half of a first fragment. A fragment's rows are 64 bytes, so
// with the swizzle of that size it is what wgmma reads at a time.
DEVICE void multiply_fragments(Sums& sums, ptx::Operand a, ptx::Operand b, bool add) {
  constexpr u32 SWIZZLE_64 = 2u << 30, NEXT_BLOCK = STEP_FRAGMENTS * FRAGMENT_BYTES >> 4;
  const u64 descriptor = u64(SWIZZLE_64 | NEXT_BLOCK) << 32 | b.low;
#define MULTIPLY(N, ADD, A, B)                                       \
  asm volatile(WGMMA_TEXT(N, ADD, A ", " B ", add, 1, 1, 0, 0")      \
               : "+f"(sums[0]) SUMS_##N(SUM_OPERAND)                 \
               : "r"(u32(add)), "l"(a.descriptor()), "l"(descriptor))
#if WGMMA_N == 256
  MULTIPLY(256, "%128", "%129", "%130");
#elif WGMMA_N == 192
  MULTIPLY(192, "%96", "%97", "%98");
#elif WGMMA_N == 128
  MULTIPLY(128, "%64", "%65", "%66");
#else
  MULTIPLY(64, "%32", "%33", "%34");
#endif
}

DEVICE void release(u32 slot) {
  if constexpr (CLUSTER > 1) {
    ptx::arrive_in_cluster<CLUSTER>(shared().empty[slot]);
  } else {
    ptx::arrive_as_warp(shared().empty[slot]);
  }
}

// Each sum takes the columns in order, whatever the patch's shape, so every variant gives the same bits.
DEVICE void multiply_patch(Sums& sums, Cursor& cursor, u32 steps, u32 warp) {
  const u32 own_tokens = warp / 4 * ptx::WGMMA_ROWS * ptx::SLAB_ROW_BYTES;
  u32 last_slot = 0;
  ptx::initialize(sums);
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, cursor.advance()) {
    const Slot& slot = shared().ring[cursor.index];
    const auto inputs = ptx::Operand::at(ptx::shared_address(slot.inputs) + own_tokens);
    const auto weights = ptx::Operand::at(ptx::shared_address(slot.weights));
    wait(shared().full[cursor.index], cursor.parity);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < SLAB_WGMMAS; ++i) {
      const u32 half_fragment = i / 2 * FRAGMENT_BYTES + i % 2 * DEPTH_BYTES;
      multiply_fragments(sums, inputs + i * DEPTH_BYTES, weights + half_fragment, step || i);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (step) {
      release(last_slot);
    }
    last_slot = cursor.index;
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  release(last_slot);
}
