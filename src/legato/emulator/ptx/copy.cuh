// The host twin of kernels/ptx/copy.cuh, defined in runtime/copies.cpp.
#pragma once
#include "ptx/sync.cuh"

namespace ptx {

DEVICE u64 evict_first_policy() { return 0; }  // no cache is modelled
DEVICE void bulk_prefetch(const void*, u32) {}

void bulk_copy(void* to, const void* from, u32 bytes, Mbarrier& barrier, u64 policy);
void copy_piece(void* to, const void* from);
void arrive_after_pieces(Mbarrier& barrier);
void wait_for_pieces();
void fence_shared_for_copies();
void fence_global_for_copies();

}  // namespace ptx
