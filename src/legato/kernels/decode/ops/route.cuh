// ROUTE: every worker turns the router's logits into the same choice of experts, and tells its producer.
#pragma once
#include "common/activation.cuh"
#include "decode/runtime/op.cuh"

constexpr int ROUTER_PAIRS = (EXPERTS + SHARED_GATE + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS / 2;
constexpr int LANE_PAIRS = (ROUTER_PAIRS + LANES - 1) / LANES;

static_assert(TOP_K <= LANES);

// Fills a row's slots and weights. The choice is of distinct experts even if the logits are NaN.
DEVICE void route_row(Consumer& me, const Task& task, int row) {
  Routing& routing = me.shared.routing;
  // Every lane has finished reading the last layer's slots.
  ptx::sync_warp();
#pragma unroll
  for (int i = 0; i < Routing::PADDED_EXPERTS; i += LANES) {
    routing.slots[row][i + me.lane] = Routing::NOT_ROUTED;
  }
  if (EXPERT_BIASES && SPLITS_EXPERTS && me.lane < TOP_K) {
    // A slot that stays empty adds no bias.
    routing.weights[row][me.lane] = 0.0f;
    routing.in_slot(row, me.lane) = 0;
  }
  ulonglong2 words[LANE_PAIRS];
  const ulonglong2* source = me.mailbox<ulonglong2>(task.source) + row * ROUTER_PAIRS + me.lane;
  u32 wanted = low_bits((ROUTER_PAIRS - me.lane + LANES - 1) / LANES);
  me.receive(words, wanted, me.tag(task.source_tag), [&](int i) { return source + i * LANES; });
  me.tracer.got_inputs();

  auto expert_at = [&](int i) -> u32 { return i / 2 * 2 * LANES + 2 * me.lane + i % 2; };
  auto logit_at = [&](int i) { return i % 2 ? partials(words[i / 2]).y : partials(words[i / 2]).x; };
  u32 keys[2 * LANE_PAIRS];  // 0 once taken, and for padding
#pragma unroll
  for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
    keys[i] = expert_at(i) < EXPERTS ? max(ordered_bits(logit_at(i)), 1u) : 0;
  }

  // Lane r keeps the r-th best, and counts the top-k experts below it.
  u32 own_expert = EXPERTS;
  u32 own_key = 0;
#pragma unroll
  for (int round = 0; round < TOP_K; ++round) {
    u32 key = 0;
    u32 expert = EXPERTS;
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
      expert = keys[i] > key ? expert_at(i) : expert;
      key = max(key, keys[i]);
    }
    u32 best = ptx::warp_max(key);
    u32 selected = ptx::warp_min(key == best ? expert : EXPERTS);
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
      keys[i] = expert_at(i) == selected ? 0 : keys[i];
    }
    own_expert = me.lane == round ? selected : own_expert;
    own_key = me.lane == round ? best : own_key;
  }
  bool holds_choice = me.lane < TOP_K;
  u32 first_held = SPLITS_EXPERTS ? me.args.rank * HELD_EXPERTS : 0;
  u32 held_expert = own_expert - first_held;
  bool is_held = holds_choice && (!SPLITS_EXPERTS || held_expert < HELD_EXPERTS);
  int place = 0;  // among all the top k
#pragma unroll
  for (int other = 0; other < TOP_K; ++other) {
    place += u32(ptx::shuffle(own_expert, other)) < own_expert;
  }
  int slot = place - (SPLITS_EXPERTS ? __popc(ptx::ballot(holds_choice && own_expert < first_held)) : 0);
  if constexpr (WIDTH == 1) {
    // Memory is idle until the producer hears of this, so the weights wait.
    if (is_held) {
      routing.experts[slot] = held_expert;
    }
    int used = SPLITS_EXPERTS ? __popc(ptx::ballot(is_held)) : TOP_K;
    ptx::sync_warp();
    if (me.lane == 0) {
      if constexpr (SPLITS_EXPERTS) {
        routing.used = used;
      }
      ptx::arrive(me.shared.routed);
    }
  }

  float top = ordered_value(ptx::warp_max(own_key));
  float weight = holds_choice ? fast_exp(ordered_value(own_key) - top) : 0.0f;
  float total = weight;
  if constexpr (!RENORMALIZE) {
    total = 0.0f;
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
      total += expert_at(i) < EXPERTS ? fast_exp(logit_at(i) - top) : 0.0f;
    }
  }
  weight *= ptx::reciprocal(sum_lanes<LANES>(total));
  if (EXPERT_FACTORS && holds_choice) {
    u32 pair = ptx::read(reinterpret_cast<const u32*>(me.args.vectors + task.norm_weight) + own_expert / 2);
    weight *= own_expert % 2 ? ptx::high_bf16(pair) : ptx::low_bf16(pair);
  }
  if constexpr (SHARED_GATE) {
    constexpr int AT = EXPERTS / (2 * LANES) * 2 + EXPERTS % 2;
    if (expert_at(AT) == EXPERTS) {
      routing.weights[row][TOP_K + SHARED_GATE - 1] = sigmoid(logit_at(AT));
    }
  }
  // Other lanes cleared these slots.
  ptx::sync_warp();
  if (is_held) {
    routing.slots[row][held_expert] = slot;
    routing.weights[row][slot] = weight;
    if constexpr (EXPERT_BIASES) {
      routing.in_slot(row, slot) = held_expert;
    }
  }
  if (holds_choice && me.args.routes && task.first == 0 && !(RUNS_DRAFT && task.state >= LAYERS)) {
    int routed_row = (me.step * LAYERS + task.state) * row_count(me.args) + row;
    ptx::write(me.args.routes + routed_row * TOP_K + place, int(own_expert));
  }
}

DEVICE bool is_routed_to(const Consumer& me, int row, int expert) {
  return me.is_live(row) && me.shared.routing.slots[row][expert] != Routing::NOT_ROUTED;
}

// A wide GEMV gives each expert only its own rows.
DEVICE void group_rows(Consumer& me) {
#pragma unroll 1
  for (int expert = threadIdx.x; expert < Routing::PADDED_EXPERTS; expert += CONSUMERS) {
    RowSet rows = 0;
#pragma unroll 8
    for (int row = 0; row < WIDTH; ++row) {
      rows |= RowSet(is_routed_to(me, row, expert)) << row;
    }
    me.shared.routing.rows_of(expert) = rows;
  }
}

// Lists the experts that any row is routed to.
DEVICE void list_experts(Consumer& me) {
  Routing& routing = me.shared.routing;
  int used = 0;
#pragma unroll
  for (int first = 0; first < Routing::PADDED_EXPERTS; first += LANES) {
    bool routed = false;
    if constexpr (IS_WIDE) {
      routed = routing.rows_of(first + me.lane);
    } else {
#pragma unroll
      for (int row = 0; row < WIDTH; ++row) {
        routed |= is_routed_to(me, row, first + me.lane);
      }
    }
    u32 lanes = ptx::ballot(routed);
    if (routed) {
      routing.experts[used + __popc(lanes & low_bits(me.lane))] = first + me.lane;
    }
    used += __popc(lanes);
  }
  // Lane 0 speaks for the warp.
  ptx::sync_warp();
  if (me.lane == 0) {
    routing.used = used;
    ptx::arrive(me.shared.routed);
  }
}

DEVICE void route(Consumer& me, const Task& task) {
  if constexpr (SPLITS_EXPERTS) {
    // The producer and every warp are done with the last routing, even if it gave them no work.
    me.release(me.take_tile());
    me.sync();
  }
  me.for_own_rows([&](int row) { route_row(me, task, row); });
  if constexpr (WIDTH > 1) {
    // Every row is routed, and every warp is done with the last layer's list.
    me.sync();
    if constexpr (IS_WIDE) {
      group_rows(me);
      // Warp 0 reads every expert's.
      me.sync();
    }
    if (me.warp == 0) {
      list_experts(me);
    }
  }
  // Every warp reads the routing.
  me.sync();
}

struct Route : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { route(me, task); }

  // The experts' GEMVs wait for the phase that begins here.
  DEVICE static void produce(Producer& me, const Task&, int) {
    if constexpr (SPLITS_EXPERTS) {
      // The last routing may have given this worker no tile, so an empty one says that it is done with.
      me.fill_slot({});
    }
    me.routing_parity ^= 1;
  }
};
