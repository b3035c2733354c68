// The start of ATTEND: one KV head's queries, new keys and new values are normed, rotated and staged.
#pragma once
#include "decode/ops/attention/query_tile.cuh"
#include "decode/ops/attention/work.cuh"
#include "decode/runtime/op.cuh"

// The mean squares of all a row's queries and of all its keys, for a norm that spans the heads.
// Those of all ranks count. Replicating every KV head alike leaves the mean as it is.
template <class H>
DEVICE float2 whole_mean_squares(Consumer& me, const Task& task, int row) {
  constexpr int AT_ONCE = 4;
  constexpr u32 NORMED_COLUMNS = H::QUERY_COLUMNS + H::KEY_COLUMNS;
  auto address_of = [&](u32 column) {
    if constexpr (RANKS > 1) {
      u32 offset = task.exchange + row * H::QKV_COLUMNS + column % NORMED_COLUMNS;
      return InboxAddress<uint4>(me.args, column / NORMED_COLUMNS, offset);
    } else {
      return me.mailbox<uint4>(task.source + row * H::QKV_COLUMNS + column);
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
      bool is_query = (RANKS > 1 ? column_at(i) % NORMED_COLUMNS : column_at(i)) < H::QUERY_COLUMNS;
      squares = {squares.x + (is_query ? sum : 0.0f), squares.y + (is_query ? 0.0f : sum)};
    }
  }
  squares = sum_consumers(me, squares);
  return {squares.x * (1.0f / (RANKS * H::QUERY_COLUMNS)), squares.y * (1.0f / (RANKS * H::KEY_COLUMNS))};
}

DEVICE float4 normed_by(float4 v, float scale, uint2 weight_pairs) {
  float4 gain = unpack_bf16(weight_pairs);
  if constexpr (NORM_OFFSET != 0.0f) {
    gain = {gain.x + NORM_OFFSET, gain.y + NORM_OFFSET, gain.z + NORM_OFFSET, gain.w + NORM_OFFSET};
  }
  return {v.x * scale * gain.x, v.y * scale * gain.y, v.z * scale * gain.z, v.w * scale * gain.w};
}

// Unlike fminf and fmaxf, this lets NaN through.
DEVICE float clipped(float x, float bound) { return x > bound ? bound : x < -bound ? -bound : x; }

DEVICE float4 clipped(float4 v, float bound) {
  return {clipped(v.x, bound), clipped(v.y, bound), clipped(v.z, bound), clipped(v.w, bound)};
}

// a * cosine + b * sine
DEVICE float4 rotated(float4 a, float4 b, float4 cosine, float4 sine) {
  return {fmaf(a.x, cosine.x, b.x * sine.x), fmaf(a.y, cosine.y, b.y * sine.y), fmaf(a.z, cosine.z, b.z * sine.z),
          fmaf(a.w, cosine.w, b.w * sine.w)};
}

// A thread's part of one row of AttentionWork::heads. HEAD_LANES lanes take a head. Each takes QUADS times
// 4 dimensions, and the 4 that RoPE turns them with.
template <class H>
struct HeadPart {
  using Work = AttentionWork<H>;
  static constexpr int HEAD_LANES = H::PIECES < LANES ? H::PIECES : LANES;
  static constexpr int QUADS = H::PIECES / HEAD_LANES;
  static constexpr int WORDS = 2 * QUADS;
  int slot;
  int row;
  int column;   // of qkv
  bool wanted;  // the split needs it
  float mean_square = 0.0f;
  float query_scale;
  float4 cosines[QUADS];
  float4 sines[QUADS];
  uint2 norm_weights[WORDS] = {};

  DEVICE static int pair(int quad) { return (threadIdx.x % HEAD_LANES + quad * HEAD_LANES) * 4; }

  // Where a word's dimensions start. Those that RoPE leaves out are paired too, with an angle of zero.
  DEVICE static int dim(int word) {
    constexpr int HALF = H::HEAD_DIM / 2;
    bool passes = H::ROPE_DISTANCE < HALF && pair(word / 2) >= H::ROPE_DISTANCE;
    return pair(word / 2) + (passes ? (word % 2 ? HALF : H::ROPE_DISTANCE) : word % 2 * H::ROPE_DISTANCE);
  }

  DEVICE bool is_query() const { return slot < Work::KEYS; }

  DEVICE bool is_value() const { return slot >= Work::VALUES; }

  DEVICE bool is_borrowed(const Task& task) const { return H::borrows_kv(task) && !is_query(); }

  DEVICE void locate(const Task& task, const QueryTile<H>& query_tile, int kv_head, int split, int own_slot) {
    slot = own_slot;
    int index = is_query() ? slot / H::QUERY_GROUP : (slot - Work::KEYS) % NEW_ROWS - (query_tile.position - query_tile.fresh);
    int rows = is_query() ? query_tile.rows : query_tile.seen_rows(task);
    row = query_tile.row + (SPECULATIVE ? min(index, rows - 1) : 0);
    u32 position = query_tile.position_of(row);
    int head = is_query() ? (kv_head * H::QUERY_GROUP + slot % H::QUERY_GROUP) * (1 + H::GATED)
                          : H::HEADS * (1 + H::GATED) + (is_value() && !H::KEYS_AS_VALUES) * H::KV_HEADS + kv_head;
    column = head * H::HEAD_DIM;
    wanted = slot < Work::STAGED && (is_query() || is_in_split<H>(position, split));
    if constexpr (SPECULATIVE) {
      wanted &= index < rows && (!is_query() || query_tile.context_at(task, position).is_active(split));
    }
  }

  // These loads overlap the wait for the head itself.
  DEVICE void prefetch(const Consumer& me, const Task& task, const QueryTile<H>& query_tile) {
    u32 position = query_tile.position_of(row) + H::AHEAD;
    u64 table = ROPE_TABLES == 1 ? 0 : u64(task.rope) * me.args.rope_positions;
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      cosines[quad] = {1.0f, 1.0f, 1.0f, 1.0f};
      sines[quad] = {};
      if (pair(quad) < H::ROPE_PAIRS && !(H::SKIPS_ROPE && task.rope == NONE)) {
        const float* rope = me.args.rope + table + u64(position) * (2 * H::ROPE_PAIRS) + pair(quad);
        cosines[quad] = ptx::read(reinterpret_cast<const float4*>(rope));
        sines[quad] = ptx::read(reinterpret_cast<const float4*>(rope + H::ROPE_PAIRS));
      }
    }
    if (task.norm_weight != NONE && !is_value()) {
      const bf16* norm_weight = is_borrowed(task) ? me.args.vectors + task.other_norm_weight : me.args.vectors + task.norm_weight;
      norm_weight += H::QK_NORM_WHOLE ? column : is_query() ? 0 : H::HEAD_DIM;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        norm_weights[word] = ptx::read_once(reinterpret_cast<const uint2*>(norm_weight + dim(word)));
      }
    }
    if constexpr (H::QUERY_SCALING_PERIOD > 0) {
      query_scale = is_query() ? fmaf(H::QUERY_SCALING, logf(1 + position / H::QUERY_SCALING_PERIOD), 1.0f) : 1.0f;
    }
  }

  DEVICE const uint4* source(const Consumer& me, const Task& task, int word) const {
    int start = is_borrowed(task) ? task.other_source + row * H::QKV_COLUMNS : H::queries_at(task, row);
    return me.mailbox<uint4>(start + column + dim(word));
  }

  // The whole warp calls this. A query that is not wanted is staged as zeros.
  DEVICE void stage(Consumer& me, const Task& task, KvScales scales, const uint4* words) {
    float4 values[WORDS];
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      values[word] = activations(words[word]);
    }
    if (task.norm_weight != NONE) {
      norm(values, norm_eps(task));
    }
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      float4 low = values[2 * quad];
      float4 high = values[2 * quad + 1];
      if constexpr (H::CLIP > 0.0f) {
        low = clipped(low, H::CLIP);
        high = clipped(high, H::CLIP);
      }
      if (!is_value() && quad * HEAD_LANES * 4 < H::ROPE_PAIRS) {
        float4 unrotated = low;
        low = rotated(unrotated, scaled(high, -1.0f), cosines[quad], sines[quad]);
        high = rotated(high, unrotated, cosines[quad], sines[quad]);
      }
      if constexpr (H::QUERY_SCALING_PERIOD > 0) {
        low = scaled(low, query_scale);
        high = scaled(high, query_scale);
      }
      if (wanted || is_query()) {
        put(me, scales, 2 * quad, low);
        put(me, scales, 2 * quad + 1, high);
      }
    }
  }

  DEVICE void put(Consumer& me, KvScales scales, int word, float4 v) const {
    bf16* head = me.work<Work>().heads[slot];
    if constexpr (!H::FP8_KV) {
      *reinterpret_cast<uint2*>(head + dim(word)) = pack_bf16(v);
    } else if (is_query()) {
      // Of each 32 dimensions, the first pairs of all fours come first. A matrix load then gives what `Kv::keys` needs.
      u32* pairs = reinterpret_cast<u32*>(head) + dim(word) / 32 * 16 + dim(word) % 32 / 4;
      v = scaled(v, scales.key());
      pairs[0] = H::Kv::pack(v.x, v.y);
      pairs[8] = H::Kv::pack(v.z, v.w);
    } else {
      float inverse = ptx::reciprocal(is_value() ? scales.value() : scales.key());
      *reinterpret_cast<u32*>(head + dim(word) / 2) = narrow_to_codes(scaled(v, inverse));
    }
  }

  DEVICE void norm(float4 (&values)[WORDS], float eps) {
    if constexpr (!H::QK_NORM_WHOLE) {
      float squares = add_squares(0.0f, values[0]);
#pragma unroll
      for (int word = 1; word < WORDS; ++word) {
        squares += add_squares(0.0f, values[word]);
      }
      mean_square = sum_lanes<HEAD_LANES>(squares) * (1.0f / H::HEAD_DIM);
    }
    float scale = ptx::rsqrt(mean_square + eps);
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      float4 value = H::VALUE_NORM ? scaled(values[word], scale) : values[word];
      values[word] = is_value() ? value : normed_by(values[word], scale, norm_weights[word]);
    }
  }
};

// Stages PARTS heads with each HEAD_LANES threads, from slot `first` on.
template <class H, int PARTS>
DEVICE void stage_round(Consumer& me, const Task& task, const QueryTile<H>& query_tile, KvScales scales, int kv_head, int split,
                        int first) {
  using Part = HeadPart<H>;
  constexpr int WORDS = Part::WORDS;
  Part parts[PARTS];
  u32 wanted = 0;
  u32 borrowed = 0;
#pragma unroll
  for (int i = 0; i < PARTS; ++i) {
    parts[i].locate(task, query_tile, kv_head, split, first + i * (CONSUMERS / Part::HEAD_LANES) + threadIdx.x / Part::HEAD_LANES);
    wanted |= parts[i].wanted * ((1 << WORDS) - 1) << WORDS * i;
    borrowed |= parts[i].is_borrowed(task) * ((1 << WORDS) - 1) << WORDS * i;
  }
  if constexpr (H::QK_NORM_WHOLE) {
#pragma unroll 1
    for (int row = me.leader(query_tile.row); row < query_tile.row + query_tile.rows; ++row) {
      float2 whole = whole_mean_squares<H>(me, task, row);
#pragma unroll
      for (Part& part : parts) {
        part.mean_square = part.row != row ? part.mean_square : part.is_query() ? whole.x : whole.y;
      }
      if constexpr (SPECULATIVE) {
        // The warps' partial sums have been read before the next row's are written.
        me.sync();
      }
    }
  }
  if (me.warp * LANES >= (AttentionWork<H>::STAGED - first) * Part::HEAD_LANES) {
    return;
  }
#pragma unroll
  for (Part& part : parts) {
    part.prefetch(me, task, query_tile);
  }
  uint4 words[WORDS * PARTS];
  u32 tag = me.tag(task.source_tag);
  auto address_of = [&](int i) { return parts[i / WORDS].source(me, task, i % WORDS); };
  if constexpr (H::SHARES_KV) {
    // Borrowed words were posted layers ago, so they arrive while the queries are awaited.
    u32 other_tag = me.tag(task.other_tag);
    me.receive(words, wanted & borrowed, other_tag, address_of);
    u32 stale[WORDS * PARTS];
#pragma unroll
    for (int i = 0; i < WORDS * PARTS; ++i) {
      u32 change = other_tag ^ tag;
      words[i] = {words[i].x ^ change, words[i].y ^ change, words[i].z ^ change, words[i].w ^ change};
      stale[i] = (wanted & ~borrowed) >> i & 1;
    }
    me.refresh(words, stale, tag, address_of);
  } else {
    me.receive(words, wanted, tag, address_of);
  }
#pragma unroll
  for (int i = 0; i < PARTS; ++i) {
    parts[i].stage(me, task, scales, words + WORDS * i);
  }
}

// Fills AttentionWork::heads with the query tile's queries, and with the new keys and values that lie in the split.
template <class H>
DEVICE void stage_heads(Consumer& me, const Task& task, const QueryTile<H>& query_tile, KvScales scales, int kv_head, int split) {
  constexpr int STAGED = AttentionWork<H>::STAGED;
  constexpr int AT_ONCE = CONSUMERS / HeadPart<H>::HEAD_LANES;
  constexpr int ALL_PARTS = (STAGED + AT_ONCE - 1) / AT_ONCE;
  constexpr int MOST_PARTS = 4 / HeadPart<H>::QUADS;  // that fit a thread's registers
  if constexpr (ALL_PARTS <= MOST_PARTS) {
    stage_round<H, ALL_PARTS>(me, task, query_tile, scales, kv_head, split, 0);
  } else {
    static_assert(!H::QK_NORM_WHOLE, "its sums would be made in every round");
#pragma unroll 1
    for (int first = 0; first < STAGED; first += MOST_PARTS * AT_ONCE) {
      stage_round<H, MOST_PARTS>(me, task, query_tile, scales, kv_head, split, first);
    }
  }
}
