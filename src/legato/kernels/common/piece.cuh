// Kernels move bf16 in pieces of 16 bytes, the most that a thread loads at once.
#pragma once
#include "ptx/types.cuh"

using Piece = uint4;

constexpr int PIECE_BYTES = sizeof(Piece);
constexpr int PIECE_ELEMENTS = PIECE_BYTES / sizeof(bf16);

// From 8 floats, such as a lane's sums for 16 columns of a wgmma.
DEVICE Piece narrow(const float* at) {
  return {ptx::pack_bf16(at[0], at[1]), ptx::pack_bf16(at[2], at[3]),
          ptx::pack_bf16(at[4], at[5]), ptx::pack_bf16(at[6], at[7])};
}
