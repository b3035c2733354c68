// What the wgmma kernels share. In each, some warps fill a ring of slabs by TMA, and warpgroups multiply from it.
// On a card that lacks either, portable/ gives the same calls.
#pragma once
#include "common/lanes.cuh"
#include "common/piece.cuh"
#include "common/ring.cuh"
#include "generated.cuh"
#include "portable/store_matrices.cuh"
#include "portable/tensor_copy.cuh"
#include "portable/wgmma.cuh"
#include "ptx/copy.cuh"
#include "ptx/overlap.cuh"
#include "ptx/roles.cuh"
#include "ptx/tensor_copy.cuh"
#include "ptx/wgmma.cuh"

constexpr int SLAB_PIECES = ptx::SLAB_ROW_BYTES / PIECE_BYTES;     // of a row
constexpr int SLAB_WGMMAS = ptx::SLAB_COLUMNS / ptx::WGMMA_DEPTH;  // that take it from end to end
constexpr int DEPTH_BYTES = ptx::WGMMA_DEPTH * sizeof(bf16);       // from one of those to the next

struct Shared;  // each kernel has its own

DEVICE Shared& shared() {
  extern __shared__ __align__(ptx::SLAB_ALIGNMENT) u8 dynamic_memory[];
  return *reinterpret_cast<Shared*>(dynamic_memory);
}

// Tells ptxas that all lanes hold the same value.
DEVICE int uniform(int value) { return ptx::shuffle(value, 0); }

DEVICE void wait(ptx::Mbarrier& barrier, u32 parity) { ptx::wait<BOUNDED_WAITS>(barrier, parity); }

// A copier starts tensor copies. With a copy engine it is one thread, and without, a warp whose lanes all run its code.
constexpr u32 COPIER_THREADS = HAS_TMA ? 1 : LANES;

// The whole warp must ask.
DEVICE bool is_copier() { return !HAS_TMA || ptx::elect(); }

// What a copier must do only once, its lead thread does. All its threads ask this.
DEVICE bool is_lead() {
  if constexpr (!HAS_TMA) {
    ptx::sync_warp();  // no lane still reads what the lead will write
  }
  return HAS_TMA || lane() == 0;
}

DEVICE int from_lead(int value) { return HAS_TMA ? value : uniform(value); }

DEVICE void arrive_as_copier(ptx::Mbarrier& barrier) { HAS_TMA ? ptx::arrive(barrier) : ptx::arrive_as_warp(barrier); }

// These two are an arrival by each of the copier's threads, which counts once the bytes that are copied between them have
// landed. Without a copy engine it releases no stores: before Hopper that takes a fence, which may wait for the pieces.
DEVICE void begin_copies(ptx::Mbarrier& barrier, u32 bytes) {
  if constexpr (HAS_TMA) {
    ptx::arrive_expecting(barrier, bytes);
  }
}

DEVICE void end_copies(ptx::Mbarrier& barrier) {
  if constexpr (!HAS_TMA) {
    ptx::arrive_after_pieces(barrier);
  }
}

// A thread's pieces must land before it exits.
DEVICE void retire_copier() {
  if constexpr (!HAS_TMA) {
    ptx::wait_for_pieces();
  }
}
