// A GEMV's input, as A operands. Of every chunk, warp w multiplies the w-th eighth (split-K), and gets
// just that part. A norm's weight is applied here. Its other factor is the same for all columns, so it
// waits for the epilogue, and only the squares are summed here: in one order at every width.
#pragma once
#include "decode/runtime/consumer.cuh"
#include "decode/ops/gemv/tiles.cuh"

constexpr int WARP_COLUMNS = TILE_COLUMNS / CONSUMER_WARPS;
constexpr int WARP_FRAGMENTS = WARP_COLUMNS / FRAGMENT_COLUMNS;
constexpr int PANEL_ROWS = LANES / ROW_LANES;
constexpr int HELD_ROWS = IS_WIDE ? NARROW_ROWS : WIDTH;  // in registers at once
constexpr int PANELS = (HELD_ROWS + PANEL_ROWS - 1) / PANEL_ROWS;
constexpr int HIDDEN_CHUNKS = (HIDDEN + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr u32 NEUTRAL_WEIGHTS = NORM_OFFSET == 0.0f ? 0x3f803f80 : 0;  // a pair whose gains are 1

static_assert(WARP_COLUMNS == 4 * LANES, "a lane takes 4 columns of each chunk");

// 1 + weight is never rounded: in bf16 it would lose most of a small weight's bits.
DEVICE u32 times_gains(u32 pair, u32 weights) {
  static_assert(NORM_OFFSET == 0.0f || NORM_OFFSET == 1.0f);
  return NORM_OFFSET == 0.0f ? ptx::multiply_bf16(pair, weights) : ptx::multiply_add_bf16(pair, weights, pair);
}

// The norm's other factor, from each warp's sum of squares.
DEVICE float norm_scale(float4 low, float4 high, float inverse_columns, float eps) {
  float squares = ((low.x + low.y) + (low.z + low.w)) + ((high.x + high.y) + (high.z + high.w));
  return ptx::rsqrt(fmaf(squares, inverse_columns, eps));
}

constexpr int GROUP_ROWS = GROUP_BLOCKS * BLOCK_ROWS;
constexpr int SIDES = WIDTH == 1 ? 2 : 1;

struct GemvWork {
  alignas(16) u8 staged[CONSUMER_WARPS][STAGED_BYTES];  // each warp's columns of an input or a norm weight

  // Each warp's partial sums for a group of rows. With two sides, one is added up while the other is filled.
  alignas(16) float sums[SIDES][CONSUMER_WARPS][HELD_ROWS][GROUP_ROWS + SUMS_PADDING];
  alignas(16) float squares[SIDES][HELD_ROWS][CONSUMER_WARPS];
};

// As fetched: for each panel of batch rows and each fragment, a lane's 8 columns of row lane / ROW_LANES.
// Absent rows and columns are zero. As multiplied, one mma takes the first 4 columns and another the last 4.
// One panel is the A of both, with the first 4 in its upper half, x and z. Two panels are the halves of two As.
// A wide build multiplies them as fetched.
using Operands = uint4[PANELS][WARP_FRAGMENTS];

// The lane's 8 columns in their own order again. It costs no instruction.
DEVICE uint4 piece_of(const Operands& x, int panel, int fragment) {
  const uint4 &first = x[0][fragment], &last = x[PANELS - 1][fragment];
  if constexpr (IS_WIDE) {
    return x[panel][fragment];
  } else if constexpr (PANELS == 1) {
    return {first.x, first.z, first.y, first.w};
  }
  return {word_of(first, panel), word_of(first, 2 + panel), word_of(last, panel), word_of(last, 2 + panel)};
}

// Width 1: tagged words are polled and staged in shared memory, so a warp starts as soon as its
// own columns have arrived.
struct TaggedInput {
  static constexpr int AT_ONCE = MAX_CHUNKS < 8 ? MAX_CHUNKS : HIDDEN_CHUNKS < 8 ? 8 : HIDDEN_CHUNKS;
  uint4 words[AT_ONCE];
  uint2 norm_weights[HIDDEN_CHUNKS];
  Operands operands = {};
  float squares = 0.0f;

  DEVICE TaggedInput(Consumer& me, const Task& task, const GemvTiles& tiles) {
    request(me, task, tiles, 0);
    const uint2* norm_weight = reinterpret_cast<const uint2*>(me.args.vectors + task.norm_weight) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      bool normed = task.norm_weight != NONE && tiles.reaches(i, 4 * threadIdx.x);
      norm_weights[i] = normed ? ptx::read_once(norm_weight + i * CONSUMERS) : uint2{NEUTRAL_WEIGHTS, NEUTRAL_WEIGHTS};
    }
  }

  DEVICE void await(Consumer& me, const Task& task, const GemvTiles& tiles) {
    // Two lanes interleave their words, which puts them in the order of an operand.
    u32* staged = reinterpret_cast<u32*>(me.work<GemvWork>().staged[me.warp]) + me.lane / 2 * 4 + me.lane % 2;
    if (tiles.chunks == HIDDEN_CHUNKS) {
      stage_normed(me, task, staged);
    } else {
      stage_plain(me, task, tiles, staged);
    }
    // Lanes read one another's staged columns.
    ptx::sync_warp();
    me.tracer.got_inputs();
  }

  // Makes `operands` those of a chunk. With PAIRS_SPAN_CHUNKS they have two rows, and each row's lanes name their own.
  DEVICE void advance_to(Consumer& me, const Task&, const GemvTiles&, int, int chunk) {
    const uint4* staged = reinterpret_cast<const uint4*>(me.work<GemvWork>().staged[me.warp]);
    staged += PAIRS_SPAN_CHUNKS ? me.lane % ROW_LANES : me.lane;
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
      if (me.lane < (1 + PAIRS_SPAN_CHUNKS) * ROW_LANES) {
        operands[0][i] = staged[(chunk * WARP_FRAGMENTS + i) * ROW_LANES];
      }
    }
  }

  DEVICE void store_squares(Consumer& me, const Task& task, const GemvTiles&, int) const {
    if (task.norm_weight != NONE) {
      float sum = sum_lanes<LANES>(squares);
      if (me.lane == 0) {
        me.work<GemvWork>().squares[me.side][0][me.warp] = sum;
      }
    }
  }

  DEVICE static const uint4* source(const Consumer& me, const Task& task, int chunk) {
    return me.mailbox<uint4>(task.source) + threadIdx.x + chunk * CONSUMERS;
  }

  DEVICE void request(Consumer& me, const Task& task, const GemvTiles& tiles, int first) {
    u32 present = 0;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      present |= (first + i < tiles.chunks && tiles.reaches(first + i, 4 * threadIdx.x)) << i;
    }
    // Or each load would work out its address under its own predicate, one after another.
    const uint4* start = source(me, task, first);
    me.request(words, present, me.tag(task.source_tag), [&](int i) { return start + i * CONSUMERS; });
  }

  DEVICE static void put(u32* staged, int chunk, uint2 pairs) {
    staged[chunk * 2 * LANES] = pairs.x;
    staged[chunk * 2 * LANES + 2] = pairs.y;
  }

  // For an input as long as the residual, which is the only kind that a norm applies to.
  DEVICE void stage_normed(Consumer& me, const Task& task, u32* staged) {
    me.complete<HIDDEN_CHUNKS>(words, me.tag(task.source_tag), [&](int i) { return source(me, task, i); });
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      uint2 pairs = activation_pairs(words[i]);
      put(staged, i, {times_gains(pairs.x, norm_weights[i].x), times_gains(pairs.y, norm_weights[i].y)});
      squares = add_squares(squares, activations(words[i]));
    }
  }

  DEVICE void stage_plain(Consumer& me, const Task& task, const GemvTiles& tiles, u32* staged) {
#pragma unroll 1
    for (int first = 0; first < tiles.chunks; first += AT_ONCE) {
      if (MAX_CHUNKS > AT_ONCE && first > 0) {
        request(me, task, tiles, first);
      }
      me.complete<AT_ONCE>(words, me.tag(task.source_tag), [&](int i) { return source(me, task, first + i); });
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i < tiles.chunks) {
          put(staged, first + i, activation_pairs(words[i]));
        }
      }
    }
  }
};

// Wider batches: plain bf16 goes from L2 straight to registers, a chunk ahead of its use. Shared memory could
// not hold it beside a deep ring. A warp that waits for one load waits for all, so only one chunk's are in flight.
struct CountedInput {
  uint2 norm_weights[HIDDEN_CHUNKS];
  Operands fetched = {};
  Operands operands = {};
  float2 squares[PANELS][WARP_FRAGMENTS] = {};  // what lanes 8i + 2t and 8i + 2t + 1 would sum at width 1

  DEVICE CountedInput(Consumer& me, const Task& task, const GemvTiles& tiles) {
    const uint2* norm_weight = reinterpret_cast<const uint2*>(me.args.vectors + task.norm_weight) + threadIdx.x;
#pragma unroll
    for (int chunk = 0; chunk < HIDDEN_CHUNKS; ++chunk) {
      bool present = task.norm_weight != NONE && tiles.reaches(chunk, 4 * threadIdx.x);
      norm_weights[chunk] = present ? ptx::read_once(norm_weight + chunk * TILE_COLUMNS / 4) : uint2{};
    }
  }

  DEVICE void await(Consumer& me, const Task& task, const GemvTiles& tiles) {
    me.await_counter(task);
    me.tracer.got_inputs();
#pragma unroll
    for (int chunk = 0; chunk < HIDDEN_CHUNKS; ++chunk) {
      reinterpret_cast<uint2*>(me.work<GemvWork>().staged[me.warp])[chunk * LANES + me.lane] = norm_weights[chunk];
    }
    fetch(me, task, tiles, 0, fetched);
    // Lanes read one another's staged norm weights.
    ptx::sync_warp();
  }

  DEVICE void advance_to(Consumer& me, const Task& task, const GemvTiles& tiles, int group, int chunk) {
    if (group == tiles.first && task.norm_weight != NONE) {
      add_to(squares, fetched);
    }
    prepare(me, chunk, task.norm_weight != NONE);
    bool wraps = chunk + 1 == tiles.chunks;
    if (!wraps || (chunk > 0 && group + GROUP_BLOCKS < tiles.end)) {
      fetch(me, task, tiles, wraps ? 0 : chunk + 1, fetched);
    }
  }

  DEVICE void store_squares(Consumer& me, const Task& task, const GemvTiles& tiles, int group) const {
    if (group == tiles.first && task.norm_weight != NONE) {
      store(me, squares);
    }
  }

  DEVICE static void fetch(const Consumer& me, const Task& task, const GemvTiles& tiles, int chunk, Operands& x) {
    int column = me.warp * WARP_COLUMNS + me.lane % ROW_LANES * 8;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      int row = panel * PANEL_ROWS + me.lane / ROW_LANES;
      u32 offset = row * task.columns;
      bool live = me.is_live(row);
      if (tiles.joins_experts && live) {
        int slot = me.shared.routing.slots[row][tiles.expert_of_chunk(chunk)];
        offset = (row * TOP_K + slot) * EXPERT_PITCH;
        live = slot != Routing::NOT_ROUTED;
      }
      const uint4* source = me.mailbox<uint4>(task.source + (offset + tiles.first_column(chunk) + column) / 2);
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        // One test for all of a warp's fragments saves registers.
        int reach = WHOLE_EIGHTHS ? me.warp * WARP_COLUMNS : column + i * FRAGMENT_COLUMNS;
        bool present = live && tiles.reaches(chunk, reach);
        if (present) {
          x[panel][i] = ptx::fetch(source + i * ROW_LANES);
        } else if (HAS_EXPERTS || !WHOLE_TILES) {  // otherwise only idle rows are absent, and they stay zero
          x[panel][i] = {};
        }
      }
    }
  }

  DEVICE static void add_to(float2 (&squares)[PANELS][WARP_FRAGMENTS], const Operands& x) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        squares[panel][i].x = add_squares(squares[panel][i].x, unpack_bf16({x[panel][i].x, x[panel][i].y}));
        squares[panel][i].y = add_squares(squares[panel][i].y, unpack_bf16({x[panel][i].z, x[panel][i].w}));
      }
    }
  }

  // Applies the norm weight, and puts the words in the order of an operand.
  DEVICE void prepare(const Consumer& me, int chunk, bool normed) {
    if (!normed) {
      arrange([](int, uint4 words) { return words; });
      return;
    }
    const uint4* norm_weights = reinterpret_cast<const uint4*>(me.work<GemvWork>().staged[me.warp]) + me.lane % ROW_LANES;
    arrange([&](int fragment, uint4 words) -> uint4 {
      uint4 norm_weight = norm_weights[(chunk * WARP_FRAGMENTS + fragment) * ROW_LANES];
      return {times_gains(words.x, norm_weight.x), times_gains(words.y, norm_weight.y),
              times_gains(words.z, norm_weight.z), times_gains(words.w, norm_weight.w)};
    });
  }

  template <class Scale>
  DEVICE void arrange(Scale scale) {
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
      uint4 upper = scale(i, fetched[0][i]);
      uint4 lower = scale(i, fetched[PANELS - 1][i]);
      if constexpr (PANELS == 1) {
        operands[0][i] = {upper.x, upper.z, upper.y, upper.w};
      } else {
        operands[0][i] = {upper.x, lower.x, upper.y, lower.y};
        operands[PANELS - 1][i] = {upper.z, lower.z, upper.w, lower.w};
      }
    }
  }

  // The same tree of additions as a butterfly over the 32 lanes of width 1.
  DEVICE static void store(Consumer& me, const float2 (&squares)[PANELS][WARP_FRAGMENTS]) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      float sums[WARP_FRAGMENTS];
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        sums[i] = sum_lanes<ROW_LANES>(squares[panel][i].x + squares[panel][i].y);
      }
      if (me.lane % ROW_LANES == 0) {
        int row = panel * PANEL_ROWS + me.lane / ROW_LANES;
        me.work<GemvWork>().squares[me.side][row][me.warp] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
  }
};

using Input = Either<WIDTH == 1, TaggedInput, CountedInput>;
