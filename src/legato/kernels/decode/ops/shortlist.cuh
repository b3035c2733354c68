// SHORTLIST: marks each row's TOP_CLUSTERS clusters of tokens, by their logits. The draft's head then rules out the others.
#pragma once
#include "codecs/codec.cuh"
#include "decode/runtime/op.cuh"

constexpr int CLUSTER_PITCH = (DRAFT_CLUSTERS + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS;
constexpr int CLUSTER_RUNS = Proposals::CLUSTER_WORDS / 4;
constexpr int CLUSTER_BITS = 11;

static_assert(RUNS_DRAFT && CLUSTER_RUN == 4 * LANES && DRAFT_CLUSTERS <= 1 << CLUSTER_BITS);

DEVICE void shortlist(Consumer& me, const Task& task, int row) {
  uint4 words[CLUSTER_RUNS];
  const uint4* source = me.mailbox<uint4>(task.source + row * CLUSTER_PITCH) + me.lane;
  u32 wanted = low_bits((CLUSTER_PITCH / 4 - me.lane + LANES - 1) / LANES);
  me.receive(words, wanted, me.tag(task.source_tag), [&](int run) { return source + run * LANES; });
  me.tracer.got_inputs();

  // A logit's 16 bits, and below them a number that puts the lowest cluster first. So no two keys are equal.
  u32 keys[4 * CLUSTER_RUNS];
#pragma unroll
  for (int i = 0; i < 4 * CLUSTER_RUNS; ++i) {
    u32 cluster = i / 4 * CLUSTER_RUN + 4 * me.lane + i % 4;
    u32 logit = ordered_bits(ptx::high_bf16(word_of(words[i / 4], i % 4))) >> 16;
    keys[i] = cluster < DRAFT_CLUSTERS ? logit << CLUSTER_BITS | (~cluster & low_bits(CLUSTER_BITS)) : 0;
  }
  // The highest floor that enough keys reach, a bit at a time.
  u32 floor = 0;
#pragma unroll 1
  for (u32 bit = 1 << (15 + CLUSTER_BITS); bit; bit /= 2) {
    u32 count = 0;
#pragma unroll
    for (u32 key : keys) {
      count += key >= (floor | bit);
    }
    floor |= ptx::warp_add(count) >= TOP_CLUSTERS ? bit : 0;
  }
#pragma unroll
  for (int i = 0; i < 4 * CLUSTER_RUNS; ++i) {
    u32 kept = ptx::ballot(keys[i] >= floor);
    if (me.lane == 0) {
      me.shared.proposals.clusters[row][i] = kept;
    }
  }
}

struct Shortlist : Op {
  DEVICE static void consume(Consumer& me, const Task& task) {
    me.for_own_rows([&](int row) { shortlist(me, task, row); });
  }
};
