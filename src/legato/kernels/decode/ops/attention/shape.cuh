// The shape of an attention node's heads. A build has the code for each of its HEAD_SHAPES, which
// plan/head_shapes.py describes, and a task names its own.
#pragma once
#include "common/dispatch.cuh"
#include "common/kv_format.cuh"
#include "decode/runtime/shared.cuh"

// One of HEAD_SHAPES, with all that follows from it.
template <class Shape>
struct Heads : Shape {
  using Shape::HEAD_DIM;
  using Shape::QUERY_GROUP;
  using Kv = KvFormat<Shape::FP8_KV, HEAD_DIM>;

  static constexpr int PIECES = HEAD_DIM / PIECE_ELEMENTS;
  static constexpr int HEAD_BYTES = Kv::CACHED_PIECES * PIECE_BYTES;    // in the cache
  static constexpr int STRIP_BYTES = 2 * STRIP_POSITIONS * HEAD_BYTES;  // the keys, then the values
  static constexpr bool HALVES_STRIPS = STRIP_BYTES > SLOT_BYTES;       // the two then take a slot each
  static constexpr int TILE_STRIPS = HALVES_STRIPS ? 1 : SLOT_BYTES / STRIP_BYTES;
  static constexpr int TILE_POSITIONS = TILE_STRIPS * STRIP_POSITIONS;

  // One warp's registers cannot hold the outputs of a wide head. So a team of warps takes each strip,
  // and each of them takes a slice of the dimensions.
  static constexpr int SLICE_DIM = HEAD_DIM < MAX_SLICE_DIM ? HEAD_DIM : MAX_SLICE_DIM;
  static constexpr int SLICE_PIECES = SLICE_DIM / 8;
  static constexpr int TEAM_WARPS = HEAD_DIM / SLICE_DIM;
  static constexpr int TEAMS = CONSUMER_WARPS / TEAM_WARPS;

  static constexpr int QUERIES = Shape::QUERY_TILE_ROWS * QUERY_GROUP;  // of a query tile
  static constexpr int OCTETS = (QUERIES + 7) / 8;
  static constexpr int JOINED_QUERIES = QUERY_GROUP < 8 ? QUERY_GROUP : 8;  // at a time

  // A row of the input has each query head, followed by any gate; then the keys; then any values.
  static constexpr int QUERY_PITCH = (1 + Shape::GATED) * HEAD_DIM;
  static constexpr int QUERY_COLUMNS = Shape::HEADS * QUERY_PITCH;
  static constexpr int KEY_COLUMNS = Shape::KV_HEADS * HEAD_DIM;
  static constexpr int QKV_COLUMNS = QUERY_COLUMNS + (2 - Shape::KEYS_AS_VALUES) * KEY_COLUMNS;

  static_assert(STRIP_BYTES <= 2 * SLOT_BYTES);
  static_assert(PAGE_POSITIONS % TILE_POSITIONS == 0 || TILE_POSITIONS == 2 * PAGE_POSITIONS, "a tile is within a page, or two");
  static_assert(Shape::SPAN % TILE_POSITIONS == 0, "a tile must not straddle spans");
  static_assert(OCTETS <= 2 && Shape::QUERY_TILE_ROWS <= CONSUMER_WARPS);

  // Whether the task reads an earlier layer's KV. Its new keys and values then come from that layer's input.
  DEVICE static bool borrows_kv(const Task& task) { return Shape::SHARES_KV && task.other_source != NONE; }

  // Where a row's queries start in the mail.
  DEVICE static int queries_at(const Task& task, int row) {
    return task.source + row * (Shape::AHEAD || borrows_kv(task) ? QUERY_COLUMNS : QKV_COLUMNS);
  }
};

// Calls visit(Heads<Shape>{}) for the task's shape. Only a draft's passes have those that are AHEAD.
template <class Visit>
DEVICE void with_heads(const Task& task, Visit visit) {
  visit_type<HEAD_SHAPES>(task.shape, [&](auto shape) {
    if constexpr (RUNS_DRAFT || !decltype(shape)::AHEAD) {
      visit(Heads<decltype(shape)>{});
    }
  });
}
