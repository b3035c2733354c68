// A tile's time is a chain of latencies, so two go together: out of the ring, widened, and into the mma.
// Four-bit tiles go in fours.
#pragma once
#include "decode/ops/gemv/quads.cuh"

constexpr int PANEL_PAIRS = PANEL_ROWS * (GROUP_ROWS + SUMS_PADDING) / 2;  // from panel to panel of the sums

static_assert(GROUP_BLOCKS % 2 == 0, "no pair may straddle groups");

template <class... Codecs>
constexpr bool ANY_HAS_FACTOR = (Codecs::HAS_FACTOR || ...);

// With PAIRS_SPAN_CHUNKS, a group's tiles pair up in the ring's order, whatever their chunks. An odd number of blocks
// would otherwise leave a lone tile in every chunk, and that takes as long as a pair.
struct Turn {
  struct Place {
    int block;
    int chunk;
  };
  int group;
  int end;
  Place first;
  Place second;

  DEVICE Turn(const GemvTiles& tiles, int group)
      : group(group), end(min(group + GROUP_BLOCKS, tiles.end)), first{group, 0}, second(after(first)) {}

  DEVICE Place after(Place place) const {
    bool wraps = place.block + 1 >= end;
    return {wraps ? group : place.block + 1, place.chunk + wraps};
  }

  // The first tile is multiplied in the mma's first row, and the second in its second.
  DEVICE Place own(int lane) const { return lane < ROW_LANES ? first : second; }

  DEVICE void advance() {
    first = after(second);
    second = after(first);
  }
};

// This warp's part of two tiles. After a lone tile, the second is stale, and its sums are never read.
struct TilePair {
#if __CUDACC_VER_MAJOR__ == 12  // its ptxas needs a few more
  static constexpr bool SHORT_OF_REGISTERS = (HAS_EXPERTS || RANKS > 1) && SPECULATIVE && PANELS > 1 && !IS_WIDE;
#else
  static constexpr bool SHORT_OF_REGISTERS = HAS_EXPERTS && SPECULATIVE && PANELS > 1 && !IS_WIDE;
#endif
  uint4 weights[2][WARP_FRAGMENTS];
  float2 scales[2];

  // Between a task's turns, a quad's codes wait in the same registers. A build may hold both kinds of codec.
  template <class Visit>
  DEVICE bool as_quad(const GemvTiles& tiles, Visit visit) {
    return with_codec_if<true>(tiles.codec(), [&]<class Codec>(Codec) __attribute__((always_inline)) {
      auto pair = [&](int i) -> CodePair { return {{weights[i][0], weights[i][1]}, {weights[i][2], weights[i][3]}}; };
      TileQuad<Codec> quad = {{pair(0), pair(1)}};
      visit(quad);
      *this = {};  // which frees the others
#pragma unroll
      for (int t = 0; t < QUAD_TILES; ++t) {
        weights[t / 2][t % 2] = quad.pairs[t / 2].codes[t % 2];
        weights[t / 2][2 + t % 2] = quad.used_fields(t);
      }
    });
  }

  DEVICE void take_first(Consumer& me, const GemvTiles& tiles) {
    if (!as_quad(tiles, [&](auto& quad) { quad.take(me); })) {
      if constexpr (PAIRS_SPAN_CHUNKS) {
        take(me, tiles, Turn(tiles, tiles.first));
      } else {
        take(me, tiles, tiles.first, 0);
      }
    }
  }

  DEVICE void take(Consumer& me, const GemvTiles& tiles, const Turn& turn) {
    with_codec_if<false>(tiles.codec(), [&]<class Codec>(Codec) {
      if (turn.second.chunk < tiles.chunks) {
        take<Codec, 2>(me, tiles, turn.first.chunk, turn.second.chunk - turn.first.chunk);
      } else {
        take<Codec, 1>(me, tiles, turn.first.chunk);
      }
    });
  }

  // Takes those of `block` and any next one from the ring, and gives their slots back.
  DEVICE void take(Consumer& me, const GemvTiles& tiles, int block, int chunk) {
    with_codec_if<false>(tiles.codec(), [&](auto codec) {
      using Codec = decltype(codec);
      bool has_next = block + 1 < tiles.end;
      if constexpr (SHORT_OF_REGISTERS && Codec::HAS_ESCAPES) {
        take<Codec, 1>(me, tiles, chunk);
        if (has_next) {
          take<Codec, 1, 1>(me, tiles, chunk);
        }
      } else if (has_next) {
        take<Codec, 2>(me, tiles, chunk);
      } else {
        take<Codec, 1>(me, tiles, chunk);
      }
    });
  }

  // Fills the pair from its place `AT` on. A second tile is `stride` chunks after the first.
  template <class Codec, int TILES, int AT = 0>
  DEVICE void take(Consumer& me, const GemvTiles& tiles, int chunk, int stride = 0) {
    typename Codec::Header headers[TILES];
    typename Codec::Codes codes[TILES][WARP_FRAGMENTS];
#pragma unroll
    for (int first = 0; first < TILES; first += SLOT_TILES<Codec>) {
      // A slot that was held while the next is awaited would look like a hand-off, and slow the producer.
      Tile slot = me.take_tile();
      u32 loaded = 0;
#pragma unroll
      for (int t = first; t < min(first + SLOT_TILES<Codec>, TILES); ++t) {
        loaded ^= load<Codec>(me, tiles, chunk + t * stride, slot.bytes + (t - first) * SLOT_BYTES / 2, headers[t], codes[t]);
      }
      me.release(slot, loaded);
    }
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      scales[AT + t] = own_scales<Codec>(me, headers[t]);
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        weights[AT + t][i] = Codec::widen(codes[t][i], headers[t]);
      }
    }
    if constexpr (Codec::HAS_ESCAPES) {
      amend<Codec, AT>(me, tiles, headers);
    }
  }

  // Of the lane's outputs. The wide loop gives it only one, that of its own row of the tile.
  template <class Codec>
  DEVICE static float2 own_scales(const Consumer& me, typename Codec::Header header) {
    float2 scales = Codec::scale_of_sums(header);
    if constexpr (IS_WIDE && Codec::HAS_FACTOR) {
      auto from_holder = [&](float scale) { return __int_as_float(ptx::shuffle(__float_as_int(scale), me.lane / (2 * ROW_LANES))); };
      float even = from_holder(scales.x), odd = from_holder(scales.y);
      scales.x = me.lane / ROW_LANES % 2 ? odd : even;
    }
    return scales;
  }

  // Returns a word that derives from each load.
  template <class Codec>
  DEVICE static u32 load(const Consumer& me, const GemvTiles& tiles, int chunk, const u8* tile,
                         typename Codec::Header& header, typename Codec::Codes (&codes)[WARP_FRAGMENTS]) {
    header = Codec::header(tile, me.warp * WARP_FRAGMENTS, me.lane);
    auto fragment_at = [&](int i) {
      // Past the end of a short tile, zeros meet its first fragments: cheaper than a branch.
      int own = me.warp * WARP_FRAGMENTS + (WHOLE_EIGHTHS ? 0 : i);
      int fragment = (tiles.reaches(chunk, own * FRAGMENT_COLUMNS) ? own : 0) + (WHOLE_EIGHTHS ? i : 0);
      return tile + Codec::HEADER + fragment * Codec::FRAGMENT;
    };
    return Codec::template load_four<Codec>(codes, header, fragment_at, me.lane);
  }

  template <class Codec, int AT, int TILES>
  DEVICE void amend(const Consumer& me, const GemvTiles& tiles, const typename Codec::Header (&headers)[TILES]) {
    int first = me.warp * WARP_FRAGMENTS;
    typename Codec::template Amendments<WARP_FRAGMENTS> amendments[TILES];
    u32 any = 0;
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      amendments[t].find(headers[t], first, me.lane);
      any |= amendments[t].next;
    }
    if (__builtin_expect(any != 0, false)) {
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        // Once a wait has expired, a slot may hold anything, and a wild load would end the CUDA context.
        amendments[t].limit(tiles.codec_bound());
        amendments[t].apply(weights[AT + t], first, tiles.matrix, me.lane);
      }
    }
  }

  // Weights are the mma's B operand, and a lane's 8 adjacent columns stand in for the scattered ones of
  // two mmas. `Operands` says which rows of their results count.
  DEVICE void multiply(float (&first)[2][4], float (&second)[2][4], const Operands& x) const {
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        ptx::mma(first[t], x[0][i], weights[t][i].x, weights[t][i].y);
        ptx::mma(second[t], x[PANELS - 1][i], weights[t][i].z, weights[t][i].w);
      }
    }
  }

  // Adds their products with `x` to this warp's sums for the turn's blocks. A block's chunks are added in order.
  DEVICE void accumulate(const Consumer& me, const Operands& x, const Turn& turn, bool has_second) const {
    const bool is_first = me.lane < ROW_LANES, shares_block = turn.first.block == turn.second.block;
    const bool stores = is_first || (me.lane < 2 * ROW_LANES && has_second && !shares_block);
    const Turn::Place own = turn.own(me.lane);
    float2* sums = reinterpret_cast<float2*>(me.work<GemvWork>().sums[me.side][me.warp][0]);
    sums += (own.block - turn.group) * ROW_LANES + me.lane % ROW_LANES;
    const float2 earlier = stores && own.chunk > 0 ? *sums : float2{};
    float first[2][4] = {};
    float second[2][4] = {};
    multiply(first, second, x);
    auto product = [&](int i) { return is_first ? first[0][i] + second[0][2 + i] : first[1][i] + second[1][2 + i]; };
    const float2 sum = {product(0), product(1)};
    float2 total = {earlier.x + sum.x, earlier.y + sum.y};
    if (shares_block && has_second) {
      total = {total.x + ptx::shuffle_xor(sum.x, ROW_LANES), total.y + ptx::shuffle_xor(sum.y, ROW_LANES)};
    }
    if (stores) {
      *sums = total;
    }
  }

  // The same for `block` of the group and the next, in one chunk.
  DEVICE void accumulate(const Consumer& me, const Operands& x, int block, bool is_first_chunk) const {
    bool holds_row = me.lane / ROW_LANES < WIDTH;
    float* row_sums = me.work<GemvWork>().sums[me.side][me.warp][holds_row ? me.lane / ROW_LANES : 0];
    float2* sums = reinterpret_cast<float2*>(row_sums) + block * ROW_LANES + me.lane % ROW_LANES;
    float2 earlier[2][PANELS];
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      earlier[i % 2][i / 2] = holds_row && !is_first_chunk ? sums[i % 2 * ROW_LANES + i / 2 * PANEL_PAIRS] : float2{};
    }
    float first[2][4] = {};
    float second[2][4] = {};
    multiply(first, second, x);
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      int t = i % 2;
      int panel = i / 2;
      int lower = PANELS == 1 ? 2 : 2 * panel;
      float2 sum = {first[t][2 * panel] + second[t][lower], first[t][2 * panel + 1] + second[t][lower + 1]};
      if constexpr (ANY_HAS_FACTOR<CODECS>) {
        sum = {sum.x * scales[t].x, sum.y * scales[t].y};
      }
      if (holds_row) {
        sums[t * ROW_LANES + panel * PANEL_PAIRS] = {earlier[t][panel].x + sum.x, earlier[t][panel].y + sum.y};
      }
    }
  }
};
