// LISTEN and SAMPLE: every worker votes for its best token, and all draw the same conclusion.
#pragma once
#include "decode/consumer.cuh"
#include "decode/noise.cuh"
#include "ptx/copy.cuh"

// A vote's second word holds the token below these flags.
constexpr u32 HOST_SAYS_STOP = 1u << 31;
constexpr u32 GAVE_UP = 1u << 30;
constexpr u32 NOT_FINITE = 1u << 29;
constexpr u32 TOKEN_MASK = NOT_FINITE - 1;

static_assert(VOCAB <= TOKEN_MASK);

DEVICE u32 ordered_bits(float score) {
  u32 bits = __float_as_uint(score + 0.0f);  // the sum turns -0 into 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Ties go to the lowest id.
DEVICE void consider(Candidate& best, u32 score, u32 token) {
  if (score > best.score || (score == best.score && token < best.token)) {
    best.score = score;
    best.token = token;
  }
}

DEVICE Candidate best_of_warp(Candidate mine) {
  u32 score = ptx::warp_max(mine.score);
  return {score, ptx::warp_min(mine.score == score ? mine.token : TOKEN_MASK), ptx::warp_or(mine.flags)};
}

// HEAD calls this for each of its rows.
DEVICE void offer_logit(Consumer& me, int token, float logit) {
  const Arguments& args = me.args;
  if (token < VOCAB) {
    ptx::write(args.logits + u64(me.step) * args.logits_stride + token, logit);
  }
  if (token >= args.vocab_limit) {
    return;
  }
  if (!isfinite(logit)) {
    me.best.flags |= NOT_FINITE;
  }
  float score = logit;
  if (args.inverse_temperature != 0.0f) {
    score = __fmul_rn(logit, args.inverse_temperature) + gumbel(args.seed, me.position(), token);
  }
  consider(me.best, ordered_bits(score), token);
}

// One worker reads the host's flag, while it would be waiting for the last layer anyway.
DEVICE void listen(Consumer& me) {
  if (threadIdx.x == 0 && ptx::peek<ptx::Scope::SYSTEM>(me.args.stop_flag)) {
    me.best.flags |= HOST_SAYS_STOP;
  }
}

DEVICE Candidate hold_vote(Consumer& me, const Task& task) {
  constexpr int VOTES_PER_LANE = (WORKERS + LANES - 1) / LANES;
  // Steps alternate between two sets: a worker may vote again before a slow one has read this vote.
  int set = me.step % 2 * WORKERS;
  Candidate mine = best_of_warp(me.best);
  if (me.lane == 0) {
    ulonglong2 vote = wide_words(mine.score, mine.token | mine.flags, me.tag(task.target_tag));
    ptx::post(me.mailbox<ulonglong2>(task.target) + set + blockIdx.x, vote);
  }
  ulonglong2 votes[VOTES_PER_LANE];
  int count = (WORKERS - me.lane + LANES - 1) / LANES;
  const ulonglong2* source = me.mailbox<ulonglong2>(task.source) + set + me.lane;
  me.receive(votes, low_bits(count), me.tag(task.source_tag), [&](int i) { return source + i * LANES; });
  me.tracer.got_inputs();
  Candidate best{.flags = me.watchdog.gave_up() ? GAVE_UP : 0};
#pragma unroll
  for (int i = 0; i < VOTES_PER_LANE; ++i) {
    if (i < count) {
      u32 word = votes[i].y >> 32;
      consider(best, votes[i].x >> 32, word & TOKEN_MASK);
      best.flags |= word & ~TOKEN_MASK;
    }
  }
  return best_of_warp(best);
}

// Tells the host, and sets the next step's token. Returns whether this lane sees a reason to leave.
DEVICE bool conclude(Consumer& me, Candidate winner) {
  const Arguments& args = me.args;
  if (winner.flags & GAVE_UP) {
    return true;
  }
  if (blockIdx.x == 0 && me.lane == 0) {
    u32 word = winner.flags & NOT_FINITE ? u32(TOKEN_NOT_FINITE) : winner.token;
    ptx::post<ptx::Scope::SYSTEM>(args.tokens_out + me.step, word);
  }
  bool leave = winner.flags & HOST_SAYS_STOP;
  if (me.step + 1 < args.forced) {
    me.token = ptx::read(args.tokens_in + me.step + 1);
    return leave;
  }
  me.token = winner.token;
#pragma unroll 1
  for (int i = me.lane; i < args.stop_token_count; i += LANES) {
    leave |= ptx::read(args.stop_tokens + i) == me.token;
  }
  return leave || winner.flags & NOT_FINITE;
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
  if (me.warp == 0) {
    me.best.flags |= gave_up ? GAVE_UP : 0;
    leave = conclude(me, hold_vote(me, task));
    me.best = {};
  }
  // No warp starts the next step before the vote has shown that every worker is done with this one.
  return ptx::sync_threads_any<CONSUMERS>(leave);
}
