// HEAD's epilogue: logits are stored, adjusted, and scored for sampling. backends/sampling/sampler.py has its twin.
#pragma once
#include "decode/runtime/consumer.cuh"
#include "decode/sampling/noise.cuh"
#include "decode/sampling/propose.cuh"

constexpr int PADDED_VOCAB = (RANKS * VOCAB_SHARD + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS;

// RowState::flags
constexpr u32 TIME_TO_LEAVE = 1;
constexpr u32 GAVE_UP = 2;
constexpr u32 NOT_FINITE = 4;

// Ties go to the lowest id.
DEVICE void consider(Candidate& best, Candidate other) {
  if (other.score > best.score || (other.score == best.score && other.token < best.token)) {
    best = other;
  }
}

DEVICE Candidate best_of_warp(Candidate mine) {
  u32 score = ptx::warp_max(mine.score);
  u32 token = ptx::warp_min(mine.score == score ? mine.token : ~0u);
  return {score, token, ptx::warp_max(mine.score == score && mine.token == token ? mine.key : 0)};
}

// A token's standing is its key, and below that a number that puts the lowest id first among equal keys.
constexpr int ID_BITS = 22;
static_assert(VOCAB <= 1 << ID_BITS);

DEVICE u64 standing(Candidate candidate) { return u64(candidate.key) << ID_BITS | (~candidate.token & low_bits(ID_BITS)); }

// To be indexed by the tokens of this rank.
DEVICE float* logits_of(const Consumer& me, int row) {
  return me.args.logits + u64(me.step) * me.args.logits_stride + row * VOCAB_SHARD - first_token(me.args);
}

DEVICE float* draft_logits_of(const Consumer& me, int row) {
  return me.args.draft_logits + u64(me.step) * me.args.draft_logits_stride + guessed_row(me, row) * DRAFT_VOCAB;
}

// These two hold a pair of words for each token.
DEVICE u32* candidates_of(const Consumer& me, int row) {
  return me.args.candidates + 2 * (has_own_vocab(me) ? ARGUMENT_ROWS + row : row) * PADDED_VOCAB;
}

DEVICE u32* adjustments_of(const Consumer& me, int row) {
  return me.args.adjustments + 2 * first_row_of(me, row) * PADDED_VOCAB;
}

// One thread of each worker calls this, and the worker that has the token in HEAD counts it.
DEVICE void count_occurrence(const Consumer& me, const Task& task, int row, int token) {
  if (u32(token - first_token(me.args) - task.first * BLOCK_ROWS) < task.count * BLOCK_ROWS) {
    u32* history = adjustments_of(me, row) + 2 * token;
    ptx::write(history, ptx::read_back(history) + 1);
  }
}

// cap * tanh(logit / cap)
DEVICE float capped(float logit, float cap) {
  return fmaf(ptx::reciprocal(1.0f + fast_exp(logit * (2.0f / cap))), -2.0f * cap, cap);
}

// The logit bias, then the penalties.
DEVICE float adjusted(float logit, u32 history, u32 bias, const RowArguments& sampling, int position) {
  if (history & IS_STOP_TOKEN && position < sampling.min_position) {
    return negative_infinity();
  }
  u32 count = history & (IS_STOP_TOKEN - 1);
  logit += __uint_as_float(bias);
  if (history & IN_PROMPT || count) {
    logit *= logit > 0.0f ? sampling.inverse_repetition_penalty : sampling.repetition_penalty;
  }
  return logit - sampling.frequency_penalty * count - (count ? sampling.presence_penalty : 0.0f);
}

// Of `token` and the next. The drafts up to a row's own input are part of its reply, but a block's rows do not know theirs.
DEVICE uint4 read_adjustments(const Consumer& me, int row, int token) {
  int next = token + 1;
  uint4 adjustments;
  if (has_own_vocab(me)) {
    // Other workers count these tokens, and did so before the counter that ended the draft's context.
    token = model_token(me, min(token, DRAFT_VOCAB - 1));
    next = model_token(me, min(next, DRAFT_VOCAB - 1));
    const uint2* all = reinterpret_cast<const uint2*>(adjustments_of(me, row));
    uint2 first = ptx::read_back(all + token), second = ptx::read_back(all + next);
    adjustments = {first.x, first.y, second.x, second.y};
  } else {
    adjustments = ptx::read_back(reinterpret_cast<const uint4*>(adjustments_of(me, row) + 2 * token));
  }
  const bool drafts = draft_pass(me);
  int last = !drafts ? row : DRAFTS_IN_BLOCKS && draft_pass(me) == 1 ? 0 : guessed_row(me, row) - 1;
#pragma unroll 1
  for (int draft = first_row_of(me, row) + 1; draft <= last; ++draft) {
    int input = drafts ? me.shared.proposals.tokens[draft] : me.shared.rows[draft].token;
    adjustments.x += input == token;
    adjustments.z += input == next;
  }
  return adjustments;
}

// Stores one of a draft's logits, and returns it. A Markov head's is added to the block's.
DEVICE float store_draft_logit(const Consumer& me, int row, int token, float logit) {
  constexpr float NEVER = -1e30f;  // a fault would follow from an infinity
  float* place = draft_logits_of(me, row) + token;
  if (is_markov_head(me)) {
    float blocks = ptx::read_back(place);
    bool is_out = DRAFT_TOP_K && standing({.token = u32(token), .key = ordered_bits(blocks)}) < me.shared.proposals.floors[row];
    logit = is_out ? NEVER : logit + blocks;
  } else if (DRAFT_CLUSTERS && !is_in_best_clusters(me, row, token)) {
    logit = NEVER;
  }
  ptx::write(place, logit);
  return logit;
}

// The whole warp calls this. Each `present` lane has the sums for `token` and the next.
DEVICE void offer_logits(Consumer& me, int row, int token, float2 sums, bool present) {
  const RowArguments& sampling = me.args.rows[row];
  const bool drafts = draft_pass(me);
  const bool is_raw = awaits_markov_head(me);
  uint4 adjustments = {};
  if (sampling.adjusted && present && !is_raw) {
    adjustments = read_adjustments(me, row, token);
  }
  Candidate pair[2];
  bool finite = true;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float logit = (i ? sums.y : sums.x) * (!drafts ? LOGIT_SCALE : is_markov_head(me) ? 1.0f : DRAFT_LOGIT_SCALE);
    if (drafts && DRAFT_LOGIT_CAP > 0.0f && !is_markov_head(me)) {
      logit = capped(logit, DRAFT_LOGIT_CAP);
    } else if (!drafts && LOGIT_CAP > 0.0f) {
      logit = capped(logit, LOGIT_CAP);
    }
    int id = token + i;
    if (drafts) {
      bool exists = present && id < DRAFT_VOCAB;
      logit = exists ? store_draft_logit(me, row, id, logit) : logit;
      id = exists ? model_token(me, id) : VOCAB;
    } else if (present && id < VOCAB) {
      ptx::write(logits_of(me, row) + token + i, logit);
    }
    bool known = present && id < sampling.vocab_limit;
    finite &= !known || isfinite(logit);
    if (sampling.adjusted && !is_raw) {
      u32 history = i ? adjustments.z : adjustments.x;
      u32 bias = i ? adjustments.w : adjustments.y;
      logit = adjusted(logit, history, bias, sampling, sampling_position(me, row));
    }
    float score = logit;
    if (sampling.inverse_temperature != 0.0f && !is_raw) {
      logit *= sampling.inverse_temperature;
      score = logit + gumbel(sampling.seed, sampling_position(me, row), id);
    }
    if (known && logit > negative_infinity()) {
      pair[i] = {ordered_bits(score), u32(token + i), ordered_bits(logit)};
    }
  }
  if ((sampling.filtered || sampling.masked || finds_top_k(me)) && present) {
    uint4 words = {pair[0].key, pair[0].score, pair[1].key, pair[1].score};
    ptx::write(reinterpret_cast<uint4*>(candidates_of(me, row) + 2 * token), words);
  }
  u32 top_key = ptx::warp_max(max(pair[0].key, pair[1].key));
  u32 flags = ptx::ballot(!finite) ? NOT_FINITE : 0;
  consider(pair[0], pair[1]);
  Candidate best = best_of_warp(pair[0]);
  if (me.lane == 0) {
    RowState& state = me.shared.rows[row];
    consider(state.best, best);
    state.top_key = max(state.top_key, top_key);
    state.flags |= flags;
  }
}
