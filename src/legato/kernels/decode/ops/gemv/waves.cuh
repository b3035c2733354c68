// The input of a wide build's GEMV. Registers cannot hold a chunk of every row, so it comes from L2 in waves of
// WAVE_ROWS, each fetched while the one before is multiplied. A wave has only rows that need the tiles: idle rows,
// and those that are not routed to the expert, cost nothing.
#pragma once
#include "decode/ops/gemv/input.cuh"

constexpr int WAVE_ROWS = PANELS * PANEL_ROWS;

// Those that multiply a group's tiles of a chunk.
DEVICE RowSet rows_of_tiles(const Consumer& me, const GemvTiles& tiles, int group, int chunk) {
  Routing& routing = me.shared.routing;
  if (tiles.joins_experts) {
    return routing.rows_of(tiles.expert_of_chunk(chunk));
  }
  if (tiles.stacks_experts) {
    static_assert(EXPERT_BLOCKS >= GROUP_BLOCKS, "a group has blocks of at most two experts");
    int last = min(group + GROUP_BLOCKS, tiles.end) - 1;
    return routing.rows_of(tiles.expert_of_block(group)) | routing.rows_of(tiles.expert_of_block(last));
  }
  return me.live_rows();
}

struct InputWave {
  Operands x = {};
  u32 sum_rows = 0;  // a byte each: of each panel, the two whose sums an mma gives this lane
  bool ends_chunk = false;
};

// Walks a task's waves: by group, then by chunk, then by row.
struct InputWaves {
  u8* const list;  // this warp's own: the `count` rows of the tiles, and then the others, which fill up the last wave
  int group;
  int chunk = 0;
  int first = 0;  // in `list`
  int count = 0;
  Operands fetched = {};

  DEVICE InputWaves(u8* list, const GemvTiles& tiles) : list(list), group(tiles.first) {}

  // Once the input is ready.
  DEVICE void start(const Consumer& me, const Task& task, const GemvTiles& tiles) {
    list_rows(me, tiles);
    fetch(me, task, tiles);
  }

  DEVICE InputWave take(const Consumer& me, const Task& task, const GemvTiles& tiles) {
    const u16* pairs = reinterpret_cast<const u16*>(list + first) + me.lane % ROW_LANES;
    InputWave taken = {.sum_rows = pairs[0] | u32(pairs[ROW_LANES]) << 16};
    static_assert(PANELS == 2 || !IS_WIDE);
#pragma unroll
    for (int i = 0; i < PANELS * WARP_FRAGMENTS; ++i) {
      taken.x[i % PANELS][i / PANELS] = fetched[i % PANELS][i / PANELS];
    }
    first += WAVE_ROWS;
    taken.ends_chunk = first >= count;
    if (taken.ends_chunk) {
      first = 0;
      if (++chunk == tiles.chunks) {
        chunk = 0;
        group += GROUP_BLOCKS;
      }
      if (group < tiles.end && (tiles.joins_experts || (tiles.stacks_experts && chunk == 0))) {
        list_rows(me, tiles);
      }
    }
    if (group < tiles.end) {
      fetch(me, task, tiles);
    }
    return taken;
  }

  DEVICE void list_rows(const Consumer& me, const GemvTiles& tiles) {
    const RowSet rows = rows_of_tiles(me, tiles, group, chunk);
    count = count_rows(rows);
    // Every lane has read the last list.
    ptx::sync_warp();
#pragma unroll
    for (int row = me.lane; row < WIDTH; row += LANES) {
      int before = count_rows(rows & (RowSet(1) << row) - 1);
      list[rows >> row & 1 ? before : count + row - before] = row;
    }
    // Lanes read one another's entries.
    ptx::sync_warp();
  }

  DEVICE void fetch(const Consumer& me, const Task& task, const GemvTiles& tiles) {
    const int column = me.warp * WARP_COLUMNS + me.lane % ROW_LANES * 8;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int place = first + panel * PANEL_ROWS + me.lane / ROW_LANES;
      const u32 row = list[place];
      const bool is_present = place < count;
      u32 offset = row * input_pitch(task);
      if (tiles.joins_experts && is_present) {
        offset = (row * TOP_K + me.shared.routing.slots[row][tiles.expert_of_chunk(chunk)]) * EXPERT_PITCH;
      }
      const uint4* source = me.mailbox<uint4>(task.source + (offset + tiles.first_column(chunk) + column) / 2);
#pragma unroll
      for (int i = 0; i < WARP_FRAGMENTS; ++i) {
        int reach = WHOLE_EIGHTHS ? me.warp * WARP_COLUMNS : column + i * FRAGMENT_COLUMNS;
        if (is_present && tiles.reaches(chunk, reach)) {
          fetched[panel][i] = ptx::fetch(source + i * ROW_LANES);
        } else if (HAS_EXPERTS || !WHOLE_TILES) {  // otherwise only idle rows are absent, whose sums are never read
          fetched[panel][i] = {};
        }
      }
    }
  }

  // NORM leaves each row's squares after its columns.
  DEVICE static u32 input_pitch(const Task& task) { return task.columns + (task.norm_weight != NONE ? NORM_TAIL : 0); }
};
