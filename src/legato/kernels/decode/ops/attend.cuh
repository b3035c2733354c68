// ATTEND: one KV head's queries against one split of the positions (split-K).
//
// Strip s of the sequence goes to team s % TEAMS, which keeps a running softmax over its own. Up to heads
// of 128, a team is one warp.
#pragma once
#include "decode/ops/attention/copy.cuh"
#include "decode/ops/attention/gates.cuh"
#include "decode/ops/attention/heads.cuh"
#include "decode/ops/attention/softmax.cuh"
#include "decode/runtime/op.cuh"
#include "ptx/copy.cuh"

template <class H>
constexpr int PARTIAL_PAIRS = H::HEAD_DIM / 2 + 1;  // one split's outputs for a head, then its maximum and total

template <class H>
DEVICE ulonglong2* partial_address(const Consumer& me, int mailbox, int row, int head, int split) {
  return me.mailbox<ulonglong2>(mailbox) + ((row * H::HEADS + head) * H::SPLITS + split) * PARTIAL_PAIRS<H>;
}

// A warp puts one row's key and value in the cache. This step reads them from AttentionWork::heads.
template <class H>
DEVICE void append(Consumer& me, u8* cached_strip, u32 position, int index) {
  using Work = AttentionWork<H>;
  constexpr int PIECES = H::Kv::CACHED_PIECES;
#pragma unroll
  for (int first = 0; first < 2 * PIECES; first += LANES) {
    if (first + me.lane < 2 * PIECES) {
      int is_value = (first + me.lane) / PIECES;
      int piece = (first + me.lane) % PIECES;
      int row = is_value * STRIP_POSITIONS + position % STRIP_POSITIONS;
      uint4* cached = reinterpret_cast<uint4*>(cached_strip + row * H::HEAD_BYTES) + (piece ^ H::Kv::swizzle(row));
      const bf16* staged = me.work<Work>().heads[Work::KEYS + is_value * NEW_ROWS + index];
      ptx::write(cached, reinterpret_cast<const uint4*>(staged)[piece]);
    }
  }
}

// Joins the teams' softmaxes for 4 dimensions of the `query`-th that they stored. It gives their maximum and total too.
template <class H>
DEVICE float4 join_teams(const Consumer& me, int query, int dim, float& maximum, float& total) {
  int slice = H::TEAM_WARPS == 1 ? 0 : dim / H::SLICE_DIM;
  maximum = negative_infinity();
#pragma unroll
  for (int team = 0; team < H::TEAMS; ++team) {
    maximum = fmaxf(maximum, me.shared.softmax[team * H::TEAM_WARPS][query].x);
  }
  total = 0.0f;
  float4 y = {};
#pragma unroll
  for (int team = 0; team < H::TEAMS; ++team) {
    float2 softmax = me.shared.softmax[team * H::TEAM_WARPS][query];
    const float* outputs = me.work<AttentionWork<H>>().outputs[team * H::TEAM_WARPS + slice][query];
    float4 part = reinterpret_cast<const float4*>(outputs)[dim % H::SLICE_DIM / 4];
    float weight = ptx::exp2(softmax.x - maximum);
    total = fmaf(weight, softmax.y, total);
    y = {fmaf(weight, part.x, y.x), fmaf(weight, part.y, y.y),
         fmaf(weight, part.z, y.z), fmaf(weight, part.w, y.w)};
  }
  return y;
}

// Posts the stored queries, which are those of the i-th row from `first` on: finished, or for MERGE to finish.
template <class H>
DEVICE void post_attention(Consumer& me, const Task& task, const QueryTile<H>& query_tile, KvScales scales, int i, int first,
                           int kv_head, int split) {
  constexpr int HEAD_THREADS = H::HEAD_DIM / 4;
  int row = query_tile.row + i;
  int dim = threadIdx.x % HEAD_THREADS * 4;
#pragma unroll
  for (int done = 0; done < H::JOINED_QUERIES; done += CONSUMERS / HEAD_THREADS) {
    int query = done + threadIdx.x / HEAD_THREADS;
    if (query >= min(H::JOINED_QUERIES, H::QUERY_GROUP - first)) {
      return;
    }
    float maximum, total;
    float4 y = join_teams<H>(me, query, dim, maximum, total);
    if constexpr (H::FP8_KV) {
      y = scaled(y, scales.value());
    }
    if constexpr (H::GATED) {
      y = Gates<H>::apply(me, i * H::QUERY_GROUP + first + query, y);
    }
    int head = kv_head * H::QUERY_GROUP + first + query;
    if (!query_tile.context(task, i).is_split()) {
      me.send(task, row, head * H::HEAD_DIM + dim, scaled(y, ptx::reciprocal(total)));
      continue;
    }
    u32 tag = me.tag(task.source_tag);  // MERGE awaits the tag that this task's own input had
    ulonglong2* partial = partial_address<H>(me, task.partials, row, head, split);
    ptx::post(partial + dim / 2, partial_words(y.x, y.y, tag));
    ptx::post(partial + dim / 2 + 1, partial_words(y.z, y.w, tag));
    if (dim == 0) {
      ptx::post(partial + H::HEAD_DIM / 2, partial_words(maximum, total, tag));
    }
  }
}

template <class H>
DEVICE void read_strips(Consumer& me, RunningSoftmax<H>& softmax, Context<H> context, u32 fresh, int split) {
  context.for_each_tile(split, [&](u32 tile_start) {
    Tile tile = me.take_tile();
    Tile second = H::HALVES_STRIPS ? me.take_tile() : Tile{};
    u32 index = (me.warp / H::TEAM_WARPS - tile_start / STRIP_POSITIONS) % H::TEAMS;
    u32 start = tile_start + index * STRIP_POSITIONS;
    if (index < H::TILE_STRIPS && start <= context.newest && start + STRIP_POSITIONS > context.oldest) {
      const u8* keys = tile.bytes + index * H::STRIP_BYTES;
      softmax.add_strip(me, {keys, H::HALVES_STRIPS ? second.bytes : keys + H::STRIP_BYTES / 2, start, context, fresh});
    }
    me.release(tile);
    if constexpr (H::HALVES_STRIPS) {
      me.release(second);
    }
  });
}

template <class H>
DEVICE void attend_unit(Consumer& me, const Task& task, const QueryTile<H>& query_tile, u32 unit) {
  Context<H> context = query_tile.context(task);
  int kv_head = unit % H::KV_HEADS;
  int split = split_of<H>(unit, query_tile.row);
  // The last warps append, since the first ones post.
  int appends = CONSUMER_WARPS - 1 - me.warp;
  u32 appended = query_tile.position + min(appends, query_tile.rows - 1);
  u8* cached_strip = strip_address<H>(me.args, task, query_tile.row, kv_head, appended);
  Sinks<H> sinks(me, task, kv_head);
  KvScales scales = H::FP8_KV ? ptx::read(reinterpret_cast<const KvScales*>(me.args.vectors + task.columns) + kv_head) : KvScales{};
  stage_heads(me, task, query_tile, scales, kv_head, split);
  // Every warp reads every staged query.
  me.sync();
  me.tracer.got_inputs();
  bool is_appending = appends < query_tile.rows && is_in_split<H>(appended, split) && !H::borrows_kv(task) && !sees_ahead(task) && !H::AHEAD;
  if (SPECULATIVE && is_appending) {
    // No copy of this step reads that far, so it need not wait for them.
    append<H>(me, cached_strip, appended, appended - query_tile.fresh);
  }

  Gates<H> gates{task, query_tile, kv_head};
  if constexpr (H::GATED) {
    gates.request(me, split);
  }
  RunningSoftmax<H> softmax(me, task, query_tile, sinks, split);
  read_strips(me, softmax, context, query_tile.fresh, split);
  if constexpr (H::GATED) {
    gates.stage(me);
  }
  if constexpr (H::TEAM_WARPS > 1) {
    // Every team is done with its dot products, whose memory the outputs take.
    me.sync();
  }

#pragma unroll 1
  for (int i = 0; i < query_tile.rows; ++i) {
    if (SPECULATIVE && !query_tile.context(task, i).is_active(split)) {
      continue;
    }
#pragma unroll
    for (int first = 0; first < H::QUERY_GROUP; first += H::JOINED_QUERIES) {
      softmax.store(me, i * H::QUERY_GROUP + first);
      // All warps' partial outputs are written.
      me.sync();
      post_attention(me, task, query_tile, scales, i, first, kv_head, split);
      if (first == 0 && is_appending && appends == i) {
        if constexpr (SPECULATIVE) {
          // Other workers will copy this KV, so its fence must come before this task's signal.
          ptx::fence_global_for_copies();
        } else {
          append<H>(me, cached_strip, appended, 0);
        }
      }
      // The partial outputs and the staged heads are read before anyone reuses their memory.
      me.sync();
    }
  }
}

template <class H>
DEVICE void attend(Consumer& me, const Task& task) {
  // The last GEMV's sums have been read, and their memory is free.
  me.sync();
  auto query_tile_at = [&](int row) { return QueryTile<H>(me.args, me.shared, me.step, row); };
#pragma unroll 1
  for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
    // An idle unit must not poll: nobody waits for it, so the next layer could overwrite the tag first.
    me.for_active_rows([&](int row) { return query_tile_at(row).needs(task, unit); },
                       [&](int row) { attend_unit(me, task, query_tile_at(row), unit); });
  }
}

struct Attend : Op {
  DEVICE static void consume(Consumer& me, const Task& task) {
    with_heads(task, [&](auto heads) { attend<decltype(heads)>(me, task); });
  }

  DEVICE static void produce(Producer& me, const Task& task, int step) {
    me.hold_lookahead();  // KV keeps memory busy, and is needed sooner
    with_heads(task, [&](auto heads) { copy_kv<decltype(heads)>(me, task, step); });
    me.report_progress();
  }
};
