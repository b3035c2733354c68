// What the roles of a block share. A tile of rows stays in shared memory, and blocks of the other side stream past it.
//
//   Pass     The tile, its own   Streamed   Sums
//   ALL      128 keys: K, V      Q, dO      dK and dV, and a term of each block's dQ
//   KEYS     64 keys: K, V       Q, dO      dV in one warpgroup, and dK in the other
//   QUERIES  128 queries: Q, dO  K, V       dQ
#pragma once
#include "attention/backward/problem.cuh"
#include "common/pipeline.cuh"

constexpr bool OWNS_KEYS = PASS != Pass::QUERIES;
constexpr int ADDERS = PASS == Pass::ALL ? 2 : 0;  // warps

// Each side has two tensors.
enum Part {
  SCORING,  // Q or K, whose product is the scores
  VALUING,  // dO or V, whose product is dP
};

constexpr int SLABS = HEAD_DIM / ptx::SLAB_COLUMNS;
constexpr int OWN_SLAB_BYTES = TILE_ROWS * ptx::SLAB_ROW_BYTES;
constexpr int BLOCK_SLAB_BYTES = BLOCK_ROWS * ptx::SLAB_ROW_BYTES;
constexpr int OWN_BYTES = SLABS * OWN_SLAB_BYTES;
constexpr int SLOT_BYTES = SLABS * BLOCK_SLAB_BYTES;

struct Maps {
  ptx::TensorMap own[2], streamed[2];
};

DEVICE const Side& own_side(const Problem& problem) { return OWNS_KEYS ? problem.keys : problem.queries; }

DEVICE const Side& streamed_side(const Problem& problem) { return OWNS_KEYS ? problem.queries : problem.keys; }

// The heads that stream past a tile. The gradients of a KV head are sums over its group.
DEVICE int streamed_heads(const Problem& problem) { return OWNS_KEYS ? problem.group : 1; }

constexpr int NO_TILE_LEFT = -1;

// Rows count from their sequence's first.
struct Tile {
  int steps;
  int last_block;      // the first row of the streamed block that it starts with
  int first_row;       // of its own
  int rows;            // that are not padding, or more
  int oldest, beyond;  // its row r meets the streamed rows from oldest + r up to beyond + r, as far as they exist
  int streamed_rows;
  u32 place;  // in the workspace: of its sequence's first block and its first head, or if it owns queries of its own
  long long first_piece;  // of its gradients
  long long first_key;    // in QUERIES, among the pieces of K
};

// A tile takes its blocks from the last to the first, and each for all heads. So under a causal mask too, each tile of
// keys reaches a block after as many steps as the tile before it, and waits least for its turn to add to dQ.
struct Step {
  int left;  // this one included
  int row;   // the block's first
  int head = 0;

  DEVICE void advance(const Problem& problem) {
    --left;
    if (++head == streamed_heads(problem)) {
      head = 0;
      row -= BLOCK_ROWS;
    }
  }

  DEVICE u32 place(const Problem& problem, const Tile& tile) const {
    return tile.place + problem.place_of(u32(row) / BLOCK_ROWS, head);
  }
};

using Seat = RingCursor<2>;   // of a tile's description
using Stage = RingCursor<2>;  // of what a step hands on
using Slot = RingCursor<SLOTS>;

struct Shared {
  u8 own[2][OWN_BYTES];
  u8 ring[SLOTS][SLOT_BYTES];
  Piece crossing[2][OWNS_KEYS ? TILE_ROWS * BLOCK_ROWS / PIECE_ELEMENTS : 1];  // between warpgroups: dS, or in KEYS P
  float4 terms[2][ADDERS ? sizeof(QuerySums) / sizeof(float4) : 1];            // of dQ
  float2 statistics[SLOTS][BLOCK_ROWS / 2];                                    // `lse` beside Q, and `delta` beside dO
  Tile tiles[2];
  ptx::Mbarrier tile_planned[2], seat_empty[2];
  ptx::Mbarrier own_full[2], own_empty[2];
  ptx::Mbarrier slot_full[SLOTS], slot_empty[SLOTS];
  ptx::Mbarrier crossed[2];
  ptx::Mbarrier term_full[2], term_empty[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 address_of(Part own) { return ptx::shared_address(shared().own) + own * OWN_BYTES; }

DEVICE u32 address_of(Slot slot) { return ptx::shared_address(shared().ring) + slot.index * SLOT_BYTES; }
