// Bulk copies from global to shared memory, and the fences between them and ordinary stores.
#pragma once
#include "ptx/sync.cuh"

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
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Brings bytes as far as L2. The address and the length are multiples of 16.
DEVICE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Orders this thread's stores to shared memory before later bulk copies to the same bytes.
DEVICE void fence_shared_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders this thread's stores to global memory before later bulk copies from the same bytes.
DEVICE void fence_global_for_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace ptx
