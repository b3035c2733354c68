// The main loop of a GEMV for four-bit tiles. A turn costs a warp much the same however few bytes it has, so here a slot
// holds the tiles of four blocks. Two of them are an mma's A operand, and 8 rows of the input its B, so that a word of
// codes is one mma. The sums stay in registers until the group ends.
#pragma once
#include "decode/ops/gemv/input.cuh"

constexpr int QUAD_TILES = 4;

static_assert((IS_WIDE || GROUP_BLOCKS % QUAD_TILES == 0) && WARP_FRAGMENTS == PART_FRAGMENTS);

// This warp's part of two tiles, as loaded.
struct CodePair {
  uint4 codes[2];  // a word for each fragment
  uint4 fields[2];
};

// For two blocks. With g = lane / 4 and t = lane % 4: the first one's row g times a panel's rows 2t and 2t + 1, and then
// the second one's.
using PairSums = float[PANELS][4];

// A slot may lack its last tiles, or a tile its last columns, and the bytes there are stale. But any code is a finite
// number, a short tile has a whole header, and the sums of an absent block are never read.
template <class Codec>
struct TileQuad {
  static_assert(SLOT_TILES<Codec> == QUAD_TILES && QUAD_TILES * TILE_BYTES<Codec> <= SLOT_PITCH);
  CodePair pairs[2];

  DEVICE uint4 used_fields(int t) const {
    auto word = [&](int i) { return i < Codec::FIELD_WORDS ? word_of(pairs[t / 2].fields[t % 2], i) : 0; };
    return {word(0), word(1), word(2), word(3)};
  }

  DEVICE void load(const Consumer& me, Tile slot, int pair) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const u8* tile = slot.bytes + (2 * pair + t) * TILE_BYTES<Codec>;
      const u8* own = tile + Codec::HEADER + me.warp * WARP_FRAGMENTS * Codec::FRAGMENT;
      pairs[pair].codes[t] = ptx::load_matrices(own + me.lane * sizeof(uint4));
      pairs[pair].fields[t] = Codec::fields(tile, me.warp, me.lane);
    }
  }

  DEVICE void release(const Consumer& me, Tile slot) const {
    u32 loaded = 0;
#pragma unroll
    for (int t = 0; t < QUAD_TILES; ++t) {
      loaded ^= pairs[t / 2].codes[t % 2].x ^ used_fields(t).x ^ used_fields(t).y;
    }
    me.release(slot, loaded);
  }

  DEVICE void take(Consumer& me) {
    const Tile slot = me.take_tile();
    load(me, slot, 0);
    load(me, slot, 1);
    release(me, slot);
  }

  // Each fragment is two mmas: of a lane's first and third pairs of columns, and of its second and fourth. They have sums
  // of their own, since a chain of eight would keep the warp waiting.
  DEVICE static void accumulate(const CodePair& pair, const Operands& x, PairSums& sums) {
    constexpr int CHAINS = Codec::SUM_FRAGMENTS == WARP_FRAGMENTS ? 2 : 1;
#pragma unroll
    for (int first = 0; first < WARP_FRAGMENTS; first += Codec::SUM_FRAGMENTS) {
      PairSums parts[CHAINS] = {};
#pragma unroll
      for (int i = first; i < first + Codec::SUM_FRAGMENTS; ++i) {
        const uint4 upper = Codec::widen(word_of(pair.codes[0], i), Codec::header_in(pair.fields[0], i));
        const uint4 lower = Codec::widen(word_of(pair.codes[1], i), Codec::header_in(pair.fields[1], i));
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          const uint4 columns = piece_of(x, panel, i);
          ptx::mma(parts[0][panel], {upper.x, lower.x, upper.z, lower.z}, columns.x, columns.z);
          ptx::mma(parts[CHAINS - 1][panel], {upper.y, lower.y, upper.w, lower.w}, columns.y, columns.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * PANELS; ++i) {
        const float factor = Codec::factor_in(pair.fields[i % 4 / 2], first);
#pragma unroll
        for (int chain = 0; chain < CHAINS; ++chain) {
          sums[i / 4][i % 4] = fmaf(parts[chain][i / 4][i % 4], factor, sums[i / 4][i % 4]);
        }
      }
    }
  }

  // As this warp's sums for `block` of the group and the next.
  DEVICE static void store(const Consumer& me, const PairSums& sums, int block) {
    const int first_row = me.lane % ROW_LANES * 2;
    if (first_row < WIDTH) {
      auto* rows = me.work<GemvWork>().sums[me.side][me.warp] + first_row;
#pragma unroll
      for (int i = 0; i < 4 * PANELS; i += WIDTH == 1 ? 2 : 1) {
        rows[i / 4 * PANEL_ROWS + i % 2][(block + i % 4 / 2) * BLOCK_ROWS + me.lane / ROW_LANES] =
            sums[i / 4][i % 4] * Codec::FACTOR;
      }
    }
  }

  // The next slot is awaited halfway through a turn, so that its first pair's loads return during the second half.
  DEVICE void multiply(Consumer& me, const Task& task, const GemvTiles& tiles, Input& input, int group) {
    if constexpr (PANELS > 1) {
      me.renew_lane();
    }
    const int blocks = tiles.end - group;  // with those of later groups
    PairSums sums[GROUP_BLOCKS / 2] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < tiles.chunks; ++chunk) {
      input.advance_to(me, task, tiles, group, chunk);
#pragma unroll
      for (int block = 0; block < GROUP_BLOCKS; block += QUAD_TILES) {
        if (block == 0 || block < blocks) {
          const Tile slot = me.tile_at(me.ring);
          const bool has_landed = me.has_next_landed();
          accumulate(pairs[0], input.operands, sums[block / 2]);
          const bool has_next = chunk + 1 < tiles.chunks || block + QUAD_TILES < blocks;
          if (has_next) {
            me.take_tile(has_landed);
            load(me, slot, 0);
          }
          if (block + 2 < blocks) {
            accumulate(pairs[1], input.operands, sums[block / 2 + 1]);
          }
          if (has_next) {
            load(me, slot, 1);
            release(me, slot);
          }
        }
      }
    }
#pragma unroll
    for (int block = 0; block < GROUP_BLOCKS; block += 2) {
      if (block < blocks) {
        store(me, sums[block / 2], block);
      }
    }
  }
};
