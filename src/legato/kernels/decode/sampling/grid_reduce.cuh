// How the workers decide something about one row's vocabulary, of which each holds a part.
//
// In a round, every worker posts a message and reads everyone's. All then know the same, and take the
// same next step. Messages hold integers, so no result depends on how the vocabulary was partitioned.
// With several ranks, a round has a second half, in which each rank speaks with one summary of its workers.
#pragma once
#include "decode/sampling/logits.cuh"

// Four fields of 48 bits. On the way, each lies above a 16-bit tag.
struct Message {
  static constexpr int FIELDS = 4;
  u64 fields[FIELDS];

  DEVICE static Message about(Candidate best, u64 third, u64 fourth) {
    return {{u64(best.score) << 16 | best.token >> 16, u64(best.key) << 16 | u16(best.token), third, fourth}};
  }

  DEVICE ulonglong2 half(int which, u16 tag) const {
    return {(which ? fields[2] : fields[0]) << 16 | tag, (which ? fields[3] : fields[1]) << 16 | tag};
  }

  DEVICE static Message from(ulonglong2 low, ulonglong2 high) {
    return {{low.x >> 16, low.y >> 16, high.x >> 16, high.y >> 16}};
  }

  DEVICE Candidate candidate() const {
    return {u32(fields[0] >> 16), u32(fields[0]) << 16 | u16(fields[1]), u32(fields[1] >> 16)};
  }
};

// Exact for totals below 2^48.
DEVICE u64 add_lanes(u64 value) {
  constexpr int HALF = 24;
  return (u64(ptx::warp_add(value >> HALF)) << HALF) + ptx::warp_add(value & low_bits(HALF));
}

// A probability relative to the top token's, in fixed point. A vocabulary's worth fits a field.
constexpr float MASS_OF_TOP = VOCAB < 1 << 18 ? 0x1p30f : 0x1p25f;

DEVICE u32 mass_of(float logit, float top) { return __float2uint_rn(fast_exp(logit - top) * MASS_OF_TOP); }

// What a round's messages hold, and so how several become one.
enum class Topic {
  VOTES,   // a candidate, a highest key, and flags
  TOTALS,  // a candidate, and two sums
  COUNTS,  // four sums
};

// A round's messages, spread over the lanes. Zeros stand for no speaker.
struct Round {
  static constexpr int PER_LANE = (WORKERS + LANES - 1) / LANES;
  Message messages[PER_LANE];

  DEVICE Candidate best() const {
    Candidate best;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      consider(best, messages[i].candidate());
    }
    return best_of_warp(best);
  }

  template <class Join>
  DEVICE u64 join_in_lane(int field, Join join) const {
    u64 joined = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      joined = join(joined, messages[i].fields[field]);
    }
    return joined;
  }

  DEVICE u64 sum(int field) const {
    return add_lanes(join_in_lane(field, [](u64 a, u64 b) { return a + b; }));
  }

  DEVICE u32 highest(int field) const {
    return ptx::warp_max(join_in_lane(field, [](u32 a, u32 b) { return max(a, b); }));
  }

  // A value that at least `count` speakers' fields reach, or 0.
  DEVICE u32 reached_by(u32 count, int field) const {
    u32 speakers = ptx::warp_add(join_in_lane(field, [](u32 a, u32 b) { return a + (b != 0); }));
    u32 lowest = ~ptx::warp_max(join_in_lane(field, [](u32 a, u32 b) { return b ? max(a, ~b) : a; }));
    return speakers >= count ? lowest : 0;
  }

  DEVICE u32 any(int field) const {
    return ptx::warp_or(join_in_lane(field, [](u32 a, u32 b) { return a | b; }));
  }

  template <Topic TOPIC>
  DEVICE Message summary() const {
    if constexpr (TOPIC == Topic::VOTES) {
      return Message::about(best(), highest(2), any(3));
    } else if constexpr (TOPIC == Topic::TOTALS) {
      return Message::about(best(), sum(2), sum(3));
    } else {
      static_assert(TOPIC == Topic::COUNTS);
      return {{sum(0), sum(1), sum(2), sum(3)}};
    }
  }
};

// One warp of each worker.
struct GridReduce {
  Consumer& me;
  const Task& task;
  const int row;
  u32 round;

  // After a wait has expired the workers no longer agree, so every loop over rounds must end.
  DEVICE bool broken() const { return ptx::ballot(me.watchdog.gave_up()) != 0; }

  DEVICE int first_own_token() const { return first_token(me.args) + task.first * BLOCK_ROWS; }

  DEVICE int end_of_own_tokens() const { return first_own_token() + task.count * BLOCK_ROWS; }

  // Calls visit(token, load(token)) with the first of each pair of tokens that this lane finished in
  // HEAD, in ascending order. Many loads are in flight together.
  template <class Load, class Visit>
  DEVICE void for_own_pairs(Load load, Visit visit) const {
    for_pairs(first_own_token(), end_of_own_tokens(), load, visit);
  }

  // The same for a part of them, which begins a whole number of pairs for each lane after the first.
  template <class Load, class Visit>
  DEVICE void for_pairs(int first, int end, Load load, Visit visit) const {
    constexpr int AT_ONCE = 8;
#pragma unroll 1
    for (; first < end; first += AT_ONCE * 2 * LANES) {
      auto token_at = [&](int i) { return first + 2 * (i * LANES + me.lane); };
      decltype(load(0)) loaded[AT_ONCE] = {};
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (token_at(i) < end) {
          loaded[i] = load(token_at(i));
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        visit(token_at(i), loaded[i]);  // zeros past the end, which stand for no token
      }
    }
  }

  template <Topic TOPIC>
  DEVICE Round exchange(Message mine) {
    ++round;
    Round heard = among_workers(mine);
    if constexpr (RANKS > 1) {
      // If a wait expired, this rank's summary lacks a worker and must not count. A vote has a flag to say so.
      // Other topics have none, so the rank stays silent and the others' waits expire too.
      Message ours = heard.summary<TOPIC>();
      bool is_whole = !broken();
      ours.fields[3] |= TOPIC == Topic::VOTES && !is_whole ? GAVE_UP : 0;
      return among_ranks(ours, TOPIC == Topic::VOTES || is_whole);
    }
    return heard;
  }

  // Rounds alternate between two sets of mailboxes, since a worker may post again before a slow one has
  // read. Each round rewrites all of its set, so an old tag is never more than two behind and may wrap.
  DEVICE Round among_workers(Message mine) {
    u16 tag = round;
    int set = (2 * row + round % 2) * WORKERS * 2;
    if (me.lane < 2) {
      ptx::post(me.mailbox<ulonglong2>(task.target) + set + 2 * worker() + me.lane, mine.half(me.lane, tag));
    }
    ulonglong2 words[2 * Round::PER_LANE];
    const ulonglong2* source = me.mailbox<ulonglong2>(task.source) + set + 2 * me.lane;
    u32 wanted = low_bits((WORKERS - me.lane + LANES - 1) / LANES * 2);
    me.receive(words, wanted, tag, [&](int i) { return source + i / 2 * 2 * LANES + i % 2; });
    Round heard;
#pragma unroll
    for (int i = 0; i < Round::PER_LANE; ++i) {
      heard.messages[i] = Message::from(words[2 * i], words[2 * i + 1]);
    }
    return heard;
  }

  // Worker 0 speaks for its rank, and only once all its workers have: so they have read the round before.
  DEVICE Round among_ranks(Message ours, bool speaks) {
    static_assert(2 * RANKS <= LANES, "a lane posts each half of each rank's copy");
    constexpr int HALF_WORDS = MESSAGE_WORDS / 2;
    u16 tag = round;
    u32 set = task.exchange + (2 * row + round % 2) * MESSAGE_WORDS;
    if (speaks && worker() == 0 && me.lane < 2 * RANKS) {
      post_to_rank(me.args, me.lane / 2, set + me.lane % 2 * HALF_WORDS, ours.half(me.lane % 2, tag));
    }
    ulonglong2 words[2];
    me.receive(words, me.lane < RANKS ? 0b11 : 0, tag,
               [&](int half) { return InboxAddress<ulonglong2>(me.args, me.lane, set + half * HALF_WORDS); });
    if (ptx::ballot(staleness(words[0], tag) | staleness(words[1], tag))) {
      me.watchdog.give_up();  // a rank is lost
    }
    return {{Message::from(words[0], words[1])}};
  }
};
