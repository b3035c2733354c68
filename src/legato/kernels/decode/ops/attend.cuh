// ATTEND: one KV head's queries against one split of the positions (split-K).
//
// A query tile's queries are the rows of the mma's A operand, so they share each read of K and V.
// Strip s of the sequence goes to warp s % CONSUMER_WARPS, which keeps a running softmax over its own.
#pragma once
#include "decode/ops/attention/copy.cuh"
#include "decode/ops/attention/heads.cuh"
#include "decode/runtime/op.cuh"
#include "ptx/copy.cuh"

constexpr int PARTIAL_PAIRS = HEAD_DIM / 2 + 1;  // one split's outputs for a head, then its maximum and total

constexpr int QUERY_OCTETS = (NEW_KEYS + 7) / 8;

static_assert(QUERY_GROUP <= 8 && QUERY_OCTETS <= 2 && QUERY_TILE_ROWS <= CONSUMER_WARPS);

DEVICE ulonglong2* partial_address(const Consumer& me, int mailbox, int row, int head, int split) {
  return me.mailbox<ulonglong2>(mailbox) + ((row * HEADS + head) * SPLITS + split) * PARTIAL_PAIRS;
}

// A warp puts one row's key and value in the cache. This step reads them from AttentionWork::heads.
DEVICE void append(Consumer& me, u8* cached_strip, u32 position, int index) {
  if (me.lane < 2 * PIECES) {
    int is_value = me.lane / PIECES;
    int piece = me.lane % PIECES;
    int row = is_value * STRIP_POSITIONS + position % STRIP_POSITIONS;
    uint4* cached = reinterpret_cast<uint4*>(cached_strip + row * HEAD_BYTES) + (piece ^ swizzle(row));
    const bf16* staged = me.work<AttentionWork>().heads[NEW_KEYS + is_value * NEW_ROWS + index];
    ptx::write(cached, reinterpret_cast<const uint4*>(staged)[piece]);
  }
}

// Where a lane points the matrix loads for one position's key or value.
struct HeadRow {
  const uint4* pieces;
  int swizzle;

  // Cache rows outside the context may hold NaN, which a weight of zero would not hide. So they are
  // never loaded: a query stands in for them.
  DEVICE HeadRow(const Consumer& me, const u8* strip, u32 start, Context context, u32 fresh, int row) {
    u32 position = start + row % STRIP_POSITIONS;
    bool cached = position >= context.oldest && position < fresh;
    bool is_new = position - fresh <= context.newest - fresh;
    const bf16* staged = me.work<AttentionWork>().heads[is_new ? NEW_KEYS + row / STRIP_POSITIONS * NEW_ROWS + position - fresh : 0];
    pieces = cached ? reinterpret_cast<const uint4*>(strip + row * HEAD_BYTES) : reinterpret_cast<const uint4*>(staged);
    swizzle = cached ? ::swizzle(row) : 0;
  }

  DEVICE const uint4* piece(int index) const { return pieces + (index ^ swizzle); }
};

// One warp's softmax for 8 queries, over the strips that it has seen. Lanes 4g to 4g + 3 hold query g.
struct Octet {
  uint4 queries[PIECES / 4];
  Context context;                      // of this lane's query
  float maximum = negative_infinity();  // scores are in log2 units
  float total = 0.0f;                   // this lane's part

  DEVICE void load(const Consumer& me, const Task& task, const QueryTile& query_tile, int first) {
    const uint4* query = reinterpret_cast<const uint4*>(me.work<AttentionWork>().heads[min(first + me.lane % 8, NEW_KEYS - 1)]);
#pragma unroll
    for (int i = 0; i < PIECES / 4; ++i) {
      queries[i] = ptx::load_matrices(query + 4 * i + me.lane / 8);
    }
    context = query_tile.context(task, min((first + me.lane / 4) / QUERY_GROUP, query_tile.rows - 1));
  }

  // Turns a strip's dot products into weights, and returns the decay of all earlier ones.
  DEVICE float weigh(const Consumer& me, u32 start, const float (&dots)[4], uint2& pairs) {
    float score[4];
    float top = maximum;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bool seen = context.holds(start + i / 2 * 8 + me.lane % 4 * 2 + i % 2);
      score[i] = seen ? dots[i] * SCORE_SCALE : negative_infinity();
      top = fmaxf(top, score[i]);
    }
    top = max_lanes<4>(top);
    // A strip that only other rows of the query tile see must change nothing.
    float base = SPECULATIVE && top == negative_infinity() ? 0.0f : top;
    float decay = ptx::exp2(maximum - base);
    maximum = top;
    total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      score[i] = ptx::exp2(score[i] - base);
      total += score[i];
    }
    pairs = {ptx::pack_bf16(score[0], score[1]), ptx::pack_bf16(score[2], score[3])};
    return decay;
  }
};

// The same for a whole query tile. Its first octet has the upper rows of the outputs, and any second the lower.
struct RunningSoftmax {
  Octet octets[QUERY_OCTETS];
  float outputs[PIECES][4] = {};

  DEVICE RunningSoftmax(const Consumer& me, const Task& task, const QueryTile& query_tile) {
#pragma unroll
    for (int o = 0; o < QUERY_OCTETS; ++o) {
      octets[o].load(me, task, query_tile, 8 * o);
    }
  }

  DEVICE void add_strip(const Consumer& me, const u8* strip, u32 start, Context context, u32 fresh) {
    float even[2][4] = {};  // for each half of the strip, the dot products of the even pieces
    float odd[2][4] = {};
    int piece = me.lane / 16 + me.lane / 8 % 2 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HeadRow key(me, strip, start, context, fresh, 8 * half + me.lane % 8);
#pragma unroll
      for (int i = 0; i < PIECES / 4; ++i) {
        uint4 keys = ptx::load_matrices(key.piece(4 * i + piece));
        uint4 upper = octets[0].queries[i];
        uint4 lower = octets[QUERY_OCTETS - 1].queries[i];
        // A lone octet is one A for both mmas, as in `multiply`: its even pieces above, and its odd ones below.
        ptx::mma(even[half], QUERY_OCTETS == 1 ? upper : uint4{upper.x, lower.x, upper.z, lower.z}, keys.x, keys.y);
        ptx::mma(odd[half], QUERY_OCTETS == 1 ? upper : uint4{upper.y, lower.y, upper.w, lower.w}, keys.z, keys.w);
      }
    }

    uint2 pairs[2] = {};
    float decays[QUERY_OCTETS];
#pragma unroll
    for (int o = 0; o < QUERY_OCTETS; ++o) {
      float dots[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        dots[i] = even[i / 2][2 * o + i % 2] + odd[i / 2][(QUERY_OCTETS == 1 ? 2 : 2 * o) + i % 2];
      }
      decays[o] = octets[o].weigh(me, start, dots, pairs[o]);
    }
    uint4 weights = {pairs[0].x, pairs[1].x, pairs[0].y, pairs[1].y};
    HeadRow value(me, strip, start, context, fresh, STRIP_POSITIONS + me.lane % 16);
#pragma unroll
    for (int i = 0; i < PIECES; i += 2) {
      uint4 values = ptx::load_matrices_transposed(value.piece(i + me.lane / 16));
#pragma unroll
      for (int j = 0; j < 2 * QUERY_OCTETS; ++j) {
        outputs[i][j] *= decays[j / 2];
        outputs[i + 1][j] *= decays[j / 2];
      }
      ptx::mma(outputs[i], weights, values.x, values.y);
      ptx::mma(outputs[i + 1], weights, values.z, values.w);
    }
  }

  // Puts the queries of the query tile's i-th row in shared memory.
  DEVICE void store(Consumer& me, int i) const {
#pragma unroll
    for (int o = 0; o < QUERY_OCTETS; ++o) {
      float whole_total = sum_lanes<4>(octets[o].total);
      u32 query = 8 * o + me.lane / 4 - i * QUERY_GROUP;
      if (query < QUERY_GROUP) {
        float* out = me.work<AttentionWork>().outputs[me.warp][query] + me.lane % 4 * 2;
#pragma unroll
        for (int j = 0; j < PIECES; ++j) {
          *reinterpret_cast<float2*>(out + 8 * j) = {outputs[j][2 * o], outputs[j][2 * o + 1]};
        }
        if (me.lane % 4 == 0) {
          me.shared.softmax[me.warp][query] = {octets[o].maximum, whole_total};
        }
      }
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
    float4 part = reinterpret_cast<const float4*>(me.work<AttentionWork>().outputs[warp][query])[dim / 4];
    float weight = ptx::exp2(softmax.x - maximum);
    total = fmaf(weight, softmax.y, total);
    y = {fmaf(weight, part.x, y.x), fmaf(weight, part.y, y.y),
         fmaf(weight, part.z, y.z), fmaf(weight, part.w, y.w)};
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

DEVICE void attend_unit(Consumer& me, const Task& task, const QueryTile& query_tile, u32 unit) {
  Context context = query_tile.context(task);
  int kv_head = unit % KV_HEADS;
  int split = split_of(unit, query_tile.row);
  // The last warps append, since the first ones post.
  int appends = CONSUMER_WARPS - 1 - me.warp;
  u32 appended = query_tile.position + min(appends, query_tile.rows - 1);
  u8* cached_strip = strip_address(me.args, query_tile.row, task.state, kv_head, appended);
  stage_heads(me, task, query_tile, kv_head, split);
  // Every warp reads every staged query.
  me.sync();
  me.tracer.got_inputs();
  bool is_appending = appends < query_tile.rows && is_in_split(appended, split);
  if (SPECULATIVE && is_appending) {
    // No copy of this step reads that far, so it need not wait for them.
    append(me, cached_strip, appended, appended - query_tile.fresh);
  }

  RunningSoftmax softmax(me, task, query_tile);
  context.for_each_tile(split, [&](u32 tile_start) {
    Tile tile = me.take_tile();
    u32 index = (me.warp - tile_start / STRIP_POSITIONS) % CONSUMER_WARPS;
    u32 start = tile_start + index * STRIP_POSITIONS;
    if (index < TILE_STRIPS && start <= context.newest && start + STRIP_POSITIONS > context.oldest) {
      softmax.add_strip(me, tile.bytes + index * STRIP_BYTES, start, context, query_tile.fresh);
    }
    me.release(tile);
  });

#pragma unroll 1
  for (int i = 0; i < query_tile.rows; ++i) {
    Context own = query_tile.context(task, i);
    if (SPECULATIVE && !own.is_active(split)) {
      continue;
    }
    softmax.store(me, i);
    // All warps' partial outputs are written.
    me.sync();
    post_attention(me, task, query_tile.row + i, kv_head, split, own.is_split());
    if (is_appending && appends == i) {
      if constexpr (SPECULATIVE) {
        // Other workers will copy this KV, so its fence must come before this task's signal.
        ptx::fence_global_for_copies();
      } else {
        append(me, cached_strip, appended, 0);
      }
    }
    // The partial outputs and the staged heads are read before anyone reuses their memory.
    me.sync();
  }
}

DEVICE void attend(Consumer& me, const Task& task) {
  // The last GEMV's sums have been read, and their memory is free.
  me.sync();
  auto query_tile_at = [&](int row) { return QueryTile(me.args, me.shared, me.step, row); };
#pragma unroll 1
  for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
    // An idle unit must not poll: nobody waits for it, so the next layer could overwrite the tag first.
    me.for_active_rows([&](int row) { return query_tile_at(row).needs(task, unit); },
                       [&](int row) { attend_unit(me, task, query_tile_at(row), unit); });
  }
}

struct Attend : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { attend(me, task); }

  DEVICE static void produce(Producer& me, const Task& task, int step) { copy_kv(me, task, step); }
};
