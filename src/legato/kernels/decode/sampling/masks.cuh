// A grammar's masks, which the host writes while a step runs. backends/megakernel/masks.py is the other end.
//
// HEAD scores every token, and SAMPLE strikes out the forbidden ones just before the vote. So the host has the
// whole step, and a worker reads host memory once for each row. The host writes a step's masks only once it has
// the tokens of the step before, which follow every worker's vote: no word is overwritten unread.
#pragma once
#include "decode/sampling/grid_reduce.cuh"

constexpr int MASK_WORDS = (PADDED_VOCAB + MASK_WORD_TOKENS - 1) / MASK_WORD_TOKENS;
constexpr int MASK_PITCH = FAST_FORWARD_WORDS + (MASK_WORDS + LANES - 1) / LANES * LANES;
constexpr int LANE_MASK_TOKENS = 4 * MASK_WORD_TOKENS;  // a lane reads four words at once

static_assert(MASKED_STEPS < 1 << (31 - MASK_TAG_SHIFT), "no tag wraps, or looks abandoned");

DEVICE u32 any_bit_of(uint4 words) { return words.x | words.y | words.z | words.w; }

// Polls until this step's tag is on the words of every lane that wants any, and strips it. The whole warp calls
// this. False if the host is late, or has abandoned the launch.
DEVICE bool await_host(const Consumer& me, const uint4* address, bool wanted, uint4& words) {
  u32 tag = u32(me.step + 1) << MASK_TAG_SHIFT;
  u32 last = ptx::cycles();
  words = {};
  for (int ticks = 0;; ptx::host_poll_failed()) {
    if (wanted) {
      words = ptx::peek<ptx::Scope::SYSTEM>(address);
      words = {words.x ^ tag, words.y ^ tag, words.z ^ tag, words.w ^ tag};
    }
    if (!ptx::ballot(any_bit_of(words) >> MASK_TAG_SHIFT)) {
      return true;
    }
    u32 now = ptx::cycles();
    ticks += (now ^ last) >= TICK_CYCLES;
    last = now;
    bool abandoned = int(any_bit_of(words)) < 0;
    if (ptx::ballot(abandoned || ticks > me.args.mask_patience || me.watchdog.gave_up())) {
      return false;
    }
  }
}

// Keeps the inputs that the host proposes for a sequence's next pass. False if they are late.
DEVICE bool take_fast_forward(Consumer& me, int row) {
  const u32* own_copy = me.args.masks + row * MASK_PITCH + worker() * MAX_DEPTH % FAST_FORWARD_WORDS;
  uint4 words;
  bool wanted = me.lane < me.args.depth;
  bool arrived = await_host(me, reinterpret_cast<const uint4*>(own_copy) + me.lane / 4, wanted, words);
  if (wanted) {
    u32 word = me.lane & 2 ? (me.lane & 1 ? words.w : words.z) : (me.lane & 1 ? words.y : words.x);
    me.shared.drafts.given[row + me.lane] = int(word) - 1;  // 0 stands for NONE
  }
  return arrived;
}

// Finds this worker's best token and highest key among those that the row's mask allows, and hides the others
// from the filters. False if the mask is late.
DEVICE bool apply_mask(const GridReduce& grid, Candidate& best, u32& top_key) {
  // One lane is kept for a window that starts in the middle of a lane's tokens.
  constexpr int WINDOW = (LANES - 1) * LANE_MASK_TOKENS;
  const Consumer& me = grid.me;
  const uint4* mask = reinterpret_cast<const uint4*>(me.args.masks + grid.row * MASK_PITCH + FAST_FORWARD_WORDS);
  uint4* pairs = reinterpret_cast<uint4*>(candidates_of(me, grid.row));
  best = {};
  top_key = 0;
#pragma unroll 1
  for (int first = grid.first_own_token(); first < grid.end_of_own_tokens(); first += WINDOW) {
    int end = min(first + WINDOW, grid.end_of_own_tokens());
    int base = first / LANE_MASK_TOKENS;
    bool wanted = (base + me.lane) * LANE_MASK_TOKENS < end;
    uint4 words;
    if (!await_host(me, mask + base + me.lane, wanted, words)) {
      return false;
    }
    auto load = [&](u32 token) { return ptx::read_back(pairs + token / 2); };
    grid.for_pairs(first, end, load, [&](u32 token, uint4 pair) {
      int holder = (token / LANE_MASK_TOKENS - base) % LANES;
      u32 low = ptx::shuffle(words.y << MASK_WORD_TOKENS | words.x, holder);
      u32 high = ptx::shuffle(words.w << MASK_WORD_TOKENS | words.z, holder);
      u32 allowed = (token & 32 ? high : low) >> token % 32;
      pair = {allowed & 1 ? pair.x : 0, allowed & 1 ? pair.y : 0, allowed & 2 ? pair.z : 0, allowed & 2 ? pair.w : 0};
      if (me.args.rows[grid.row].filtered && int(token) < end) {
        ptx::write(pairs + token / 2, pair);
      }
      // A lane meets its tokens in ascending order, so a tie keeps the lowest.
      best = pair.y > best.score ? Candidate{pair.y, token, pair.x} : best;
      best = pair.w > best.score ? Candidate{pair.w, token + 1, pair.z} : best;
      top_key = max(top_key, max(pair.x, pair.z));
    });
  }
  // The logprob of a named token is read by another lane than wrote it.
  ptx::sync_warp();
  best = best_of_warp(best);
  top_key = ptx::warp_max(top_key);
  return true;
}
