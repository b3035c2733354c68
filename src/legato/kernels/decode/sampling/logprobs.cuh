// The log-probabilities of the sampled token, the top ones and any named ones, before any adjustment.
#pragma once
#include "decode/sampling/grid_reduce.cuh"

// Calls visit(token, logit as ordered bits) for this lane's tokens, with 0 for those that are never sampled.
template <class Visit>
DEVICE void for_own_logits(const GridReduce& grid, Visit visit) {
  const float* logits = logits_of(grid.me, grid.row);
  int limit = grid.me.args.rows[grid.row].vocab_limit;
  auto bits_of = [&](int token) { return token < limit ? ordered_bits(ptx::read_back(logits + token)) : 0; };
  auto load = [&](int token) { return uint2{bits_of(token), bits_of(token + 1)}; };
  grid.for_own_pairs(load, [&](u32 token, uint2 bits) {
    visit(token, bits.x);
    visit(token + 1, bits.y);
  });
}

// The logit of each lane's `token` as ordered bits, from whichever worker has it. A round carries four.
DEVICE u32 fetch_logits(GridReduce& grid, int token) {
  const Consumer& me = grid.me;
  bool own = u32(token - first_token(me.args) - grid.task.first * BLOCK_ROWS) < grid.task.count * BLOCK_ROWS;
  bool known = own && token < me.args.rows[grid.row].vocab_limit;
  u32 bits = known ? ordered_bits(ptx::read_back(logits_of(me, grid.row) + token)) : 0;
  Message mine;
#pragma unroll
  for (int i = 0; i < Message::FIELDS; ++i) {
    mine.fields[i] = ptx::shuffle(bits, i);
  }
  Round heard = grid.exchange<Topic::COUNTS>(mine);
#pragma unroll
  for (int i = 0; i < Message::FIELDS; ++i) {
    u32 found = heard.any(i);
    bits = me.lane == i ? found : bits;
  }
  return bits;
}

// Round r finds the r-th best token, from 0. Round 1 also totals the mass, which needs the top of round 0.
DEVICE void report_logprobs(GridReduce& grid, u32 sampled) {
  Consumer& me = grid.me;
  const RowArguments& sampling = me.args.rows[grid.row];
  int top_n = sampling.logprobs;
  u32* out = me.args.logprobs_out + (me.step * row_count(me.args) + grid.row) * LOGPROB_WORDS;
  auto tell = [&](int word, u32 value) {
    if (worker() == 0 && me.lane == 0) {
      ptx::post<ptx::Scope::SYSTEM>(out + word, value);
    }
  };
  Candidate previous{~0u};
  float top = 0.0f;
  float log_total = 0.0f;
#pragma unroll 1
  for (int nth = 0; nth <= max(top_n, 1) && !grid.broken(); ++nth) {
    Candidate next;
    u64 mass = 0;
    u32 sampled_bits = 0;
    for_own_logits(grid, [&](u32 token, u32 bits) {
      if (bits < previous.score || (bits == previous.score && token > previous.token)) {
        consider(next, {bits, token});
      }
      mass += nth == 1 && bits ? mass_of(ordered_value(bits), top) : 0;
      sampled_bits |= token == sampled ? bits : 0;
    });
    Message mine = Message::about(best_of_warp(next), add_lanes(mass), ptx::warp_or(sampled_bits));
    Round heard = grid.exchange<Topic::TOTALS>(mine);
    if (nth == 1) {
      log_total = logf(float(heard.sum(2)) * (1.0f / MASS_OF_TOP));
      tell(0, __float_as_uint(ordered_value(heard.any(3)) - top - log_total));
    }
    if (1 <= nth && nth <= top_n) {
      tell(2 * nth - 1, previous.token);
      tell(2 * nth, __float_as_uint(ordered_value(previous.score) - top - log_total));
    }
    previous = heard.best();
    top = nth == 0 ? ordered_value(previous.score) : top;
  }
#pragma unroll 1
  for (int first = 0; first < sampling.named_token_count && !grid.broken(); first += Message::FIELDS) {
    int index = first + me.lane;
    bool present = me.lane < Message::FIELDS && index < sampling.named_token_count;
    u32 bits = fetch_logits(grid, present ? ptx::read(me.args.inputs + sampling.named_tokens + index) : NONE);
    float logprob = bits ? ordered_value(bits) - top - log_total : negative_infinity();
    if (worker() == 0 && present) {
      ptx::post<ptx::Scope::SYSTEM>(out + 1 + 2 * top_n + index, __float_as_uint(logprob));
    }
  }
}
