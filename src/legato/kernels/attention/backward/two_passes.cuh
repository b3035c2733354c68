// Pass::KEYS and Pass::QUERIES, for heads of 256, where a warpgroup's registers hold only one gradient of 64 rows.
//
// Both work out P and dP, which makes seven GEMMs. But no sum crosses SMs, so there is no order to keep.
#pragma once
#include "attention/backward/excess.cuh"

// Both warpgroups have the same keys. The first works out P and dV, and the second dP, dS and dK.
struct KeysPass : Consumer {
  using Consumer::Consumer;

  DEVICE void run() {
    if (warpgroup() == 0) {
      take_tiles(problem.value_grads, 1, [&](Sums& sums) { add_to_values(sums); });
    } else {
      take_tiles(problem.key_grads, problem.scale, [&](Sums& sums) { add_to_keys(sums); });
    }
  }

  DEVICE void add_to_values(Sums& sums) {
    Scores weights;
    const Slot queries = await_slot();
    multiply(weights, SCORING, queries);
    const ByColumn lse(queries);
    collect<0>(weights);
    release_own();
    hide_unseen(weights);
    weigh(weights, problem.log2_scale, lse);
    Fragments rounded;
    fill(rounded, [&](int i) { return narrow(weights + 8 * i); });
    const Stage stage = stages.take();
#pragma unroll
    for (int i = 0; i < BLOCK_STEPS; ++i) {
      crossing(stage, i) = rounded[i];
    }
    announce(shared().crossed[stage.index]);
    release(queries);
    const Slot output_grads = await_slot();
    accumulate(sums, rounded, output_grads);
    collect<0>(sums);
    release(output_grads);
  }

  DEVICE void add_to_keys(Sums& sums) {
    Scores weights, grads;
    const Slot queries = await_slot(), output_grads = await_slot();
    multiply(grads, VALUING, output_grads);
    const Stage stage = stages.take();
    wait(shared().crossed[stage.index], stage.parity);
#pragma unroll
    for (int i = 0; i < SCORES; i += 8) {
      widen(weights + i, crossing(stage, i / 8));
    }
    const ByColumn deltas(output_grads);
    collect<0>(grads);
    release_own();
    Fragments rounded;
    fill(rounded, [&](int i) { return differentiate(i, weights, grads, deltas); });
    accumulate(sums, rounded, queries);
    release(output_grads);
    collect<0>(sums);
    release(queries);
  }

  // A stage is free once its step's queries have left the ring, which they do before those of two steps on arrive.
  DEVICE static Piece& crossing(Stage stage, int fragment) {
    static_assert(SLOTS <= 4);
    return shared().crossing[stage.index][fragment * ptx::WARPGROUP_THREADS + threadIdx.x % ptx::WARPGROUP_THREADS];
  }

  DEVICE static void widen(float* values, Piece pairs) {
    const u32 words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[2 * i] = ptx::low_bf16(words[i]), values[2 * i + 1] = ptx::high_bf16(words[i]);
    }
  }

  DEVICE void release_own() const {
    release_at_last(VALUING);
    release_at_last(SCORING);
  }

  DEVICE void take_tiles(Piece* grads, float factor, auto add_to) {
    while (take_tile()) {
      Sums sums = {};
      ptx::pin(sums);
      take_steps([&] { add_to(sums); });
      write(grads, sums, factor);
      leave_tile();
    }
  }
};

struct QueriesPass : Consumer {
  using Consumer::Consumer;

  DEVICE void run() {
    in_turns([&] {
      while (take_tile()) {
        const ByRow lse = statistic(&Statistics::lse), delta = statistic(&Statistics::delta);
        Sums sums = {};
        ptx::pin(sums);
        Excess<0> upper;
        Excess<1> lower;
        take_steps([&] { take_step(sums, lse, delta, upper, lower); });
        if (problem.sums_to_zero) {
          upper.remove_from(sums, problem, tile());
          lower.remove_from(sums, problem, tile());
        }
        write(problem.query_grads, sums, problem.scale);
        leave_tile();
      }
    });
  }

  // Of this lane's two rows. A block that is all padding is not in the workspace.
  DEVICE ByRow statistic(float (Statistics::*kind)[BLOCK_ROWS]) const {
    if (first_row() >= tile().rows) {
      return {};
    }
    const Statistics& block = problem.statistics[tile().place + problem.place_of(first_row() / BLOCK_ROWS, 0)];
    const float* upper = block.*kind + (first_row() % BLOCK_ROWS + lane() / ROW_LANES);
    return {upper[0], upper[8]};
  }

  DEVICE void take_step(Sums& sums, ByRow lse, ByRow delta, Excess<0>& upper, Excess<1>& lower) {
    Scores weights, grads;
    const Slot values = await_slot();
    await_turn();
    multiply(grads, VALUING, values);
    const Slot keys = await_slot();
    multiply(weights, SCORING, keys);
    pass_turn();
    collect<1>(grads);
    release(values);
    release_at_last(VALUING);
    collect<0>(weights);
    release_at_last(SCORING);
    hide_unseen(weights);
    weigh(weights, problem.log2_scale, lse);
    Fragments rounded;
    fill(rounded, [&](int i) { return differentiate(i, weights, grads, delta); });
    upper.add(weights, rounded, step.row);
    lower.add(weights, rounded, step.row);
    accumulate(sums, rounded, keys);
    collect<0>(sums);
    release(keys);
  }
};
