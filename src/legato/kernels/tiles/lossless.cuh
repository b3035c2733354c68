// bf16 in 12 bits. A code is a bf16 whose exponent is below 16, and its row's scale is a power of two, so
// their product is exact. The few weights that are no such product have a code of 0, and are escapes in
// the header. weights/lossless.py is the encoder.
#pragma once
#include "tiles/bf16.cuh"

struct LosslessCodec {
  static constexpr int HEADER = HEADER_BYTES;
  static constexpr int FRAGMENT = FRAGMENT_WEIGHTS * 3 / 2;

  struct Header {
    u32 word;  // a word to a lane
    u32 scale;
  };

  struct Codes {
    uint2 low;  // each code's lower byte
    u32 high;   // the sign and three bits of exponent of the first four, with those of the others between
  };

  DEVICE static Header header(const u8* tile, int fragment, int lane) {
    return {element<u32>(tile, lane % (HEADER / 4)), element<bf16>(tile, lane / 4)};
  }

  DEVICE static Codes codes(const u8* fragment, int lane) {
    return {element<uint2>(fragment, lane), element<u32>(fragment + FRAGMENT_WEIGHTS, lane)};
  }

  DEVICE static uint4 widen(Codes codes, Header header) {
    constexpr u32 HIGH_BITS = 0x87878787;
    u32 first = codes.high & HIGH_BITS;
    u32 second = (codes.high << 4 | codes.high >> 28) & HIGH_BITS;
    u32 scales = __byte_perm(header.scale, 0, 0x1010);
    return {ptx::multiply_bf16(__byte_perm(codes.low.x, first, 0x5140), scales),
            ptx::multiply_bf16(__byte_perm(codes.low.x, first, 0x7362), scales),
            ptx::multiply_bf16(__byte_perm(codes.low.y, second, 0x5140), scales),
            ptx::multiply_bf16(__byte_perm(codes.low.y, second, 0x7362), scales)};
  }

  template <int N>
  DEVICE static void patch(uint4 (&weights)[N], Header header, int first, const u8* matrix, int lane) {
    constexpr u32 OWN_FRAGMENTS = ESCAPE_FLAG | (TILE_FRAGMENTS - N) * FRAGMENT_WEIGHTS;
    constexpr u32 ESCAPE_LANES = (1u << HEADER / 4) - (2u << EXTENSION_WORD);
    bool matches = (header.word & OWN_FRAGMENTS) == (ESCAPE_FLAG | first * FRAGMENT_WEIGHTS);
    u32 lanes = ptx::ballot(lane == EXTENSION_WORD ? header.word != 0 : matches && ESCAPE_LANES >> lane & 1);
    if (lanes == 0) {
      return;
    }
    if (lanes >> EXTENSION_WORD & 1) {
      const u8* extension = matrix + u64(u32(ptx::shuffle(header.word, EXTENSION_WORD))) * HEADER_BYTES;
      extend(weights, extension + first * FRAGMENT_WEIGHTS / 2, lane);
      return;
    }
#pragma unroll 1
    do {
      add_escape(weights, ptx::shuffle(header.word, __ffs(lanes) - 1), lane);
      lanes &= lanes - 1;
    } while (lanes);
  }

  DEVICE static float2 scale_sums(float2 sums, Header) { return sums; }

  DEVICE static uint4 scale_weights(uint4 weights, Header) { return weights; }

  // Registers cannot be indexed, so each is asked whether it is the one.
  template <int N>
  DEVICE static void add_escape(uint4 (&weights)[N], u32 escape, int lane) {
    u32 bits = escape & 1 ? escape & 0xffff0000u : escape >> 16;
    u32 pair = escape / FRAGMENT_WEIGHTS % N * 4 + escape / 2 % 4;
    u32 chosen = escape / 8 % 32 == lane ? 1u << pair : 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weights[i].x |= chosen >> 4 * i & 1 ? bits : 0;
      weights[i].y |= chosen >> 4 * i & 2 ? bits : 0;
      weights[i].z |= chosen >> 4 * i & 4 ? bits : 0;
      weights[i].w |= chosen >> 4 * i & 8 ? bits : 0;
    }
  }

  // A tile with too many escapes has none, and a scale of 1. Its codes' missing bits lie in global memory.
  template <int N>
  DEVICE static void extend(uint4 (&weights)[N], const u8* extension, int lane) {
    constexpr u32 MISSING_BITS = 0x78007800;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      u32 nibbles = element<u32>(extension + i * FRAGMENT_WEIGHTS / 2, lane);
      weights[i].x |= nibbles << 11 & MISSING_BITS;
      weights[i].y |= nibbles << 7 & MISSING_BITS;
      weights[i].z |= nibbles << 3 & MISSING_BITS;
      weights[i].w |= nibbles >> 1 & MISSING_BITS;
    }
  }
};
