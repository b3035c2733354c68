// One warp's running softmax over its strips. A query tile's queries are the rows of the mma's A operand,
// so they share each read of K and V.
#pragma once
#include "decode/ops/attention/query_tile.cuh"
#include "decode/ops/attention/work.cuh"
#include "decode/runtime/consumer.cuh"

// A strip in the ring, and the positions of it that may be read.
template <class H>
struct Strip {
  const u8* keys;
  const u8* values;
  u32 start;
  Context<H> context;
  u32 fresh;
};

// Where a lane points the matrix loads for its warp's slice of one position's key or value.
template <class H>
struct HeadRow {
  using Work = AttentionWork<H>;
  const uint4* pieces;
  int swizzle;

  // Cache rows outside the context may hold NaN, which a weight of zero would not hide. So they are
  // never loaded: a query stands in for them. As codes its bytes could be NaN too, so there the nearest row does.
  DEVICE HeadRow(const Consumer& me, const Strip<H>& strip, bool is_value, int row) {
    u32 position = strip.start + row;
    if constexpr (H::FP8_KV) {
      position = min(max(position, strip.context.oldest), strip.context.newest);
      row = position % STRIP_POSITIONS;
    }
    bool cached = position >= strip.context.oldest && position < strip.fresh;
    bool is_new = !H::AHEAD && position - strip.fresh <= strip.context.newest - strip.fresh;
    const bf16* staged = me.work<Work>().heads[is_new ? (is_value ? Work::VALUES : Work::KEYS) + position - strip.fresh : 0];
    const u8* in_ring = (is_value ? strip.values : strip.keys) + row * H::HEAD_BYTES;
    pieces = cached ? reinterpret_cast<const uint4*>(in_ring) : reinterpret_cast<const uint4*>(staged);
    pieces += me.warp % H::TEAM_WARPS * (H::SLICE_PIECES / H::Kv::PACKING);
    swizzle = cached ? H::Kv::swizzle(row) : 0;
  }

  DEVICE const uint4* piece(int index) const { return pieces + (index ^ swizzle); }
};

// The sinks of this lane's queries. Loading them overlaps the wait for the queries.
template <class H>
struct Sinks {
  bf16 scores[H::OCTETS];

  DEVICE Sinks(const Consumer& me, const Task& task, int kv_head) {
#pragma unroll
    for (int o = 0; H::SINKS && o < H::OCTETS; ++o) {
      scores[o] = ptx::read(me.args.vectors + task.bias + kv_head * H::QUERY_GROUP + (8 * o + me.lane / 4) % H::QUERY_GROUP);
    }
  }
};

// The softmax for 8 queries. Lanes 4g to 4g + 3 hold query g.
template <class H>
struct Octet {
  uint4 queries[H::SLICE_PIECES / 4];
  Context<H> context;                   // of this lane's query
  float maximum = negative_infinity();  // scores are in log2 units
  float total = 0.0f;                   // this lane's part

  DEVICE void load(const Consumer& me, const Task& task, const QueryTile<H>& query_tile, int first) {
    const bf16* head = me.work<AttentionWork<H>>().heads[min(first + me.lane % 8, H::QUERIES - 1)];
    const uint4* query = reinterpret_cast<const uint4*>(head) + me.warp % H::TEAM_WARPS * H::SLICE_PIECES;
#pragma unroll
    for (int i = 0; i < H::SLICE_PIECES / 4; ++i) {
      queries[i] = ptx::load_matrices(query + 4 * i + me.lane / 8);
    }
    context = query_tile.context(task, min((first + me.lane / 4) / H::QUERY_GROUP, query_tile.rows - 1));
  }

  // A sink must count once. So it starts one softmax: the first of the split with the query's own position.
  DEVICE void add_sink(const Consumer& me, bf16 score, int split) {
    if (me.warp < H::TEAM_WARPS && is_in_split<H>(context.newest, split)) {
      maximum = ptx::low_bf16(score) * LOG2_E;
      total = me.lane % 4 == 0;
    }
  }

  // Turns a strip's dot products into weights, and returns the decay of all earlier ones.
  DEVICE float weigh(const Consumer& me, u32 start, const float (&dots)[4], uint2& pairs) {
    float score[4];
    float top = maximum;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bool seen = context.holds(start + i / 2 * 8 + me.lane % 4 * 2 + i % 2);
      score[i] = seen ? dots[i] * H::SCORE_SCALE : negative_infinity();
      top = fmaxf(top, score[i]);
    }
    top = max_lanes<4>(top);
    // A strip that only other rows of the query tile see must change nothing.
    float base = SPECULATIVE && top == negative_infinity() ? 0.0f : top;
    float decay = ptx::exp2(maximum - base);
    maximum = top;
    total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      score[i] = ptx::exp2(score[i] - base);
      total += score[i];
    }
    pairs = {H::Kv::pack(score[0], score[1]), H::Kv::pack(score[2], score[3])};
    return decay;
  }
};

// The same for a whole query tile. Its first octet has the upper rows of the outputs, and any second the lower.
template <class H>
struct RunningSoftmax {
  using Work = AttentionWork<H>;
  using Kv = typename H::Kv;
  static constexpr int OCTETS = H::OCTETS;
  Octet<H> octets[OCTETS];
  float outputs[H::SLICE_PIECES][4] = {};
  int side = 0;  // of Work::dots

  DEVICE RunningSoftmax(const Consumer& me, const Task& task, const QueryTile<H>& query_tile, const Sinks<H>& sinks, int split) {
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      octets[o].load(me, task, query_tile, 8 * o);
      if constexpr (H::SINKS) {
        octets[o].add_sink(me, sinks.scores[o], split);
      }
    }
  }

  // The whole team calls this.
  DEVICE void add_strip(Consumer& me, const Strip<H>& strip) {
    float dots[OCTETS][4];
    multiply_keys(me, strip, dots);
    if constexpr (H::TEAM_WARPS > 1) {
      add_slices(me, dots);
    }
    uint2 pairs[2] = {};
    float decays[OCTETS];
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      decays[o] = octets[o].weigh(me, strip.start, dots[o], pairs[o]);
    }
    uint4 weights = {pairs[0].x, pairs[1].x, pairs[0].y, pairs[1].y};
    HeadRow<H> value(me, strip, true, me.lane % 16);
    uint4 loaded;
#pragma unroll
    for (int i = 0; i < H::SLICE_PIECES; i += 2) {
      if (i / 2 % Kv::PACKING == 0) {
        loaded = ptx::load_matrices_transposed(value.piece(i / Kv::PACKING + me.lane / 16));
      }
      uint4 values = Kv::values(loaded, i / 2 % Kv::PACKING);
#pragma unroll
      for (int j = 0; j < 2 * OCTETS; ++j) {
        outputs[i][j] *= decays[j / 2];
        outputs[i + 1][j] *= decays[j / 2];
      }
      Kv::mma(outputs[i], weights, values.x, values.y);
      Kv::mma(outputs[i + 1], weights, values.z, values.w);
    }
  }

  DEVICE void multiply_keys(const Consumer& me, const Strip<H>& strip, float (&dots)[OCTETS][4]) const {
    float even[2][4] = {};  // for each half of the strip, the dot products of the even pieces
    float odd[2][4] = {};
    int piece = H::FP8_KV ? me.lane / 8 : me.lane / 16 + me.lane / 8 % 2 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HeadRow<H> key(me, strip, false, 8 * half + me.lane % 8);
      uint4 loaded;
#pragma unroll
      for (int i = 0; i < H::SLICE_PIECES / 4; ++i) {
        if (i % Kv::PACKING == 0) {
          loaded = ptx::load_matrices(key.piece(4 * i / Kv::PACKING + piece));
        }
        uint4 keys = Kv::keys(loaded, i % Kv::PACKING);
        uint4 upper = octets[0].queries[i];
        uint4 lower = octets[OCTETS - 1].queries[i];
        // A lone octet is one A for both mmas, as in `multiply`: its even pieces above, and its odd ones below.
        Kv::mma(even[half], OCTETS == 1 ? upper : uint4{upper.x, lower.x, upper.z, lower.z}, keys.x, keys.y);
        Kv::mma(odd[half], OCTETS == 1 ? upper : uint4{upper.y, lower.y, upper.w, lower.w}, keys.z, keys.w);
      }
    }
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        dots[o][i] = even[i / 2][2 * o + i % 2] + odd[i / 2][(OCTETS == 1 ? 2 : 2 * o) + i % 2];
      }
    }
  }

  // Every warp of the team adds the slices' dot products in the same order, so all get the same weights.
  DEVICE void add_slices(Consumer& me, float (&dots)[OCTETS][4]) {
    auto& shared_dots = me.work<Work>().dots[side];
    int team = me.warp / H::TEAM_WARPS;
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      shared_dots[me.warp][o][me.lane] = {dots[o][0], dots[o][1], dots[o][2], dots[o][3]};
    }
    me.jitter.maybe_pause(me.args);
    // This side is written, and the other has been read.
    ptx::sync_team<H::TEAM_WARPS * LANES>(team);
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      float4 sum = shared_dots[team * H::TEAM_WARPS][o][me.lane];
#pragma unroll
      for (int slice = 1; slice < H::TEAM_WARPS; ++slice) {
        float4 part = shared_dots[team * H::TEAM_WARPS + slice][o][me.lane];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      dots[o][0] = sum.x;
      dots[o][1] = sum.y;
      dots[o][2] = sum.z;
      dots[o][3] = sum.w;
    }
    side ^= 1;
  }

  // Puts JOINED_QUERIES queries of the query tile in shared memory, from `first` on.
  DEVICE void store(Consumer& me, int first) const {
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      float whole_total = sum_lanes<4>(octets[o].total);
      u32 query = 8 * o + me.lane / 4 - first;
      if (query < H::JOINED_QUERIES) {
        float* out = me.work<Work>().outputs[me.warp][query] + me.lane % 4 * 2 * Kv::PACKING;
#pragma unroll
        for (int j = 0; j < H::SLICE_PIECES; j += Kv::PACKING) {
          if constexpr (H::FP8_KV) {
            const float *even = outputs[j] + 2 * o, *odd = outputs[j + 1] + 2 * o;
            *reinterpret_cast<float4*>(out + 8 * j) = {even[0], odd[0], even[1], odd[1]};
          } else {
            *reinterpret_cast<float2*>(out + 8 * j) = {outputs[j][2 * o], outputs[j][2 * o + 1]};
          }
        }
        if (me.lane % 4 == 0) {
          me.shared.softmax[me.warp][query] = {octets[o].maximum, whole_total};
        }
      }
    }
  }
};
