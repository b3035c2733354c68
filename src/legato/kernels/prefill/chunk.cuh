// Where a chunk lies in its sequence. Kernels read this from memory, so one CUDA graph serves every place.
#pragma once
#include "prefill/shared.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE_ELEMENTS;
constexpr int STRIP_PIECES = 2 * STRIP_POSITIONS * HEAD_PIECES;
constexpr int PAGE_STRIPS = PAGE_POSITIONS / STRIP_POSITIONS;
constexpr int PAGE_PIECES = PAGE_STRIPS * STRIP_PIECES;  // of one KV head

// The sequence's page table follows it in memory.
struct Chunk {
  u32 start;  // the position of the first token
  u32 count;  // later rows only pad the chunk

  // Where one KV head's part of the sequence's page `index` starts in a layer's pages.
  DEVICE u64 page_place(u32 index, u32 kv_head) const {
    const u32* page_table = reinterpret_cast<const u32*>(this + 1);
    return (u64(page_table[index]) * KV_HEADS + kv_head) * PAGE_PIECES;
  }
};

// Where a piece of a key or value lies within its page. ops/kv_cache.py describes the layout.
DEVICE u32 place_in_page(u32 position, bool is_value, u32 piece) {
  const u32 strip = position % PAGE_POSITIONS / STRIP_POSITIONS;
  const u32 row = is_value * STRIP_POSITIONS + position % STRIP_POSITIONS;
  return strip * STRIP_PIECES + row * HEAD_PIECES + (piece ^ position % SWIZZLE_PERIOD);
}
