// What the kernels of attention's backward pass are given, and how they lay out their workspace.
//
// With P the softmax's weights: dV = P' dO, dP = dO V', dS = P (dP - delta), dK = scale dS' Q and dQ = scale dS K,
// where a query's delta is dO . O, less the gradient of its log-sum-exp.
#pragma once
#include "common/arithmetic.cuh"
#include "common/transpose.cuh"
#include "generated.cuh"
#include "ptx/roles.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE_ELEMENTS;
constexpr int WARP_ROWS = 16, GROUP_WARPS = 4, GROUP_ROWS = GROUP_WARPS * WARP_ROWS;  // of a warpgroup
constexpr int CONSUMER_WARPS = 2 * GROUP_WARPS;

// The queries or the keys of one sequence.
struct Rows {
  int batch, first, count;
};

// Those of all of them.
struct Side {
  const int* starts;  // of packed sequences, or null
  int rows;           // of a sequence, or if packed of all
  int heads;

  // The host cannot check lengths that are on the device, so they are clamped to the tensors. Rows after the last
  // packed sequence form one more, which sees nothing.
  DEVICE Rows of(int sequence, int sequences) const {
    if (!starts) {
      return {sequence, 0, rows};
    }
    const int first = min(max(starts[sequence], 0), rows), stop = sequence < sequences ? starts[sequence + 1] : rows;
    return {0, first, min(max(stop, first), rows) - first};
  }

  DEVICE long long first_piece(const Rows& own, int row, int head) const {
    return ((1ll * own.batch * rows + own.first + row) * heads + head) * HEAD_PIECES;
  }
};

// [batch][row][head][HEAD_DIM], with strides in pieces.
struct Strided {
  const Piece* pieces;
  long long batch_stride, row_stride, head_stride;

  DEVICE long long start(const Rows& own, int row, int head) const {
    return own.batch * batch_stride + head * head_stride + (own.first + row) * row_stride;
  }
};

// Of BLOCK_ROWS queries of one head. An `lse` of infinity zeroes the weights of padding and of blind rows.
struct Statistics {
  float lse[BLOCK_ROWS];  // in log2 units
  float delta[BLOCK_ROWS];
};

// A block's dQ, as the consumers hold it. Each warpgroup has a square of 64: they lie side by side for heads of 128,
// and one above the other for heads of 64.
struct QuerySums {
  static constexpr int QUADS = GROUP_ROWS / 8;

  float4 quads[QUADS][CONSUMER_WARPS * LANES];

  DEVICE static int first_row(int warpgroup) { return BLOCK_ROWS > GROUP_ROWS ? warpgroup * GROUP_ROWS : 0; }

  DEVICE static int slab(int warpgroup) { return BLOCK_ROWS > GROUP_ROWS ? 0 : warpgroup; }
};

// `Problem` in ops/attention_backward.py.
struct Problem {
  Side queries, keys;
  Piece *query_grads, *key_grads, *value_grads;  // [batch][row][head][HEAD_DIM]
  Statistics* statistics;  // these three have a place for each block of queries and head
  QuerySums* query_sums;
  u32* turns;   // how many tiles of keys have added to the sums
  u32* claims;  // a counter for each of two launches
  Strided key_rows;
  int sequences;
  int group;         // query heads for each of `keys.heads`
  int splits;        // of those for each KV head. The host adds up their gradients.
  int left, right;   // how far a query sees to each side
  int section_rows;  // the streamed rows, over all heads, that L2 is trusted to hold
  int is_ordered;    // whether dQ's terms are added in the order of their keys
  int sums_to_zero;  // whether each query's dS should
  float scale;
  float log2_scale;  // from a score to log2 units

  // Each sequence starts a block. Packed ones leave a gap of up to one, so that no sum over their lengths is needed.
  DEVICE u32 first_block(int sequence, const Rows& own) const {
    return queries.starts ? own.first / BLOCK_ROWS + sequence : sequence * ((own.count + BLOCK_ROWS - 1) / BLOCK_ROWS);
  }

  DEVICE u32 place_of(u32 block, u32 head) const { return block * queries.heads + head; }
};

// Writes the first `rows` of a warp's 16 rows of sums, which are `stride` pieces apart.
template <int COUNT>
DEVICE void write_rows(const float (&sums)[COUNT], float factor, Piece* first, u32 stride, int rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane() / ROW_LANES + 8 * half;
    Piece* pieces = first + (row * stride + lane() % ROW_LANES);
#pragma unroll
    for (int i = 2 * half; i < COUNT; i += 16) {
      auto pair = [&](int at) { return ptx::pack_bf16(sums[i + at] * factor, sums[i + at + 1] * factor); };
      ptx::write_if(row < rows, pieces + i / 16 * ROW_LANES, transposed({pair(0), pair(4), pair(8), pair(12)}));
    }
  }
}
