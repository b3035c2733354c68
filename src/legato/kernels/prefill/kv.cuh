// Keys and values on their way into one layer's pages, and out again. ops/kv_cache.py has the layout.
#pragma once
#include "prefill/piece.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE_ELEMENTS;
constexpr int HEAD_LANES = HEAD_PIECES / 2;  // a lane holds the two pieces that RoPE turns together
constexpr int PAGE_STRIPS = PAGE_POSITIONS / STRIP_POSITIONS;

// Where a piece lies in the layer's pages. `head` counts the key heads and then the value heads.
DEVICE u64 stored_place(u64 slot, u32 head, u32 piece) {
  const u64 page = slot / PAGE_POSITIONS;
  const u64 strip = (page * KV_HEADS + head % KV_HEADS) * PAGE_STRIPS + slot % PAGE_POSITIONS / STRIP_POSITIONS;
  const u64 row = (2 * strip + head / KV_HEADS) * STRIP_POSITIONS + slot % STRIP_POSITIONS;
  return row * HEAD_PIECES + (piece ^ (slot % SWIZZLE_PERIOD));
}

DEVICE void rotate(Floats& low, Floats& high, const Floats& cosines, const Floats& sines) {
#pragma unroll
  for (int i = 0; i < PIECE_ELEMENTS; ++i) {
    const float turned_low = low.at[i] * cosines.at[i] - high.at[i] * sines.at[i];
    high.at[i] = high.at[i] * cosines.at[i] + low.at[i] * sines.at[i];
    low.at[i] = turned_low;
  }
}

// Applies QK norm (unless `gains` is null) and RoPE to `qkv` in place, and stores its keys and values.
// One block for each position. A row whose slot is NO_SLOT only pads the chunk, and is left alone.
KERNEL void rotate_and_store(Piece* __restrict__ qkv, const Piece* __restrict__ gains,
                             const Floats* __restrict__ rope, const long long* __restrict__ slots,
                             Piece* __restrict__ pages, u32 start, u32 query_heads) {
  const u32 position = start + blockIdx.x;
  const long long slot = slots[position];
  if (slot == NO_SLOT) {
    return;
  }
  const u32 low_piece = threadIdx.x % HEAD_LANES;
  const u32 high_piece = low_piece + HEAD_LANES;
  const Floats cosines = rope[position * HEAD_PIECES + low_piece];
  const Floats sines = rope[position * HEAD_PIECES + high_piece];
  const u32 heads = query_heads + 2 * KV_HEADS;
  // Every thread makes every pass, as the sum over a head's lanes needs whole warps.
  for (u32 first = 0; first < heads; first += THREADS / HEAD_LANES) {
    const u32 head = first + threadIdx.x / HEAD_LANES;
    const u32 row = (blockIdx.x * heads + head) * HEAD_PIECES;
    Floats low = widen(head < heads ? qkv[row + low_piece] : Piece{});
    Floats high = widen(head < heads ? qkv[row + high_piece] : Piece{});
    const float mean_square = sum_over_lanes<HEAD_LANES>(sum_of_squares(low) + sum_of_squares(high)) / HEAD_DIM;
    if (head < query_heads + KV_HEADS) {
      if (gains) {
        const Piece* gain = head < query_heads ? gains : gains + HEAD_PIECES;
        low = normed(low, mean_square, gain[low_piece]);
        high = normed(high, mean_square, gain[high_piece]);
      }
      rotate(low, high, cosines, sines);
      qkv[row + low_piece] = narrow(low);
      qkv[row + high_piece] = narrow(high);
    }
    if (head >= query_heads && head < heads) {
      pages[stored_place(slot, head - query_heads, low_piece)] = narrow(low);
      pages[stored_place(slot, head - query_heads, high_piece)] = narrow(high);
    }
  }
}

// Copies the KV of `slots` to [slot][key, value][kv head][HEAD_DIM]. One block for each slot.
KERNEL void gather_kv(const Piece* __restrict__ pages, const long long* __restrict__ slots,
                      Piece* __restrict__ outputs) {
  constexpr int SLOT_PIECES = 2 * KV_HEADS * HEAD_PIECES;
  const long long slot = slots[blockIdx.x];
  for (u32 piece = threadIdx.x; piece < SLOT_PIECES; piece += THREADS) {
    const u64 place = stored_place(slot, piece / HEAD_PIECES, piece % HEAD_PIECES);
    outputs[u64(blockIdx.x) * SLOT_PIECES + piece] = pages[place];
  }
}
