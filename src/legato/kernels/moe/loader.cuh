// Fills the ring: a job's weights by tensor copies, and its batch by gathering rows from where they lie.
#pragma once
#include "codecs/matrix.cuh"
#include "moe/shared.cuh"

constexpr int SPAN_BLOCKS = SPAN_ROWS / BLOCK_ROWS;
constexpr int STEP_FRAGMENTS = ptx::SLAB_COLUMNS / FRAGMENT_COLUMNS;

// Tiles land as [row block][fragment], followed by the step's part of each block's header.
template <class Codec>
constexpr int CODE_BYTES = SPAN_BLOCKS * STEP_FRAGMENTS * Codec::FRAGMENT;

DEVICE void load_weights(const Maps& maps, const Gemm& gemm, const Job& job, u32 step, u32 slot) {
  ptx::Mbarrier& full = shared().slot_full[slot];
  const u32 to = ptx::shared_address(shared().ring[slot].weights);
  const u64 policy = job.only_batch ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  const ptx::TensorMap& map = maps.weights[job.stage];
  if constexpr (TILED) {
    with_codec(gemm.codec, [&]<class Codec>(Codec) {
      const u32 fragment = step * STEP_FRAGMENTS, block = job.span * SPAN_BLOCKS;
      const u32 tile = fragment / TILE_FRAGMENTS * bytes_of<Codec>(TILE_FRAGMENTS);
      const u32 codes = tile + Codec::HEADER + fragment % TILE_FRAGMENTS * Codec::FRAGMENT;
      begin_copies(full, CODE_BYTES<Codec> + SPAN_BLOCKS * STEP_HEADER<Codec>);
      using Codes = ptx::Box<STEP_FRAGMENTS * Codec::FRAGMENT, SPAN_BLOCKS>;
      ptx::tensor_copy<Codes>(to, map, full, codes / 4, block, 0, job.expert, policy);
      if constexpr (Codec::HEADER > 0) {
        const u32 header = tile + step_header_at<Codec>(fragment);
        using Headers = ptx::Box<STEP_HEADER<Codec>, SPAN_BLOCKS>;
        ptx::tensor_copy<Headers>(to + CODE_BYTES<Codec>, maps.extras[job.stage], full, header / 4, block, 0, job.expert);
      }
    });
  } else {
    const u32 row = job.span * (job.stage == GATE_UP ? SPAN_ROWS / 2 : SPAN_ROWS);
    if (job.only_batch && step % 2 == 0) {
      ptx::prefetch(maps.extras[job.stage], step * ptx::SLAB_COLUMNS, row, 0, job.expert);  // memory likes longer runs
    }
    begin_copies(full, WEIGHT_BYTES);
    const u32 column = step * ptx::SLAB_COLUMNS;
    if (HAS_TMA || job.stage == DOWN) {  // the copy engine finds the box in the map
      ptx::tensor_copy<ptx::SlabBox<SPAN_ROWS>>(to, map, full, column, row, 0, job.expert, policy);
    } else {
      ptx::tensor_copy<ptx::SlabBox<SPAN_ROWS / 2, 2>>(to, map, full, column, row, 0, job.expert, policy);
    }
  }
  end_copies(full);
}

// Each thread takes one piece of every eighth row. Rows past the batch keep old values, whose sums nobody reads.
DEVICE void load_jobs(const Problem& problem, const Maps& maps, u32 thread) {
  constexpr int PASS_ROWS = LOADER_THREADS / SLAB_PIECES, PASSES = BATCH_ROWS / PASS_ROWS;
  static_assert(PASS_ROWS == 8, "a thread's rows are swizzled alike");
  const u32 own_row = thread / SLAB_PIECES, own_piece = thread % SLAB_PIECES;
  const u32 own_place = own_row * ptx::SLAB_ROW_BYTES + (own_piece ^ own_row) * sizeof(Piece);
  for (u32 count = 0, use = 0;; ++count) {
    wait(shared().job_planned, count);
    const Job& job = shared().jobs[count % SEATS];
    if (job.stage == FINISHED) {
      ptx::wait_for_pieces();
      return;
    }
    const Gemm& gemm = problem.gemms[job.stage];
    const int rows = job.rows - own_row;
    const u32 steps = gemm.steps;
    u32 sources[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      sources[pass] = job.sources[pass * PASS_ROWS + own_row] * gemm.source_pitch;
    }
    for (u32 step = 0; step < steps; ++step, ++use) {
      const u32 slot = use % SLOTS, piece = step * SLAB_PIECES + own_piece;
      wait(shared().slot_empty, use - SLOTS);
      if (thread < COPIER_THREADS) {
        load_weights(maps, gemm, job, step, slot);
        if (step + min(steps, SLOTS) == steps) {  // that leaves the planner just enough time
          arrive_as_copier(shared().job_wanted);
        }
      }
      const bool exists = piece < gemm.source_pieces;
      const Piece* from = gemm.sources + (exists ? piece : 0);
      const u32 to = ptx::shared_address(shared().ring[slot].batch) + own_place;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        ptx::copy_piece_if(pass * PASS_ROWS < rows, to + pass * PASS_ROWS * ptx::SLAB_ROW_BYTES,
                           from, sources[pass], exists ? sizeof(Piece) : 0);
      }
      ptx::arrive_after_pieces(shared().slot_full[slot]);
    }
  }
}
