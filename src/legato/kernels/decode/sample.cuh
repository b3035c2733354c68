// LISTEN and SAMPLE: the workers agree on each row's token, and on whether the launch goes on.
#pragma once
#include "decode/filter.cuh"
#include "decode/logprobs.cuh"
#include "ptx/copy.cuh"

DEVICE void start_rows(Consumer& me) {
  me.for_own_rows([&](int row) {
    if (me.lane == 0) {
      me.shared.rows[row] = {.token = ptx::read(me.args.inputs + row)};
    }
  });
  // The other lanes read the state too.
  ptx::sync_warp();
}

// One worker looks at the host's flag and the clock, while it would be waiting for the last layer anyway.
DEVICE void listen(Consumer& me) {
  if (threadIdx.x != 0) {
    return;
  }
  bool late = me.args.nanoseconds && ptx::nanoseconds() - me.shared.started > me.args.nanoseconds;
  if (late || ptx::peek<ptx::Scope::SYSTEM>(me.args.stop_flag)) {
    me.shared.rows[0].flags |= TIME_TO_LEAVE;
  }
}

// The lane that finishes this token in HEAD is the only one that reads its count.
DEVICE void count_occurrence(const Consumer& me, const Task& task, int row, int token) {
  u32 own = token - task.first * BLOCK_ROWS;
  if (own < task.count * BLOCK_ROWS && own / 2 % LANES == me.lane) {
    u32* history = adjustments_of(me, row) + 2 * token;
    ptx::write(history, ptx::read_back(history) + 1);
  }
}

DEVICE bool is_stop_token(const Consumer& me, const RowArguments& draw, int token) {
  bool found = false;
#pragma unroll 1
  for (int i = me.lane; i < draw.stop_token_count; i += LANES) {
    found |= ptx::read(me.args.inputs + draw.stop_tokens + i) == token;
  }
  return found;
}

// Picks a row's token, tells the host, and sets the next input. Returns whether this lane sees a reason to leave.
DEVICE bool sample_row(Consumer& me, const Task& task, int row, bool gave_up) {
  const Arguments& args = me.args;
  const RowArguments& draw = args.rows[row];
  RowState& state = me.shared.rows[row];
  Council council{me, task, row, state.round};
  Round votes = council.exchange(Message::about(state.best, state.top_key, state.flags | (gave_up ? GAVE_UP : 0)));
  me.tracer.got_inputs();
  Candidate winner = votes.best();
  u32 flags = votes.any(3);
  int fault = flags & NOT_FINITE ? TOKEN_NOT_FINITE : winner.score == 0 ? TOKEN_NONE_ALLOWED : 0;
  if (draw.filtered && !fault && !(flags & GAVE_UP)) {
    winner = filter(council, votes, winner);
  }
  if (flags & GAVE_UP || council.broken()) {
    return true;
  }
  if (blockIdx.x == 0 && me.lane == 0) {
    ptx::post<ptx::Scope::SYSTEM>(args.tokens_out + me.step * row_count(args) + row, fault ? fault : winner.token);
  }
  if (draw.logprobs != NONE && !fault) {
    report_logprobs(council, winner.token);
  }

  bool leave = flags & TIME_TO_LEAVE || me.watchdog.gave_up();
  int token = winner.token;
  if (me.step + 1 < args.forced) {
    token = ptx::read(args.inputs + (me.step + 1) * row_count(args) + row);
  } else {
    leave |= fault || is_stop_token(me, draw, token);
  }
  if (draw.adjusted) {
    count_occurrence(me, task, row, token);
  }
  // Every lane has read the old state.
  ptx::sync_warp();
  if (me.lane == 0) {
    state = {.token = token, .round = council.round};
  }
  return leave;
}

// Returns, alike in all consumers of all workers, whether the launch ends with this step.
DEVICE bool sample(Consumer& me, const Task& task) {
  // The fence, the barrier and the release put this step's new keys and values before the
  // producer's copies of them in the next.
  ptx::fence_global_for_copies();
  bool gave_up = ptx::sync_threads_any<CONSUMERS>(me.watchdog.gave_up());
  if (threadIdx.x == CONSUMERS - 1) {
    ptx::store_release(me.shared.sealed_steps, me.step + 1);
  }
  bool leave = false;
  me.for_own_rows([&](int row) { leave |= sample_row(me, task, row, gave_up); });
  // No warp starts the next step before the votes have shown that every worker is done with this one.
  return ptx::sync_threads_any<CONSUMERS>(leave);
}
