// The main loop of a wide build's GEMV. A warp takes its eighth of a whole group's tiles of a chunk out of the ring, and
// keeps it in registers while the rows pass by in waves. So each weight is widened once, and the ring fills meanwhile.
//
// Two tiles are an mma's A operand, and 8 rows its B. Every sum has the terms that it has in the narrow loop, in their
// order. That order needs a running sum for each warp, row and output: they fill most of shared memory.
#pragma once
#include "decode/ops/gemv/pairs.cuh"
#include "decode/ops/gemv/waves.cuh"

constexpr int GROUP_PAIRS = GROUP_BLOCKS / 2;

struct WideWork {
  static constexpr int ROWS = IS_WIDE ? WIDTH : 1;  // other builds only compile it
  static constexpr int PAIR_PITCH = ROWS * BLOCK_ROWS;

  alignas(16) float2 sums[CONSUMER_WARPS][GROUP_PAIRS * PAIR_PITCH];  // at a `place`: an output of each block of a pair
  float scales[ROWS];  // of the norm
  alignas(2) u8 lists[CONSUMER_WARPS][ROWS];

  // The four rows that half a warp touches at once lie in different banks.
  DEVICE static u32 place(u32 pair, u32 row, u32 output) { return pair * PAIR_PITCH + (row * BLOCK_ROWS ^ (row & 6) * 2 ^ output); }
};

// A group's tiles of one chunk, widened.
struct WidenedTiles {
  uint4 operands[GROUP_PAIRS][WARP_FRAGMENTS][2] = {};  // of a lane's first 4 columns, and of its last 4
  float scales[GROUP_PAIRS][2] = {};

  DEVICE void take(Consumer& me, const GemvTiles& tiles, int group, int chunk) {
#pragma unroll
    for (int pair = 0; pair < GROUP_PAIRS; ++pair) {
      if (pair > 0 && group + 2 * pair >= tiles.end) {
        return;
      }
      TilePair taken = {};
      taken.take(me, tiles, group + 2 * pair, chunk);
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        const uint4 upper = taken.weights[0][i], lower = taken.weights[1][i];
        operands[pair][i][0] = {ptx::moved(upper.x), ptx::moved(lower.x), ptx::moved(upper.y), ptx::moved(lower.y)};
        operands[pair][i][1] = {ptx::moved(upper.z), ptx::moved(lower.z), ptx::moved(upper.w), ptx::moved(lower.w)};
      }
      scales[pair][0] = taken.scales[0].x;
      scales[pair][1] = taken.scales[1].x;
    }
  }

  DEVICE void accumulate(int pair, const Operands& x, PairSums& sums) const {
    PairSums first = {};
    PairSums second = {};
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        ptx::mma(first[panel], operands[pair][i][0], x[panel][i].x, x[panel][i].y);
        ptx::mma(second[panel], operands[pair][i][1], x[panel][i].z, x[panel][i].w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * PANELS; ++i) {
      float sum = first[i / 4][i % 4] + second[i / 4][i % 4];
      sums[i / 4][i % 4] += ANY_HAS_FACTOR<CODECS> ? sum * scales[pair][i % 4 / 2] : sum;
    }
  }
};

// The same in four bits. They are widened anew in each wave, which costs less than registers for every group's factor.
template <class Codec>
struct FourBitTiles {
  static constexpr int QUADS = (GROUP_BLOCKS + QUAD_TILES - 1) / QUAD_TILES;
  TileQuad<Codec> quads[QUADS] = {};

  DEVICE void take(Consumer& me, const GemvTiles& tiles, int group, int) {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      if (quad == 0 || group + quad * QUAD_TILES < tiles.end) {
        quads[quad].take(me);
      }
    }
  }

  DEVICE void accumulate(int pair, const Operands& x, PairSums& sums) const {
    TileQuad<Codec>::accumulate(quads[pair / 2].pairs[pair % 2], x, sums);
  }
};

struct WideLoop {
  InputWaves input;
  float factor = 1.0f;  // what a four-bit codec leaves out of the sums
  RowSet summed = 0;    // the rows that the last group has sums for

  DEVICE WideLoop(Consumer& me, const Task&, const GemvTiles& tiles) : input(me.work<WideWork>().lists[me.warp], tiles) {}

  DEVICE void multiply(Consumer& me, const Task& task, const GemvTiles& tiles, int group) {
    bool is_four_bit = with_codec_if<true>(tiles.codec(), [&]<class Codec>(Codec) __attribute__((always_inline)) {
      multiply_group<FourBitTiles<Codec>>(me, task, tiles, group);
      factor = Codec::FACTOR;
    });
    if (!is_four_bit) {
      multiply_group<WidenedTiles>(me, task, tiles, group);
      factor = 1.0f;
    }
    // What is made anew here takes no register in the loop.
    me.renew_lane();
    me.live = me.live_rows();
    summed = tiles.stacks_experts ? rows_of_tiles(me, tiles, group, 0) : ~RowSet(0);
  }

  DEVICE bool has_sums(int row) const { return summed >> row & 1; }

  // This lane's pair of outputs, added over the warps in their order, and normed.
  DEVICE float2 total(const Consumer& me, int row, bool, float, float) const {
    const WideWork& work = me.work<WideWork>();
    const u32 block = me.lane / ROW_LANES, place = WideWork::place(block / 2, row, me.lane % ROW_LANES * 2);
    float2 y = {};
#pragma unroll
    for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
      float4 both = *reinterpret_cast<const float4*>(&work.sums[warp][place]);
      y = {y.x + (block % 2 ? both.y : both.x) * factor, y.y + (block % 2 ? both.w : both.z) * factor};
    }
    return {y.x * work.scales[row], y.y * work.scales[row]};
  }

  template <class Tiles>
  DEVICE void multiply_group(Consumer& me, const Task& task, const GemvTiles& tiles, int group) {
    Tiles held;
#pragma unroll 1
    do {
      const int chunk = input.chunk;
      held.take(me, tiles, group, chunk);
      if (chunk == 0 && group == tiles.first) {
        me.renew_lane();
        await(me, me.renewed(task), tiles);
      }
      if (chunk == 0 && tiles.joins_experts) {
        clear_sums(me);
      }
      const bool starts = chunk == 0 && !tiles.joins_experts;
      InputWave wave;
#pragma unroll 1
      do {
        wave = input.take(me, task, tiles);
        add_products(me, held, tiles.end - group, wave, starts);
      } while (!wave.ends_chunk);
    } while (input.chunk > 0);
  }

  // The first tiles have been decoded while the input was on its way.
  DEVICE void await(Consumer& me, const Task& task, const GemvTiles& tiles) {
    me.tracer.await_inputs();
    me.await_counter(task);
    me.tracer.got_inputs();
    input.start(me, task, tiles);
    if (const u32 row = me.warp * LANES + me.lane; row < WIDTH) {
      float scale = 1.0f;
      if (task.norm_weight != NONE && me.live_rows() >> row & 1) {
        const uint4* squares = me.mailbox<uint4>(task.source + (row * input.input_pitch(task) + task.columns) / 2);
        scale = norm_scale(as_floats(ptx::fetch(squares)), as_floats(ptx::fetch(squares + 1)), inverse_hidden(task), norm_eps(task));
      }
      me.work<WideWork>().scales[row] = scale;
    }
  }

  DEVICE static float4 as_floats(uint4 words) {
    return {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z), __uint_as_float(words.w)};
  }

  // Each expert has other rows, so no chunk can start all the sums.
  DEVICE static void clear_sums(const Consumer& me) {
    float4* sums = reinterpret_cast<float4*>(me.work<WideWork>().sums[me.warp]);
#pragma unroll 4
    for (u32 i = me.lane; i < sizeof(WideWork::sums[0]) / sizeof(float4); i += LANES) {
      sums[i] = {};
    }
    // Other lanes add to them.
    ptx::sync_warp();
  }

  template <class Tiles>
  DEVICE static void add_products(const Consumer& me, const Tiles& held, int blocks, const InputWave& wave, bool starts) {
    float2* places[2 * PANELS];
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      u32 row = u8(wave.sum_rows >> 8 * i);
      places[i] = me.work<WideWork>().sums[me.warp] + WideWork::place(0, row, me.lane / ROW_LANES);
    }
#pragma unroll
    for (int pair = 0; pair < GROUP_PAIRS && (pair == 0 || 2 * pair < blocks); ++pair) {
      PairSums sums;
#pragma unroll
      for (int i = 0; i < 2 * PANELS; ++i) {
        float2 earlier = starts ? float2{} : places[i][pair * WideWork::PAIR_PITCH];
        sums[i / 2][i % 2] = earlier.x;
        sums[i / 2][2 + i % 2] = earlier.y;
      }
      held.accumulate(pair, wave.x, sums);
#pragma unroll
      for (int i = 0; i < 2 * PANELS; ++i) {
        places[i][pair * WideWork::PAIR_PITCH] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
      }
    }
  }
};
