// A layer's experts. Each choice keeps its own row from product to product, and the combine has a fixed
// order, so a token's result depends on no other token.
#pragma once
#include "prefill/chunk.cuh"
#include "prefill/grouped.cuh"
#include "prefill/norm.cuh"
#include "prefill/swiglu.cuh"

// gated[choice] = weights[choice] * swiglu(the expert's gate and up of the token's input)
KERNEL void expert_gate_up(const u8* __restrict__ tiles, u32 packed, const Piece* __restrict__ inputs,
                           const long long* __restrict__ choices, const long long* __restrict__ bounds,
                           const float* __restrict__ weights, uint2* __restrict__ gated) {
  auto finish = [&](u32 choice, u32 block, const Floats& products) {
    const float weight = weights[choice];
    auto at = [&](int pair) { return silu(products.at[2 * pair]) * products.at[2 * pair + 1] * weight; };
    const u64 place = u64(choice) * (2 * EXPERT_WIDTH / BLOCK_ROWS) + block;
    gated[place] = {ptx::pack_bf16(at(0), at(1)), ptx::pack_bf16(at(2), at(3))};
  };
  __shared__ Stage stages[2];
  with_codec(packed, [&](auto codec) {
    multiply_groups<decltype(codec), 2 * EXPERT_WIDTH, PADDED_HIDDEN, CHOSEN>(tiles, inputs, {choices, bounds}, stages, finish);
  });
}

// terms[choice] = the expert's down of gated[choice]
KERNEL void expert_down(const u8* __restrict__ tiles, u32 packed, const Piece* __restrict__ gated,
                        const long long* __restrict__ choices, const long long* __restrict__ bounds,
                        Piece* __restrict__ terms) {
  auto finish = [&](u32 choice, u32 block, const Floats& products) {
    terms[u64(choice) * STREAM_PIECES + block] = narrow(products);
  };
  __shared__ Stage stages[2];
  with_codec(packed, [&](auto codec) {
    multiply_groups<decltype(codec), PADDED_HIDDEN, EXPERT_WIDTH, 1>(tiles, gated, {choices, bounds}, stages, finish);
  });
}

// Adds a token's terms, in ascending order of expert. One block for each row. Padding gets zeros.
KERNEL void combine(const Piece* __restrict__ terms, const Chunk* __restrict__ chunk, Piece* __restrict__ outputs) {
  const u32 slots = blockIdx.x < chunk->count ? CHOSEN : 0;
  for (u32 piece = threadIdx.x; piece < STREAM_PIECES; piece += THREADS) {
    Floats sums = {};
    for (u32 slot = 0; slot < slots; ++slot) {
      add_scaled(sums, widen(terms[u64(blockIdx.x * CHOSEN + slot) * STREAM_PIECES + piece]), 1);
    }
    outputs[blockIdx.x * STREAM_PIECES + piece] = narrow(sums);
  }
}
