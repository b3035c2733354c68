// ptx/tensor_copy.cuh for cards without a copy engine. A whole warp makes each call, and moves the box in pieces.
//
// So every caller also names its map's box, as a type. A warp that read the box from the map would spend twenty
// instructions on each piece, and hold up the tensor cores.
#pragma once
#include "common/lanes.cuh"
#include "common/piece.cuh"
#include "generated/architecture.cuh"
#include "ptx/roles.cuh"
#include "ptx/tensor_copy.cuh"
#include "ptx/wgmma.cuh"

namespace ptx {

// Its sides go innermost first, and the fourth is 1.
template <u32 BYTES, u32 SECOND, u32 THIRD = 1, bool SWIZZLED = false>
struct Box {
  static constexpr u32 ROW_BYTES = BYTES, LAYER_ROWS = SECOND, ROWS = SECOND * THIRD;
  static constexpr u32 SWIZZLED_BITS = SWIZZLED ? BYTES - PIECE_BYTES : 0;  // the three bits from 128 on flip these
};

template <u32 SECOND, u32 THIRD = 1>
using SlabBox = Box<SLAB_ROW_BYTES, SECOND, THIRD, true>;

#if HAS_TMA
template <class Box, class... Place>
DEVICE void tensor_copy(u32 to, const TensorMap& map, Mbarrier& barrier, Place... place) {
  tensor_copy(to, map, barrier, place...);
}

template <class Box>
DEVICE void tensor_copy_hinted(u32 to, const TensorMap& map, Mbarrier& barrier, int x, int y, u64 policy) {
  tensor_copy_hinted(to, map, barrier, x, y, policy);
}
#else
// `_describe` in jit/tensor_map.py writes it. Dimensions go innermost first, and that one is whole pieces.
struct alignas(64) TensorMap {
  const u8* address;
  long long strides[3];  // of all but the innermost
  u32 sizes[4];          // the innermost in bytes
  u32 element_bytes;
  u32 unused[19];
};
static_assert(sizeof(TensorMap) == 128);

// `end_copies` in common/pipeline.cuh ties the pieces to the barrier. They take no hint for the cache, with which
// some releases of ptxas make an illegal instruction.
template <class Box>
DEVICE void tensor_copy(u32 to, const TensorMap& map, Mbarrier&, int x, int y, int z = 0, int w = 0, u64 policy = 0) {
  constexpr u32 ROW_PIECES = Box::ROW_BYTES / PIECE_BYTES, POWER_OF_TWO = ROW_PIECES & -ROW_PIECES;
  constexpr u32 ABREAST = POWER_OF_TWO < LANES ? POWER_OF_TWO : LANES;  // lanes that share a row
  constexpr u32 TURN_ROWS = LANES / ABREAST;
  constexpr bool IS_REGULAR = Box::LAYER_ROWS % TURN_ROWS == 0 || TURN_ROWS % Box::LAYER_ROWS == 0;
  const u32 lane = fresh_lane(), own_row = lane / ABREAST, own_column = lane % ABREAST * PIECE_BYTES;
  const u32 own = to + own_row * Box::ROW_BYTES + own_column, left = x * map.element_bytes + own_column;
  auto place_of = [&](int row, int layer) { return row * map.strides[0] + layer * map.strides[1]; };
  if constexpr (IS_REGULAR) {  // every turn then moves all lanes alike, by a step that is known here
    y += own_row % Box::LAYER_ROWS;
    z += own_row / Box::LAYER_ROWS;
  }
  const u8* const corner = map.address + w * map.strides[2] + place_of(y, z) + left;
#pragma unroll
  for (u32 turn = 0; turn < Box::ROWS; turn += TURN_ROWS) {
    if (turn + TURN_ROWS > Box::ROWS && turn + own_row >= Box::ROWS) {
      break;
    }
    const u32 moved = IS_REGULAR ? turn : turn + own_row, row = moved % Box::LAYER_ROWS, layer = moved / Box::LAYER_ROWS;
    const bool exists = (y + row < map.sizes[1]) & (z + layer < map.sizes[2]) & (u32(w) < map.sizes[3]);
#pragma unroll
    for (u32 column = 0; column < Box::ROW_BYTES; column += ABREAST * PIECE_BYTES) {
      const u32 offset = turn * Box::ROW_BYTES + column, unswizzled = own + offset % SLAB_ALIGNMENT;
      const u32 swizzled = (unswizzled ^ (unswizzled >> 3 & Box::SWIZZLED_BITS)) + (offset - offset % SLAB_ALIGNMENT);
      copy_piece_or_zeros(exists & (left + column < map.sizes[0]), swizzled, corner + place_of(row, layer) + column);
    }
  }
}

template <class Box>
DEVICE void tensor_copy_hinted(u32 to, const TensorMap& map, Mbarrier& barrier, int x, int y, u64 policy) {
  tensor_copy<Box>(to, map, barrier, x, y);
}

DEVICE void prefetch(const TensorMap&, int x = 0, int y = 0, int z = 0, int w = 0) {}

DEVICE void fence_barrier_init() {}
#endif

}  // namespace ptx
