// Attention for heads of 512, whose outputs do not fit the registers of the wgmma kernel.
//
// A row is one query head of one token, and a block takes a tile of a KV head's rows. Two warps share a panel of
// 16 rows: each has half the dimensions, and they add their halves of the scores. Keys come in steps at fixed
// positions, and a step that a row does not see changes nothing of it. So its bits are the same in any chunk.
// Splits are folded as in that kernel, and attention/merge.cu serves both.
#include "attention/splits.cuh"
#include "common/lanes.cuh"
#include "prefill/chunk.cuh"
#include "ptx/gather.cuh"

constexpr int WARPS = THREADS / LANES;
constexpr int PANEL_ROWS = 16;
constexpr int HEADS = KV_HEADS * QUERY_GROUP;
constexpr int SLICE_PIECES = HEAD_PIECES / 2;
constexpr int STEP_POSITIONS = STEP_STRIPS * STRIP_POSITIONS;
constexpr int STEP_OCTETS = STEP_POSITIONS / 8;
constexpr int SPLIT_STEPS = SPLIT_KEYS / STEP_POSITIONS;
constexpr int STEP_PIECES = STEP_STRIPS * STRIP_PIECES;
constexpr int PACKING = Kv::PACKING;
constexpr int QUERY_OPERANDS = SLICE_PIECES / 2;  // of mmas, that a warp's queries make
constexpr int STORED_OPERANDS = QUERY_OPERANDS - HELD_OPERANDS;

constexpr float NO_SCORE_YET = -1e30f;  // finite, so that a row that has seen nothing makes no NaN
constexpr float UNSEEN_SCORE = -2e30f;  // it has no weight even then

struct WideShared {
  Piece steps[2][STEP_PIECES];  // as they lie in a page
  float4 scores[WARPS][STEP_OCTETS][LANES];
  uint4 queries[STORED_OPERANDS][THREADS];  // each thread's own, for which its registers have no room
  Weighed folded[2][THREADS];               // of the splits that the block has finished
};

static_assert(TILE_ROWS == WARPS / 2 * PANEL_ROWS && sizeof(WideShared) <= SHARED_BYTES);

// `WideProblem` in ops/attention_wide.py.
struct Problem {
  const Piece* queries;
  const Piece* pages;
  const Chunk* chunk;
  const bf16* sinks;  // for each head, or null
  Piece* outputs;     // [length][head][HEAD_DIM]
  Partials partials;  // TILE_ROWS rows for each block, and then those of the segments
  u32 token_pieces, head_pieces;  // the strides of the queries
  u32 length;
  u32 window;         // 0 is the whole past
  u32 shares_splits;  // or each block folds its own, whatever the segments say
  float scale;        // from a score to log2 units
  const KvScales* kv_scales;
};

// Up to `count` positions, which end with `newest`.
struct Seen {
  u32 newest;
  u32 count;

  DEVICE u32 oldest() const { return newest + 1 - min(count, newest + 1); }

  DEVICE bool has(u32 position) const { return newest - position < count; }
};

// Starts a step's copy. Other positions' KV may hold NaN, which a weight of zero would not hide, so it becomes zero.
DEVICE void fetch_step(Piece* step, const Piece* head_pages, const u32* page_table, u32 first_position, Seen seen) {
  const u64 page = page_table[first_position / PAGE_POSITIONS];
  const Piece* strips = head_pages + page * KV_HEADS * PAGE_PIECES + place_in_page(first_position, false, 0);
  const u32 place = ptx::shared_address(step + threadIdx.x), own_position = first_position + threadIdx.x / Kv::CACHED_PIECES;
#pragma unroll
  for (int first = 0; first < STEP_PIECES; first += THREADS) {
    const u32 position = own_position + first / STRIP_PIECES * STRIP_POSITIONS + first / Kv::CACHED_PIECES % STRIP_POSITIONS;
    ptx::copy_piece_if(true, place + first * sizeof(Piece), strips + threadIdx.x + first, 0, seen.has(position) * sizeof(Piece));
  }
}

// One warp's half of a panel's softmax. Each lane has a part of two rows, 8 apart.
struct PanelSoftmax {
  using Scores = float[STEP_OCTETS][4];

  Seen seen[2];
  float maximum[2];  // in log2 units
  float total[2];    // this lane's part
  float outputs[SLICE_PIECES][4];
  uint4 held[HELD_OPERANDS ? HELD_OPERANDS : 1];  // the last of the queries

  DEVICE void start_split() {
    maximum[0] = maximum[1] = NO_SCORE_YET;
    total[0] = total[1] = 0;
#pragma unroll
    for (int i = 0; i < 4 * SLICE_PIECES; ++i) {
      outputs[i / 4][i % 4] = 0;
    }
  }

  DEVICE static u32 first_piece() { return warp() % 2 * SLICE_PIECES; }

  // Of each 16 dimensions of a query or an output, this lane has two pairs. `KvFormat` says why FP8's are adjacent.
  static constexpr int LATER_PAIR = FP8_KV ? 1 : ROW_LANES;

  DEVICE static u32 first_pair() { return lane() % ROW_LANES * PACKING; }

  DEVICE uint4& query(WideShared& shared, int operand) {
    return operand < STORED_OPERANDS ? shared.queries[operand][threadIdx.x] : held[operand - STORED_OPERANDS];
  }

  DEVICE void load_queries(WideShared& shared, const Piece* upper_head, const Piece* lower_head) {
    const u32* upper = reinterpret_cast<const u32*>(upper_head + first_piece()) + first_pair();
    const u32* lower = reinterpret_cast<const u32*>(lower_head + first_piece()) + first_pair();
#pragma unroll
    for (int i = 0; i < QUERY_OPERANDS; ++i) {
      query(shared, i) = {upper[8 * i], lower[8 * i], upper[8 * i + LATER_PAIR], lower[8 * i + LATER_PAIR]};
    }
  }

  // The whole block calls this.
  DEVICE void add_step(WideShared& shared, const Piece* step, u32 first_position, float scale) {
    Scores scores = {};
    multiply_keys(shared, scores, step + first_piece() / PACKING);
#pragma unroll
    for (int octet = 0; octet < STEP_OCTETS; ++octet) {
      shared.scores[warp()][octet][lane()] = {scores[octet][0], scores[octet][1], scores[octet][2], scores[octet][3]};
    }
    ptx::sync_block();  // the other half's scores are written
#pragma unroll
    for (int octet = 0; octet < STEP_OCTETS; ++octet) {
      const float4 other = shared.scores[warp() ^ 1][octet][lane()];
      scores[octet][0] += other.x;
      scores[octet][1] += other.y;
      scores[octet][2] += other.z;
      scores[octet][3] += other.w;
    }
    weigh(scores, 0, first_position, scale);
    weigh(scores, 1, first_position, scale);
    add_values(scores, step + first_piece() / PACKING);
  }

  DEVICE void multiply_keys(WideShared& shared, Scores& scores, const Piece* slice) {
    uint4 loaded[STEP_OCTETS];
#pragma unroll
    for (int i = 0; i < SLICE_PIECES / 4; ++i) {
      const uint4 early = query(shared, 2 * i), late = query(shared, 2 * i + 1);
#pragma unroll
      for (int octet = 0; octet < STEP_OCTETS; ++octet) {
        if (const int load = i / PACKING; i % PACKING == 0) {
          // A lane's few addresses plus constants, or each load would keep an address of its own in a register.
          const Piece* own = slice + place_in_page(lane() % 8, false, load % 2 * 4 + lane() / 8);
          loaded[octet] = ptx::load_matrices(own + place_in_page(8 * octet, false, load / 2 * SWIZZLE_PERIOD));
        }
        const uint4 keys = Kv::keys(loaded[octet], i % PACKING);
        Kv::mma(scores[octet], early, keys.x, keys.y);
        Kv::mma(scores[octet], late, keys.z, keys.w);
      }
    }
  }

  // Turns one row's scores into weights, and rescales what the row has summed to their maximum.
  DEVICE void weigh(Scores& scores, int row, u32 first_position, float scale) {
    float top = maximum[row];
#pragma unroll
    for (int i = 0; i < 2 * STEP_OCTETS; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      const u32 position = first_position + i / 2 * 8 + lane() % ROW_LANES * 2 + i % 2;
      score = seen[row].has(position) ? score * scale : UNSEEN_SCORE;
      top = fmaxf(top, score);
    }
    top = max_lanes<ROW_LANES>(top);
    const float decay = ptx::exp2(maximum[row] - top);
    maximum[row] = top;
    total[row] *= decay;
#pragma unroll
    for (int i = 0; i < 2 * STEP_OCTETS; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      score = ptx::exp2(score - top);
      total[row] += score;
    }
    // After the first steps, a new maximum is rare.
    if (ptx::warp_max(decay != 1.0f)) {
#pragma unroll
      for (int i = 0; i < SLICE_PIECES; ++i) {
        outputs[i][2 * row] *= decay;
        outputs[i][2 * row + 1] *= decay;
      }
    }
  }

  DEVICE void add_values(const Scores& weights, const Piece* slice) {
#pragma unroll
    for (int strip = 0; strip < STEP_STRIPS; ++strip) {
      const float(&early)[4] = weights[2 * strip];
      const float(&late)[4] = weights[2 * strip + 1];
      const uint4 rounded = {Kv::pack(early[0], early[1]), Kv::pack(early[2], early[3]), Kv::pack(late[0], late[1]),
                             Kv::pack(late[2], late[3])};
      uint4 loaded;
#pragma unroll
      for (int i = 0; i < SLICE_PIECES; i += 2) {
        if (const int piece = i / PACKING; i / 2 % PACKING == 0) {
          const Piece* own = slice + place_in_page(lane() % STRIP_POSITIONS, true, piece % SWIZZLE_PERIOD + lane() / STRIP_POSITIONS);
          loaded = ptx::load_matrices_transposed(own + strip * STRIP_PIECES + piece / SWIZZLE_PERIOD * SWIZZLE_PERIOD);
        }
        const uint4 values = Kv::values(loaded, i / 2 % PACKING);
        Kv::mma(outputs[i], rounded, values.x, values.y);
        Kv::mma(outputs[i + 1], rounded, values.z, values.w);
      }
    }
  }

  // This lane's `quad`-th four sums of a row, as `Partials` has them.
  DEVICE float4 sums(int row, int quad) const {
    const float *first = outputs[2 * quad] + 2 * row, *second = outputs[2 * quad + 1] + 2 * row;
    return FP8_KV ? float4{first[0], second[0], first[1], second[1]} : float4{first[0], first[1], second[0], second[1]};
  }
};

// A tile of one KV head's rows of a segment: with all its past, or with one split if the segment shares those.
struct Item {
  const Segment* segment;
  u32 kv_head, first_row, split;
  bool is_shared;

  // False if the chunk has fewer. A segment's last tile has the most keys, so it goes first.
  DEVICE bool find(const Problem& problem, u32 index) {
    for (u32 each = 0; each < problem.chunk->segment_count; ++each) {
      segment = &problem.chunk->segment(each);
      is_shared = problem.shares_splits && segment->partials != UNSPLIT;
      const u32 tiles = (rows() + TILE_ROWS - 1) / TILE_ROWS;
      const u32 splits = is_shared ? (segment->start + segment->count - 1) / SPLIT_KEYS + 1 : 1;
      if (index < splits * tiles * KV_HEADS) {
        kv_head = index % KV_HEADS;
        first_row = (tiles - 1 - index / KV_HEADS % tiles) * TILE_ROWS;
        split = index / KV_HEADS / tiles;
        return true;
      }
      index -= splits * tiles * KV_HEADS;
    }
    return false;
  }

  DEVICE u32 rows() const { return segment->count * QUERY_GROUP; }

  // One of this lane's two, within the tile.
  DEVICE static u32 own_row(int half) { return warp() / 2 * PANEL_ROWS + lane() / ROW_LANES + 8 * half; }

  // The last row stands in for those that only pad the tile.
  DEVICE u32 token(u32 row) const { return segment->first_row + min(first_row + row, rows() - 1) / QUERY_GROUP; }

  DEVICE u32 head(u32 row) const { return kv_head * QUERY_GROUP + (first_row + row) % QUERY_GROUP; }

  DEVICE Seen seen_by(const Problem& problem, u32 row) const {
    return {segment->position_of(token(row)), problem.window ? problem.window : 1u << 31};
  }

  DEVICE const Piece* query(const Problem& problem, u32 row) const {
    return problem.queries + token(row) * problem.token_pieces + head(row) * problem.head_pieces;
  }

  // Where a row's unfinished result lies.
  DEVICE u32 place(u32 row) const {
    return !is_shared ? blockIdx.x * TILE_ROWS + row
                      : gridDim.x * TILE_ROWS + segment->partials * HEADS + (split * KV_HEADS + kv_head) * rows() + first_row + row;
  }
};

// Folds the split with any earlier ones of this block. The result is the output if `is_final`, and else stays partial.
DEVICE void end_split(const Problem& problem, WideShared& shared, const Item& item, const PanelSoftmax& softmax, bool folds, bool is_final) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = Item::own_row(half);
    Weighed weighed = {softmax.maximum[half], sum_lanes<ROW_LANES>(softmax.total[half])};
    const float2 factors = folds ? weighed.fold(shared.folded[half][threadIdx.x]) : float2{};
    shared.folded[half][threadIdx.x] = weighed;
    if (item.first_row + row >= item.rows()) {
      continue;
    }
    if (item.is_shared && warp() % 2 == 0 && lane() % ROW_LANES == 0) {
      problem.partials.weighed[item.place(row)] = weighed;
    }
    const float inverse = weighed.inverse(problem.sinks, item.head(row)) * value_scale<FP8_KV>(problem.kv_scales, item.kv_head);
    float4* partial = problem.partials.sums + (item.place(row) * HEAD_PIECES + softmax.first_piece()) * 2 + lane() % ROW_LANES;
    Piece* head = problem.outputs + (item.token(row) * HEADS + item.head(row)) * HEAD_PIECES + softmax.first_piece();
    u32* output = reinterpret_cast<u32*>(head) + softmax.first_pair();
#pragma unroll
    for (int quad = 0; quad < SLICE_PIECES / 2; ++quad) {
      const float4 own = softmax.sums(half, quad);
      const float4 sums = folds ? fold_sums(partial[quad * ROW_LANES], own, factors) : own;
      if (is_final) {
        const uint2 pairs = pack_bf16(scaled(sums, inverse));
        output[8 * quad] = pairs.x;
        output[8 * quad + softmax.LATER_PAIR] = pairs.y;
      } else {
        partial[quad * ROW_LANES] = sums;
      }
    }
  }
}

DEVICE void attend_item(const Problem& problem, WideShared& shared, const Item& item) {
  u32 oldest = item.seen_by(problem, 0).oldest(), newest = item.seen_by(problem, TILE_ROWS - 1).newest;
  if (item.is_shared) {
    oldest = item.split * SPLIT_KEYS;
    newest = min(newest, oldest + SPLIT_KEYS - 1);
  }
  const u32* page_table = problem.chunk->page_table(*item.segment, problem.window);
  auto fetch = [&](u32 step) {
    if (step * STEP_POSITIONS <= newest) {
      const Piece* head_pages = problem.pages + item.kv_head * PAGE_PIECES;
      fetch_step(shared.steps[step % 2], head_pages, page_table, step * STEP_POSITIONS, {newest, newest + 1 - oldest});
    }
  };
  u32 step = oldest / STEP_POSITIONS;
  fetch(step);
  PanelSoftmax softmax;
  softmax.seen[0] = item.seen_by(problem, Item::own_row(0));
  softmax.seen[1] = item.seen_by(problem, Item::own_row(1));
  softmax.load_queries(shared, item.query(problem, Item::own_row(0)), item.query(problem, Item::own_row(1)));
#pragma unroll 1
  for (bool folds = false; step * STEP_POSITIONS <= newest; folds = true) {
    softmax.start_split();
#pragma unroll 1
    do {
      ptx::wait_for_pieces();
      ptx::sync_block();  // this step has landed, and every warp is done with the last one and its scores
      fetch(step + 1);
      softmax.add_step(shared, shared.steps[step % 2], step * STEP_POSITIONS, problem.scale);
    } while (++step % SPLIT_STEPS && step * STEP_POSITIONS <= newest);
    end_split(problem, shared, item, softmax, folds, !item.is_shared && step * STEP_POSITIONS > newest);
  }
  ptx::sync_block();  // every warp is done with the steps before the next item's replace them
}

// Any number of blocks take the items in turn. Padding gets zeros.
extern "C" __global__ __launch_bounds__(THREADS) void attend_wide(Problem problem) {
  constexpr u32 TOKEN_PIECES = HEADS * HEAD_PIECES;
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  for (u32 piece = problem.chunk->count * TOKEN_PIECES + thread; piece < problem.length * TOKEN_PIECES; piece += gridDim.x * THREADS) {
    problem.outputs[piece] = {};
  }
  Item item;
  // Items shrink as they go, so every other round runs backwards, which evens out the blocks' work.
#pragma unroll 1
  for (u32 round = 0; item.find(problem, round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x)); ++round) {
    attend_item(problem, *reinterpret_cast<WideShared*>(ptx::shared_memory()), item);
  }
}
