// Where this block stands among the ranks of a split model, and how it reaches the others.
//
// An inbox has a section for each sender. A rank posts tagged words to its section in every inbox, its own
// included, and polls only its own inbox: no load ever crosses a link.
#pragma once
#include "generated.cuh"
#include "ptx/memory.cuh"

// This block's place among its rank's.
DEVICE u32 worker() { return LAUNCH_RANKS == 1 ? blockIdx.x : blockIdx.x % WORKERS; }

DEVICE const Arguments& own_arguments(const Launch& launch) {
  return launch.ranks[LAUNCH_RANKS == 1 ? 0 : blockIdx.x / WORKERS];
}

// Of this rank's part of the vocabulary.
DEVICE int first_token(const Arguments& args) { return RANKS == 1 ? 0 : args.rank * VOCAB_SHARD; }

// `offset` counts 32-bit words from the start of a section.
template <class Words>
DEVICE void post_to_rank(const Arguments& args, int rank, u32 offset, Words words) {
  ptx::post<ptx::Scope::RANKS>(reinterpret_cast<Words*>(args.outboxes[rank] + offset), words);
}

template <class Words>
DEVICE void post_to_every_rank(const Arguments& args, u32 offset, Words words) {
#pragma unroll 1
  for (int rank = 0; rank < RANKS; ++rank) {
    post_to_rank(args, rank, offset, words);
  }
}

// A place in this rank's inbox. The type makes every poll of it take the scope of the posts.
template <class Words>
struct InboxAddress {
  const Words* words;

  DEVICE InboxAddress(const Arguments& args, int sender, u32 offset)
      : words(reinterpret_cast<const Words*>(args.inbox + sender * INBOX_WORDS + offset)) {}
};

template <class Address>
constexpr bool IS_IN_INBOX = false;

template <class Words>
constexpr bool IS_IN_INBOX<InboxAddress<Words>> = true;

template <class Words>
DEVICE Words poll(InboxAddress<Words> address) {
  return ptx::peek<ptx::Scope::RANKS>(address.words);
}

template <class Words>
DEVICE Words poll(const Words* mail) {
  return ptx::peek(mail);
}
