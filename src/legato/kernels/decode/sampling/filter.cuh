// Min-p, top-k and top-p, in that order, without a sort.
//
// Each filter keeps the tokens whose standing reaches some floor, and the sample is the best score among
// those. Min-p gives its floor at once, and top-k by a search. Sampling never needs top-p's: the best
// candidate is tested, and if too much mass lies above it, the best of those above it is next.
#pragma once
#include "decode/sampling/grid_reduce.cuh"

// The noise spans less than this, so a token further below the top never wins and has no mass.
constexpr float OUT_OF_REACH = 27.0f;

DEVICE u64 lowest_standing(u32 key) { return u64(key) << ID_BITS; }

DEVICE u32 key_of(u64 standing) { return standing >> ID_BITS; }

// Visits this lane's candidates in ascending order, and may skip those below `floor`.
template <class Visit>
DEVICE void for_own_candidates(const GridReduce& grid, u64 floor, Visit visit) {
  const uint4* pairs = reinterpret_cast<const uint4*>(candidates_of(grid.me, grid.row));
  auto load = [&](u32 token) { return ptx::read_back(pairs + token / 2); };
  grid.for_own_pairs(load, [&](u32 token, uint4 words) {
    if (ptx::ballot(max(words.x, words.z) >= key_of(floor))) {
      visit(Candidate{words.y, token, words.x});
      visit(Candidate{words.w, token + 1, words.z});
    }
  });
}

// A floor, no lower than `low`, that keeps the k highest standings. None exceeds `high`.
// Each round counts the tokens that reach several pivots, and narrows the range to one gap.
DEVICE u64 top_k_floor(GridReduce& grid, u32 k, u64 low, u64 high) {
  constexpr int PIVOTS = 8;
  constexpr int COUNT_BITS = 24;
  while (low < high && !grid.broken()) {
    u64 pivots[PIVOTS];
    u32 counts[PIVOTS] = {};
    // Pivots are evenly spaced logits, until too few floats are left between the ends, as in a tie.
    float lowest = ordered_value(key_of(low));
    float gap = (ordered_value(key_of(high)) - lowest) * (1.0f / PIVOTS);
    bool narrow = key_of(high) - key_of(low) < 2 * PIVOTS;
    pivots[0] = low;
#pragma unroll
    for (int i = 1; i < PIVOTS; ++i) {
      u64 pivot = narrow ? low + i * (high - low) / PIVOTS : lowest_standing(ordered_bits(lowest + i * gap));
      pivots[i] = min(max(pivot, low + 1), high);
    }
    for_own_candidates(grid, low, [&](Candidate candidate) {
#pragma unroll
      for (int i = 0; i < PIVOTS; ++i) {
        counts[i] += standing(candidate) >= pivots[i];
      }
    });
    Message mine;
#pragma unroll
    for (int i = 0; i < PIVOTS / 2; ++i) {
      mine.fields[i] = u64(ptx::warp_add(counts[2 * i + 1])) << COUNT_BITS | ptx::warp_add(counts[2 * i]);
    }
    Round heard = grid.exchange<Topic::COUNTS>(mine);
#pragma unroll
    for (int i = 0; i < PIVOTS; ++i) {
      u64 both = heard.join_in_lane(i / 2, [](u64 a, u64 b) { return a + b; });
      u32 count = ptx::warp_add(both >> i % 2 * COUNT_BITS & low_bits(COUNT_BITS));
      low = count >= k ? pivots[i] : low;
      high = count <= k ? min(high, count == k ? pivots[i] : pivots[i] - 1) : high;
    }
  }
  return low;
}

// The floor of a draft's k highest logits.
DEVICE u64 top_k_floor(GridReduce& grid, const Round& votes, u32 k) {
  u32 top_key = votes.highest(2);
  u32 lowest_key = max(ordered_bits(ordered_value(top_key) - OUT_OF_REACH), votes.reached_by(k, 2));
  return top_k_floor(grid, k, lowest_standing(lowest_key), standing({.key = top_key}));
}

// `votes` tell each speaker's best candidate and its highest key. Sets the `floor` of all but top-p.
DEVICE Candidate filter(GridReduce& grid, const Round& votes, Candidate winner, u64& floor) {
  const RowArguments& sampling = grid.me.args.rows[grid.row];
  u32 top_key = votes.highest(2);
  float top = ordered_value(top_key);
  floor = lowest_standing(ordered_bits(top + fmaxf(sampling.log_min_p, -OUT_OF_REACH)));
  if (sampling.top_k) {
    floor = max(floor, lowest_standing(votes.reached_by(sampling.top_k, 2)));
    floor = top_k_floor(grid, sampling.top_k, floor, standing({.key = top_key}));
  }
  while ((standing(winner) < floor || sampling.top_p < 1.0f) && !grid.broken()) {
    u64 above = max(floor, standing(winner) + 1);
    Candidate next;
    u64 mass_above = 0;
    u64 mass_kept = 0;
    for_own_candidates(grid, floor, [&](Candidate candidate) {
      u32 mass = standing(candidate) >= floor ? mass_of(ordered_value(candidate.key), top) : 0;
      mass_kept += mass;
      mass_above += standing(candidate) >= above ? mass : 0;
      // A lane meets its tokens in ascending order, so a tie keeps the lowest.
      next = standing(candidate) >= above && candidate.score > next.score ? candidate : next;
    });
    Message mine = Message::about(best_of_warp(next), add_lanes(mass_above), add_lanes(mass_kept));
    Round heard = grid.exchange<Topic::TOTALS>(mine);
    bool in_nucleus = float(heard.sum(2)) < sampling.top_p * float(heard.sum(3));
    next = heard.best();
    if ((standing(winner) >= floor && in_nucleus) || next.score == 0) {
      break;
    }
    winner = next;
  }
  return winner;
}

// Top-p's floor, for logprobs: the lowest standing that has less than its share of the mass above it.
// The tokens from `low` up have the mass, and `high` is in the nucleus. A round tests three pivots.
DEVICE u64 top_p_floor(GridReduce& grid, float top, u64 low, u64 high) {
  constexpr int PIVOTS = Message::FIELDS - 1;
  const u64 floor = low;
  while (low < high && !grid.broken()) {
    u64 step = (high - low) / (PIVOTS + 1);
    u64 first = low + step;
    Message mine = {};
    for_own_candidates(grid, floor, [&](Candidate candidate) {
      u32 mass = standing(candidate) >= floor ? mass_of(ordered_value(candidate.key), top) : 0;
      mine.fields[PIVOTS] += mass;
#pragma unroll
      for (int i = 0; i < PIVOTS; ++i) {
        mine.fields[i] += standing(candidate) > first + i * step ? mass : 0;
      }
    });
#pragma unroll
    for (int i = 0; i < Message::FIELDS; ++i) {
      mine.fields[i] = add_lanes(mine.fields[i]);
    }
    Round heard = grid.exchange<Topic::COUNTS>(mine);
    float nucleus = grid.me.args.rows[grid.row].top_p * float(heard.sum(PIVOTS));
#pragma unroll
    for (int i = 0; i < PIVOTS; ++i) {
      bool inside = float(heard.sum(i)) < nucleus;
      high = inside ? min(high, first + i * step) : high;
      low = inside ? low : first + i * step + 1;
    }
  }
  return high;
}
