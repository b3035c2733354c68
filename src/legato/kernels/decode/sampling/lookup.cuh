// The n-gram search behind drafts. backends/sampling/lookup.py has its twin. Every worker searches the whole text for
// itself, which is quicker than dividing the search and then sharing the answer.
#pragma once
#include "decode/runtime/consumer.cuh"

constexpr int MATCH_END_BITS = 24;  // a match is its length above these bits, and the index of its end below

// A sequence's tokens: those that the launch began with, and this worker's copy of those that it has added.
struct Text {
  const int* given;
  int* added;
  int given_length;
  int length;

  DEVICE Text(const Consumer& me, int sequence) {
    const RowArguments& own = me.args.rows[sequence * me.args.depth];
    given = me.args.inputs + own.text;
    added = me.args.added_text + (worker() * Drafts::SEQUENCES + sequence) * SPECULATED_TOKENS;
    given_length = own.text_length;
    length = given_length + me.shared.drafts.gained[sequence];
  }

  DEVICE int at(int index) const {
    return ptx::read_back(index < given_length ? given + index : added + (index - given_length));
  }

  // What followed a match. At the end of the text, the drafts so far continue it.
  DEVICE int draft(u32 match, int index) const {
    int start = (match & low_bits(MATCH_END_BITS)) + 1;
    return at(start + index % (length - start));
  }
};

// The longest and then the latest match that this warp finds for the end of the text, or 0.
DEVICE u32 find_match(const Consumer& me, const Text& text) {
  constexpr int AT_ONCE = 8;
  int last = text.at(text.length - 1);
  u32 best = 0;
#pragma unroll 1
  for (int start = text.length - 2; start >= 0; start -= AT_ONCE * CONSUMERS) {
    u32 equal = 0;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      int end = start - i * CONSUMERS - int(threadIdx.x);
      equal |= (text.at(max(end, 0)) == last && end >= 0) << i;
    }
    // A thread goes backwards, so nothing can beat a match of full length.
#pragma unroll 1
    for (; equal && best >> MATCH_END_BITS < me.args.lookup_longest; equal &= equal - 1) {
      int end = start - (__ffs(equal) - 1) * CONSUMERS - int(threadIdx.x);
      int most = min(me.args.lookup_longest, end + 1);
      int length = 1;
#pragma unroll 1
      while (length < most && text.at(end - length) == text.at(text.length - 1 - length)) {
        ++length;
      }
      best = length >= me.args.lookup_shortest ? max(best, u32(length << MATCH_END_BITS | end)) : best;
    }
    ptx::sync_warp();
  }
  return ptx::warp_max(best);
}
