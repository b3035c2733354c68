// Attention for a short chunk with a long past, from the pages in place.
//
// So few queries would leave most SMs idle, so the pages are partitioned into splits (split-K), which a second
// kernel merges. A row is one query head of one token, and a KV head's rows share each read of its pages.
#pragma once
#include "prefill/kv.cuh"

constexpr float NO_SCORE_YET = -1e30f;  // finite, so that a row that has seen nothing makes no NaN
constexpr float UNSEEN_SCORE = -2e30f;  // it has no weight even then

static_assert(TILE_ROWS == WARPS * PANEL_ROWS, "each warp has one panel of rows");

// The positions from `oldest` to `newest`, both included.
struct Seen {
  u32 oldest;
  u32 newest;

  // A `window` of 0 is the whole past.
  DEVICE static Seen from(u32 position, u32 window) {
    return {window && position >= window ? position + 1 - window : 0, position};
  }

  DEVICE bool has(u32 position) const { return position - oldest <= newest - oldest; }
};

// A thread's part of a page, on its way to shared memory.
struct PagePart {
  Piece pieces[PAGE_PIECES / THREADS];

  // Unwritten KV may hold NaN, which a weight of zero would not hide. So it becomes zero.
  DEVICE void load(const Piece* page, u32 first_position, Seen seen) {
#pragma unroll
    for (int i = 0; i < PAGE_PIECES / THREADS; ++i) {
      const u32 piece = i * THREADS + threadIdx.x;
      const u32 offset = piece / STRIP_PIECES * STRIP_POSITIONS + piece / HEAD_PIECES % STRIP_POSITIONS;
      pieces[i] = seen.has(first_position + offset) ? page[piece] : Piece{};
    }
  }

  DEVICE void store(Piece* page) const {
#pragma unroll
    for (int i = 0; i < PAGE_PIECES / THREADS; ++i) {
      page[i * THREADS + threadIdx.x] = pieces[i];
    }
  }
};

// One warp's softmax over the pages that it has met. Each lane has a part of two rows, 8 apart.
struct PanelSoftmax {
  using Scores = float[PAGE_POSITIONS / 8][4];

  Seen seen[2];
  uint4 queries[HEAD_PIECES / 2];
  float maximum[2] = {NO_SCORE_YET, NO_SCORE_YET};  // in log2 units
  float total[2] = {};                              // this lane's part
  float outputs[HEAD_PIECES][4] = {};

  DEVICE void load_queries(const Piece* upper_head, const Piece* lower_head) {
    const u32* upper = reinterpret_cast<const u32*>(upper_head) + lane() % ROW_LANES;
    const u32* lower = reinterpret_cast<const u32*>(lower_head) + lane() % ROW_LANES;
#pragma unroll
    for (int i = 0; i < HEAD_PIECES / 2; ++i) {
      queries[i] = {upper[8 * i], lower[8 * i], upper[8 * i + 4], lower[8 * i + 4]};
    }
  }

  DEVICE void add_page(const Piece* page, u32 first_position) {
    Scores scores = {};
    multiply_keys(scores, page);
    weigh(scores, 0, first_position);
    weigh(scores, 1, first_position);
    add_values(scores, page);
  }

  DEVICE void multiply_keys(Scores& scores, const Piece* page) const {
#pragma unroll
    for (int i = 0; i < HEAD_PIECES / 4; ++i) {
#pragma unroll
      for (int octet = 0; octet < PAGE_POSITIONS / 8; ++octet) {
        const uint4 keys = ptx::load_matrices(page + place_in_page(8 * octet + lane() % 8, false, 4 * i + lane() / 8));
        ptx::mma(scores[octet], queries[2 * i], keys.x, keys.y);
        ptx::mma(scores[octet], queries[2 * i + 1], keys.z, keys.w);
      }
    }
  }

  // Turns one row's scores into weights, and rescales what the row has summed to their maximum.
  DEVICE void weigh(Scores& scores, int row, u32 first_position) {
    float top = maximum[row];
#pragma unroll
    for (int i = 0; i < PAGE_POSITIONS / ROW_LANES; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      const u32 position = first_position + i / 2 * 8 + lane() % ROW_LANES * 2 + i % 2;
      score = seen[row].has(position) ? score * SCORE_SCALE : UNSEEN_SCORE;
      top = fmaxf(top, score);
    }
    top = max_lanes<ROW_LANES>(top);
    const float decay = ptx::exp2(maximum[row] - top);
    maximum[row] = top;
    total[row] *= decay;
#pragma unroll
    for (int i = 0; i < PAGE_POSITIONS / ROW_LANES; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      score = ptx::exp2(score - top);
      total[row] += score;
    }
#pragma unroll
    for (int i = 0; i < HEAD_PIECES; ++i) {
      outputs[i][2 * row] *= decay;
      outputs[i][2 * row + 1] *= decay;
    }
  }

  DEVICE void add_values(const Scores& weights, const Piece* page) {
#pragma unroll
    for (int strip = 0; strip < PAGE_STRIPS; ++strip) {
      const float(&early)[4] = weights[2 * strip];
      const float(&late)[4] = weights[2 * strip + 1];
      const uint4 rounded = {ptx::pack_bf16(early[0], early[1]), ptx::pack_bf16(early[2], early[3]),
                             ptx::pack_bf16(late[0], late[1]), ptx::pack_bf16(late[2], late[3])};
      const u32 position = strip * STRIP_POSITIONS + lane() % STRIP_POSITIONS;
#pragma unroll
      for (int i = 0; i < HEAD_PIECES; i += 2) {
        const u32 place = place_in_page(position, true, i + lane() / STRIP_POSITIONS);
        const uint4 values = ptx::load_matrices_transposed(page + place);
        ptx::mma(outputs[i], rounded, values.x, values.y);
        ptx::mma(outputs[i + 1], rounded, values.z, values.w);
      }
    }
  }
};

// The grid is [tile of rows][kv head][split]. For each [token][head][split], `partials` gets HEAD_DIM
// weighted sums, and `softmaxes` their maximum and total.
KERNEL void attend_pages(const Piece* __restrict__ qkv, const Piece* __restrict__ pages,
                         const Chunk* __restrict__ chunk, float2* __restrict__ partials,
                         float2* __restrict__ softmaxes, u32 window) {
  __shared__ Piece page[PAGE_PIECES];
  const u32 first_row = blockIdx.x * TILE_ROWS;
  const u32 rows = chunk->count * QUERY_GROUP;
  if (first_row >= rows) {
    return;
  }
  // The last row stands in for those that only pad the tile.
  auto token_of = [&](u32 row) { return min(row, rows - 1) / QUERY_GROUP; };
  auto head_of = [&](u32 row) { return blockIdx.y * QUERY_GROUP + row % QUERY_GROUP; };
  auto query_of = [&](u32 row) { return qkv + (token_of(row) * QKV_HEADS + head_of(row)) * HEAD_PIECES; };
  auto seen_by = [&](u32 row) { return Seen::from(chunk->start + token_of(row), window); };

  const u32 upper_row = first_row + warp() * PANEL_ROWS + lane() / ROW_LANES;
  PanelSoftmax softmax{{seen_by(upper_row), seen_by(upper_row + 8)}};
  softmax.load_queries(query_of(upper_row), query_of(upper_row + 8));

  const Seen seen{seen_by(first_row).oldest, seen_by(first_row + TILE_ROWS - 1).newest};
  const u32 last_page = seen.newest / PAGE_POSITIONS;
  PagePart part;
  auto fetch = [&](u32 index) {
    if (index <= last_page) {
      part.load(pages + chunk->page_place(index, blockIdx.y), index * PAGE_POSITIONS, seen);
    }
  };
  u32 index = seen.oldest / PAGE_POSITIONS + blockIdx.z;
  for (fetch(index); index <= last_page; index += gridDim.z) {
    part.store(page);
    ptx::sync_block();  // the whole page is there before any warp reads it
    fetch(index + gridDim.z);
    softmax.add_page(page, index * PAGE_POSITIONS);
    ptx::sync_block();  // every warp is done with the page before the next replaces it
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = upper_row + 8 * half;
    const u32 place = (token_of(row) * HEADS + head_of(row)) * gridDim.z + blockIdx.z;
    const float total = sum_over_lanes<ROW_LANES>(softmax.total[half]);
    if (row >= rows) {
      continue;
    }
#pragma unroll
    for (int i = 0; i < HEAD_PIECES; ++i) {
      const float2 pair = {softmax.outputs[i][2 * half], softmax.outputs[i][2 * half + 1]};
      partials[(place * HEAD_PIECES + i) * ROW_LANES + lane() % ROW_LANES] = pair;
    }
    if (lane() % ROW_LANES == 0) {
      softmaxes[place] = {softmax.maximum[half], total};
    }
  }
}

// One thread for each of the `pieces` of the output, which is [token][head][HEAD_DIM]. Padding gets zeros.
KERNEL void merge_splits(const Floats* __restrict__ partials, const float2* __restrict__ softmaxes,
                         const Chunk* __restrict__ chunk, Piece* __restrict__ outputs, u32 pieces, u32 splits) {
  const u32 piece = blockIdx.x * THREADS + threadIdx.x;
  if (piece >= pieces) {
    return;
  }
  if (piece >= chunk->count * HEADS * HEAD_PIECES) {
    outputs[piece] = {};
    return;
  }
  const u32 first = piece / HEAD_PIECES * splits;
  float top = NO_SCORE_YET;
#pragma unroll 8
  for (u32 split = 0; split < splits; ++split) {
    top = fmaxf(top, softmaxes[first + split].x);
  }
  Floats sums = {};
  float total = 0;
#pragma unroll 8
  for (u32 split = 0; split < splits; ++split) {
    const float2 softmax = softmaxes[first + split];
    const float weight = ptx::exp2(softmax.x - top);
    total = fmaf(weight, softmax.y, total);
    add_scaled(sums, partials[(first + split) * HEAD_PIECES + piece % HEAD_PIECES], weight);
  }
  Floats mean = {};
  add_scaled(mean, sums, ptx::reciprocal(total));
  outputs[piece] = narrow(mean);
}
