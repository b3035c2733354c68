// DELTA: Gated DeltaNet, for one head of one sequence at a time.
//
// All that depends on no activation comes first, while the input is on its way: the head's matrix streams through
// the ring into registers, catches up with the log, and is written back. The step's own rows only add to the log,
// so a draft that is rejected leaves nothing to undo. The log and a later row update the matrix with the same
// instructions, so a row has the same bits with drafts and without.
#pragma once
#include "decode/ops/delta/inputs.cuh"
#include "decode/runtime/op.cuh"

constexpr int KEY_LANES = 8;
constexpr int KEY_RUNS = DELTA_DIM / (4 * KEY_LANES);

static_assert(TILE_VALUES == CONSUMERS / KEY_LANES && DELTA_DIM == 4 * LANES);

DEVICE float add_products(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Two butterflies over the warp, whose shuffles overlap.
DEVICE float2 sum_pairs(float2 v) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) {
    v = {v.x + ptx::shuffle_xor(v.x, mask), v.y + ptx::shuffle_xor(v.y, mask)};
  }
  return v;
}

DEVICE float4 lane_part(const Consumer& me, const float* vector) { return reinterpret_cast<const float4*>(vector)[me.lane]; }

// A thread's part of a query, a key or a row of the matrix: of each 8 runs of 4 dimensions, one.
struct KeyPart {
  float4 runs[KEY_RUNS];

  DEVICE static int index(const Consumer& me, int run) { return run * KEY_LANES + me.lane % KEY_LANES; }

  DEVICE void load(const Consumer& me, const void* vector) {
#pragma unroll
    for (int run = 0; run < KEY_RUNS; ++run) {
      runs[run] = static_cast<const float4*>(vector)[index(me, run)];
    }
  }

  DEVICE float dot(const KeyPart& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int run = 0; run < KEY_RUNS; ++run) {
      sum = add_products(sum, runs[run], other.runs[run]);
    }
    return sum;
  }

  DEVICE void advance(float decay, const KeyPart& key, float update) {
#pragma unroll
    for (int run = 0; run < KEY_RUNS; ++run) {
      float4 old = scaled(runs[run], decay);
      float4 k = key.runs[run];
      runs[run] = {fmaf(k.x, update, old.x), fmaf(k.y, update, old.y), fmaf(k.z, update, old.z), fmaf(k.w, update, old.w)};
    }
  }
};

// A thread's part of the matrix. Each 8 lanes hold one row of each tile, so no sum leaves its warp.
struct StatePart {
  KeyPart rows[STATE_TILES];

  DEVICE static int value(const Consumer& me, int tile) { return tile * TILE_VALUES + thread_of(me) / KEY_LANES; }

  DEVICE void take(Consumer& me) {
#pragma unroll
    for (KeyPart& row : rows) {
      Tile tile = me.take_tile();
      row.load(me, tile.bytes + value(me, 0) * sizeof(RecurrentHead::matrix[0]));
      u32 loaded = 0;
#pragma unroll
      for (float4 run : row.runs) {
        loaded |= __float_as_uint(run.x);
      }
      me.release(tile, loaded);
    }
  }

  DEVICE void fill(float x) {
#pragma unroll
    for (KeyPart& row : rows) {
#pragma unroll
      for (float4& run : row.runs) {
        run = {x, x, x, x};
      }
    }
  }

  DEVICE void store(const Consumer& me, RecurrentHead& state) const {
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; ++tile) {
#pragma unroll
      for (int run = 0; run < KEY_RUNS; ++run) {
        float4* row = reinterpret_cast<float4*>(state.matrix[value(me, tile)]);
        ptx::write_once(row + KeyPart::index(me, run), rows[tile].runs[run]);
      }
    }
  }

  // The product with `vector` of this lane's row of tile lane % 4. At each exchange a lane keeps half of its sums.
  DEVICE float times(const Consumer& me, const KeyPart& vector) const {
    auto join = [&](float even, float odd, int mask) {
      return (me.lane & mask ? odd : even) + ptx::shuffle_xor(me.lane & mask ? even : odd, mask);
    };
    float sum = join(join(rows[0].dot(vector), rows[1].dot(vector), 1), join(rows[2].dot(vector), rows[3].dot(vector), 1), 2);
    return sum + ptx::shuffle_xor(sum, 4);
  }

  template <class UpdateOf>
  DEVICE void advance(float decay, const KeyPart& key, UpdateOf update_of) {
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; ++tile) {
      rows[tile].advance(decay, key, update_of(tile));
    }
  }
};

// Brings the matrix up to `position`, and stores it unless the host may yet return to an earlier one.
DEVICE void catch_up(Consumer& me, const DeltaItem& item, int position, StatePart& matrix) {
  DeltaWork& work = me.work<DeltaWork>();
  int anchor = me.args.rows[item.row].anchor;
  int stored = 0;
  if (!SPECULATIVE && me.step > 0 && anchor == NONE) {
    stored = position - 1;  // which spares a trip to memory
  } else if (position > 0) {
    stored = ptx::read_back(&item.state.position);
  }
  bool is_logged = u32(position - stored) <= LOG_POSITIONS;
  int entries = is_logged ? position - stored : 0;
#pragma unroll 1
  for (int i = me.warp; i < entries; i += CONSUMER_WARPS) {
    u32 entry = u32(stored + i) % LOG_POSITIONS;
    uint2 key = ptx::read_back(reinterpret_cast<const uint2*>(item.state.keys[entry]) + me.lane);
    float4 update = ptx::read_back(reinterpret_cast<const float4*>(item.state.updates[entry]) + me.lane);
    float decay = ptx::read_back(&item.state.decays[entry]);
    reinterpret_cast<float4*>(work.keys[i])[me.lane] = unpack_bf16(key);
    reinterpret_cast<float4*>(work.values[i])[me.lane] = update;
    if (me.lane == 0) {
      work.decays[i] = decay;
    }
  }
  matrix.take(me);
  if (position == 0 || !is_logged) {
    // A position that the log cannot reach ends as a fault, and never as a wrong token.
    matrix.fill(is_logged ? 0.0f : not_a_number());
  }
  // The entries are staged, and every thread has read the stored position.
  me.sync();
#pragma unroll 1
  for (int i = 0; i < entries; ++i) {
    KeyPart key;
    key.load(me, work.keys[i]);
    matrix.advance(work.decays[i], key, [&](int tile) { return work.values[i][StatePart::value(me, tile)]; });
  }
  if (anchor == NONE || anchor == position) {
    matrix.store(me, item.state);
    if (threadIdx.x == 0) {
      ptx::write(&item.state.position, position);
    }
  }
}

// The delta rule for one row. Neither the query nor the key is normed: the key's factor goes into the update.
DEVICE void apply_rule(Consumer& me, const DeltaItem& item, StatePart& matrix, int row, u32 position, bool is_last) {
  DeltaWork& work = me.work<DeltaWork>();
  int value = StatePart::value(me, me.lane % STATE_TILES);
  float target = work.values[row][value];
  float decay = work.decays[row];
  float4 key_part = lane_part(me, work.keys[row]);
  KeyPart key;
  KeyPart query;
  key.load(me, work.keys[row]);
  query.load(me, work.queries[row]);
  float2 sums = sum_pairs({add_squares(0.0f, key_part), add_products(0.0f, key_part, lane_part(me, work.queries[row]))});
  float key_scale = ptx::rsqrt(sums.x + L2_EPS);
  float update = work.betas[row] * key_scale * (target - decay * key_scale * matrix.times(me, key));
  float output = fmaf(sums.y, update, decay * matrix.times(me, query));
  // Two lanes have read each value.
  ptx::sync_warp();
  if (me.lane % KEY_LANES < STATE_TILES) {
    work.values[row][value] = output;
    ptx::write(&item.state.updates[position % LOG_POSITIONS][value], update);
  }
  if (!is_last) {
    matrix.advance(decay, key, [&](int tile) {
      return __int_as_float(ptx::shuffle(__float_as_int(update), me.lane / KEY_LANES * KEY_LANES + tile));
    });
  }
}

// A warp norms and gates one row's output.
DEVICE void send_output(Consumer& me, const Task& task, const DeltaItem& item, int row) {
  const DeltaWork& work = me.work<DeltaWork>();
  float4 output = lane_part(me, work.values[row]);
  float4 gate = lane_part(me, work.gates[row]);
  float2 squares = sum_pairs({add_squares(0.0f, lane_part(me, work.queries[row])), add_squares(0.0f, output)});
  float query_scale = ptx::rsqrt(squares.x + L2_EPS) * QUERY_SCALE;
  float4 y = scaled(output, query_scale * ptx::rsqrt(fmaf(squares.y * query_scale, query_scale / DELTA_DIM, NORM_EPS)));
  me.send(task, item.row + row, item.head * DELTA_DIM + 4 * me.lane, float4{y.x * gate.x, y.y * gate.y, y.z * gate.z, y.w * gate.w});
}

DEVICE void delta_item(Consumer& me, const Task& task, const DeltaItem& item) {
  int position = me.position(item.row);
  int rows = SPECULATIVE ? __popc(u32(me.live >> item.row) & low_bits(me.args.depth)) : 1;
  DeltaInputs inputs(me, task, item, position);
  StatePart matrix;
  catch_up(me, item, position, matrix);
  // The log's entries have been read, and their memory is free.
  me.sync();
  me.tracer.await_inputs();
  inputs.stage(me, task, position, rows);
  // Every warp reads every staged channel.
  me.sync();
  me.tracer.got_inputs();
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    apply_rule(me, item, matrix, row, position + row, row + 1 == rows);
  }
  // All warps' outputs are written.
  me.sync();
#pragma unroll 1
  for (int row = me.warp; row < rows; row += CONSUMER_WARPS) {
    send_output(me, task, item, row);
  }
  // They are read before anyone reuses their memory.
  me.sync();
}

struct Delta : Op {
  DEVICE static void consume(Consumer& me, const Task& task) {
    // The last GEMV's sums have been read, and their memory is free.
    me.sync();
    for_each_item(me.args, task, [&](const DeltaItem& item) { delta_item(me, task, item); });
  }

  DEVICE static void produce(Producer& me, const Task& task, int step) {
    for_each_item(me.args, task, [&](const DeltaItem& item) {
      me.await_seal(step);
#pragma unroll 1
      for (int tile = 0; tile < STATE_TILES; ++tile) {
        me.fill_slot({reinterpret_cast<const u8*>(item.state.matrix[tile * TILE_VALUES]), STATE_TILE_BYTES});
      }
    });
  }
};
