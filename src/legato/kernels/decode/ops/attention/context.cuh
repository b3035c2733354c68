// Which cached positions an attention unit reads, and where they lie. The producer and the
// consumers both walk them through here, so they cannot disagree.
#pragma once
#include "generated.cuh"
#include "ptx/memory.cuh"

constexpr int HEAD_BYTES = 2 * HEAD_DIM;
constexpr int STRIP_BYTES = 2 * STRIP_POSITIONS * HEAD_BYTES;  // the keys, then the values
constexpr int TILE_STRIPS = SLOT_BYTES / STRIP_BYTES;
constexpr int TILE_POSITIONS = TILE_STRIPS * STRIP_POSITIONS;

static_assert(PAGE_POSITIONS % TILE_POSITIONS == 0, "a tile must not straddle pages");
static_assert(SPAN_POSITIONS % TILE_POSITIONS == 0, "a tile must not straddle spans");

// The positions that the queries from `first` to `last` see. Span s of them belongs to split s % SPLITS.
struct Context {
  u32 oldest;
  u32 newest;

  Context() = default;

  DEVICE Context(const Task& task, int first, int last)
      : oldest(task.window ? max(0, first - task.window + 1) : 0), newest(last) {}

  DEVICE bool holds(u32 position) const { return position >= oldest && position <= newest; }

  // With one split at work there is nothing to merge.
  DEVICE bool is_split() const { return SPLITS > 1 && oldest / SPAN_POSITIONS != newest / SPAN_POSITIONS; }

  DEVICE u32 first_position(u32 split) const {
    u32 span = oldest / SPAN_POSITIONS;
    return (span + (split + SPLITS - span % SPLITS) % SPLITS) * SPAN_POSITIONS;
  }

  DEVICE bool is_active(u32 split) const { return first_position(split) <= newest; }

  // Calls `visit` with the first position of each of the split's tiles, oldest first.
  template <class Visit>
  DEVICE void for_each_tile(u32 split, Visit visit) const {
    u32 start = max(first_position(split), oldest / TILE_POSITIONS * TILE_POSITIONS);
#pragma unroll 1
    while (start <= newest) {
      visit(start);
      start += TILE_POSITIONS;
      if (start % SPAN_POSITIONS == 0) {
        start += (SPLITS - 1) * SPAN_POSITIONS;
      }
    }
  }

  DEVICE u32 tile_bytes(u32 start) const {
    return min(u32(TILE_STRIPS), (newest - start) / STRIP_POSITIONS + 1) * STRIP_BYTES;
  }
};

DEVICE bool is_in_split(u32 position, u32 split) { return position / SPAN_POSITIONS % SPLITS == split; }

// Which split of a row a unit attends. Rows start at different units, so that short ones spread out.
DEVICE u32 split_of(u32 unit, u32 row) { return (unit / KV_HEADS + SPLITS - row * ROW_STRIDE % SPLITS) % SPLITS; }

// The strip that holds `position`.
DEVICE u8* strip_address(const Arguments& args, int row, int state, int kv_head, u32 position) {
  constexpr int PAGE_STRIPS = PAGE_POSITIONS / STRIP_POSITIONS;
  u64 page = u64(state) * args.pool_pages + ptx::read(args.inputs + args.rows[row].pages + position / PAGE_POSITIONS);
  return args.kv + ((page * KV_HEADS + kv_head) * PAGE_STRIPS + position / STRIP_POSITIONS % PAGE_STRIPS) * STRIP_BYTES;
}

// A strip's rows are 16 keys and then 16 values. Within a row, 16-byte piece p lies at p ^ swizzle(row),
// so that the same piece of 8 rows lies in 8 different banks.
DEVICE int swizzle(int row) { return row % 8; }
