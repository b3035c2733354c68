// The producer's side of a GEMV.
#pragma once
#include "decode/ops/gemv/tiles.cuh"

// Calls visit(first block, blocks, chunk) for each slot, in the order of the consumers: by group of row blocks, then by
// chunk of columns, then by block.
template <class Codec, class Visit>
DEVICE void for_each_slot(const GemvTiles& tiles, Visit visit) {
#pragma unroll 1
  for (int group = tiles.first; group < tiles.end; group += GROUP_BLOCKS) {
    int end = min(group + GROUP_BLOCKS, tiles.end);
#pragma unroll 1
    for (int chunk = 0; chunk < tiles.chunks; ++chunk) {
#pragma unroll 1
      for (int block = group; block < end; block += SLOT_TILES<Codec>) {
        visit(block, min(SLOT_TILES<Codec>, end - block), chunk);
      }
    }
  }
}

// Lossless tiles fill only part of their slots, so hand-offs outlast a ring of them.
template <class Codec>
constexpr bool IS_PREFETCHED = LOOKAHEAD_TILES > 0 && Codec::HAS_ESCAPES;

static_assert(!(HAS_EXPERTS && LOOKAHEAD_TILES), "no expert is known ahead");

template <class Codec>
DEVICE void copy_weights(Producer& me, const GemvTiles& tiles) {
  for_each_slot<Codec>(tiles, [&](int block, int blocks, int chunk) {
    u32 bytes = tiles.tile_bytes<Codec>(chunk);
    if constexpr (SLOT_TILES<Codec> > 2) {
      auto below = [&](const u8* above, int i) { return tiles.tile_below<Codec>(above, block + i, chunk); };
      me.fill_slot_in_parts(blocks, tiles.tile<Codec>(block, chunk), bytes, TILE_BYTES<Codec>, below);
    } else {
      Copy second;
      if (SLOT_TILES<Codec> == 2 && blocks == 2) {
        second = {tiles.tile<Codec>(block + 1, chunk), bytes, SLOT_BYTES / 2};
      }
      me.fill_slot({tiles.tile<Codec>(block, chunk), bytes}, second);
    }
    if constexpr (IS_PREFETCHED<Codec>) {
      ++me.copied_tiles;
      me.report_progress();
    }
  });
}

template <class Codec>
DEVICE void offer_weights(Lookahead& me, const GemvTiles& tiles) {
  if constexpr (IS_PREFETCHED<Codec>) {
    static_assert(SLOT_TILES<Codec> == 1, "the lookahead takes one tile for each slot");
    auto offer = [&](int block, int, int chunk) { me.offer(tiles.tile<Codec>(block, chunk), tiles.tile_bytes<Codec>(chunk)); };
    for_each_slot<Codec>(tiles, offer);
  }
}
