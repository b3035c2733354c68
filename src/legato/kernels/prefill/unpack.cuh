// Tiles become a row-major matrix for cuBLAS: weights/tiled.py's `unpack` at the speed of a copy.
#pragma once
#include "prefill/piece.cuh"

constexpr int FRAGMENT_ROW_PIECES = FRAGMENT_COLUMNS / PIECE_ELEMENTS;
constexpr int FRAGMENT_PIECES = BLOCK_ROWS * FRAGMENT_ROW_PIECES;

// Where the packed matrix's piece number `piece` lies in row-major order.
DEVICE u32 unpacked_place(u32 piece, u32 row_fragments) {
  const u32 fragment = piece / FRAGMENT_PIECES;
  const u32 row = fragment / row_fragments * BLOCK_ROWS + piece % FRAGMENT_PIECES / FRAGMENT_ROW_PIECES;
  return (row * row_fragments + fragment % row_fragments) * FRAGMENT_ROW_PIECES + piece % FRAGMENT_ROW_PIECES;
}

// Each thread moves UNPACK_PIECES. It loads all before it stores any, to keep enough bytes in flight.
KERNEL void unpack(const Piece* __restrict__ tiles, Piece* __restrict__ matrix, u32 pieces, u32 row_fragments) {
  const u32 first = blockIdx.x * UNPACK_PIECES * THREADS + threadIdx.x;
  Piece loaded[UNPACK_PIECES];
#pragma unroll
  for (int i = 0; i < UNPACK_PIECES; ++i) {
    const u32 piece = first + i * THREADS;
    loaded[i] = piece < pieces ? tiles[piece] : Piece{};
  }
#pragma unroll
  for (int i = 0; i < UNPACK_PIECES; ++i) {
    const u32 piece = first + i * THREADS;
    if (piece < pieces) {
      matrix[unpacked_place(piece, row_fragments)] = loaded[i];
    }
  }
}
