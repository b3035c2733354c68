// Min-p, top-k and top-p, in that order, without a sort.
//
// Each filter keeps the tokens whose key reaches some floor, and the draw is the best score among
// those. Min-p gives its floor at once, and top-k by a search. Top-p's is never found: the best
// candidate is tested, and if too much mass lies above it, the best of those above it is next.
#pragma once
#include "decode/council.cuh"

// The noise spans less than this, so a token further below the top never wins and has no mass.
constexpr float OUT_OF_REACH = 27.0f;

// Visits this lane's candidates in ascending order, and may skip those below `floor`.
template <class Visit>
DEVICE void for_own_candidates(const Council& council, u32 floor, Visit visit) {
  const uint4* pairs = reinterpret_cast<const uint4*>(candidates_of(council.me, council.row));
  auto load = [&](u32 token) { return ptx::read_back(pairs + token / 2); };
  council.for_own_pairs(load, [&](u32 token, uint4 words) {
    if (ptx::ballot(max(words.x, words.z) >= floor)) {
      visit(Candidate{words.y, token, words.x});
      visit(Candidate{words.w, token + 1, words.z});
    }
  });
}

// A floor, no lower than `low`, that keeps the k highest keys and their ties. No key exceeds `high`.
// Each round counts the keys that reach several pivots, and narrows the range to one gap.
DEVICE u32 top_k_floor(Council& council, u32 k, u32 low, u32 high) {
  constexpr int PIVOTS = 8;
  constexpr int COUNT_BITS = 24;
  while (low < high && !council.broken()) {
    u32 pivots[PIVOTS];
    u32 counts[PIVOTS] = {};
    float gap = (ordered_value(high) - ordered_value(low)) * (1.0f / PIVOTS);
    pivots[0] = low;
#pragma unroll
    for (int i = 1; i < PIVOTS; ++i) {
      pivots[i] = min(max(ordered_bits(ordered_value(low) + i * gap), low + 1), high);
    }
    for_own_candidates(council, low, [&](Candidate candidate) {
#pragma unroll
      for (int i = 0; i < PIVOTS; ++i) {
        counts[i] += candidate.key >= pivots[i];
      }
    });
    Message mine;
#pragma unroll
    for (int i = 0; i < PIVOTS / 2; ++i) {
      mine.fields[i] = u64(ptx::warp_add(counts[2 * i + 1])) << COUNT_BITS | ptx::warp_add(counts[2 * i]);
    }
    Round heard = council.exchange<Topic::COUNTS>(mine);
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

// `votes` tell each speaker's best candidate and its highest key.
DEVICE Candidate filter(Council& council, const Round& votes, Candidate winner) {
  const RowArguments& draw = council.me.args.rows[council.row];
  u32 top_key = votes.highest(2);
  float top = ordered_value(top_key);
  u32 floor = ordered_bits(top + fmaxf(draw.log_min_p, -OUT_OF_REACH));
  if (draw.top_k) {
    floor = top_k_floor(council, draw.top_k, max(floor, votes.reached_by(draw.top_k, 2)), top_key);
  }
  while ((winner.key < floor || draw.top_p < 1.0f) && !council.broken()) {
    u32 above = max(floor, winner.key + 1);
    Candidate next;
    u64 mass_above = 0;
    u64 mass_kept = 0;
    for_own_candidates(council, floor, [&](Candidate candidate) {
      u32 mass = candidate.key >= floor ? mass_of(ordered_value(candidate.key), top) : 0;
      mass_kept += mass;
      mass_above += candidate.key >= above ? mass : 0;
      // A lane meets its tokens in ascending order, so a tie keeps the lowest.
      next = candidate.key >= above && candidate.score > next.score ? candidate : next;
    });
    Message mine = Message::about(best_of_warp(next), add_lanes(mass_above), add_lanes(mass_kept));
    Round heard = council.exchange<Topic::TOTALS>(mine);
    bool in_nucleus = float(heard.sum(2)) < draw.top_p * float(heard.sum(3));
    next = heard.best();
    if ((winner.key >= floor && in_nucleus) || next.score == 0) {
      break;
    }
    winner = next;
  }
  return winner;
}
