// ATTEND: one KV head's queries against one split of the positions.
//
// The queries of the group are the rows of the mma's A operand, so they share each read of K and V.
// Strip s of the sequence goes to warp s % CONSUMER_WARPS, which keeps a running softmax over its own.
#pragma once
#include "decode/consumer.cuh"
#include "decode/context.cuh"

constexpr int PIECES = HEAD_DIM / 8;        // 16-byte pieces in a head
constexpr int NEW_KEY = QUERY_GROUP;        // rows of Shared::heads
constexpr int NEW_VALUE = QUERY_GROUP + 1;
constexpr int PARTIAL_PAIRS = HEAD_DIM / 2 + 1;  // one split's outputs for a head, then its maximum and total

static_assert(QUERY_GROUP <= 8, "only the upper half of the mma's rows is used");
static_assert((QUERY_GROUP + 2) * PIECES <= CONSUMERS);

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

DEVICE ulonglong2* partial_address(const Consumer& me, int mailbox, int head, int split) {
  return me.mailbox<ulonglong2>(mailbox) + (head * SPLITS + split) * PARTIAL_PAIRS;
}

// a * cosine + sign * b * sine
DEVICE float4 turned(float4 a, float4 b, float4 cosine, float4 sine, float sign) {
  return {a.x * cosine.x + sign * b.x * sine.x, a.y * cosine.y + sign * b.y * sine.y,
          a.z * cosine.z + sign * b.z * sine.z, a.w * cosine.w + sign * b.w * sine.w};
}

// Fetches the group's queries, and the new key and value if wanted, into Shared::heads, normed and
// turned. PIECES lanes take a head; each takes 4 dimensions and their 4 partners in the other half.
DEVICE void stage_heads(Consumer& me, const Task& task, int kv_head, bool with_new) {
  constexpr int HALF = HEAD_DIM / 2;
  int head = threadIdx.x / PIECES;
  int dim = threadIdx.x % PIECES * 4;
  int heads = with_new ? QUERY_GROUP + 2 : QUERY_GROUP;
  if (me.warp * LANES >= heads * PIECES) {
    return;
  }
  bool normed = task.gain != NONE;
  const float4* rope = reinterpret_cast<const float4*>(me.args.rope + u64(me.position()) * HEAD_DIM + dim);
  float4 cosine = ptx::read(rope);
  float4 sine = ptx::read(rope + HALF / 4);
  uint2 gains[2] = {};
  if (normed) {
    const bf16* gain = me.args.vectors + task.gain + (head < NEW_KEY ? 0 : HEAD_DIM) + dim;
    gains[0] = ptx::read_once(reinterpret_cast<const uint2*>(gain));
    gains[1] = ptx::read_once(reinterpret_cast<const uint2*>(gain + HALF));
  }
  int source = head < NEW_KEY ? kv_head * QUERY_GROUP + head : HEADS + (head - NEW_KEY) * KV_HEADS + kv_head;
  uint4 words[2];
  const uint4* address = me.mailbox<uint4>(task.source + source * HEAD_DIM + dim);
  me.receive(words, head < heads ? 0b11 : 0, me.tag(task.source_tag), [&](int i) { return address + i * HALF / 4; });

  float4 low = activations(words[0]);
  float4 high = activations(words[1]);
  float squares = normed ? sum_lanes<PIECES>(sum_of_squares(low) + sum_of_squares(high)) : 0.0f;
  if (head != NEW_VALUE) {
    if (normed) {
      float scale = ptx::rsqrt(squares * (1.0f / HEAD_DIM) + NORM_EPS);
      low = with_gain(scaled(low, scale), gains[0]);
      high = with_gain(scaled(high, scale), gains[1]);
    }
    float4 unturned = low;
    low = turned(unturned, high, cosine, sine, -1.0f);
    high = turned(high, unturned, cosine, sine, 1.0f);
  }
  if (head < heads) {
    *reinterpret_cast<uint2*>(me.shared.heads[head] + dim) = pack_bf16(low);
    *reinterpret_cast<uint2*>(me.shared.heads[head] + dim + HALF) = pack_bf16(high);
  }
}

// One warp puts the new key and value in the cache. This step reads them from Shared::heads.
DEVICE void append(Consumer& me, u8* cached_strip) {
  if (me.warp == CONSUMER_WARPS - 1 && me.lane < 2 * PIECES) {
    int is_value = me.lane / PIECES;
    int piece = me.lane % PIECES;
    int row = is_value * STRIP_POSITIONS + me.position() % STRIP_POSITIONS;
    uint4* cached = reinterpret_cast<uint4*>(cached_strip + row * HEAD_BYTES) + (piece ^ swizzle(row));
    ptx::write(cached, reinterpret_cast<const uint4*>(me.shared.heads[NEW_KEY + is_value])[piece]);
  }
}

// Where a lane points the matrix loads for one position's key or value.
struct HeadRow {
  const uint4* pieces;
  int swizzle;

  // Cache rows outside the context may hold NaN, which a weight of zero would not hide. So they are
  // never loaded: a query stands in for them.
  DEVICE HeadRow(const Consumer& me, const u8* strip, u32 start, Context context, int row) {
    u32 position = start + row % STRIP_POSITIONS;
    bool cached = position >= context.oldest && position < context.newest;
    const bf16* staged = me.shared.heads[position == context.newest ? NEW_KEY + row / STRIP_POSITIONS : 0];
    pieces = cached ? reinterpret_cast<const uint4*>(strip + row * HEAD_BYTES) : reinterpret_cast<const uint4*>(staged);
    swizzle = cached ? ::swizzle(row) : 0;
  }

  DEVICE const uint4* piece(int index) const { return pieces + (index ^ swizzle); }
};

// One warp's softmax over the strips that it has seen. Lanes 4g to 4g + 3 hold query g.
struct RunningSoftmax {
  uint4 queries[PIECES / 4];
  float maximum = negative_infinity();  // scores are in log2 units
  float total = 0.0f;                   // this lane's share
  float outputs[PIECES][4] = {};

  DEVICE explicit RunningSoftmax(const Consumer& me) {
    const uint4* query = reinterpret_cast<const uint4*>(me.shared.heads[min(me.lane % 8, QUERY_GROUP - 1)]);
#pragma unroll
    for (int i = 0; i < PIECES / 4; ++i) {
      queries[i] = ptx::load_matrices(query + 4 * i + me.lane / 8);
    }
  }

  DEVICE void add_strip(const Consumer& me, const u8* strip, u32 start, Context context) {
    // As in `multiply`, two mmas share an A: even pieces of the queries are its upper rows, odd ones its lower.
    float even[2][4] = {};  // for each half of the strip
    float odd[2][4] = {};
    int piece = me.lane / 16 + me.lane / 8 % 2 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HeadRow key(me, strip, start, context, 8 * half + me.lane % 8);
#pragma unroll
      for (int i = 0; i < PIECES / 4; ++i) {
        uint4 keys = ptx::load_matrices(key.piece(4 * i + piece));
        ptx::mma(even[half], queries[i], keys.x, keys.y);
        ptx::mma(odd[half], queries[i], keys.z, keys.w);
      }
    }

    float score[4];
    float top = maximum;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 position = start + i / 2 * 8 + me.lane % 4 * 2 + i % 2;
      bool seen = position >= context.oldest && position <= context.newest;
      score[i] = seen ? (even[i / 2][i % 2] + odd[i / 2][2 + i % 2]) * SCORE_SCALE : negative_infinity();
      top = fmaxf(top, score[i]);
    }
    top = max_lanes<4>(top);
    float decay = ptx::exp2(maximum - top);
    maximum = top;
    total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      score[i] = ptx::exp2(score[i] - top);
      total += score[i];
    }

    uint4 weights = {ptx::pack_bf16(score[0], score[1]), 0, ptx::pack_bf16(score[2], score[3]), 0};
    HeadRow value(me, strip, start, context, STRIP_POSITIONS + me.lane % 16);
#pragma unroll
    for (int i = 0; i < PIECES; i += 2) {
      uint4 values = ptx::load_matrices_transposed(value.piece(i + me.lane / 16));
      outputs[i][0] *= decay;
      outputs[i][1] *= decay;
      outputs[i + 1][0] *= decay;
      outputs[i + 1][1] *= decay;
      ptx::mma(outputs[i], weights, values.x, values.y);
      ptx::mma(outputs[i + 1], weights, values.z, values.w);
    }
  }

  DEVICE void share(Consumer& me) const {
    float whole_total = sum_lanes<4>(total);
    int query = me.lane / 4;
    if (query >= QUERY_GROUP) {
      return;
    }
    float* out = reinterpret_cast<float*>(me.shared.scratch[me.warp]) + query * HEAD_PITCH + me.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      *reinterpret_cast<float2*>(out + 8 * i) = {outputs[i][0], outputs[i][1]};
    }
    if (me.lane % 4 == 0) {
      me.shared.softmax[me.warp][query] = {maximum, whole_total};
    }
  }
};

// Joins the warps' softmaxes in their order, and posts the result: finished, or for MERGE to finish.
DEVICE void post_attention(Consumer& me, const Task& task, int kv_head, int split, bool is_split) {
  int query = threadIdx.x / (HEAD_DIM / 4);
  int dim = threadIdx.x % (HEAD_DIM / 4) * 4;
  if (query >= QUERY_GROUP) {
    return;
  }
  float maximum = negative_infinity();
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    maximum = fmaxf(maximum, me.shared.softmax[warp][query].x);
  }
  float total = 0.0f;
  float4 y = {};
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    float2 softmax = me.shared.softmax[warp][query];
    float4 share = reinterpret_cast<const float4*>(me.shared.scratch[warp])[(query * HEAD_PITCH + dim) / 4];
    float weight = ptx::exp2(softmax.x - maximum);
    total += weight * softmax.y;
    y = {y.x + weight * share.x, y.y + weight * share.y, y.z + weight * share.z, y.w + weight * share.w};
  }
  int head = kv_head * QUERY_GROUP + query;
  u32 tag = me.tag(task.target_tag);
  if (!is_split) {
    uint4 words = activation_words(scaled(y, ptx::reciprocal(total)), tag);
    ptx::post(me.mailbox<uint4>(task.target + head * HEAD_DIM + dim), words);
    return;
  }
  ulonglong2* partial = partial_address(me, task.partials, head, split);
  ptx::post(partial + dim / 2, partial_words(y.x, y.y, tag));
  ptx::post(partial + dim / 2 + 1, partial_words(y.z, y.w, tag));
  if (dim == 0) {
    ptx::post(partial + HEAD_DIM / 2, partial_words(maximum, total, tag));
  }
}

DEVICE void attend_unit(Consumer& me, const Task& task, Context context, int kv_head, int split) {
  u8* cached_strip = strip_address(me.args, task.layer, kv_head, context.newest);
  stage_heads(me, task, kv_head, context.holds_newest(split));
  // Every warp reads every staged query.
  me.sync();
  me.tracer.got_inputs();

  RunningSoftmax softmax(me);
  context.for_each_tile(split, [&](u32 tile_start) {
    const u8* tile = me.take_tile();
    u32 index = (me.warp - tile_start / STRIP_POSITIONS) % CONSUMER_WARPS;
    u32 start = tile_start + index * STRIP_POSITIONS;
    if (index < TILE_STRIPS && start <= context.newest && start + STRIP_POSITIONS > context.oldest) {
      softmax.add_strip(me, tile + index * STRIP_BYTES, start, context);
    }
    me.release_tile();
  });

  softmax.share(me);
  // All warps' shares are written.
  me.sync();
  post_attention(me, task, kv_head, split, context.is_split());
  if (context.holds_newest(split)) {
    append(me, cached_strip);
  }
  // The shares and the staged heads are read before anyone reuses their memory.
  me.sync();
}

DEVICE void attend(Consumer& me, const Task& task) {
  Context context(task, me.position());
#pragma unroll 1
  for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
    // An idle unit must not poll: nobody waits for it, so the next layer could overwrite the tag first.
    if (context.is_active(unit / KV_HEADS)) {
      attend_unit(me, task, context, unit % KV_HEADS, unit / KV_HEADS);
    }
  }
}
