// A codec turns a lane's 8 adjacent columns of a fragment into bf16. Lane l has row l / 4 of the fragment.
// bf16.cuh shows what each must have, and this is what it may leave out. docs/quantization.md has the bytes.
#pragma once
#include "generated.cuh"
#include "ptx/warp.cuh"

constexpr int FRAGMENT_WEIGHTS = BLOCK_ROWS * FRAGMENT_COLUMNS;
constexpr int TILE_FRAGMENTS = TILE_COLUMNS / FRAGMENT_COLUMNS;
constexpr int TILE_PARTS = 8;  // a warp of the decode kernel takes one
constexpr int PART_FRAGMENTS = TILE_FRAGMENTS / TILE_PARTS;

template <class T>
DEVICE T element(const u8* bytes, int index) {
  return reinterpret_cast<const T*>(bytes)[index];
}

// The index must be a constant, once loops are unrolled.
DEVICE u32 word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

struct CodecDefaults {
  static constexpr bool IS_FOUR_BIT = false;  // or it has what four_bit.cuh lists

  // A long header has so many bytes for each part of the tile. `header` is then given the fragment's part of it alone.
  static constexpr int HEADER_PART = 0;
  static constexpr int SCALE_FRAGMENTS = PART_FRAGMENTS;  // that share what `header` returns

  static constexpr bool HAS_ESCAPES = false;  // or it has `Amendments`, as in lossless.cuh

  template <int BLOCKS>
  struct StepAmendments {
    DEVICE void begin(const u8* headers, int lane) {}

    template <int N>
    DEVICE void apply(uint4 (&weights)[BLOCKS][N], int first, const u8* headers, const u8* matrix, int lane) {}
  };

  // A codec may leave a factor out of the widened weights. It is for the lane's pair of an mma's sums, or
  // else for the weights, at the price of rounding them.
  static constexpr bool HAS_FACTOR = false;

  template <class Header>
  DEVICE static float2 scale_of_sums(Header) {
    return {1.0f, 1.0f};
  }

  template <class Header>
  DEVICE static uint4 scale_weights(uint4 weights, Header) {
    return weights;
  }

  // Even `scale_weights` may leave out one that is the same all along a row. It is in any of the row's tiles.
  static constexpr bool HAS_ROW_FACTOR = false;

  DEVICE static float row_factor(const u8* tile, int lane) { return 1.0f; }

  // Loads four fragments from shared memory, and returns a word that derives from each load, and the header's.
  template <class Codec, class FragmentAt>
  DEVICE static u32 load_four(typename Codec::Codes (&codes)[4], typename Codec::Header header,
                              FragmentAt fragment_at, int lane) {
    u32 loaded = __float_as_uint(Codec::scale_of_sums(header).x);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = Codec::codes(fragment_at(i), lane);
      loaded ^= codes[i].x;
    }
    return loaded;
  }
};
