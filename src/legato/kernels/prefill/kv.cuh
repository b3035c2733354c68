// Heads on their way into attention and one layer's pages, and the gates on their way out.
#pragma once
#include "common/activation.cuh"
#include "prefill/chunk.cuh"
#include "prefill/shared.cuh"
#include "ptx/overlap.cuh"

constexpr int HEAD_LANES = HEAD_PIECES / 2;  // a lane holds the two pieces that RoPE rotates together
constexpr int TURNING_PIECES = ROPE_PAIRS / PIECE_ELEMENTS;
constexpr int PARTNER_PIECES = ROPE_DISTANCE / PIECE_ELEMENTS;

// `head` counts the key heads and then the value heads.
DEVICE u64 stored_place(u64 page, u32 position, u32 head, u32 piece) {
  return (page * KV_HEADS + head % KV_HEADS) * PAGE_PIECES + place_in_page(position, head >= KV_HEADS, piece);
}

DEVICE void store(Piece* pages, u64 page, u32 position, u32 head, u32 piece, const Floats& values) {
  if constexpr (FP8_KV) {
    const float* at = values.at;
    uint2* halves = reinterpret_cast<uint2*>(pages + stored_place(page, position, head, piece / 2));
    halves[piece % 2] = {narrow_to_codes({at[0], at[1], at[2], at[3]}), narrow_to_codes({at[4], at[5], at[6], at[7]})};
  } else {
    pages[stored_place(page, position, head, piece)] = narrow(values);
  }
}

DEVICE void rotate(Floats& low, Floats& high, const Floats& cosines, const Floats& sines) {
#pragma unroll
  for (int i = 0; i < PIECE_ELEMENTS; ++i) {
    const float rotated_low = low.at[i] * cosines.at[i] - high.at[i] * sines.at[i];
    high.at[i] = high.at[i] * cosines.at[i] + low.at[i] * sines.at[i];
    low.at[i] = rotated_low;
  }
}

// Unlike fminf and fmaxf, this lets NaN through.
DEVICE void clip(Floats& values) {
#pragma unroll
  for (float& value : values.at) {
    value = value > CLIP ? CLIP : value < -CLIP ? -CLIP : value;
  }
}

// Over `count` whole heads. The whole block must call it.
DEVICE float mean_square_of_heads(const Piece* heads, u32 count) {
  float squares = 0;
  for (u32 piece = threadIdx.x; piece < count * HEAD_PIECES; piece += THREADS) {
    squares += sum_of_squares(widen(heads[piece]));
  }
  const float sum = sum_over_block(squares);
  ptx::sync_block();  // every thread has read the warps' sums before the next call overwrites them
  return sum / (count * HEAD_DIM);
}

DEVICE void scale(Floats& values, float factor) {
#pragma unroll
  for (float& value : values.at) {
    value *= factor;
  }
}

// Applies QK norm, the clip and RoPE to a row's heads. Queries stay in place, and keys and values go to `pages`. A
// layer without a norm, RoPE or KV of its own passes null. One block for each row. Padding is left alone.
// With FP8 KV it applies the `scales` too, and the queries become f16.
KERNEL void rotate_and_store(Piece* qkv, u32 row_pieces, const Piece* __restrict__ norm_weights,
                             const Floats* __restrict__ rope, const Chunk* __restrict__ chunk,
                             Piece* __restrict__ pages, u32 window, const KvScales* __restrict__ scales) {
  if (blockIdx.x >= chunk->count) {
    ptx::await_previous_kernel();  // or this kernel could end before that one, which the next relies on
    return;
  }
  qkv += blockIdx.x * row_pieces;
  const Segment& segment = chunk->segment_of(blockIdx.x);
  const u32 position = segment.position_of(blockIdx.x);
  const u32 page = chunk->page_table(segment, window)[position / PAGE_POSITIONS];
  // The pieces that RoPE leaves out are paired too.
  const u32 pair = threadIdx.x % HEAD_LANES;
  const u32 low_piece = pair + (pair < PARTNER_PIECES ? 0 : PARTNER_PIECES);
  const u32 high_piece = pair + (pair < PARTNER_PIECES ? PARTNER_PIECES : HEAD_LANES);
  const bool turns = int(pair) < TURNING_PIECES && (!SKIPS_ROPE || rope);
  const Floats cosines = turns ? rope[position * 2 * TURNING_PIECES + pair] : Floats{};
  const Floats sines = turns ? rope[position * 2 * TURNING_PIECES + TURNING_PIECES + pair] : Floats{};
  ptx::await_previous_kernel();
  const float of_queries = QK_NORM_WHOLE ? mean_square_of_heads(qkv, HEADS) : 0;
  const float of_keys = QK_NORM_WHOLE ? mean_square_of_heads(qkv + HEADS * HEAD_PIECES, KV_HEADS) : 0;
  const u32 heads = HEADS + (SHARES_KV && !pages ? 0 : 2 * KV_HEADS);
  // Every thread makes every pass, as the sum over a head's lanes needs whole warps.
  for (u32 first = 0; first < heads; first += THREADS / HEAD_LANES) {
    const u32 head = first + threadIdx.x / HEAD_LANES;
    const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    Piece* pieces = qkv + (head + GATED * min(head, u32(HEADS)) - KEYS_AS_VALUES * is_value * KV_HEADS) * HEAD_PIECES;
    Floats low = widen(head < heads ? pieces[low_piece] : Piece{});
    Floats high = widen(head < heads ? pieces[high_piece] : Piece{});
    const float of_head = sum_over_lanes<HEAD_LANES>(sum_of_squares(low) + sum_of_squares(high)) / HEAD_DIM;
    if (!is_value && norm_weights && head < heads) {
      const float mean_square = !QK_NORM_WHOLE ? of_head : is_query ? of_queries : of_keys;
      const Piece* norm_weight = norm_weights + (QK_NORM_WHOLE ? head : !is_query) * HEAD_PIECES;
      low = normed(low, mean_square, norm_weight[low_piece]);
      high = normed(high, mean_square, norm_weight[high_piece]);
    }
    if (VALUE_NORM && is_value) {
      scale(low, ptx::rsqrt(of_head + NORM_EPS));
      scale(high, ptx::rsqrt(of_head + NORM_EPS));
    }
    if constexpr (CLIP > 0) {
      clip(low);
      clip(high);
    }
    if (!is_value && turns) {
      rotate(low, high, cosines, sines);
    }
    if constexpr (FP8_KV) {
      const KvScales own = scales[is_query ? head / QUERY_GROUP : (head - HEADS) % KV_HEADS];
      const float factor = is_query ? own.key() : ptx::reciprocal(is_value ? own.value() : own.key());
      scale(low, factor);
      scale(high, factor);
    }
    if (is_query) {
      if constexpr (QUERY_SCALING_PERIOD > 0) {
        const float factor = fmaf(QUERY_SCALING, logf(1 + position / max(QUERY_SCALING_PERIOD, 1)), 1.0f);
        scale(low, factor);
        scale(high, factor);
      }
      pieces[low_piece] = Kv::pack(low.at);
      pieces[high_piece] = Kv::pack(high.at);
    } else if (head < heads) {
      store(pages, page, position, head - HEADS, low_piece, low);
      store(pages, page, position, head - HEADS, high_piece, high);
    }
  }
}

// Multiplies attention's outputs by the sigmoids of the gates that follow their queries. One block for each row.
KERNEL void gate_outputs(Piece* __restrict__ outputs, const Piece* __restrict__ qkv, u32 row_pieces) {
  outputs += blockIdx.x * HEADS * HEAD_PIECES;
  qkv += blockIdx.x * row_pieces;
  for (u32 piece = threadIdx.x; piece < HEADS * HEAD_PIECES; piece += THREADS) {
    const Floats gates = widen(qkv[piece + (piece / HEAD_PIECES + 1) * HEAD_PIECES]);
    Floats values = widen(outputs[piece]);
#pragma unroll
    for (int i = 0; i < PIECE_ELEMENTS; ++i) {
      values.at[i] *= sigmoid(gates.at[i]);
    }
    outputs[piece] = narrow(values);
  }
}
