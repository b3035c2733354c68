// A projection's input, as A operands. Of every chunk, warp w multiplies the w-th eighth, and gets
// just that part. A norm's gain is applied here. Its other factor is the same for all columns, so it
// waits until after the product, and only the squares are summed here: in one order at every width.
#pragma once
#include "decode/consumer.cuh"
#include "decode/product.cuh"

constexpr int WARP_COLUMNS = TILE_COLUMNS / CONSUMER_WARPS;
constexpr int WARP_FRAGMENTS = WARP_COLUMNS / FRAGMENT_COLUMNS;
constexpr int ROW_LANES = 4;  // the lanes that hold one row of an mma operand
constexpr int PANEL_ROWS = LANES / ROW_LANES;
constexpr int PANELS = (WIDTH + PANEL_ROWS - 1) / PANEL_ROWS;
constexpr int HIDDEN_CHUNKS = (HIDDEN + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr u32 BF16_ONES = 0x3f803f80;

static_assert(WARP_COLUMNS == 4 * LANES, "a lane takes 4 columns of each chunk");

// As fetched: for each panel of batch rows and each fragment, a lane's 8 columns of row lane / ROW_LANES.
// Absent rows and columns are zero. As multiplied, one mma takes the first 4 columns and another the last 4.
// One panel is the A of both, with the first 4 in its upper half, x and z. Two panels are the halves of two As.
using Operands = uint4[PANELS][WARP_FRAGMENTS];

// Width 1: tagged words are polled and staged in the warp's scratch, so a warp starts as soon as its
// own columns have arrived.
struct TaggedInput {
  static constexpr int AT_ONCE = MAX_CHUNKS < 8 ? MAX_CHUNKS : 8;
  float squares = 0.0f;

  DEVICE TaggedInput(Consumer& me, const Task& task, const Product& product) {
    const uint4* source = me.mailbox<uint4>(task.source) + threadIdx.x;
    // Two lanes interleave their words, which puts them in the order of an operand.
    u32* staged = reinterpret_cast<u32*>(me.shared.scratch[me.warp]) + me.lane / 2 * 4 + me.lane % 2;
    if (product.chunks == HIDDEN_CHUNKS) {
      stage_with_gain(me, task, product, source, staged);
    } else {
      stage_plain(me, task, product, source, staged);
    }
    // Lanes read one another's staged columns.
    ptx::sync_warp();
    me.tracer.got_inputs();
    squares = task.gain != NONE ? sum_lanes<LANES>(squares) : 0.0f;
  }

  template <int N>
  DEVICE static u32 present_chunks(const Product& product, int first) {
    u32 present = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      present |= product.has_column(first + i, 4 * threadIdx.x) << i;
    }
    return present;
  }

  DEVICE static void put(u32* staged, int chunk, uint2 pairs) {
    staged[chunk * 2 * LANES] = pairs.x;
    staged[chunk * 2 * LANES + 2] = pairs.y;
  }

  // For an input as long as the residual stream, which is the only kind that a norm applies to.
  DEVICE void stage_with_gain(Consumer& me, const Task& task, const Product& product, const uint4* source,
                              u32* staged) {
    u32 present = present_chunks<HIDDEN_CHUNKS>(product, 0);
    const uint2* gain = reinterpret_cast<const uint2*>(me.args.vectors + task.gain) + threadIdx.x;
    uint2 gains[HIDDEN_CHUNKS];
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      bool normed = task.gain != NONE && present >> i & 1;
      gains[i] = normed ? ptx::read_once(gain + i * CONSUMERS) : uint2{BF16_ONES, BF16_ONES};
    }
    uint4 words[HIDDEN_CHUNKS];
    me.receive(words, present, me.tag(task.source_tag), [&](int i) { return source + i * CONSUMERS; });
#pragma unroll
    for (int i = 0; i < HIDDEN_CHUNKS; ++i) {
      uint2 pairs = activation_pairs(words[i]);
      put(staged, i, {ptx::multiply_bf16(pairs.x, gains[i].x), ptx::multiply_bf16(pairs.y, gains[i].y)});
      squares = add_squares(squares, activations(words[i]));
    }
  }

  DEVICE static void stage_plain(Consumer& me, const Task& task, const Product& product, const uint4* source,
                                 u32* staged) {
#pragma unroll 1
    for (int first = 0; first < product.chunks; first += AT_ONCE) {
      uint4 words[AT_ONCE];
      u32 present = present_chunks<AT_ONCE>(product, first);
      me.receive(words, present, me.tag(task.source_tag), [&](int i) { return source + i * CONSUMERS; });
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i < product.chunks) {
          put(staged, i, activation_pairs(words[i]));
        }
      }
      source += AT_ONCE * CONSUMERS;
      staged += AT_ONCE * 2 * LANES;
    }
  }

  template <class Multiply>
  DEVICE void for_each_chunk(Consumer& me, const Task&, const Product& product, int, Multiply multiply) {
    if (me.lane == 0) {
      me.shared.squares[me.side][0][me.warp] = squares;
    }
    const uint4* staged = reinterpret_cast<const uint4*>(me.shared.scratch[me.warp]) + me.lane;
    Operands x = {};
#pragma unroll 1
    for (int chunk = 0; chunk < product.chunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        if (me.lane < ROW_LANES) {
          x[0][i] = staged[(chunk * WARP_FRAGMENTS + i) * ROW_LANES];
        }
      }
      multiply(x, chunk);
    }
  }
};

// Wider batches: plain bf16 goes from L2 straight to registers, a chunk ahead of its use. Shared memory could
// not hold it beside a deep ring. A warp that waits for one load waits for all, so only one chunk's are in flight.
struct CountedInput {
  Operands fetched = {};
  Operands prepared;

  DEVICE CountedInput(Consumer& me, const Task& task, const Product& product) {
    if (task.gain != NONE) {
      const uint2* gain = reinterpret_cast<const uint2*>(me.args.vectors + task.gain) + threadIdx.x;
      uint2* staged = reinterpret_cast<uint2*>(me.shared.scratch[me.warp]) + me.lane;
#pragma unroll
      for (int chunk = 0; chunk < HIDDEN_CHUNKS; ++chunk) {
        bool present = product.has_column(chunk, 4 * threadIdx.x);
        staged[chunk * LANES] = present ? ptx::read_once(gain + chunk * TILE_COLUMNS / 4) : uint2{};
      }
    }
    // Its barrier also lets lanes read one another's staged gains.
    me.await_counter(task);
    me.tracer.got_inputs();
    fetch(me, task, product, 0, fetched);
  }

  template <class Multiply>
  DEVICE void for_each_chunk(Consumer& me, const Task& task, const Product& product, int group, Multiply multiply) {
    bool first_group = group == product.first;
    bool sums_squares = first_group && task.gain != NONE;
    // What lanes 8i + 2t and 8i + 2t + 1 would sum at width 1, for t = lane % ROW_LANES.
    float2 squares[PANELS][WARP_FRAGMENTS] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < product.chunks; ++chunk) {
      if (sums_squares) {
        add_to(squares, fetched);
      }
      prepare(me, chunk, task.gain != NONE);
      bool wraps = chunk + 1 == product.chunks;
      if (!wraps || (chunk > 0 && group + GROUP_BLOCKS < product.end)) {
        fetch(me, task, product, wraps ? 0 : chunk + 1, fetched);
      }
      multiply(prepared, chunk);
    }
    if (sums_squares) {
      share(me, squares);
    }
  }

  DEVICE static void fetch(const Consumer& me, const Task& task, const Product& product, int chunk, Operands& x) {
    int column = me.warp * WARP_COLUMNS + me.lane % ROW_LANES * 8;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      int row = panel * PANEL_ROWS + me.lane / ROW_LANES;
      u32 offset = row * task.columns;
      bool live = me.is_live(row);
      if (product.joins_experts && live) {
        int slot = me.shared.routing.slots[row][product.expert_of_chunk(chunk)];
        offset = (row * CHOSEN + slot) * EXPERT_PITCH;
        live = slot != Routing::NOT_CHOSEN;
      }
      const uint4* source = me.mailbox<uint4>(task.source + (offset + product.first_column(chunk) + column) / 2);
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        bool present = live && (WHOLE_TILES || product.has_column(chunk, column + i * FRAGMENT_COLUMNS));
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

  // Applies the gain, and puts the words in the order of an operand.
  DEVICE void prepare(const Consumer& me, int chunk, bool normed) {
    if (!normed) {
      arrange([](int, uint4 words) { return words; });
      return;
    }
    const uint4* gains = reinterpret_cast<const uint4*>(me.shared.scratch[me.warp]) + me.lane % ROW_LANES;
    arrange([&](int fragment, uint4 words) -> uint4 {
      uint4 gain = gains[(chunk * WARP_FRAGMENTS + fragment) * ROW_LANES];
      return {ptx::multiply_bf16(words.x, gain.x), ptx::multiply_bf16(words.y, gain.y),
              ptx::multiply_bf16(words.z, gain.z), ptx::multiply_bf16(words.w, gain.w)};
    });
  }

  template <class Scale>
  DEVICE void arrange(Scale scale) {
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
      uint4 upper = scale(i, fetched[0][i]);
      uint4 lower = scale(i, fetched[PANELS - 1][i]);
      if constexpr (PANELS == 1) {
        prepared[0][i] = {upper.x, upper.z, upper.y, upper.w};
      } else {
        prepared[0][i] = {upper.x, lower.x, upper.y, lower.y};
        prepared[PANELS - 1][i] = {upper.z, lower.z, upper.w, lower.w};
      }
    }
  }

  // The same tree of additions as a butterfly over the 32 lanes of width 1.
  DEVICE static void share(Consumer& me, const float2 (&squares)[PANELS][WARP_FRAGMENTS]) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      float sums[WARP_FRAGMENTS];
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        sums[i] = sum_lanes<ROW_LANES>(squares[panel][i].x + squares[panel][i].y);
      }
      if (me.lane % ROW_LANES == 0) {
        int row = panel * PANEL_ROWS + me.lane / ROW_LANES;
        me.shared.squares[me.side][row][me.warp] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
  }
};

template <bool TAGGED>
struct InputFor {
  using Type = TaggedInput;
};

template <>
struct InputFor<false> {
  using Type = CountedInput;
};

using Input = InputFor<WIDTH == 1>::Type;
