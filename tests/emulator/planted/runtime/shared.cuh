// The shared memory of the planted kernel.
#pragma once
#include "ptx/sync.cuh"

struct Shared {
  alignas(128) u32 ring[2][64];
  alignas(16) u32 words[64];
  ptx::Mbarrier full[2];
  u32 flag;
};
