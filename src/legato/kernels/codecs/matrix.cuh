// A matrix in global memory: for each block of rows, its tiles from left to right.
#pragma once
#include "common/dispatch.cuh"
#include "generated/codecs.cuh"

// Calls visit(Codec{}) for the `index`-th of the build's codecs.
template <class Visit>
DEVICE void with_codec(u32 index, Visit visit) {
  visit_type<CODECS>(index, visit);
}

template <class... Codecs>
constexpr bool ANY_IS_FOUR_BIT = (Codecs::IS_FOUR_BIT || ...);

// The same if that codec's IS_FOUR_BIT is FOUR_BIT. It returns whether it is.
template <bool FOUR_BIT, class Visit>
DEVICE bool with_codec_if(u32 index, Visit visit) {
  bool matches = false;
  with_codec(index, [&]<class Codec>(Codec codec) __attribute__((always_inline)) {
    if constexpr (Codec::IS_FOUR_BIT == FOUR_BIT) {
      visit(codec);
      matches = true;
    }
  });
  return matches;
}

template <class Codec>
constexpr int TILE_BYTES = Codec::HEADER + TILE_FRAGMENTS * Codec::FRAGMENT;

// What a kernel that takes a few fragments at a time copies of their header, and where in the tile that lies.
template <class Codec>
constexpr int STEP_HEADER = Codec::HEADER_PART ? Codec::HEADER_PART : Codec::HEADER;

template <class Codec>
DEVICE u32 step_header_at(u32 fragment) {
  return fragment % TILE_FRAGMENTS / PART_FRAGMENTS * Codec::HEADER_PART;
}

// Of the tiles that hold so many consecutive fragments of one block.
template <class Codec>
DEVICE u32 bytes_of(u32 fragments) {
  return (fragments + TILE_FRAGMENTS - 1) / TILE_FRAGMENTS * Codec::HEADER + fragments * Codec::FRAGMENT;
}

// A lane's part of N fragments of one block, as loaded. Nothing waits for the loads until `weights`.
template <class Codec, int N>
struct Fetched {
  typename Codec::Header header;
  typename Codec::Codes codes[N];

  // From fragment `first` on, a multiple of N. The block's last fragment stands in for those past its end.
  DEVICE void load(const u8* matrix, u32 fragments, u32 block, u32 first, int lane) {
    u32 last = fragments - 1;
    u32 tile_start = min(first, last) / TILE_FRAGMENTS * TILE_FRAGMENTS;
    const u8* tile = matrix + u64(block) * bytes_of<Codec>(fragments) + bytes_of<Codec>(tile_start);
    header = Codec::header(tile, first % TILE_FRAGMENTS, lane);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      codes[i] = Codec::codes(tile + Codec::HEADER + (min(first + i, last) - tile_start) * Codec::FRAGMENT, lane);
    }
  }

  // In bf16. The whole warp calls this.
  DEVICE void weights(uint4 (&out)[N], const u8* matrix, u32 first, int lane) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      out[i] = Codec::scale_weights(Codec::widen(codes[i], header), header);
    }
    if constexpr (Codec::HAS_ESCAPES) {
      typename Codec::template Amendments<N> amendments;
      amendments.find(header, first % TILE_FRAGMENTS, lane);
      amendments.apply(out, first % TILE_FRAGMENTS, matrix, lane);
    }
  }
};

// Both steps at once, for a table, which is never in four bits.
template <int N>
DEVICE void read_weights(uint4 (&out)[N], const u8* matrix, u32 codec_index, u32 fragments, u32 block, u32 first,
                         int lane) {
  if constexpr (CAPABILITY < 90) {  // or ptxas keeps their last values, in case no codec matches, and spills
#pragma unroll
    for (uint4& each : out) {
      each = {};
    }
  }
  with_codec_if<false>(codec_index, [&](auto codec) {
    Fetched<decltype(codec), N> fetched;
    fetched.load(matrix, fragments, block, first, lane);
    fetched.weights(out, matrix, first, lane);
  });
}
