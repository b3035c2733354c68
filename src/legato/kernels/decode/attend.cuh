// ATTEND: one KV head's queries against one split of the positions.
//
// The queries of the group are the rows of the mma's A operand, so they share each read of K and V.
// Strip s of the sequence goes to warp s % CONSUMER_WARPS, which keeps a running softmax over its own.
#pragma once
#include "decode/consumer.cuh"
#include "decode/context.cuh"
#include "decode/heads.cuh"

constexpr int PARTIAL_PAIRS = HEAD_DIM / 2 + 1;  // one split's outputs for a head, then its maximum and total

static_assert(QUERY_GROUP <= 8, "only the upper half of the mma's rows is used");

DEVICE ulonglong2* partial_address(const Consumer& me, int mailbox, int row, int head, int split) {
  return me.mailbox<ulonglong2>(mailbox) + ((row * HEADS + head) * SPLITS + split) * PARTIAL_PAIRS;
}

// One warp puts the new key and value in the cache. This step reads them from Shared::heads.
DEVICE void append(Consumer& me, u8* cached_strip, u32 position) {
  if (me.warp == CONSUMER_WARPS - 1 && me.lane < 2 * PIECES) {
    int is_value = me.lane / PIECES;
    int piece = me.lane % PIECES;
    int row = is_value * STRIP_POSITIONS + position % STRIP_POSITIONS;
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
DEVICE void post_attention(Consumer& me, const Task& task, int row, int kv_head, int split, bool is_split) {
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
    total = fmaf(weight, softmax.y, total);
    y = {fmaf(weight, share.x, y.x), fmaf(weight, share.y, y.y),
         fmaf(weight, share.z, y.z), fmaf(weight, share.w, y.w)};
  }
  int head = kv_head * QUERY_GROUP + query;
  if (!is_split) {
    me.send(task, row, head * HEAD_DIM + dim, scaled(y, ptx::reciprocal(total)));
    return;
  }
  u32 tag = me.tag(task.source_tag);  // MERGE awaits the tag that this task's own input had
  ulonglong2* partial = partial_address(me, task.partials, row, head, split);
  ptx::post(partial + dim / 2, partial_words(y.x, y.y, tag));
  ptx::post(partial + dim / 2 + 1, partial_words(y.z, y.w, tag));
  if (dim == 0) {
    ptx::post(partial + HEAD_DIM / 2, partial_words(maximum, total, tag));
  }
}

DEVICE void attend_unit(Consumer& me, const Task& task, int row, u32 unit) {
  Context context(task, me.position(row));
  int kv_head = unit % KV_HEADS;
  int split = split_of(unit, row);
  u8* cached_strip = strip_address(me.args, row, task.layer, kv_head, context.newest);
  stage_heads(me, task, row, kv_head, context.holds_newest(split));
  // Every warp reads every staged query.
  me.sync();
  me.tracer.got_inputs();

  RunningSoftmax softmax(me);
  context.for_each_tile(split, [&](u32 tile_start) {
    Tile tile = me.take_tile();
    u32 index = (me.warp - tile_start / STRIP_POSITIONS) % CONSUMER_WARPS;
    u32 start = tile_start + index * STRIP_POSITIONS;
    if (index < TILE_STRIPS && start <= context.newest && start + STRIP_POSITIONS > context.oldest) {
      softmax.add_strip(me, tile.bytes + index * STRIP_BYTES, start, context);
    }
    me.release(tile);
  });

  softmax.share(me);
  // All warps' shares are written.
  me.sync();
  post_attention(me, task, row, kv_head, split, context.is_split());
  if (context.holds_newest(split)) {
    append(me, cached_strip, context.newest);
  }
  // The shares and the staged heads are read before anyone reuses their memory.
  me.sync();
}

DEVICE void attend(Consumer& me, const Task& task) {
#pragma unroll 1
  for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
    // An idle unit must not poll: nobody waits for it, so the next layer could overwrite the tag first.
    me.for_active_rows(
        [&](int row) { return Context(task, me.position(row)).is_active(split_of(unit, row)); },
        [&](int row) { attend_unit(me, task, row, unit); });
  }
}
