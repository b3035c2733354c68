// The start of ATTEND: one KV head's queries, new keys and new values are normed, rotated and staged.
#pragma once
#include "decode/ops/attention/query_tile.cuh"
#include "decode/runtime/consumer.cuh"

// AttentionWork::heads has a query tile's queries, then the keys of its sequence's rows, then their values.
constexpr int NEW_KEYS = QUERY_TILE_ROWS * QUERY_GROUP;
constexpr int NEW_VALUES = NEW_KEYS + NEW_ROWS;
constexpr int STAGED_HEADS = NEW_VALUES + NEW_ROWS;

constexpr int PIECES = HEAD_DIM / 8;  // 16-byte pieces in a head
constexpr int HEADS_AT_ONCE = CONSUMERS / PIECES;
constexpr int THREAD_HEADS = (STAGED_HEADS + HEADS_AT_ONCE - 1) / HEADS_AT_ONCE;
constexpr int QUERY_COLUMNS = HEADS * HEAD_DIM;
constexpr int KEY_COLUMNS = KV_HEADS * HEAD_DIM;
constexpr int QKV_COLUMNS = QUERY_COLUMNS + 2 * KEY_COLUMNS;

constexpr int HEAD_PITCH = HEAD_DIM + HEAD_PADDING;

struct AttentionWork {
  alignas(16) float outputs[CONSUMER_WARPS][QUERY_GROUP][HEAD_PITCH];  // each warp's part, for one row
  alignas(16) bf16 heads[STAGED_HEADS][HEAD_PITCH];                    // of one KV head
};

// The mean squares of all a row's queries and of all its keys, for a norm that spans the heads.
// Those of all ranks count. Replicating every KV head alike leaves the mean as it is.
DEVICE float2 whole_mean_squares(Consumer& me, const Task& task, int row) {
  constexpr int AT_ONCE = 4;
  constexpr u32 NORMED_COLUMNS = QUERY_COLUMNS + KEY_COLUMNS;
  auto address_of = [&](u32 column) {
    if constexpr (RANKS > 1) {
      u32 offset = task.exchange + row * QKV_COLUMNS + column % NORMED_COLUMNS;
      return InboxAddress<uint4>(me.args, column / NORMED_COLUMNS, offset);
    } else {
      return me.mailbox<uint4>(task.source + row * QKV_COLUMNS + column);
    }
  };
  float2 squares = {};
#pragma unroll 1
  for (int start = 0; start < RANKS * NORMED_COLUMNS; start += AT_ONCE * 4 * CONSUMERS) {
    auto column_at = [&](int i) -> u32 { return start + 4 * (threadIdx.x + i * CONSUMERS); };
    uint4 words[AT_ONCE];
    u32 wanted = low_bits((int(RANKS * NORMED_COLUMNS - column_at(0)) + 4 * CONSUMERS - 1) / (4 * CONSUMERS));
    me.receive(words, wanted, me.tag(task.source_tag), [&](int i) { return address_of(column_at(i)); });
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      float sum = add_squares(0.0f, activations(words[i]));
      bool is_query = (RANKS > 1 ? column_at(i) % NORMED_COLUMNS : column_at(i)) < QUERY_COLUMNS;
      squares = {squares.x + (is_query ? sum : 0.0f), squares.y + (is_query ? 0.0f : sum)};
    }
  }
  squares = {sum_lanes<LANES>(squares.x), sum_lanes<LANES>(squares.y)};
  if (me.lane == 0) {
    me.shared.qk_squares[me.warp] = squares;
  }
  // Every warp's partial sum is written.
  me.sync();
  squares = {};
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    squares = {squares.x + me.shared.qk_squares[warp].x, squares.y + me.shared.qk_squares[warp].y};
  }
  return {squares.x * (1.0f / (RANKS * QUERY_COLUMNS)), squares.y * (1.0f / (RANKS * KEY_COLUMNS))};
}

DEVICE float4 normed_by(float4 v, float scale, uint2 weight_pairs) {
  float4 norm_weight = unpack_bf16(weight_pairs);
  return {v.x * scale * norm_weight.x, v.y * scale * norm_weight.y, v.z * scale * norm_weight.z, v.w * scale * norm_weight.w};
}

// Unlike fminf and fmaxf, this lets NaN through.
DEVICE float clipped(float x) { return x > CLIP ? CLIP : x < -CLIP ? -CLIP : x; }

DEVICE float4 clipped(float4 v) { return {clipped(v.x), clipped(v.y), clipped(v.z), clipped(v.w)}; }

// a * cosine + b * sine
DEVICE float4 rotated(float4 a, float4 b, float4 cosine, float4 sine) {
  return {fmaf(a.x, cosine.x, b.x * sine.x), fmaf(a.y, cosine.y, b.y * sine.y), fmaf(a.z, cosine.z, b.z * sine.z),
          fmaf(a.w, cosine.w, b.w * sine.w)};
}

// A thread's part of one row of AttentionWork::heads. PIECES lanes take a head; each takes 4 dimensions and their 4
// partners in the other half.
struct HeadPart {
  static constexpr int HALF = HEAD_DIM / 2;
  int slot;
  int row;
  int column;   // of qkv
  bool wanted;  // the split needs it
  float mean_square = 0.0f;
  float4 cosine;
  float4 sine;
  uint2 norm_weights[2] = {};

  DEVICE static int dim() { return threadIdx.x % PIECES * 4; }

  DEVICE bool is_query() const { return slot < NEW_KEYS; }

  DEVICE bool is_value() const { return slot >= NEW_VALUES; }

  DEVICE void locate(const Task& task, const QueryTile& query_tile, int kv_head, int split, int own_slot) {
    slot = own_slot;
    int index = is_query() ? slot / QUERY_GROUP : (slot - NEW_KEYS) % NEW_ROWS - (query_tile.position - query_tile.fresh);
    row = query_tile.row + (SPECULATIVE ? min(index, query_tile.rows - 1) : 0);
    u32 position = query_tile.position_of(row);
    int head = is_query() ? kv_head * QUERY_GROUP + slot % QUERY_GROUP : HEADS + is_value() * KV_HEADS + kv_head;
    column = head * HEAD_DIM;
    wanted = slot < STAGED_HEADS && (is_query() || is_in_split(position, split));
    if constexpr (SPECULATIVE) {
      wanted &= index < query_tile.rows && (!is_query() || Context(task, position, position).is_active(split));
    }
  }

  // These loads overlap the wait for the head itself.
  DEVICE void prefetch(const Consumer& me, const Task& task, const QueryTile& query_tile) {
    u32 table = ROPE_TABLES == 1 ? 0 : task.rope * me.args.rope_positions;
    const float4* rope = reinterpret_cast<const float4*>(me.args.rope + u64(table + query_tile.position_of(row)) * HEAD_DIM + dim());
    cosine = ptx::read(rope);
    sine = ptx::read(rope + HALF / 4);
    if (task.norm_weight != NONE && !is_value()) {
      const bf16* norm_weight = me.args.vectors + task.norm_weight + (QK_NORM_WHOLE ? column : is_query() ? 0 : HEAD_DIM) + dim();
      norm_weights[0] = ptx::read_once(reinterpret_cast<const uint2*>(norm_weight));
      norm_weights[1] = ptx::read_once(reinterpret_cast<const uint2*>(norm_weight + HALF));
    }
  }

  DEVICE const uint4* source(const Consumer& me, const Task& task, int half) const {
    return me.mailbox<uint4>(task.source + row * QKV_COLUMNS + column + dim() + half * HALF);
  }

  // The whole warp calls this. A query that is not wanted is staged as zeros.
  DEVICE void stage(Consumer& me, const Task& task, float4 low, float4 high) {
    if (task.norm_weight != NONE) {
      if constexpr (!QK_NORM_WHOLE) {
        mean_square = sum_lanes<PIECES>(add_squares(0.0f, low) + add_squares(0.0f, high)) * (1.0f / HEAD_DIM);
      }
      float scale = ptx::rsqrt(mean_square + NORM_EPS);
      low = is_value() ? low : normed_by(low, scale, norm_weights[0]);
      high = is_value() ? high : normed_by(high, scale, norm_weights[1]);
    }
    if constexpr (CLIP > 0.0f) {
      low = clipped(low);
      high = clipped(high);
    }
    if (!is_value()) {
      float4 unrotated = low;
      low = rotated(unrotated, scaled(high, -1.0f), cosine, sine);
      high = rotated(high, unrotated, cosine, sine);
    }
    if (wanted || is_query()) {
      *reinterpret_cast<uint2*>(me.work<AttentionWork>().heads[slot] + dim()) = pack_bf16(low);
      *reinterpret_cast<uint2*>(me.work<AttentionWork>().heads[slot] + dim() + HALF) = pack_bf16(high);
    }
  }
};

// Fills AttentionWork::heads with the query tile's queries, and with the new keys and values that lie in the split.
DEVICE void stage_heads(Consumer& me, const Task& task, const QueryTile& query_tile, int kv_head, int split) {
  HeadPart parts[THREAD_HEADS];
  u32 wanted = 0;
#pragma unroll
  for (int i = 0; i < THREAD_HEADS; ++i) {
    parts[i].locate(task, query_tile, kv_head, split, i * HEADS_AT_ONCE + threadIdx.x / PIECES);
    wanted |= parts[i].wanted * 0b11 << 2 * i;
  }
#pragma unroll 1
  for (int row = me.leader(query_tile.row); QK_NORM_WHOLE && row < query_tile.row + query_tile.rows; ++row) {
    float2 whole = whole_mean_squares(me, task, row);
#pragma unroll
    for (HeadPart& part : parts) {
      part.mean_square = part.row != row ? part.mean_square : part.is_query() ? whole.x : whole.y;
    }
    if constexpr (SPECULATIVE) {
      // The warps' partial sums have been read before the next row's are written.
      me.sync();
    }
  }
  if (me.warp * LANES >= STAGED_HEADS * PIECES) {
    return;
  }
#pragma unroll
  for (HeadPart& part : parts) {
    part.prefetch(me, task, query_tile);
  }
  uint4 words[2 * THREAD_HEADS];
  me.receive(words, wanted, me.tag(task.source_tag), [&](int i) { return parts[i / 2].source(me, task, i % 2); });
#pragma unroll
  for (int i = 0; i < THREAD_HEADS; ++i) {
    parts[i].stage(me, task, activations(words[2 * i]), activations(words[2 * i + 1]));
  }
}
