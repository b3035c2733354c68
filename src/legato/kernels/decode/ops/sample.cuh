// SAMPLE: the workers agree on each row's token, and on whether the launch goes on.
#pragma once
#include "decode/runtime/op.cuh"
#include "decode/sampling/filter.cuh"
#include "decode/sampling/logprobs.cuh"
#include "decode/sampling/masks.cuh"
#include "decode/sampling/speculate.cuh"
#include "ptx/copy.cuh"

DEVICE void start_rows(Consumer& me) {
  if (threadIdx.x < row_count(me.args)) {
    me.shared.rows[threadIdx.x] = {.token = ptx::read(me.args.inputs + threadIdx.x)};
  }
  if constexpr (SPECULATIVE) {
    start_drafts(me);
  }
  // Other threads read that state.
  me.sync();
  if constexpr (SPECULATIVE) {
    draft(me, 0);
  }
}

DEVICE bool is_stop_token(const Consumer& me, const RowArguments& sampling, int token) {
  bool found = false;
#pragma unroll 1
  for (int i = me.lane; i < sampling.stop_token_count; i += LANES) {
    found |= ptx::read(me.args.inputs + sampling.stop_tokens + i) == token;
  }
  return found;
}

// Sets the next input of a row that is a sequence. Returns whether this lane sees that the sequence has ended.
DEVICE bool feed_back(Consumer& me, const Task& task, int row, int& token, int fault) {
  const Arguments& args = me.args;
  bool forced = me.step + 1 < args.forced;
  if (forced) {
    token = ptx::read(args.inputs + (me.step + 1) * row_count(args) + row);
  }
  if (args.rows[row].adjusted && me.lane == 0) {
    count_occurrence(me, task, row, token);
  }
  return !forced && (fault || is_stop_token(me, args.rows[row], token));
}

// Samples a row's token, and tells the host or `accept`. Returns whether this lane sees a reason to leave.
DEVICE bool sample_row(Consumer& me, const Task& task, int row, bool gave_up) {
  const Arguments& args = me.args;
  const RowArguments& sampling = args.rows[row];
  RowState& state = me.shared.rows[row];
  GridReduce grid{me, task, row, state.round};
  Candidate best = state.best;
  u32 top_key = state.top_key;
  u32 own_flags = state.flags | (gave_up ? GAVE_UP : 0);
  const bool drafts = draft_pass(me);  // then it has no mask, and the host hears nothing
  if (sampling.masked && !drafts) {
    // A late mask is no stall: the row has no token, and the launch ends in good order.
    own_flags |= apply_mask(grid, best, top_key) ? 0 : GAVE_UP;
    if (SPECULATIVE && args.lookup_longest && row == me.leader(row) && !(own_flags & GAVE_UP)) {
      own_flags |= take_fast_forward(me, row) ? 0 : TIME_TO_LEAVE;
    }
  }
  Message mine = Message::about(best, top_key, own_flags);
  Round votes = grid.exchange<Topic::VOTES>(mine);
  me.tracer.got_inputs();
  Candidate winner = votes.best();
  u32 flags = votes.any(3);
  int fault = flags & NOT_FINITE ? TOKEN_NOT_FINITE : winner.score == 0 ? TOKEN_NONE_ALLOWED : 0;
  u64 floor = 0;
  if (sampling.filtered && !fault && !(flags & GAVE_UP) && !awaits_markov_head(me)) {
    winner = filter(grid, votes, winner, floor);
  }
  if (finds_top_k(me) && !fault && !(flags & GAVE_UP)) {
    floor = top_k_floor(grid, votes, DRAFT_TOP_K);
    if (me.lane == 0) {
      me.shared.proposals.floors[row] = floor;
    }
  }
  bool broken = flags & GAVE_UP || grid.broken();
  int sampled = broken ? TOKEN_PENDING : fault ? fault : int(winner.token);
  if (drafts) {
    if (me.lane == 0) {
      propose(me, row, winner.token);
    }
  } else if constexpr (SPECULATIVE) {
    bool ends = ptx::ballot(sampled < 0 || is_stop_token(me, sampling, sampled));
    if (me.lane == 0) {
      me.shared.drafts.sampled[row] = sampled;
      me.shared.drafts.ends[row] = ends;
    }
  }
  if (broken) {
    return true;
  }
  if (!SPECULATIVE && worker() == 0 && me.lane == 0) {
    ptx::post<ptx::Scope::SYSTEM>(args.tokens_out + me.step * row_count(args) + row, sampled);
  }
  if (sampling.logprobs != NONE && !fault && !drafts) {
    report_logprobs(grid, winner, floor);
  }

  bool leave = flags & TIME_TO_LEAVE || me.watchdog.gave_up();
  int token = winner.token;
  if constexpr (SPECULATIVE) {
    token = state.token;  // `accept` compares it
  } else {
    leave |= feed_back(me, task, row, token, fault);
  }
  // Every lane has read the old state.
  ptx::sync_warp();
  if (me.lane == 0) {
    state = {.token = token, .round = grid.round};
  }
  return leave;
}

// Returns, alike in all consumers of all workers, whether the launch ends with this step.
DEVICE bool sample(Consumer& me, const Task& task) {
  if (SPECULATIVE && task.count == 0) {
    // Other workers wrote KV that this one will read, before the counter that HEAD would have awaited.
    me.await_counter(task);
  }
  // The fence, the barrier and the release put this step's new keys and values before the
  // producer's copies of them in the next.
  ptx::fence_global_for_copies();
  bool gave_up = ptx::sync_threads_any<CONSUMERS>(me.watchdog.gave_up());
  if (!SPECULATIVE && threadIdx.x == CONSUMERS - 1) {
    ptx::store_release(me.shared.sealed_steps, me.step + 1);
  }
  bool leave = false;
  me.for_own_rows([&](int row) { leave |= sample_row(me, task, row, gave_up); });
  // No warp starts the next step before the votes have shown that every worker is done with this one.
  leave = ptx::sync_threads_any<CONSUMERS>(leave);
  if (SPECULATIVE && !(RUNS_DRAFT && task.state)) {
    // Every warp searches the tokens that were accepted.
    leave |= ptx::sync_threads_any<CONSUMERS>(me.warp == 0 && accept(me, task));
    if (!HAS_DRAFT && !leave) {
      draft(me, me.step + 1);
    }
  }
  if constexpr (HAS_DRAFT) {
    // The draft's context must have this step's positions too, so ADVANCE does the leaving.
    if (threadIdx.x == 0) {
      me.shared.proposals.leaves = leave;
    }
    me.sync();
    return false;
  }
  return leave;
}

struct Sample : Op {
  DEVICE static void consume(Consumer& me, const Task& task) { me.leaves = sample(me, task); }

  DEVICE static void produce(Producer& me, const Task&, int step) {
    if constexpr (SPECULATIVE && !HAS_DRAFT) {
      me.finish_step(step);
    }
  }
};
