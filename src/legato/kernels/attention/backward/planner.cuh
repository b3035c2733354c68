// Which tile a claim stands for.
#pragma once
#include "attention/backward/shared.cuh"
#include "attention/sections.cuh"

// Where the copy engine finds a tile's rows, and those that stream past it.
struct Source {
  int batch;
  int own_head, own_row;
  int streamed_head, streamed_row;  // the first of each
};

// Walks through the sequences. Those that are not packed are all alike, so they count as one with more heads.
struct Planner {
  const Problem& problem;
  int sequence = -1;
  u32 first_claim = 0, heads = 0, tiles = 0;

  // Moves on to the sequence that holds `claim`, if one does.
  DEVICE bool seek(u32 claim) {
    const Side& own = own_side(problem);
    while (claim - first_claim >= heads * tiles) {
      first_claim += heads * tiles;
      if (++sequence > (own.starts ? problem.sequences : 0)) {
        return false;
      }
      heads = own.heads * (own.starts ? 1 : problem.sequences);
      tiles = u32(own.of(sequence, problem.sequences).count + TILE_ROWS - 1) / TILE_ROWS;
    }
    return true;
  }

  DEVICE Source describe(Tile& tile, u32 claim) const {
    const Side &owned = own_side(problem), &passing = streamed_side(problem);
    Rows streamed = passing.of(sequence, problem.sequences);
    streamed.count *= sequence < problem.sequences;
    const u32 fitting = u32(problem.section_rows) / max(streamed.count, 1);
    const u32 sharing = problem.group * problem.splits;  // query heads of a KV head
    const u32 section_heads = OWNS_KEYS ? max(fitting / problem.group, 1) : max(fitting, 1) * sharing;
    const RankedTile ranked = find_in_sections(claim - first_claim, heads, tiles, section_heads);
    const int own_sequence = sequence + ranked.head / owned.heads, head = ranked.head % owned.heads;
    const Rows own = owned.of(own_sequence, problem.sequences);

    // A head's tiles of keys must be claimed in the order in which they add to dQ. See adder.cuh.
    const int first_row = (OWNS_KEYS ? ranked.rank : tiles - 1 - ranked.rank) * TILE_ROWS;
    const int level = first_row + streamed.count - own.count;  // the last query is level with the last key
    const int oldest = level - (OWNS_KEYS ? problem.right : problem.left);
    const int beyond = level + (OWNS_KEYS ? problem.left : problem.right) + 1;
    const int first = max(oldest, 0);
    const int last = min(beyond + min(own.count - first_row, TILE_ROWS) - 1, streamed.count) - 1;
    const int streamed_head = OWNS_KEYS ? head * problem.group : head / sharing;
    tile = {
        .steps = first <= last ? (last / BLOCK_ROWS - first / BLOCK_ROWS + 1) * streamed_heads(problem) : 0,
        .last_block = last / BLOCK_ROWS * BLOCK_ROWS,
        .first_row = first_row,
        .rows = own.count - first_row,
        .oldest = oldest,
        .beyond = beyond,
        .streamed_rows = streamed.count,
        .place = OWNS_KEYS ? problem.place_of(problem.first_block(own_sequence, streamed), streamed_head)
                           : problem.place_of(problem.first_block(own_sequence, own) + first_row / BLOCK_ROWS, head),
        .first_piece = owned.first_piece(own, first_row, head),
        .first_key = OWNS_KEYS ? 0 : problem.key_rows.start(streamed, 0, streamed_head),
    };
    return {own.batch, OWNS_KEYS ? head / problem.splits : head, own.first + first_row, streamed_head, streamed.first};
  }
};
