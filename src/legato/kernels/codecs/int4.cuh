// (code - zero) * scale, with a zero and a scale for each GROUP columns. weights/codecs/int4.py is the encoder.
//
// Up to 255, a bf16's bits count in units of 2^-133. So one mask takes a pair of codes from either nibble of a byte,
// and one fma makes it (code - zero) / 64, exactly.
#pragma once
#include "codecs/four_bit.cuh"
#include "ptx/half.cuh"

enum class Scales { BFLOAT16, FLOAT16, FLOAT32 };

template <int GROUP, bool HAS_ZEROS, Scales SCALES>
struct Int4Codec : FourBitDefaults {
  // In bytes. A 16-bit scale is followed by any -zero / 64 in bf16. One in float32 has any zero in its last four bits.
  static constexpr int FIELD = HAS_ZEROS || SCALES == Scales::FLOAT32 ? 4 : 2;
  static constexpr int SCALE_FRAGMENTS = GROUP / FRAGMENT_COLUMNS;
  static constexpr int SUM_FRAGMENTS = SCALE_FRAGMENTS;
  static constexpr int ROW_BYTES = PART_FRAGMENTS / SCALE_FRAGMENTS * FIELD;
  static constexpr int FIELD_WORDS = (ROW_BYTES + 3) / 4;
  static constexpr int HEADER_PART = BLOCK_ROWS * ROW_BYTES;
  static constexpr int HEADER = TILE_PARTS * HEADER_PART;
  static constexpr float FACTOR = 64.0f;

  static constexpr u32 LOW_CODES = 0x000f000f, HIGH_CODES = 0x00f000f0;
  static constexpr u32 TWO_TO_THE_127 = 0x7f007f00, TWO_TO_THE_123 = 0x7d007d00;

  struct Header {
    float scale;
    u32 offsets;  // -zero / 64, twice
  };

  DEVICE static Header header_of(u32 field) {
    constexpr u32 MINUS_AN_EIGHTH = 0xbe00be00;
    if constexpr (SCALES == Scales::FLOAT32) {
      constexpr u32 NEGATED = TWO_TO_THE_127 | 0x80008000;
      const u32 zero = HAS_ZEROS ? field & 15 : 0;
      return {__uint_as_float(field ^ zero), HAS_ZEROS ? ptx::multiply_bf16(ptx::twice_low(zero), NEGATED) : MINUS_AN_EIGHTH};
    }
    return {SCALES == Scales::FLOAT16 ? ptx::low_f16(field) : ptx::low_bf16(field),
            HAS_ZEROS ? ptx::twice_high(field) : MINUS_AN_EIGHTH};
  }

  DEVICE static Header header(const u8* part, int fragment, int lane) {
    const u8* row = part + lane / 4 * ROW_BYTES;
    const u32 group = u32(fragment) % PART_FRAGMENTS / SCALE_FRAGMENTS;
    return header_of(FIELD == 4 ? element<u32>(row, group) : element<u16>(row, group));
  }

  DEVICE static uint4 fields(const u8* tile, int part, int lane) {
    const u8* row = tile + part * HEADER_PART + lane / 4 * ROW_BYTES;
    if constexpr (ROW_BYTES == 16) {
      return element<uint4>(row, 0);
    } else if constexpr (ROW_BYTES == 8) {
      const uint2 words = element<uint2>(row, 0);
      return {words.x, words.y, 0, 0};
    } else {
      static_assert(ROW_BYTES == 4 || ROW_BYTES == 2);
      return {ROW_BYTES == 4 ? element<u32>(row, 0) : element<u16>(row, 0), 0, 0, 0};
    }
  }

  DEVICE static Header header_in(uint4 fields, int fragment) {
    const int byte = fragment / SCALE_FRAGMENTS * FIELD;
    return header_of(word_of(fields, byte / 4) >> byte % 4 * 8);
  }

  DEVICE static float factor_in(uint4 fields, int fragment) { return header_in(fields, fragment).scale; }

  DEVICE static uint4 widen(Codes codes, Header header) {
    auto low = [&](u32 word) { return ptx::multiply_add_bf16(word & LOW_CODES, TWO_TO_THE_127, header.offsets); };
    auto high = [&](u32 word) { return ptx::multiply_add_bf16(word & HIGH_CODES, TWO_TO_THE_123, header.offsets); };
    return {low(codes), high(codes), low(codes >> 8), high(codes >> 8)};
  }

  DEVICE static uint4 pairs(const u8* fragment, Header header, int lane) {
    const uint4 row = row_codes(fragment, lane);
    auto own = [&](u32 word) {
      return ptx::multiply_add_bf16(word >> lane % 4 * 4 & LOW_CODES, TWO_TO_THE_127, header.offsets);
    };
    return {own(row.x), own(row.y), own(row.z), own(row.w)};
  }

  // A float16 scale is two bf16. The lesser has three bits, so its product is exact, and the weight is rounded once.
  DEVICE static uint4 scale_weights(uint4 weights, Header header) {
    const float scale = header.scale * FACTOR;
    const u32 most = ptx::twice_high(__float_as_uint(scale));
    const u32 rest = ptx::twice_high(__float_as_uint(scale - ptx::high_bf16(__float_as_uint(scale))));
    auto scaled = [&](u32 pair) {
      if constexpr (SCALES == Scales::FLOAT32) {
        return ptx::pack_bf16(ptx::low_bf16(pair) * scale, ptx::high_bf16(pair) * scale);
      }
      return SCALES == Scales::FLOAT16 ? ptx::multiply_add_bf16(pair, most, ptx::multiply_bf16(pair, rest))
                                       : ptx::multiply_bf16(pair, most);
    };
    return {scaled(weights.x), scaled(weights.y), scaled(weights.z), scaled(weights.w)};
  }
};
