// A trained draft's part in a round. Its passes run in the rows that the model's pass has just left, and sample
// as the model would at the same position. What they propose becomes the inputs of the model's next pass.
//
// A chain takes one pass for each draft, in the last row that was accepted: its taps are there. A block takes
// one pass of all the sequence's rows, and with a Markov head then a short one for each draft, in that draft's row.
// A chain that DRAFTS_IN_PLACE writes no KV, and stays at the position of its first pass.
#pragma once
#include "decode/runtime/consumer.cuh"

DEVICE bool has_draft_passes(const Arguments& args) { return RUNS_DRAFT && args.draft_passes; }

// 0 while the model or the draft's context runs.
DEVICE int draft_pass(const Consumer& me) { return RUNS_DRAFT ? me.shared.proposals.pass : 0; }

// Whether this pass's tokens are not the model's, and so lie on other workers.
DEVICE bool has_own_vocab(const Consumer& me) { return (DRAFT_MAPS_TOKENS || DRAFT_VOCAB != VOCAB) && draft_pass(me); }

// The model's id of one of this pass's tokens.
DEVICE int model_token(const Consumer& me, int token) {
  return DRAFT_MAPS_TOKENS && draft_pass(me) ? ptx::read(me.args.draft_tokens + token) : token;
}

DEVICE int first_row_of(const Consumer& me, int row) {
  return RUNS_DRAFT ? me.shared.drafts.sequences[row] * me.args.depth : me.leader(row);
}

// The row of the model's next pass whose input a row of this pass guesses.
DEVICE int guessed_row(const Consumer& me, int row) {
  return DRAFTS_IN_BLOCKS ? row + DRAFTS_FROM_ANCHOR : first_row_of(me, row) + draft_pass(me);
}

// That of the input after which the model would sample what this row does.
DEVICE int sampling_position(const Consumer& me, int row) {
  constexpr int LAG = !DRAFTS_IN_BLOCKS ? 1 : DRAFTS_FROM_ANCHOR ? 0 : -1;
  return me.position(row) + (DRAFTS_IN_PLACE ? draft_pass(me) : draft_pass(me) ? LAG : 0);
}

// A block's logits then wait for the Markov head, and nothing is sampled from them yet.
DEVICE bool awaits_markov_head(const Consumer& me) { return HAS_MARKOV_HEAD && draft_pass(me) == 1; }

// This pass's logits are terms to add to the block's.
DEVICE bool is_markov_head(const Consumer& me) { return HAS_MARKOV_HEAD && draft_pass(me) > 1; }

// The block's logits are then only ranked, to find each row's DRAFT_TOP_K.
DEVICE bool finds_top_k(const Consumer& me) { return DRAFT_TOP_K && awaits_markov_head(me); }

// Whether SHORTLIST has kept the token's cluster.
DEVICE bool is_in_best_clusters(const Consumer& me, int row, int token) {
  u32 cluster = ptx::read(me.args.draft_clusters + token);
  return me.shared.proposals.clusters[row][cluster / CLUSTER_RUN * 4 + cluster % 4] >> cluster / 4 % LANES & 1;
}

// One lane of each worker, with the row's winner. Whatever a fault has made of that, a draft is some token.
DEVICE void propose(const Consumer& me, int row, u32 winner) {
  if (guessed_row(me, row) > first_row_of(me, row)) {
    me.shared.proposals.tokens[guessed_row(me, row)] = model_token(me, winner < DRAFT_VOCAB ? winner : 0);
  }
}

// A row of one of the draft's passes.
struct PassRow {
  bool is_live;
  int token;
  int position;
  int index = 0;      // among its sequence's live rows
  int rows_left = 1;  // of those, from it on
};

// Every sequence has a live row in every pass, since experts and votes need one. So where the launch has no room
// left for a draft, its row stays at the last position that there is room for.
DEVICE PassRow row_of_pass(const Consumer& me, int row, int pass) {
  const Proposals& proposals = me.shared.proposals;
  int sequence = me.shared.drafts.sequences[row];
  int first = first_row_of(me, row);
  int anchor = me.args.rows[row].position + me.shared.drafts.gained[sequence];
  int room = me.args.steps - me.shared.drafts.gained[sequence];
  if constexpr (!DRAFTS_IN_BLOCKS) {
    int ahead = DRAFTS_IN_PLACE ? -1 : min(pass - 2, room - 1);
    return {row == proposals.last_rows[sequence], proposals.tokens[first + pass - 1], anchor + ahead};
  }
  int index = row - first;
  if (pass > 1) {
    return {index == pass - 1 - DRAFTS_FROM_ANCHOR, proposals.tokens[first + pass - 2], anchor + index};
  }
  int rows = max(min(me.args.depth, room) - DRAFTS_FROM_ANCHOR, 1);
  return {index < rows, index ? MASK_TOKEN : proposals.tokens[first], anchor + index, index, rows - index};
}
