// Sorts the choices into groups. The order within a group varies from run to run, and no result depends on it.
#pragma once
#include "moe/shared.cuh"

// A lane decodes 8 adjacent columns of a tile, where wgmma expects four scattered pairs. So the inputs' pairs
// are transposed within each 32 columns to match.
DEVICE void reorder_inputs(const Problem& problem, u32 first_token, u32 tokens) {
  constexpr int IN_FLIGHT = 8;
  const Gemm& gemm = problem.gemms[GATE_UP];
  const u64 start = u64(first_token) * gemm.source_pitch;
  const u32 pieces = tokens * gemm.source_pitch;
  for (u32 first = 0; first < pieces; first += IN_FLIGHT * THREADS) {
    Piece loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 piece = first + i * THREADS + threadIdx.x;
      loaded[i] = ptx::fetch_if(piece < pieces, problem.inputs + start + piece);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 piece = first + i * THREADS + threadIdx.x;
      ptx::write_if(piece < pieces, gemm.sources + start + piece, transposed(loaded[i]));
    }
  }
}

// A slice has at most one choice for each thread. It takes its places in each group with one atomic.
DEVICE void group_slice(const Problem& problem, u32 first_token, u32 tokens) {
  u32* places = shared().first_row;
  const u32 choice = first_token * problem.top_k + threadIdx.x;
  const u32 expert = threadIdx.x < tokens * problem.top_k ? problem.expert_of(choice) : problem.experts;
  for (u32 each = threadIdx.x; each < problem.experts; each += THREADS) {
    places[each] = 0;
  }
  if constexpr (TILED) {
    reorder_inputs(problem, first_token, tokens);
  }
  ptx::sync_block();
  const u32 offset = expert < problem.experts ? atomicAdd(places + expert, 1) : 0;
  ptx::sync_block();
  for (u32 each = threadIdx.x; each < problem.experts; each += THREADS) {
    if (places[each]) {
      places[each] = atomicAdd(problem.counters->group_sizes + each, places[each]);
    }
  }
  ptx::sync_block();
  if (expert < problem.experts) {
    problem.group(expert)[places[expert] + offset] = choice;
  }
}

// The running totals of `values` over the warp's lanes.
DEVICE u32 running_total(u32 value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ptx::ALL_LANES, value, distance);
    value += lane() >= distance ? earlier : 0;
  }
  return value;
}

// One warp turns the groups' sizes into their first rows and batches.
DEVICE void lay_out_groups(const Problem& problem) {
  u32 sizes[MOST_EXPERTS / LANES];
#pragma unroll
  for (int i = 0; i < MOST_EXPERTS / LANES; ++i) {
    const u32* size = problem.counters->group_sizes + i * LANES + lane();
    sizes[i] = i * LANES < problem.experts ? ptx::peek(size) : 0;
  }
  u32 rows = 0, batches = 0;
  shared().first_row[0] = shared().first_batch[0] = 0;
#pragma unroll
  for (int i = 0; i < MOST_EXPERTS / LANES; ++i) {
    if (i * LANES < problem.experts) {
      const u32 next = i * LANES + lane() + 1;
      shared().first_row[next] = rows + running_total(sizes[i]);
      shared().first_batch[next] = batches + running_total(ceil_div(sizes[i], BATCH_ROWS));
      rows += ptx::warp_add(sizes[i]);
      batches += ptx::warp_add(ceil_div(sizes[i], BATCH_ROWS));
    }
  }
}

// The whole block calls this. Slices are claimed, like jobs, so no block waits for one that has yet to start.
DEVICE void group_choices(const Problem& problem) {
  Counters& counters = *problem.counters;
  const u32 live = problem.live();
  for (bool has_grouped = false;; has_grouped = true) {
    if (threadIdx.x == 0) {
      shared().slice = atomicAdd(&counters.slices_claimed, 1);
    } else if (threadIdx.x == LANES && has_grouped) {
      ptx::signal(&counters.slices_grouped);
    }
    ptx::sync_block();
    const u32 first_token = shared().slice * problem.slice_tokens;
    if (first_token >= live) {
      break;
    }
    group_slice(problem, first_token, min(problem.slice_tokens, live - first_token));
    ptx::sync_block();
  }
  if (threadIdx.x < LANES) {
    wait_for_count(&counters.slices_grouped, ceil_div(live, problem.slice_tokens));
    lay_out_groups(problem);
  }
  ptx::sync_block();
}
