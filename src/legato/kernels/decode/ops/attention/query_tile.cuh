// Where the rows of a step lie, and which of them attention takes together. The producer and the
// consumers both ask here, so they cannot disagree.
#pragma once
#include "decode/ops/attention/context.cuh"

// Consecutive rows of one sequence, which share each read of its KV. Without speculation, one row.
template <class H>
struct QueryTile {
  int row;
  int rows;
  u32 position;  // of `row`
  u32 fresh;     // of the sequence's first row. From here on, keys and values are not in the cache yet.
  u32 block_end;  // of a draft's block

  DEVICE QueryTile(const Arguments& args, const Shared& shared, int step, int row) : row(row) {
    if constexpr (SPECULATIVE) {
      rows = shared.drafts.query_tile_rows[H::INDEX][row];
      position = shared.drafts.positions[row];
      fresh = position - shared.drafts.indices[row] + H::AHEAD;
      block_end = RUNS_DRAFT && DRAFTS_IN_BLOCKS ? shared.proposals.block_ends[row] : 0;
    } else {
      rows = 1;
      position = plain_position(args, shared, row, step);
      fresh = position;
    }
  }

  DEVICE u32 position_of(int any_row) const { return position + (any_row - row); }

  // How many rows it sees, from its first on.
  DEVICE int seen_rows(const Task& task) const { return sees_ahead(task) ? block_end - position + 1 : rows; }

  // What its row at that position sees.
  DEVICE Context<H> context_at(const Task& task, u32 own) const { return Context<H>(task, own, sees_ahead(task) ? block_end : own); }

  // What its i-th row sees.
  DEVICE Context<H> context(const Task& task, int i) const { return context_at(task, position + i); }

  // What any of them sees.
  DEVICE Context<H> context(const Task& task) const { return Context<H>(task, position, position + seen_rows(task) - 1); }

  // Whether `row` leads a query tile, and a unit has anything to do for it.
  DEVICE bool needs(const Task& task, u32 unit) const {
    return rows > 0 && context(task).is_active(split_of<H>(unit, row));
  }
};
