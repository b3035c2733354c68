// QKV, OUT, GATE_UP, DOWN and HEAD: some rows of a matrix, times a mailbox.
//
// Of every TILE_COLUMNS columns, warp w multiplies the w-th eighth, and fetches just that part of the
// input. So a warp starts as soon as its own columns arrive, and one barrier ends a group of rows.
#pragma once
#include "decode/consumer.cuh"
#include "decode/sample.cuh"

constexpr int WARP_COLUMNS = TILE_COLUMNS / CONSUMER_WARPS;
constexpr int WARP_FRAGMENTS = WARP_COLUMNS / FRAGMENT_COLUMNS;
constexpr int ROW_LANES = 4;  // the lanes that hold one row of an mma operand
constexpr int MAX_CHUNKS = (MAX_COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int GATHER_CHUNKS = MAX_CHUNKS < 8 ? MAX_CHUNKS : 8;  // in registers at once
constexpr u32 BF16_ONES = 0x3f803f80;
constexpr float LOG2_E = 1.4426950408889634f;

static_assert(WARP_COLUMNS == 4 * LANES, "a lane fetches one 16-byte vector of each chunk");
static_assert(GROUP_ROWS <= 2 * LANES, "a lane of warp 0 finishes one pair of rows");

// Brings this warp's columns of the input into its scratch as bf16, times the norm's gain if any.
// The norm's other factor is the same for all columns, so it waits until after the product.
// Returns the sum of this warp's squares.
DEVICE float gather(Consumer& me, const Task& task) {
  bool normed = task.gain != NONE;
  // Two lanes interleave their words, which puts them in the order of an A operand.
  u32* staged = reinterpret_cast<u32*>(me.shared.scratch[me.warp]) + me.lane / 2 * 4 + me.lane % 2;
  float squares = 0.0f;
#pragma unroll 1
  for (int start = me.warp * WARP_COLUMNS; start < task.columns; start += GATHER_CHUNKS * TILE_COLUMNS) {
    int column = start + 4 * me.lane;
    int chunks = (task.columns - start + TILE_COLUMNS - 1) / TILE_COLUMNS;
    u32 wanted = low_bits((task.columns - column + TILE_COLUMNS - 1) / TILE_COLUMNS);
    const uint2* gain = reinterpret_cast<const uint2*>(me.args.vectors + task.gain + column);
    uint2 gains[GATHER_CHUNKS];
#pragma unroll
    for (int i = 0; i < GATHER_CHUNKS; ++i) {
      gains[i] = normed && wanted >> i & 1 ? ptx::read_once(gain + i * TILE_COLUMNS / 4) : uint2{BF16_ONES, BF16_ONES};
    }
    uint4 words[GATHER_CHUNKS];
    const uint4* source = me.mailbox<uint4>(task.source + column);
    me.receive(words, wanted, me.tag(task.source_tag), [&](int i) { return source + i * TILE_COLUMNS / 4; });
#pragma unroll
    for (int i = 0; i < GATHER_CHUNKS; ++i) {
      if (i >= chunks) {
        break;
      }
      float4 x = activations(words[i]);
      squares += sum_of_squares(x);
      x = with_gain(x, gains[i]);
      staged[i * 2 * LANES] = ptx::pack_bf16(x.x, x.y);
      staged[i * 2 * LANES + 2] = ptx::pack_bf16(x.z, x.w);
    }
    staged += GATHER_CHUNKS * 2 * LANES;
  }
  // Lanes read one another's staged columns.
  ptx::sync_warp();
  me.tracer.got_inputs();
  return normed ? sum_lanes<LANES>(squares) : 0.0f;
}

// Multiplies the ring's next `blocks` row blocks, chunk by chunk, and leaves this warp's sums in
// shared memory.
//
// Weights are the mma's B operand, and a lane's 8 adjacent columns stand in for the scattered ones of
// two mmas. Both take the same A, as it was loaded: the input's first half-vectors are row 0, and its
// second ones row 8. The other rows are spare.
DEVICE void multiply(Consumer& me, int columns, int blocks) {
  const uint4* staged = reinterpret_cast<const uint4*>(me.shared.scratch[me.warp]) + me.lane;
  float2* sums = reinterpret_cast<float2*>(me.shared.sums[me.side][me.warp]) + me.lane;
  bool holds_input = me.lane < ROW_LANES;
#pragma unroll 1
  for (int chunk_start = 0; chunk_start < columns; chunk_start += TILE_COLUMNS) {
    uint4 x[WARP_FRAGMENTS];
    int offsets[WARP_FRAGMENTS];
#pragma unroll
    for (int i = 0; i < WARP_FRAGMENTS; ++i) {
      // Past the end of a short tile, zeros meet its first fragment: cheaper than a branch.
      int fragment = me.warp * WARP_FRAGMENTS + i;
      bool present = WHOLE_TILES || chunk_start + fragment * FRAGMENT_COLUMNS < columns;
      x[i] = present && holds_input ? staged[i * ROW_LANES] : uint4{};
      offsets[i] = (present ? fragment : 0) * LANES + me.lane;
    }
    staged += WARP_FRAGMENTS * ROW_LANES;
    // A tile's loads are issued before the sums of the tile before it are needed, which hides both waits.
    uint4 weights[WARP_FRAGMENTS];
    auto load_tile = [&] {
      const uint4* tile = reinterpret_cast<const uint4*>(me.take_tile());
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        weights[i] = tile[offsets[i]];
      }
    };
    load_tile();
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      float2 sum = holds_input && chunk_start > 0 ? sums[block * ROW_LANES] : float2{};
      float first[2][4] = {};  // two chains each, to overlap the mma's latency
      float second[2][4] = {};
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        ptx::mma(first[i % 2], x[i], weights[i].x, weights[i].y);
        ptx::mma(second[i % 2], x[i], weights[i].z, weights[i].w);
      }
      me.release_tile();
      if (block + 1 < blocks) {
        load_tile();
      }
      sum.x += (first[0][0] + second[0][2]) + (first[1][0] + second[1][2]);
      sum.y += (first[0][1] + second[0][3]) + (first[1][1] + second[1][3]);
      if (holds_input) {
        sums[block * ROW_LANES] = sum;
      }
    }
  }
}

// This lane's pair of rows, added over the warps in their order, and normed.
DEVICE float2 add_warps(Consumer& me, bool normed) {
  float2 y = {};
  float squares = 0.0f;
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    float2 share = reinterpret_cast<const float2*>(me.shared.sums[me.side][warp])[me.lane];
    y.x += share.x;
    y.y += share.y;
    squares += me.shared.squares[me.side][warp];
  }
  float scale = normed ? ptx::rsqrt(squares * (1.0f / HIDDEN) + NORM_EPS) : 1.0f;
  return {y.x * scale, y.y * scale};
}

// What each op does with rows `row` and `row + 1` of its product.
DEVICE void finish_rows(Consumer& me, const Task& task, int row, float2 y) {
  u32 tag = me.tag(task.target_tag);
  if (task.op == Op::HEAD) {
    offer_logit(me, row, y.x);
    offer_logit(me, row + 1, y.y);
  } else if (task.op == Op::GATE_UP) {
    float gated = y.x * ptx::reciprocal(1.0f + ptx::exp2(-LOG2_E * y.x)) * y.y;
    ptx::post(me.mailbox<u32>(task.target + row / 2), activation_word(gated, tag));
  } else {
    if (task.op != Op::QKV) {
      float2& residual = *reinterpret_cast<float2*>(me.shared.residual + row - task.first * BLOCK_ROWS);
      y = {residual.x + y.x, residual.y + y.y};
      residual = y;
    }
    ptx::post(me.mailbox<uint2>(task.target + row), {activation_word(y.x, tag), activation_word(y.y, tag)});
  }
}

DEVICE void project(Consumer& me, const Task& task) {
  float squares = gather(me, task);
#pragma unroll 1
  for (int done = 0; done < task.count; done += GROUP_BLOCKS) {
    int blocks = min(GROUP_BLOCKS, task.count - done);
    int row = (task.first + done) * BLOCK_ROWS + 2 * me.lane;
    bool finishes = 2 * threadIdx.x < blocks * BLOCK_ROWS;
    u32 bias = 0;
    if (finishes && task.bias != NONE) {
      bias = ptx::read(reinterpret_cast<const u32*>(me.args.vectors + task.bias + row));
    }
    if (me.lane == 0) {
      me.shared.squares[me.side][me.warp] = squares;
    }
    multiply(me, task.columns, blocks);
    // All sums of this side are written, and warp 0 has finished with the other side.
    me.sync();
    if (finishes) {
      float2 y = add_warps(me, task.gain != NONE);
      finish_rows(me, task, row, {y.x + ptx::low_bf16(bias), y.y + ptx::high_bf16(bias)});
    }
    me.side ^= 1;
  }
}
