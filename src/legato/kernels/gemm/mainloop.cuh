// The main loop. Each consumer warpgroup multiplies its part of a patch's rows, and widens their next step meanwhile.
#pragma once
#include "gemm/shared.cuh"

// Four for each 8 tokens: two adjacent tokens for the panel's row lane / 4, and then for the row 8 later.
using Sums = float[PATCH_TOKENS / 2];
using Operands = uint4[2 * STEP_FRAGMENTS];

// Turns a panel's blocks of a slot into wgmma's `a`. Every codec gives its weights in bf16, but for any row factor.
struct Decoder {
  const u8* const matrix;
  const u32 first_block;
  Codec::StepAmendments<PANEL_BLOCKS> amendments;

  // `first` is the step's first fragment in its tile.
  DEVICE void decode(Operands& operands, const Slot& slot, u32 first) {
    uint4 weights[PANEL_BLOCKS][STEP_FRAGMENTS];
#pragma unroll
    for (int side = 0; side < PANEL_BLOCKS; ++side) {
      const auto common = Codec::header(slot.header(first_block + side), first, lane());
#pragma unroll
      for (int i = 0; i < STEP_FRAGMENTS; ++i) {
        const auto header = i < Codec::SCALE_FRAGMENTS ? common : Codec::header(slot.header(first_block + side), first + i, lane());
        weights[side][i] = Codec::scale_weights(Codec::pairs(slot.fragment(first_block + side, i), header, lane()), header);
      }
    }
    amendments.apply(weights, first, slot.header(first_block), matrix, lane());
#pragma unroll
    for (int i = 0; i < STEP_FRAGMENTS; ++i) {
      const uint4 upper = weights[0][i], lower = PANEL_BLOCKS == 2 ? weights[PANEL_BLOCKS - 1][i] : uint4{};
      operands[2 * i] = {upper.x, lower.x, upper.y, lower.y};
      operands[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    ptx::pin(operands);
  }
};

// Each sum takes the columns in order, whatever the patch's shape, so every variant gives the same bits.
DEVICE void multiply_patch(Sums (&sums)[WARP_PANELS], Cursor& cursor, const Problem& problem, u32 warp) {
  Decoder upper{problem.matrix, WARP_BLOCKS * warp}, lower{problem.matrix, WARP_BLOCKS * warp + PANEL_BLOCKS};
  Operands operands[2][WARP_PANELS];  // wgmmas read one set while the other is filled
  u32 last_slot = 0;
  ptx::initialize(sums[0]);
#pragma unroll 1
  for (u32 pair = 0; pair < problem.steps; pair += 2) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const Slot& slot = shared().ring[cursor.index];
      const u32 first = (pair + odd) * STEP_FRAGMENTS % TILE_FRAGMENTS;
      wait(shared().full[cursor.index], cursor.parity);
      if (!odd && first == 0) {
        upper.amendments.begin(slot.header(WARP_BLOCKS * warp), lane());
        if constexpr (WARP_PANELS == 2) {
          lower.amendments.begin(slot.header(lower.first_block), lane());
        }
      }
      upper.decode(operands[odd][0], slot, first);
      if constexpr (WARP_PANELS == 2) {
        lower.decode(operands[odd][WARP_PANELS - 1], slot, first);
      }
      const auto inputs = ptx::Operand::at(ptx::shared_address(slot.inputs));
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * STEP_FRAGMENTS; ++i) {
        const u32 depth = i / SLAB_WGMMAS * sizeof(slot.inputs[0]) + i % SLAB_WGMMAS * DEPTH_BYTES;
        ptx::wgmmas(sums, [&](int panel) { return operands[odd][panel][i]; }, inputs + depth, pair || odd || i);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if constexpr (!HAS_WGMMA) {  // no product is pending, and the ring may have only two slots
        ptx::arrive_as_warp(shared().empty[cursor.index]);
      } else if (pair || odd) {
        ptx::arrive_as_warp(shared().empty[last_slot]);
      }
      last_slot = cursor.take().index;
    }
  }
  if constexpr (HAS_WGMMA) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums[0]);
    ptx::arrive_as_warp(shared().empty[last_slot]);
  }
}
