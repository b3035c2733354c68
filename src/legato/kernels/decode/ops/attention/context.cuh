// Which cached positions an attention unit reads, and where they lie. The producer and the
// consumers both walk them through here, so they cannot disagree.
#pragma once
#include "decode/ops/attention/shape.cuh"
#include "ptx/memory.cuh"

// Whether the task's rows are a draft's block, and each sees all the others.
DEVICE bool sees_ahead(const Task& task) { return RUNS_DRAFT && DRAFTS_IN_BLOCKS && task.window < 0; }

DEVICE int window_of(const Task& task) { return sees_ahead(task) ? ~task.window : task.window; }

DEVICE bool has_window(const Task& task) { return window_of(task); }

// The positions that the queries from `first` to `last` see. Span s of them belongs to split s % SPLITS.
template <class H>
struct Context {
  u32 oldest;
  u32 newest;

  Context() = default;

  DEVICE Context(const Task& task, int first, int last)
      : oldest(has_window(task) ? max(0, first - window_of(task) + 1) : 0), newest(last) {}

  DEVICE bool holds(u32 position) const { return position >= oldest && position <= newest; }

  // With one split at work there is nothing to merge.
  DEVICE bool is_split() const { return H::SPLITS > 1 && oldest / H::SPAN != newest / H::SPAN; }

  DEVICE u32 first_position(u32 split) const {
    u32 span = oldest / H::SPAN;
    return (span + (split + H::SPLITS - span % H::SPLITS) % H::SPLITS) * H::SPAN;
  }

  DEVICE bool is_active(u32 split) const { return first_position(split) <= newest; }

  // Calls `visit` with the first position of each of the split's tiles, oldest first.
  template <class Visit>
  DEVICE void for_each_tile(u32 split, Visit visit) const {
    u32 start = max(first_position(split), oldest / H::TILE_POSITIONS * H::TILE_POSITIONS);
#pragma unroll 1
    while (start <= newest) {
      visit(start);
      start += H::TILE_POSITIONS;
      if (start % H::SPAN == 0) {
        start += (H::SPLITS - 1) * H::SPAN;
      }
    }
  }

  DEVICE u32 tile_bytes(u32 start) const {
    return min(u32(H::TILE_STRIPS), (newest - start) / STRIP_POSITIONS + 1) * H::STRIP_BYTES;
  }
};

template <class H>
DEVICE bool is_in_split(u32 position, u32 split) {
  return position / H::SPAN % H::SPLITS == split;
}

// Which split of a row a unit attends. Rows start at different units, so that short ones spread out.
// `row_shift` in plan/head_shapes.py is the twin.
template <class H>
DEVICE u32 split_of(u32 unit, u32 row) {
  u32 shift = row * H::ROW_STRIDE + (IS_WIDE ? row / H::SPLITS : 0);
  return (unit / H::KV_HEADS + H::SPLITS - shift % H::SPLITS) % H::SPLITS;
}

// The strip that holds `position`. plan/kv_layout.py explains the blocks, in which `task.state` counts.
template <class H>
DEVICE u8* strip_address(const Arguments& args, const Task& task, int row, int kv_head, u32 position) {
  constexpr int PAGE_STRIPS = PAGE_POSITIONS / STRIP_POSITIONS;
  constexpr int PAGE_BLOCKS = H::KV_HEADS * PAGE_STRIPS * H::STRIP_BYTES / KV_BLOCK_BYTES;
  bool is_windowed = HAS_WINDOWS && has_window(task);
  u64 first = is_windowed ? u64(FULL_KV_BLOCKS) * args.pool_pages + u64(task.state - FULL_KV_BLOCKS) * args.window_pool_pages
                          : u64(task.state) * args.pool_pages;
  const int* pages = args.inputs + (is_windowed ? args.rows[row].window_pages : args.rows[row].pages);
  u64 block = first + u64(ptx::read(pages + position / PAGE_POSITIONS)) * PAGE_BLOCKS;
  if constexpr (PAGE_BLOCKS == 1) {
    return args.kv + ((block * H::KV_HEADS + kv_head) * PAGE_STRIPS + position / STRIP_POSITIONS % PAGE_STRIPS) * H::STRIP_BYTES;
  } else {
    return args.kv + block * KV_BLOCK_BYTES + (kv_head * PAGE_STRIPS + position / STRIP_POSITIONS % PAGE_STRIPS) * H::STRIP_BYTES;
  }
}
