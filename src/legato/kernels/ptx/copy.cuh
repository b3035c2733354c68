// Copies from global to shared memory, and the fences between them and ordinary stores. Bulk copies need HAS_TMA.
// Any card can copy pieces of 16 bytes, one for each thread and instruction.
#pragma once
#include "ptx/sync.cuh"

// Blackwell has a form for a block's own memory, without which ptxas makes some copies a call.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

namespace ptx {

// For bytes that are read once a step: they leave L2 before the mailboxes do.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Both addresses and the length are multiples of 16. The bytes count towards `barrier` as they land.
DEVICE void bulk_copy(void* to, const void* from, u32 bytes, Mbarrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Brings bytes as far as L2. The address and the length are multiples of 16.
DEVICE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Past L1. Both addresses are multiples of 16.
DEVICE void copy_piece(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same to a `shared_address`. A piece that does not exist is not read.
DEVICE void copy_piece_or_zeros(bool exists, u32 to, const void* from) {
  asm volatile(
      "{ .reg .pred ignored;\n"
      "  setp.eq.u32 ignored, %0, 0;\n"
      "  cp.async.cg.shared.global [%1], [%2], 16, ignored; }"
      ::"r"(u32(exists)), "r"(to), "l"(from)
      : "memory");
}

// One of the barrier's arrivals, made once the pieces that this thread has started have landed.
DEVICE void arrive_after_pieces(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void wait_for_pieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#if HAS_TMA
// Orders this thread's stores to shared memory before later bulk copies to the same bytes.
DEVICE void fence_shared_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders this thread's stores to global memory before later bulk copies from the same bytes.
DEVICE void fence_global_for_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
#else
// Pieces are ordered as ordinary accesses are.
DEVICE void fence_shared_for_copies() {}

// But they bypass L1, so the stores must have reached L2.
DEVICE void fence_global_for_copies() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
#endif

}  // namespace ptx
