// Turns the tiles in a slot into wgmma's `a`, in registers.
#pragma once
#include "moe/loader.cuh"

constexpr int STEP_PRODUCTS = ptx::SLAB_COLUMNS / ptx::WGMMA_DEPTH;
constexpr int TILE_STEPS = TILE_FRAGMENTS / STEP_FRAGMENTS;

// A bit for each step of a tile that its codec must patch. Asking the codec at every step would hold up the products.
template <class Header>
DEVICE u32 steps_to_patch(Header) {
  return 0;
}

DEVICE u32 steps_to_patch(LosslessCodec::Header header) {
  const u32 index = lane() % (HEADER_BYTES / 4);
  const u32 of_escape = 1 << header.word % ESCAPE_FLAG / (STEP_FRAGMENTS * FRAGMENT_WEIGHTS);
  const u32 steps = index == EXTENSION_WORD ? (1 << TILE_STEPS) - 1 : of_escape;
  return ptx::warp_or(index >= EXTENSION_WORD && header.word ? steps : 0);
}

// For the 16 rows that a warp has of one wgmma.
template <class Codec>
struct Decoder {
  u32 blocks[2];
  u32 patched_steps = 0;  // of the current tiles: the second block's above the first's

  DEVICE void decode(uint4 (&operands)[STEP_PRODUCTS], const Slot& slot, const u8* matrix, u32 step) {
    const u32 first = step % TILE_STEPS * STEP_FRAGMENTS;
    auto header_of = [&](int side) {
      return Codec::header(slot.weights + CODE_BYTES<Codec> + blocks[side] * Codec::HEADER, first, lane());
    };
    if (first == 0) {
      patched_steps = steps_to_patch(header_of(0)) | steps_to_patch(header_of(1)) << TILE_STEPS;
    }
    uint4 weights[2][STEP_FRAGMENTS];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto header = header_of(side);
#pragma unroll
      for (int i = 0; i < STEP_FRAGMENTS; ++i) {
        const auto codes = Codec::codes(slot.weights + (blocks[side] * STEP_FRAGMENTS + i) * Codec::FRAGMENT, lane());
        weights[side][i] = Codec::scale_weights(Codec::widen(codes, header), header);
      }
    }
    if (const u32 sides = patched_steps >> step % TILE_STEPS & (1 << TILE_STEPS | 1)) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (sides >> side * TILE_STEPS & 1) {
          Codec::patch(weights[side], header_of(side), first, matrix, lane());
        }
      }
    }
#pragma unroll
    for (int i = 0; i < STEP_FRAGMENTS; ++i) {
      const uint4 upper = weights[0][i], lower = weights[1][i];
      operands[2 * i] = {upper.x, lower.x, upper.y, lower.y};
      operands[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }
};
