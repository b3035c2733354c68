// A thread's place in its block.
#pragma once
#include "ptx/types.cuh"

constexpr int LANES = 32;
constexpr int ROW_LANES = 4;  // that hold one row of an mma's operand or sums

DEVICE u32 lane() { return threadIdx.x % LANES; }

DEVICE u32 warp() { return threadIdx.x / LANES; }
