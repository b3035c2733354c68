// One copier keeps the ring full of keys and values.
#pragma once
#include "attention/widener.cuh"

DEVICE ptx::Mbarrier& landing_of(Slot slot) { return (FP8_KV ? shared().slot_landed : shared().slot_full)[slot.index]; }

// A block of keys and its values, in tensors of [batch][key][kv head][HEAD_DIM].
struct PlainBlock {
  using Box = ptx::SlabBox<1, BLOCK_KEYS>;

  int key, kv_head, batch;

  DEVICE static PlainBlock at(const Problem&, const Tile& tile, int key) {
    return {PACKED ? tile.sequence + key : key, tile.kv_head, PACKED ? 0 : tile.sequence};
  }

  DEVICE void copy_keys(Slot to, const ptx::TensorMap& keys) const {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      ptx::tensor_copy<Box>(address_of(to) + slab * KEY_SLAB_BYTES, keys, shared().slot_full[to.index],
                            slab * ptx::SLAB_COLUMNS, kv_head, key, batch);
    }
    end_copies(landing_of(to));
  }

  DEVICE void copy_values(Slot to, const ptx::TensorMap&, const ptx::TensorMap& values) const {
    copy_keys(to, values);
  }
};

// The same in the pages of ops/kv_cache.py, whose swizzle is already that of a slab.
//
// `strips` maps [strip][key rows, then value rows][HEAD_DIM]. `windows` maps [row][the 16 rows from it on][HEAD_DIM].
struct PagedBlock {
  static constexpr int PAGES = BLOCK_KEYS / PAGE_POSITIONS;
  static constexpr int PAGE_STRIPS = PAGE_POSITIONS / STRIP_POSITIONS;

  int first_strips[PAGES];
  int written;  // positions from the block's first on

  DEVICE static PagedBlock at(const Problem& problem, const Tile& tile, int key) {
    const int* table = CHUNKED ? reinterpret_cast<const int*>(problem.chunk) + tile.sequence
                               : problem.page_table + 1ll * tile.sequence * problem.table_stride;
    const int* pages = table + u32(key) / PAGE_POSITIONS;
    PagedBlock block{.written = tile.keys - key};
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
      const u32 page = i * PAGE_POSITIONS < block.written ? __ldg(pages + i) : 0;
      block.first_strips[i] = (page * problem.kv_heads + tile.kv_head) * PAGE_STRIPS;
    }
    return block;
  }

  // Unwritten keys may hold anything: the mask replaces their scores.
  DEVICE void copy_keys(Slot to, const ptx::TensorMap& strips) const {
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
      copy_strips<PAGE_STRIPS>(to, i * PAGE_POSITIONS, strips, 0, first_strips[i]);
    }
    end_copies(landing_of(to));
  }

  // Unwritten values may hold NaN, which a weight of zero would not hide. So their strips come through a window
  // that ends with the last written row, and the copy engine fills in zeros beyond its edge.
  DEVICE void copy_values(Slot to, const ptx::TensorMap& strips, const ptx::TensorMap& windows) const {
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
      if ((i + 1) * PAGE_POSITIONS <= written) {
        copy_strips<PAGE_STRIPS>(to, i * PAGE_POSITIONS, strips, STRIP_POSITIONS, first_strips[i]);
        continue;
      }
#pragma unroll 1
      for (int strip = 0; strip < PAGE_STRIPS; ++strip) {
        const int row = i * PAGE_POSITIONS + strip * STRIP_POSITIONS;
        const int missing = clamp(row + STRIP_POSITIONS - written, 0, STRIP_POSITIONS);
        const int first_value = (2 * u32(first_strips[i] + strip) + 1) * STRIP_POSITIONS;
        copy_strips<1>(to, row, windows, missing, first_value - missing);
      }
    }
    end_copies(landing_of(to));
  }

  template <int STRIPS>
  DEVICE static void copy_strips(Slot to, int row, const ptx::TensorMap& map, int y, int z) {
    using Box = ptx::Box<FP8_KV ? PANEL_COLUMNS : ptx::SLAB_ROW_BYTES, STRIP_POSITIONS, STRIPS>;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab += FP8_KV ? PANEL_SLABS : 1) {
      const u32 place = FP8_KV ? address_of(to) + place_of_codes(row, slab)
                               : address_of(to) + slab * KEY_SLAB_BYTES + row * ptx::SLAB_ROW_BYTES;
      ptx::tensor_copy<Box>(place, map, landing_of(to), slab * ptx::SLAB_COLUMNS, y, z);
    }
  }
};

// The next slot, once it is empty. The caller must fill it, and end its copies.
DEVICE Slot reserve(Slot& slots) {
  const Slot slot = slots.take();
  wait(shared().slot_empty[slot.index], slot.parity ^ 1);
  begin_copies(landing_of(slot), SLOT_BYTES / Kv::PACKING);
  return slot;
}

constexpr int CLAIM_LEAD = 3;  // blocks from the end of a tile

template <class Block>
DEVICE void load_blocks(const Problem& problem, const ptx::TensorMap& keys, const ptx::TensorMap& values) {
  Slot slots;
  Block previous{};
  bool has_previous = false;
  auto load_previous_values = [&] {
    if (has_previous) {
      previous.copy_values(reserve(slots), keys, values);
    }
  };
  for (Seat seats;;) {
    const Seat seat = seats.take();
    wait(shared().tile_planned[seat.index], seat.parity);
    const Tile& tile = shared().tiles[seat.index];
    const int first_key = tile.first_key, stop_key = tile.stop_key;
    if (first_key == stop_key) {
      break;
    }
    // A late claim balances the blocks best, but the next queries must have time to arrive.
    const int claim_key = max(stop_key - CLAIM_LEAD * BLOCK_KEYS, first_key);
#pragma unroll 1
    for (int key = first_key; key < stop_key; key += BLOCK_KEYS) {
      const Block block = Block::at(problem, tile, key);
      if (u32(key - claim_key) < BLOCK_KEYS) {
        arrive_as_copier(shared().tile_wanted);
      }
      block.copy_keys(reserve(slots), keys);
      load_previous_values();
      previous = block;
      has_previous = true;
    }
  }
  load_previous_values();
}
