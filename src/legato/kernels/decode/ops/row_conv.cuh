// ROW_CONV: each row of a draft's block becomes a weighted sum of itself and the rows before it, column by column.
//
// A worker has its columns of every row in the place of the first kept branch, so no row crosses SMs. Before a block of
// the layer it puts the normed stream there itself. After the block, the last GEMV has left its results there.
#pragma once
#include "decode/ops/residual.cuh"

constexpr int CONV_GROUPS = HIDDEN / CONV_GROUP;
constexpr int CONV_FACTORS = 2 * CONV_TAPS;  // of a group: for each side and tap

static_assert(RUNS_DRAFT && CONV_GROUP % 2 == 0, "a lane's pair of columns has one factor");

// One over the RMS of a row of the task's input. The whole warp calls this.
DEVICE float stream_scale(const Consumer& me, const Task& task, int row) {
  constexpr int PIECES = HIDDEN / 8;
  const uint4* pieces = me.mailbox<uint4>(task.source) + row * PIECES;
  float squares = 0.0f;
#pragma unroll
  for (int first = 0; first < PIECES; first += LANES) {
    uint4 pairs = first + me.lane < PIECES ? ptx::fetch(pieces + first + me.lane) : uint4{};
    squares = add_squares(add_squares(squares, unpack_bf16({pairs.x, pairs.y})), unpack_bf16({pairs.z, pairs.w}));
  }
  return ptx::rsqrt(fmaf(sum_lanes<LANES>(squares), 1.0f / HIDDEN, DRAFT_NORM_EPS));
}

DEVICE u32 weight_pair(const Consumer& me, int place) { return ptx::read(reinterpret_cast<const u32*>(me.args.vectors + place)); }

DEVICE void keep_normed_stream(Consumer& me, const Task& task, int row) {
  const float scale = stream_scale(me, task, row);
#pragma unroll 1
  for (int own = 2 * me.lane; own < task.count * BLOCK_ROWS; own += 2 * LANES) {
    u32 output = task.first * BLOCK_ROWS + own;
    float2 stream = own_pair(me, task, row, output);
    own_pair(me, task, row, output, 1) = normed_pair(stream, scale, weight_pair(me, task.norm_weight + output));
  }
}

// The whole warp calls this. Each `present` lane has `output` and the next.
DEVICE float2 convolve(Consumer& me, const Task& task, int row, u32 output, bool present, bool is_after) {
  u32 taps[CONV_TAPS];
#pragma unroll
  for (int tap = 0; tap < CONV_TAPS; ++tap) {
    taps[tap] = present ? weight_pair(me, task.bias + (is_after * CONV_TAPS + tap) * HIDDEN + output) : 0;
  }
  // The first side waits for the second's factors too, which shows that they have landed.
  u32 words[CONV_FACTORS];
  const u32* factors = me.mailbox<u32>(task.other_source) + row * CONV_FACTORS * CONV_GROUPS + output / CONV_GROUP;
  me.receive(words, present ? low_bits(CONV_FACTORS) : 0, me.tag(task.other_tag), [&](int i) { return factors + i * CONV_GROUPS; });
  me.tracer.got_inputs();
  float2 y = {};
#pragma unroll
  for (int tap = 0; tap < CONV_TAPS; ++tap) {
    if (present && row - tap >= me.leader(row)) {
      float factor = ptx::high_bf16(is_after ? words[CONV_TAPS + tap] : words[tap]);
      float2 x = own_pair(me, task, row - tap, output, 1);
      y = {fmaf(x.x, ptx::low_bf16(taps[tap]) + factor, y.x), fmaf(x.y, ptx::high_bf16(taps[tap]) + factor, y.y)};
    }
  }
  return y;
}

DEVICE void row_conv(Consumer& me, const Task& task) {
  const bool is_after = task.epilogue == Epilogue::RESIDUAL;
  if (!is_after) {
    me.await_counter(task);
    me.for_own_rows([&](int row) { keep_normed_stream(me, task, row); });
  }
  // Each warp reads the others' rows. The barrier of this task's signal keeps the next from overwriting them.
  me.sync();
  me.for_own_rows([&](int row) {
#pragma unroll 1
    for (int first = 0; first < task.count * BLOCK_ROWS; first += 2 * LANES) {
      u32 output = task.first * BLOCK_ROWS + first + 2 * me.lane;
      bool present = first + 2 * me.lane < task.count * BLOCK_ROWS;
      float2 y = convolve(me, task, row, output, present, is_after);
      if (present && is_after) {
        add_to_residual(me, task, row, output, y);
      } else if (present) {
        me.send(task, row, output, y);
      }
    }
  });
}

struct RowConv : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { row_conv(me, task); }
};
