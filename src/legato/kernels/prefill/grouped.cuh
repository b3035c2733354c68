// A grouped matrix product: each expert's packed matrix times the inputs of the choices in its group.
//
// The tiles are read in place, so nothing is unpacked, and an expert that nobody chose costs no read.
// The grid is [share of the group][TILE_OUTPUTS rows of the matrix][expert]. A warp streams its own rows
// of the matrix into registers, and all warps share the inputs through shared memory. As in the decode
// kernel, a lane's 8 adjacent columns stand in for the scattered ones of two mmas.
#pragma once
#include "prefill/unpack.cuh"

constexpr int WARP_BLOCKS = ROW_LANES;  // row blocks of the matrix: each lane of a row ends up with one
constexpr int PANELS = TILE_ROWS / PANEL_ROWS;
constexpr int STAGE_FRAGMENTS = 2;  // the columns from one barrier to the next

static_assert(PANELS == WARPS, "each warp stages one panel of inputs");
static_assert(TILE_OUTPUTS == WARPS * WARP_BLOCKS * BLOCK_ROWS);

// Expert e has choices[bounds[e]] up to choices[bounds[e + 1]]. A choice is token * CHOSEN + slot.
struct Groups {
  const long long* choices;
  const long long* bounds;
};

// Some columns of a tile's inputs, as the A operands of two mmas for each fragment.
using Stage = uint4[STAGE_FRAGMENTS][PANELS][2][WARP_LANES];

// One warp's sums for a tile of inputs.
template <class Codec, int FRAGMENTS>
struct TileProduct {
  const Piece* own_inputs[2];  // of the two rows that this lane stages, 8 apart
  const u8* tiles;
  u32 first_block;
  u32 last_block;  // of the expert: it stands in for those past the end
  Piece inputs[STAGE_FRAGMENTS][2];
  Fetched<Codec, 1> fetched[STAGE_FRAGMENTS][WARP_BLOCKS];
  float sums[PANELS][WARP_BLOCKS][4] = {};

  // They are zeros past the last fragment.
  DEVICE void load_inputs(int first) {
#pragma unroll
    for (int i = 0; i < 2 * STAGE_FRAGMENTS; ++i) {
      const int fragment = first + i / 2;
      inputs[i / 2][i % 2] = fragment < FRAGMENTS ? own_inputs[i % 2][fragment * FRAGMENT_ROW_PIECES] : Piece{};
    }
  }

  DEVICE void load_weights(int first, int i) {
#pragma unroll
    for (int m = 0; m < WARP_BLOCKS; ++m) {
      fetched[i][m].load(tiles, FRAGMENTS, min(first_block + m, last_block), first + i, lane());
    }
  }

  DEVICE void stage_inputs(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < STAGE_FRAGMENTS; ++i) {
      const auto& [upper, lower] = inputs[i];
      stage[i][warp()][0][lane()] = {upper.x, lower.x, upper.y, lower.y};
      stage[i][warp()][1][lane()] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  DEVICE void multiply(const Stage& stage, int first, int i, int rows) {
    Piece weights[WARP_BLOCKS][1];
#pragma unroll
    for (int m = 0; m < WARP_BLOCKS; ++m) {
      fetched[i][m].weights(weights[m], tiles, first + i, lane());
    }
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      if (panel * PANEL_ROWS < rows) {
        const uint4 early = stage[i][panel][0][lane()];
        const uint4 late = stage[i][panel][1][lane()];
#pragma unroll
        for (int m = 0; m < WARP_BLOCKS; ++m) {
          ptx::mma(sums[panel][m], early, weights[m][0].x, weights[m][0].y);
        }
#pragma unroll
        for (int m = 0; m < WARP_BLOCKS; ++m) {
          ptx::mma(sums[panel][m], late, weights[m][0].z, weights[m][0].w);
        }
      }
    }
  }

  // The whole block calls this. Only the tile's first `rows` get sums.
  DEVICE void run(Stage (&stages)[2], int rows) {
    load_inputs(0);
#pragma unroll
    for (int i = 0; i < STAGE_FRAGMENTS; ++i) {
      load_weights(0, i);
    }
#pragma unroll 1
    for (int first = 0; first < FRAGMENTS; first += STAGE_FRAGMENTS) {
      Stage& stage = stages[first / STAGE_FRAGMENTS % 2];
      stage_inputs(stage);
      ptx::sync_block();  // this stage is whole, and every warp is done with the other
      load_inputs(first + STAGE_FRAGMENTS);
#pragma unroll
      for (int i = 0; i < STAGE_FRAGMENTS; ++i) {
        multiply(stage, first, i, rows);
        load_weights(first + STAGE_FRAGMENTS, i);
      }
    }
    ptx::sync_block();  // every warp is done with both stages before the next tile's first is written
  }

  // Row 8 * octet + lane() / ROW_LANES of the tile, times the 8 rows of block lane() % ROW_LANES. A lane has
  // two rows of each block, so the lanes of a row trade pairs. The whole warp calls this.
  DEVICE Floats outputs(int octet) const {
    Floats values;
#pragma unroll
    for (int i = 0; i < PIECE_ELEMENTS; ++i) {
      values.at[i] = sums[octet / 2][i / 2][octet % 2 * 2 + i % 2];
    }
#pragma unroll
    for (int distance = 1; distance < ROW_LANES; distance *= 2) {
#pragma unroll
      for (int i = 0; i < PIECE_ELEMENTS; ++i) {
        if (!(i / 2 & distance)) {
          float& low = values.at[i];
          float& high = values.at[i + 2 * distance];
          const bool keeps_high = lane() & distance;
          const float received = ptx::shuffle_xor(keeps_high ? low : high, distance);
          low = keeps_high ? received : low;
          high = keeps_high ? high : received;
        }
      }
    }
    return values;
  }
};

// An expert's matrix is OUTPUTS x COLUMNS, and SHARING choices in a row have the same row of `inputs`.
// Calls finish(choice, row block, its 8 products) once for each.
template <class Codec, int OUTPUTS, int COLUMNS, int SHARING, class Finish>
DEVICE void multiply_groups(const u8* tiles, const Piece* inputs, Groups groups, Stage (&stages)[2], Finish finish) {
  constexpr int FRAGMENTS = COLUMNS / FRAGMENT_COLUMNS;
  constexpr u32 BLOCKS = OUTPUTS / BLOCK_ROWS;
  const u32 first_block = (blockIdx.y * WARPS + warp()) * WARP_BLOCKS;
  const u32 row = lane() / ROW_LANES;
  const u32 piece = lane() % ROW_LANES;
  const u32 expert_start = blockIdx.z * BLOCKS;
  const u32 end = groups.bounds[blockIdx.z + 1];
  for (u32 first = groups.bounds[blockIdx.z] + blockIdx.x * TILE_ROWS; first < end; first += gridDim.x * TILE_ROWS) {
    auto input_of = [&](u32 tile_row) {
      const u32 choice = groups.choices[min(first + tile_row, end - 1)];  // the last stands in past the end
      return inputs + u64(choice / SHARING) * (COLUMNS / PIECE_ELEMENTS) + piece;
    };
    const u32 staged_row = warp() * PANEL_ROWS + row;
    TileProduct<Codec, FRAGMENTS> product{
        {input_of(staged_row), input_of(staged_row + 8)}, tiles, expert_start + first_block, expert_start + BLOCKS - 1};
    product.run(stages, end - first);
#pragma unroll
    for (int octet = 0; octet < TILE_ROWS / 8; ++octet) {
      const u32 member = first + 8 * octet + row;
      if (first + 8 * octet < end) {
        const Floats outputs = product.outputs(octet);
        if (member < end && first_block + piece < BLOCKS) {
          finish(u32(groups.choices[member]), first_block + piece, outputs);
        }
      }
    }
  }
}
