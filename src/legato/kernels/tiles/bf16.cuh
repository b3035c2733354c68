// Tiles of plain bf16. Each format is a codec like this one, which turns a lane's 8 adjacent columns of a
// fragment into bf16. Lane l has row l / 4 of the fragment. docs/quantization.md describes the bytes.
#pragma once
#include "generated.cuh"
#include "ptx/warp.cuh"

constexpr int FRAGMENT_WEIGHTS = BLOCK_ROWS * FRAGMENT_COLUMNS;
constexpr int TILE_FRAGMENTS = TILE_COLUMNS / FRAGMENT_COLUMNS;

template <class T>
DEVICE T element(const u8* bytes, int index) {
  return reinterpret_cast<const T*>(bytes)[index];
}

struct Bf16Codec {
  static constexpr int HEADER = 0;  // bytes
  static constexpr int FRAGMENT = 2 * FRAGMENT_WEIGHTS;
  static constexpr bool HAS_ESCAPES = false;

  struct Header {};

  using Codes = uint4;

  // What the lane needs of the header, for this fragment and the others of its 128 columns.
  DEVICE static Header header(const u8* tile, int fragment, int lane) { return {}; }

  DEVICE static Codes codes(const u8* fragment, int lane) { return element<uint4>(fragment, lane); }

  DEVICE static uint4 widen(Codes codes, Header) { return codes; }

  // A format may leave a factor out of the widened weights. These two apply it: to the lane's pair of an
  // mma's sums, or else to its weights, at the price of rounding them.
  DEVICE static float2 scale_sums(float2 sums, Header) { return sums; }

  DEVICE static uint4 scale_weights(uint4 weights, Header) { return weights; }
};
