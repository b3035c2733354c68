// GEMV: some rows of a matrix times each batch row's input, and the epilogues.
#pragma once
#include "common/activation.cuh"
#include "common/dispatch.cuh"
#include "decode/ops/all_reduce.cuh"
#include "decode/ops/gemv/copy.cuh"
#include "decode/ops/gemv/multiply.cuh"
#include "decode/ops/gemv/row_operands.cuh"
#include "decode/ops/gemv/wide.cuh"
#include "decode/sampling/logits.cuh"

static_assert(GROUP_ROWS <= 2 * LANES, "a lane finishes one pair of outputs");

using MainLoop = Either<IS_WIDE, WideLoop, NarrowLoop>;

// Where norms follow the branches, these keep their results. With several ranks the all-reduce does.
// A draft need not have its target's.
constexpr u32 KEPT_EPILOGUES = BRANCH_NORMS && RANKS == 1 ? SET_OF<Epilogue::RESIDUAL, Epilogue::EXPERT_RESIDUAL> : 0;

// Every epilogue but those and that of the logits, for outputs `output` and `output + 1` of a batch row.
DEVICE void finish_pair(Consumer& me, const Task& task, const GemvTiles& tiles, int row, u32 output, float2 y) {
  auto store = [&] {
    if (RUNS_DRAFT && (DRAFT_TOP_K || DRAFTS_IN_PLACE) && task.signal != NONE) {
      return me.send(task, row, output, y);
    }
    me.send_tagged(task, row, output, y);
    if (RANKS > 1 && GATHERED_OUTPUTS > 0 && int(output) < GATHERED_OUTPUTS) {
      post_to_every_rank(me.args, task.exchange + row * task.pitch + output, activation_words(y, me.tag(task.target_tag)));
    }
  };
  auto gate = [&] {
    bool has_own_activation = DRAFT_ACTIVATION != ACTIVATION && is_of_draft(task);
    me.send(task, row, output / 2, has_own_activation ? gated<DRAFT_ACTIVATION>(y.x, y.y) : gated(y.x, y.y));
  };
  auto store_float32 = [&] {
    ulonglong2 words = partial_words(y.x, y.y, me.tag(task.target_tag));
    ptx::post(me.mailbox<ulonglong2>(task.target) + (row * task.pitch + output) / 2, words);
  };
  auto send = [&] { me.send(task, row, output, y); };
  auto gate_expert = [&] {
    const Routing& routing = me.shared.routing;
    int slot = routing.slots[row][tiles.expert_of_block(output / BLOCK_ROWS)];
    if (slot != Routing::NOT_ROUTED) {
      me.send(task, row, slot * EXPERT_PITCH + output / 2 % EXPERT_WIDTH, gated(y.x, y.y) * routing.weights[row][slot]);
    }
  };
  auto residual = [&] {
    if (RUNS_DRAFT && DRAFT_CONVOLVES && is_of_draft(task)) {
      own_pair(me, task, row, output, task.state) = y;
    } else if (JOINS_SHARED_EXPERT && task.state) {
      keep_shared_expert(me, task, row, output, y);
    } else if constexpr (RANKS > 1) {
      post_terms(me, task, row, output, with_shared_expert(me, task, row, output, y));
    } else {
      add_to_residual(me, task, row, output, with_shared_expert(me, task, row, output, y));
    }
  };
  auto start = [&] { add_to_residual(me, task, row, output, y, true); };
  dispatch<GEMV_EPILOGUES & ~SET_OF<Epilogue::LOGITS> & ~(HAS_DRAFT ? 0 : KEPT_EPILOGUES)>(
      task.epilogue, on<Epilogue::STORE>(store), on<Epilogue::GATED>(gate), on<Epilogue::FLOAT32>(store_float32),
      on<Epilogue::EXPERT_GATED>(gate_expert), on<Epilogue::INPUT_GATED>(send), on<Epilogue::START>(start),
      on<Epilogue::RESIDUAL, Epilogue::EXPERT_RESIDUAL>(residual));
}

DEVICE void gemv(Consumer& me, const Task& task) {
  GemvTiles tiles(task, me.shared.routing);
  if (SPLITS_EXPERTS && tiles.is_empty()) {
    // Nobody would wait for this task, so it must not read its input.
    if (tiles.joins_experts) {
      me.for_own_rows([&](int row) { post_zero_terms(me, task, row); });
    } else if constexpr (IS_WIDE) {
      me.await_counter(task);  // or nothing would show that NORM's posts have landed
    }
    return;
  }
  MainLoop loop(me, task, tiles);
#pragma unroll 1
  for (int group = tiles.first; group < tiles.end; group += GROUP_BLOCKS) {
    int blocks = min(GROUP_BLOCKS, tiles.end - group);
    int output = group * BLOCK_ROWS + 2 * me.lane;
    bool finishes = 2 * me.lane < blocks * BLOCK_ROWS;
    u32 bias = 0;
    if (HAS_BIASES && task.bias != NONE && finishes && me.warp < WIDTH && !(EXPERT_BIASES && tiles.joins_experts)) {
      int place = EXPERT_BIASES ? tiles.matrix_row(output) : output;
      bias = ptx::read(reinterpret_cast<const u32*>(me.args.vectors + task.bias + place));
    }
    RowOperands operands;
    if (WIDTH == 1 && me.warp == 0) {
      operands.request(me, task, 0, output, finishes);
    }
    loop.multiply(me, task, tiles, group);
    // All sums of this side are written, and any other side has been added up.
    me.sync();
    const Task& renewed = me.renewed(task);
    me.for_own_rows([&, &task = renewed](int row) {
      if (!loop.has_sums(row)) {
        return;
      }
      if constexpr (WIDTH > 1) {
        operands.request(me, task, row, output, finishes);
      }
      float2 y = finishes ? loop.total(me, row, task.norm_weight != NONE, inverse_hidden(task), norm_eps(task)) : float2{};
      y = operands.apply(me, task, row, output, {y.x + ptx::low_bf16(bias), y.y + ptx::high_bf16(bias)});
      if (ROUTER_SCALE != 1.0f && task.epilogue == Epilogue::FLOAT32) {
        y = {y.x * ROUTER_SCALE, y.y * ROUTER_SCALE};
      }
      if (task.epilogue == Epilogue::LOGITS) {
        offer_logits(me, row, first_token(me.args) + output, y, finishes);
      } else if (KEPT_EPILOGUES & u32(task.epilogue) && (DRAFT_BRANCH_NORMS || !is_of_draft(task))) {
        keep_branch(me, task, row, output, y, finishes);
      } else if (finishes) {
        finish_pair(me, task, tiles, row, output, y);
      }
    });
    if constexpr (SIDES == 2) {
      me.side ^= 1;
    } else if (group + GROUP_BLOCKS < tiles.end) {
      // The sums have been added up. After the last group, the next task's first barrier says so.
      me.sync();
    }
  }
}

DEVICE bool is_routed(const Task& task) {
  return HAS_EXPERTS && SET_OF<Epilogue::EXPERT_GATED, Epilogue::EXPERT_RESIDUAL> & u32(task.epilogue);
}

struct Gemv : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { gemv(me, task); }

  DEVICE static void produce(Producer& me, const Task& task, int) {
    // The one point where the copying of weights depends on an activation. Memory is idle meanwhile, so it comes as late
    // as it can. The consumers cannot route again before they have used tiles that follow it, so no phase is missed.
    auto await_routing = [&] {
      if (is_routed(task)) {
        me.wait_for_consumers([&] { return ptx::try_wait(me.shared.routed, me.routing_parity ^ 1); });
      }
    };
    if constexpr (!ALWAYS_USES_TOP_K) {
      await_routing();
    }
    GemvTiles tiles(task, me.shared.routing);
    if constexpr (ALWAYS_USES_TOP_K) {
      await_routing();
    }
    with_codec(tiles.codec(), [&](auto codec) { copy_weights<decltype(codec)>(me, tiles); });
  }

  DEVICE static void look_ahead(Lookahead& me, const Task& task) {
    GemvTiles tiles(task, me.shared.routing);
    with_codec(tiles.codec(), [&](auto codec) { offer_weights<decltype(codec)>(me, tiles); });
  }
};
