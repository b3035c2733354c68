// The start of ATTEND: one KV head's queries, new key and new value are normed, turned and staged.
#pragma once
#include "decode/consumer.cuh"

constexpr int PIECES = HEAD_DIM / 8;  // 16-byte pieces in a head
constexpr int NEW_KEY = QUERY_GROUP;  // rows of Shared::heads
constexpr int NEW_VALUE = QUERY_GROUP + 1;
constexpr int QUERY_WIDTH = HEADS * HEAD_DIM;
constexpr int KEY_WIDTH = KV_HEADS * HEAD_DIM;
constexpr int QKV_WIDTH = QUERY_WIDTH + 2 * KEY_WIDTH;

static_assert((QUERY_GROUP + 2) * PIECES <= CONSUMERS);

// The mean squares of all a row's queries and of all its keys, for a norm that spans the heads.
DEVICE float2 whole_mean_squares(Consumer& me, const Task& task, int row) {
  constexpr int AT_ONCE = 4;
  const uint4* source = me.mailbox<uint4>(task.source + row * QKV_WIDTH) + threadIdx.x;
  float2 squares = {};
#pragma unroll 1
  for (int start = 0; start < QUERY_WIDTH + KEY_WIDTH; start += AT_ONCE * 4 * CONSUMERS) {
    int column = start + 4 * threadIdx.x;
    uint4 words[AT_ONCE];
    u32 wanted = low_bits((QUERY_WIDTH + KEY_WIDTH - column + 4 * CONSUMERS - 1) / (4 * CONSUMERS));
    me.receive(words, wanted, me.tag(task.source_tag), [&](int i) { return source + start / 4 + i * CONSUMERS; });
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      float sum = add_squares(0.0f, activations(words[i]));
      bool is_query = column + i * 4 * CONSUMERS < QUERY_WIDTH;
      squares = {squares.x + (is_query ? sum : 0.0f), squares.y + (is_query ? 0.0f : sum)};
    }
  }
  squares = {sum_lanes<LANES>(squares.x), sum_lanes<LANES>(squares.y)};
  if (me.lane == 0) {
    me.shared.qk_squares[me.warp] = squares;
  }
  // Every warp's share is written.
  me.sync();
  squares = {};
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    squares = {squares.x + me.shared.qk_squares[warp].x, squares.y + me.shared.qk_squares[warp].y};
  }
  return {squares.x * (1.0f / QUERY_WIDTH), squares.y * (1.0f / KEY_WIDTH)};
}

DEVICE float4 normed_by(float4 v, float scale, uint2 gain_pairs) {
  float4 gain = unpack_bf16(gain_pairs);
  return {v.x * scale * gain.x, v.y * scale * gain.y, v.z * scale * gain.z, v.w * scale * gain.w};
}

// Unlike fminf and fmaxf, this lets NaN through.
DEVICE float clipped(float x) { return x > CLIP ? CLIP : x < -CLIP ? -CLIP : x; }

DEVICE float4 clipped(float4 v) { return {clipped(v.x), clipped(v.y), clipped(v.z), clipped(v.w)}; }

// a * cosine + b * sine
DEVICE float4 turned(float4 a, float4 b, float4 cosine, float4 sine) {
  return {fmaf(a.x, cosine.x, b.x * sine.x), fmaf(a.y, cosine.y, b.y * sine.y), fmaf(a.z, cosine.z, b.z * sine.z),
          fmaf(a.w, cosine.w, b.w * sine.w)};
}

// Fills Shared::heads with the group's queries, and the new key and value if wanted.
// PIECES lanes take a head; each takes 4 dimensions and their 4 partners in the other half.
DEVICE void stage_heads(Consumer& me, const Task& task, int row, int kv_head, bool with_new) {
  constexpr int HALF = HEAD_DIM / 2;
  float2 whole = QK_NORM_WHOLE ? whole_mean_squares(me, task, row) : float2{};
  int head = threadIdx.x / PIECES;
  int dim = threadIdx.x % PIECES * 4;
  int heads = with_new ? QUERY_GROUP + 2 : QUERY_GROUP;
  if (me.warp * LANES >= heads * PIECES) {
    return;
  }
  int head_of_qkv = head < NEW_KEY ? kv_head * QUERY_GROUP + head : HEADS + (head - NEW_KEY) * KV_HEADS + kv_head;
  int column = head_of_qkv * HEAD_DIM;
  const float4* rope = reinterpret_cast<const float4*>(me.args.rope + u64(me.position(row)) * HEAD_DIM + dim);
  float4 cosine = ptx::read(rope);
  float4 sine = ptx::read(rope + HALF / 4);
  bool normed = task.gain != NONE;
  uint2 gains[2] = {};
  if (normed && head < NEW_VALUE) {
    const bf16* gain = me.args.vectors + task.gain + (QK_NORM_WHOLE ? column : head < NEW_KEY ? 0 : HEAD_DIM) + dim;
    gains[0] = ptx::read_once(reinterpret_cast<const uint2*>(gain));
    gains[1] = ptx::read_once(reinterpret_cast<const uint2*>(gain + HALF));
  }
  uint4 words[2];
  const uint4* source = me.mailbox<uint4>(task.source + row * QKV_WIDTH + column + dim);
  me.receive(words, head < heads ? 0b11 : 0, me.tag(task.source_tag), [&](int i) { return source + i * HALF / 4; });

  float4 low = activations(words[0]);
  float4 high = activations(words[1]);
  if (normed) {
    float mean_square = head < NEW_KEY ? whole.x : whole.y;
    if constexpr (!QK_NORM_WHOLE) {
      mean_square = sum_lanes<PIECES>(add_squares(0.0f, low) + add_squares(0.0f, high)) * (1.0f / HEAD_DIM);
    }
    float scale = ptx::rsqrt(mean_square + NORM_EPS);
    low = head < NEW_VALUE ? normed_by(low, scale, gains[0]) : low;
    high = head < NEW_VALUE ? normed_by(high, scale, gains[1]) : high;
  }
  if constexpr (CLIP > 0.0f) {
    low = clipped(low);
    high = clipped(high);
  }
  if (head < NEW_VALUE) {
    float4 unturned = low;
    low = turned(unturned, scaled(high, -1.0f), cosine, sine);
    high = turned(high, unturned, cosine, sine);
  }
  if (head < heads) {
    *reinterpret_cast<uint2*>(me.shared.heads[head] + dim) = pack_bf16(low);
    *reinterpret_cast<uint2*>(me.shared.heads[head] + dim + HALF) = pack_bf16(high);
  }
}
