// Adds each token's weighted terms in float32, in the order of its slots.
#pragma once
#include "moe/shared.cuh"

constexpr int COMBINED_SPANS = 4;  // of one token, that a warp takes at a time
constexpr int COMBINED_SLOTS = 8;  // that it has in flight

DEVICE void add_weighted(float (&sums)[PIECE_ELEMENTS], Piece terms, float weight) {
  const u32 pairs[] = {terms.x, terms.y, terms.z, terms.w};
#pragma unroll
  for (int i = 0; i < PIECE_ELEMENTS; ++i) {
    sums[i] = fmaf(i % 2 ? ptx::high_bf16(pairs[i / 2]) : ptx::low_bf16(pairs[i / 2]), weight, sums[i]);
  }
}

DEVICE void combine_spans(const Problem& problem, u32 token, bool is_live, u32 first_span) {
  const Gemm& down = problem.gemms[DOWN];
  const u32 first_choice = token * problem.top_k, own_choice = first_choice + min(lane(), problem.top_k - 1);
  const float own_weight = problem.weight_of(own_choice);
  const bool has_term = problem.expert_of(own_choice) < problem.experts && lane() < problem.top_k && is_live;
  const u32 slots = ptx::ballot(has_term);
  float sums[COMBINED_SPANS][PIECE_ELEMENTS] = {};
#pragma unroll 1
  for (u32 first_slot = 0; first_slot < problem.top_k; first_slot += COMBINED_SLOTS) {
    Piece terms[COMBINED_SLOTS][COMBINED_SPANS];
#pragma unroll
    for (int slot = 0; slot < COMBINED_SLOTS; ++slot) {
      const Piece* row = down.results + u64(first_choice + first_slot + slot) * down.result_pitch;
#pragma unroll
      for (int span = 0; span < COMBINED_SPANS; ++span) {
        const bool exists = slots >> (first_slot + slot) & 1 && first_span + span < down.spans;
        terms[slot][span] = ptx::fetch_if(exists, row + first_span * SPAN_PIECES + lane() + span * SPAN_PIECES);
      }
    }
#pragma unroll
    for (int slot = 0; slot < COMBINED_SLOTS; ++slot) {
      const float weight = __shfl_sync(ptx::ALL_LANES, has_term ? own_weight : 0, first_slot + slot);
#pragma unroll
      for (int span = 0; span < COMBINED_SPANS; ++span) {
        add_weighted(sums[span], terms[slot][span], weight);
      }
    }
  }
  const u32 row_pieces = problem.gemms[GATE_UP].source_pieces;
#pragma unroll
  for (int span = 0; span < COMBINED_SPANS; ++span) {
    auto pair = [&](int index) { return ptx::pack_bf16(sums[span][index], sums[span][4 + index]); };
    const u32 piece = (first_span + span) * SPAN_PIECES + block_of(lane() / 4, lane() % 4);
    Piece* output = problem.outputs + u64(token) * row_pieces + piece;
    ptx::write_if(piece < row_pieces, output, transposed({pair(0), pair(1), pair(2), pair(3)}));
  }
}

// All consumers call this, once their block has no more jobs.
DEVICE void combine(const Problem& problem, u32 warp) {
  const u32 spans = problem.gemms[DOWN].spans, live = problem.live();
  if (warp == 0) {
    wait_for_count(&problem.counters->downs_done, shared().first_batch[problem.experts] * spans);
  }
  ptx::sync_threads<CONSUMER_WARPS * LANES>();
  const u32 parts = ceil_div(spans, COMBINED_SPANS);
  for (u32 unit = warp * gridDim.x + blockIdx.x; unit < problem.tokens * parts; unit += CONSUMER_WARPS * gridDim.x) {
    combine_spans(problem, unit / parts, unit / parts < live, unit % parts * COMBINED_SPANS);
  }
}
