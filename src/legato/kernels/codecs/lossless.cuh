// bf16 in 12 bits. A code is a bf16 whose exponent is below 16, and its row's scale is a power of two, so
// their product is exact. The few weights that are no such product have a code of 0, and are escapes in
// the header. weights/codecs/lossless.py is the encoder.
#pragma once
#include "codecs/codec.cuh"

struct LosslessCodec : CodecDefaults {
  static constexpr int HEADER = HEADER_BYTES;
  static constexpr int FRAGMENT = FRAGMENT_WEIGHTS * 3 / 2;
  static constexpr bool HAS_ESCAPES = true;
  static constexpr u32 MISSING_BITS = 0x78007800;  // of a pair, in an extended tile

  struct Header {
    u32 word;  // a word to a lane
    u32 scale;
  };

  // A fragment has each of these three words for all the lanes, and then the next.
  struct Codes {
    uint2 low;  // each code's lower byte
    u32 high;   // the sign and three bits of exponent of the first four, with those of the others between
  };

  DEVICE static Header header(const u8* tile, int fragment, int lane) {
    return {element<u32>(tile, lane % (HEADER / 4)), element<bf16>(tile, lane / 4)};
  }

  DEVICE static Codes codes(const u8* fragment, int lane) {
    return {{element<u32>(fragment, lane), element<u32>(fragment, 32 + lane)}, element<u32>(fragment, 64 + lane)};
  }

  // Each load takes a word of four fragments, since it is their number that costs time.
  template <class, class FragmentAt>
  DEVICE static u32 load_four(Codes (&codes)[4], Header header, FragmentAt fragment_at, int lane) {
    const u8* row = fragment_at(lane / 8) + lane % 8 * 16;
    uint4 first = ptx::load_matrices(row);
    uint4 second = ptx::load_matrices(row + 128);
    uint4 high = ptx::load_matrices(row + 256);
    codes[0] = {{first.x, second.x}, high.x};
    codes[1] = {{first.y, second.y}, high.y};
    codes[2] = {{first.z, second.z}, high.z};
    codes[3] = {{first.w, second.w}, high.w};
    return header.word ^ header.scale ^ first.x ^ second.x ^ high.x;
  }

  // Two words of lower bytes and their upper bytes, as four pairs.
  DEVICE static uint4 join(uint2 low, uint2 high, Header header) {
    constexpr u32 HIGH_BITS = 0x87878787;
    u32 first = high.x & HIGH_BITS;
    u32 second = high.y & HIGH_BITS;
    u32 scales = __byte_perm(header.scale, 0, 0x1010);
    return {ptx::multiply_bf16(__byte_perm(low.x, first, 0x5140), scales),
            ptx::multiply_bf16(__byte_perm(low.x, first, 0x7362), scales),
            ptx::multiply_bf16(__byte_perm(low.y, second, 0x5140), scales),
            ptx::multiply_bf16(__byte_perm(low.y, second, 0x7362), scales)};
  }

  DEVICE static uint4 widen(Codes codes, Header header) {
    return join(codes.low, {codes.high, codes.high << 4 | codes.high >> 28}, header);
  }

  // A lane takes the same pair from each of its row's four lanes. Those that need the second word load their halves
  // in the other order, and so from other banks.
  DEVICE static uint4 pairs(const u8* fragment, Header header, int lane) {
    const u32 second = lane / 2 % 2, place = second * 17 + lane / 4 * 2, turn = 28 * second;
    const uint2 early = element<uint2>(fragment, place), late = element<uint2>(fragment, place ^ 1);
    const uint4 high = element<uint4>(fragment, 16 + lane / 4);
    const u32 halves = 0x5410 + lane % 2 * 0x2222, swapped = halves ^ second * 0x4444;
    auto turned = [&](u32 word) { return u32((u64(word) << 32 | word) >> turn); };
    const uint4 joined = join({__byte_perm(early.x, late.x, swapped), __byte_perm(early.y, late.y, swapped)},
                              {__byte_perm(turned(high.x), turned(high.z), halves),
                               __byte_perm(turned(high.y), turned(high.w), halves)},
                              header);
    return {joined.x, joined.z, joined.y, joined.w};
  }

  // The header's words that add something to N fragments from `first` on, a multiple of N. All the methods
  // are for the whole warp. The slowest warp of the GPU sets the pace, so an escape's time matters.
  template <int N>
  struct Amendments {
    u32 own;   // this lane's, or 0
    u32 next;  // 0 when none is left

    DEVICE void find(Header header, int first, int lane) {
      constexpr u32 OWN_FRAGMENTS = (TILE_FRAGMENTS - N) * FRAGMENT_WEIGHTS << FLAG_BITS;
      u32 mask = lane > EXTENSION_WORD ? OWN_FRAGMENTS : 0;
      bool matches = (header.word & mask) == (first * FRAGMENT_WEIGHTS << FLAG_BITS & mask);
      own = matches && lane >= EXTENSION_WORD && lane < HEADER / 4 ? header.word : 0;
      next = ptx::warp_max(own);
    }

    // Keeps an extension's address inside the matrix, whatever the header holds.
    DEVICE void limit(u32 bound) { next = next & EXTENDED_FLAG ? min(next, bound << FLAG_BITS | EXTENDED_FLAG) : next; }

    DEVICE void apply(uint4 (&weights)[N], int first, const u8* matrix, int lane) {
      if (next == 0) {
        return;
      }
      if (__builtin_expect(next & EXTENDED_FLAG, false)) {
        extend(weights, matrix + u64(next >> FLAG_BITS) * HEADER_BYTES + first * FRAGMENT_WEIGHTS / 2, lane);
        return;
      }
#pragma unroll 1
      do {
        u32 escape = next;
        next = ptx::warp_max(own < escape ? own : 0);
        add_escape(weights, escape, lane);
      } while (next);
    }
  };

  // The same for `pairs` of one block or two, whose headers are adjacent. It takes a tile's escapes from left to
  // right, so that fragments with none cost one comparison.
  template <int BLOCKS>
  struct StepAmendments {
    static constexpr u32 NONE_LEFT = 1u << 31;
    u32 own, next;  // the index in the tile, the block, and the weight
    u32 due;        // `next`, or 0 throughout an extended tile

    DEVICE void begin(const u8* headers, int lane) {
      const u32 word = BLOCKS == 2 || lane < HEADER / 4 ? element<u32>(headers, lane) : 0, place = lane % (HEADER / 4);
      own = place > EXTENSION_WORD && word ? u32(bf16(word)) >> FLAG_BITS << 18 | lane / 16 << 16 | word >> 16 : NONE_LEFT;
      next = ptx::warp_min(own);
      due = ptx::warp_min(place == EXTENSION_WORD && word ? 0 : own);
    }

    template <int N>
    DEVICE void apply(uint4 (&weights)[BLOCKS][N], int first, const u8* headers, const u8* matrix, int lane) {
      const u32 stop = u32(first + N) * FRAGMENT_WEIGHTS << 18;
      if (__builtin_expect(due >= stop, true)) {
        return;
      }
#pragma unroll 1
      while (next < stop) {
        const u32 index = next >> 18, column = index % FRAGMENT_COLUMNS;
        const u32 weight = lane == index / 32 % 8 * 4 + column / 2 % 4 ? u32(bf16(next)) << column % 2 * 16 : 0;
        const u32 target = (next >> 16 & 1) * N + index / FRAGMENT_WEIGHTS % N;
        next = ptx::warp_min(own > next ? own : NONE_LEFT);
        auto word = [&](u32 i) { return column / 8 == i ? weight : 0; };
#pragma unroll
        for (int i = 0; i < BLOCKS * N; ++i) {
          set_bits(weights[i / N][i % N], {word(0), word(1), word(2), word(3)}, target == i ? ~0u : 0);
        }
      }
      if (__builtin_expect(due != 0, true)) {
        due = next;
        return;
      }
#pragma unroll
      for (int i = 0; i < BLOCKS * N; ++i) {
        if (const u32 word = element<u32>(headers + i / N * HEADER, EXTENSION_WORD)) {
          const u8* extension = matrix + u64(word >> FLAG_BITS) * HEADER_BYTES + (first + i % N) * FRAGMENT_WEIGHTS / 2;
          const uint4 row = element<uint4>(extension, lane / 4);
          auto bits = [&](u32 nibbles) { return u32(u64(nibbles) << 11 >> lane % 4 * 4); };
          set_bits(weights[i / N][i % N], {bits(row.x), bits(row.y), bits(row.z), bits(row.w)}, MISSING_BITS);
        }
      }
    }
  };

  DEVICE static void set_bits(uint4& weights, uint4 bits, u32 mask) {
    weights = {weights.x | bits.x & mask, weights.y | bits.y & mask, weights.z | bits.z & mask, weights.w | bits.w & mask};
  }

  // A bit for each run of N fragments that this lane's word of the header amends.
  template <int N>
  DEVICE static u32 amended_runs(Header header, u32 lane) {
    constexpr int RUNS = TILE_FRAGMENTS / N;
    const u32 of_escape = 1 << (header.word >> FLAG_BITS) / (N * FRAGMENT_WEIGHTS) % RUNS;
    const u32 runs = header.word & EXTENDED_FLAG ? (1 << RUNS) - 1 : of_escape;
    return lane % (HEADER / 4) >= EXTENSION_WORD && header.word ? runs : 0;
  }

  // Registers cannot be indexed, so the weight goes to its place in a piece, and that to its fragment.
  template <int N>
  DEVICE static void add_escape(uint4 (&weights)[N], u32 escape, int lane) {
    u32 index = escape >> FLAG_BITS;
    u64 half = u64(escape >> 16) << index % 4 * 16;
    bool is_second = index & 4;
    uint4 piece = {is_second ? 0 : u32(half), is_second ? 0 : u32(half >> 32), is_second ? u32(half) : 0,
                   is_second ? u32(half >> 32) : 0};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      u32 here = index / 8 % (32 * N) == 32 * i + lane ? ~0u : 0;
      weights[i].x |= piece.x & here;
      weights[i].y |= piece.y & here;
      weights[i].z |= piece.z & here;
      weights[i].w |= piece.w & here;
    }
  }

  // A tile with too many escapes has none, and a scale of 1. Its codes' missing bits lie in global memory.
  template <int N>
  DEVICE static void extend(uint4 (&weights)[N], const u8* extension, int lane) {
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
