// Two copiers fill the ring. That of the weights need not wait for the kernel before this one, which makes the inputs.
#pragma once
#include "gemm/shared.cuh"

// Calls fill(slot, its barrier, token, row, first fragment) for each step, which must bring so many bytes.
template <class Fill>
DEVICE void fill_slots(const Problem& problem, u32 bytes, Fill fill) {
  Cursor cursor;
  for_patches(problem, [&](u32 token, u32 row) {
#pragma unroll 1
    for (u32 step = 0; step < problem.steps; ++step, cursor.advance()) {
      ptx::Mbarrier& full = shared().full[cursor.index];
      wait(shared().empty[cursor.index], cursor.parity ^ 1);
      begin_copies(full, bytes);
      fill(shared().ring[cursor.index], full, token, row, step * STEP_FRAGMENTS);
      end_copies(full);
    }
  });
  retire_copier();
}

DEVICE void load_weights(const Problem& problem, const Maps& maps) {
  const u64 policy = problem.runs == 1 ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  fill_slots(problem, sizeof(Slot::weights), [&](const Slot& slot, ptx::Mbarrier& full, u32, u32 row, u32 fragment) {
    const u32 tile = fragment / TILE_FRAGMENTS * bytes_of<Codec>(TILE_FRAGMENTS);
    const u32 codes = tile + Codec::HEADER + fragment % TILE_FRAGMENTS * Codec::FRAGMENT;
    ptx::tensor_copy_hinted<ptx::Box<STEP_FRAGMENTS * Codec::FRAGMENT, PATCH_BLOCKS>>(
        ptx::shared_address(slot.weights), maps.codes, full, codes / 8, row / BLOCK_ROWS, policy);
    if constexpr (Codec::HEADER > 0) {
      const u32 header = tile + step_header_at<Codec>(fragment);
      ptx::tensor_copy<ptx::Box<STEP_HEADER<Codec>, PATCH_BLOCKS>>(
          ptx::shared_address(slot.header(0)), maps.headers, full, header / 8, row / BLOCK_ROWS);
    }
  });
}

DEVICE void load_inputs(const Problem& problem, const Maps& maps) {
  ptx::await_previous_kernel();
  fill_slots(problem, sizeof(Slot::inputs), [&](const Slot& slot, ptx::Mbarrier& full, u32 token, u32, u32 fragment) {
#pragma unroll
    for (int slab = 0; slab < STEP_SLABS; ++slab) {
      const u32 column = fragment * FRAGMENT_COLUMNS + slab * ptx::SLAB_COLUMNS;
      ptx::tensor_copy<ptx::SlabBox<PATCH_TOKENS>>(ptx::shared_address(slot.inputs[slab]), maps.inputs, full, column, token);
    }
  });
}
