// The tiles of one GEMV task. The producer and the consumers both find them through here, so
// they cannot disagree.
//
// To the rest of the kernel, the routed experts are one matrix: their gate and up rows lie below one
// another, and their down columns beside one another. So DOWN's sum is also the combine.
#pragma once
#include "decode/ops/residual.cuh"
#include "codecs/matrix.cuh"

constexpr int EXPERT_BLOCKS = 2 * EXPERT_WIDTH / BLOCK_ROWS;                    // of one expert's gate and up
constexpr int EXPERT_CHUNKS = (EXPERT_WIDTH + TILE_COLUMNS - 1) / TILE_COLUMNS;  // of one expert's down
constexpr int EXPERT_PITCH = EXPERT_CHUNKS * TILE_COLUMNS;                       // from slot to slot of the mailbox

constexpr bool ALWAYS_USES_TOP_K = WIDTH == 1 && !SPLITS_EXPERTS;  // or the routing says how many experts are used

// Narrow tiles of neighbouring blocks share a slot of the ring, and so its barriers: as many as have the codes of one in bf16.
template <class Codec>
constexpr int SLOT_TILES = FRAGMENT_WEIGHTS * sizeof(bf16) / Codec::FRAGMENT;

DEVICE const u8* tiles_of(const Task& task) {
  return reinterpret_cast<const u8*>(u64(u32(task.tiles_high)) << 32 | u32(task.tiles_low));
}

struct GemvTiles {
  const Routing& routing;
  const u8* const matrix;
  const u32 codec_word;
  const bool stacks_experts;
  const bool joins_experts;
  const int columns;  // of one expert, if any
  int first;          // row blocks
  int end;
  int chunks;

  DEVICE GemvTiles(const Task& task, const Routing& routing)
      : routing(routing),
        matrix(tiles_of(task)),
        codec_word(task.codec),
        stacks_experts(HAS_EXPERTS && task.epilogue == Epilogue::EXPERT_GATED),
        joins_experts(HAS_EXPERTS && task.epilogue == Epilogue::EXPERT_RESIDUAL),
        columns(task.columns),
        first(task.first),
        end(task.first + task.count),
        chunks(u32(task.columns + TILE_COLUMNS - 1) / TILE_COLUMNS) {
    if (stacks_experts) {
      u32 blocks = used() * EXPERT_BLOCKS;
      first = blocks * task.first / task.count;
      end = blocks * (task.first + 1) / task.count;
    } else if (joins_experts) {
      chunks *= used();
    }
  }

  DEVICE u32 codec() const { return codec_word % (1 << CODEC_BITS); }

  DEVICE u32 codec_bound() const { return codec_word >> CODEC_BITS; }

  DEVICE int used() const { return ALWAYS_USES_TOP_K ? TOP_K : routing.used; }

  // Other ranks may hold most or all of the routed experts.
  DEVICE bool is_empty() const { return first == end || chunks == 0; }

  DEVICE int expert_of_block(u32 block) const { return routing.experts[block / EXPERT_BLOCKS]; }

  DEVICE int expert_of_chunk(u32 chunk) const { return routing.experts[chunk / EXPERT_CHUNKS]; }

  // Among those of all the experts.
  DEVICE u32 matrix_row(u32 output) const {
    constexpr u32 ROWS = EXPERT_BLOCKS * BLOCK_ROWS;
    return stacks_experts ? expert_of_block(output / BLOCK_ROWS) * ROWS + output % ROWS : output;
  }

  DEVICE int first_column(u32 chunk) const { return (joins_experts ? chunk % EXPERT_CHUNKS : chunk) * TILE_COLUMNS; }

  // Whether a chunk reaches this far into its tile. With WHOLE_TILES that is the same for all of a task's chunks, which
  // keeps it out of the loops: only a Markov head may then be short, and it has one chunk.
  DEVICE bool reaches(int chunk, int column) const {
    return WHOLE_TILES ? !SHORT_MARKOV_HEAD || column < columns : first_column(chunk) + column < columns;
  }

  template <class Codec>
  DEVICE u32 tile_bytes(int chunk) const {
    u32 tile_columns = !WHOLE_TILES        ? min(TILE_COLUMNS, columns - first_column(chunk))
                       : SHORT_MARKOV_HEAD ? min(TILE_COLUMNS, columns)
                                           : TILE_COLUMNS;
    return Codec::HEADER + tile_columns / FRAGMENT_COLUMNS * Codec::FRAGMENT;
  }

  template <class Codec>
  DEVICE const u8* tile(u32 block, int chunk) const {
    if (stacks_experts) {
      block = expert_of_block(block) * EXPERT_BLOCKS + block % EXPERT_BLOCKS;
    } else if (joins_experts) {
      block += expert_of_chunk(chunk) * RESIDUAL_BLOCKS;
    }
    return matrix + u64(block) * bytes_of<Codec>(u32(columns) / FRAGMENT_COLUMNS) +
           u32(first_column(chunk)) / TILE_COLUMNS * bytes_of<Codec>(TILE_FRAGMENTS);
  }

  // The same for less work, from the tile of the block before.
  template <class Codec>
  DEVICE const u8* tile_below(const u8* above, u32 block, int chunk) const {
    const bool starts_expert = stacks_experts && block % EXPERT_BLOCKS == 0;
    return starts_expert ? tile<Codec>(block, chunk) : above + bytes_of<Codec>(u32(columns) / FRAGMENT_COLUMNS);
  }
};
