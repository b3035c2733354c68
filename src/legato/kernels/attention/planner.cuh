// One copier claims the block's tiles, and fetches their queries.
#pragma once
#include "attention/sections.cuh"
#include "attention/shared.cuh"

constexpr int UNBOUNDED = 1 << 29;  // a side with no window: MOST_POSITIONS in ops/attention_kernel.py

using QueryBox = ptx::SlabBox<TILE_HEADS, TILE_TOKENS>;

DEVICE int split_of(u32 key) { return key / (CHUNKED ? SPLIT_KEYS : 1); }

DEVICE int key_start(const Problem& problem, int sequence) {
  return clamp(problem.key_starts[sequence], 0, problem.keys);
}

// The queries and keys of one sequence. Unless RAGGED, all are alike, so they count as one with more heads.
struct Span {
  int sequence = -1;
  int first_query = 0, queries = 0, keys = 0;
  u32 heads = 0;  // TILE_HEADS count as one
  u32 first_claim = 0;
  u32 partials = UNSPLIT;

  DEVICE u32 tiles() const { return u32(queries + TILE_TOKENS - 1) / TILE_TOKENS; }

  // Whether each split of a tile is a claim of its own.
  DEVICE bool is_shared() const { return CHUNKED && partials != UNSPLIT; }

  DEVICE u32 claims() const { return heads * tiles() * (is_shared() ? split_of(keys - 1) + 1 : 1); }

  // Moves on to the sequence that holds `claim`, if one does.
  DEVICE bool seek(const Problem& problem, u32 claim) {
    while (claim - first_claim >= claims()) {
      first_claim += claims();
      if (++sequence > (CHUNKED ? int(problem.chunk->segment_count) : RAGGED ? problem.sequences : 0)) {
        return false;
      }
      read(problem);
    }
    return true;
  }

  // The host cannot check lengths that are on the device, so they are clamped to the tensors. Queries after the
  // last sequence form one more, with no keys.
  DEVICE void read(const Problem& problem) {
    if constexpr (CHUNKED) {
      const Chunk& chunk = *problem.chunk;
      const Segment padding = {.first_row = chunk.count, .count = problem.queries - chunk.count, .partials = UNSPLIT};
      const bool real = sequence < chunk.segment_count;
      const Segment segment = real ? chunk.segment(sequence) : padding;
      first_query = segment.first_row;
      queries = segment.count;
      keys = real ? segment.start + segment.count : 0;
      heads = problem.kv_heads;
      partials = problem.shares_splits ? segment.partials : UNSPLIT;
    } else if constexpr (RAGGED) {
      const bool real = sequence < problem.sequences;
      first_query = clamp(problem.query_starts[sequence], 0, problem.queries);
      const int stop = real ? problem.query_starts[sequence + 1] : problem.queries;
      queries = clamp(stop, first_query, problem.queries) - first_query;
      if constexpr (PACKED) {
        keys = real ? max(key_start(problem, sequence + 1) - key_start(problem, sequence), 0) : 0;
      } else {
        keys = real ? clamp(problem.key_counts[sequence], 0, problem.keys) : 0;
      }
      heads = problem.heads;
    } else {
      queries = problem.queries;
      keys = problem.keys;
      heads = problem.heads * problem.sequences;
    }
  }
};

struct Place {
  u32 head;
  int first_query;  // within the sequence; negative if the tile starts with padding
};

DEVICE Place place_of(const Problem& problem, const Span& span, u32 index) {
  const u32 tiles = span.tiles();
  const u32 section_heads = max(u32(problem.section_keys) / max(span.keys, 1), 1) * problem.group;
  const auto [head, rank] = find_in_sections(index, span.heads, tiles, section_heads);
  // Padding costs least in the first tile, which sees fewest keys. The last takes what aligns the diagonal.
  const int trailing = min(int(tiles) * TILE_TOKENS - span.queries, int(-span.keys % 128u % TILE_TOKENS));
  return {head, span.queries + trailing - int(rank + 1) * TILE_TOKENS};
}

DEVICE void describe(Tile& tile, const Problem& problem, const Span& span, int batch, u32 head, int first_query) {
  const int position = first_query + span.keys - span.queries;  // the last query is level with the last key
  const int first_token = max(-first_query, 0), stop_token = min(span.queries - first_query, TILE_TOKENS);
  const int oldest = position - problem.left, beyond = position + problem.right + 1;
  const int first_key = u32(max(oldest + first_token, 0)) / BLOCK_KEYS * BLOCK_KEYS;
  const int row = span.first_query + first_query;
  tile = {
      .first_key = first_key,
      .stop_key = max(min(beyond + stop_token - 1, span.keys), first_key + 1),  // even blind rows take a block
      .oldest = oldest,
      .beyond = beyond,
      .keys = span.keys,
      .sequence = PACKED ? key_start(problem, span.sequence) : PAGED ? span.sequence : batch,
      .kv_head = int(head / problem.group),
      .first_row = first_token * TILE_HEADS,
      .stop_row = stop_token * TILE_HEADS,
      .output_row = (1ll * batch * problem.queries + row) * problem.heads + head * TILE_HEADS,
      .lse_place = (1ll * batch * problem.heads + head) * problem.queries + row,
  };
  if constexpr (SINKS) {
    tile.sink = problem.float_sinks[head] * LOG2_E;
  }
}

// Narrows a chunk's tile to one split: a shared one, or else the `split`-th or its first. Returns the split that this
// block must take next, or 0.
DEVICE int narrow_to_split(Tile& tile, const Problem& problem, const Span& span, Place place, int split) {
  const Segment& segment = problem.chunk->segment(span.sequence);
  tile.sequence = !span.keys ? 0 : problem.left < UNBOUNDED ? segment.window_pages : segment.pages;
  tile.folds = split && !span.is_shared();
  tile.first_key = max(tile.first_key, split * SPLIT_KEYS);
  const int next = split_of(tile.first_key) + 1;
  const bool goes_on = !span.is_shared() && tile.stop_key > next * SPLIT_KEYS;
  tile.stop_key = max(min(tile.stop_key, next * SPLIT_KEYS), tile.first_key + 1);
  tile.stays_partial = goes_on || span.is_shared();
  tile.partial_row = (span.is_shared() ? gridDim.x : blockIdx.x) * TILE_QUERIES;
  if (span.is_shared()) {
    const int token = span.partials * span.heads + (split * span.heads + place.head) * span.queries + place.first_query;
    tile.partial_row += token * TILE_HEADS;
  }
  return goes_on ? next : 0;
}

DEVICE u32 next_claim(const Problem& problem) { return gridDim.x + from_lead(is_lead() ? atomicAdd(problem.claims, 1) : 0); }

DEVICE void plan_tiles(const Problem& problem, const ptx::TensorMap& queries) {
  Span span;
  Seat seats;
  int split = 0;
  for (u32 claim = blockIdx.x;; claim = split ? claim : next_claim(problem)) {
    const Seat seat = seats.take();
    Tile& tile = shared().tiles[seat.index];
    ptx::Mbarrier& full = shared().queries_full[seat.index];
    wait(shared().seat_empty[seat.index], seat.parity ^ 1);
    ptx::fence_shared_for_copies();  // outputs have passed through the seat
    if (!span.seek(problem, claim)) {
      if (is_lead()) {
        tile.first_key = tile.stop_key = 0;
        ptx::arrive(shared().tile_planned[seat.index]);
      }
      ptx::arrive(full);
      break;
    }
    u32 index = claim - span.first_claim;
    if (span.is_shared()) {
      split = index / (span.heads * span.tiles());
      index %= span.heads * span.tiles();
    }
    const Place place = place_of(problem, span, index);
    const int batch = RAGGED ? 0 : place.head / problem.heads, head = place.head - batch * problem.heads;
    if (is_lead()) {
      describe(tile, problem, span, batch, head, place.first_query);
      if constexpr (CHUNKED) {
        split = narrow_to_split(tile, problem, span, place, split);
      }
      ptx::arrive(shared().tile_planned[seat.index]);
    }
    split = from_lead(split);
    begin_copies(full, TILE_TOKENS * TILE_HEADS * HEAD_DIM * sizeof(bf16));
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      ptx::tensor_copy<QueryBox>(address_of(seat) + slab * QUERY_SLAB_BYTES, queries, full, slab * ptx::SLAB_COLUMNS,
                                 head * TILE_HEADS, span.first_query + place.first_query, batch);
    }
    end_copies(full);
    wait(shared().tile_wanted, seat.index);
  }
  // The last block to leave readies the counters for the next launch.
  __threadfence();
  if (is_lead() && atomicInc(problem.claims + 1, gridDim.x - 1) == gridDim.x - 1) {
    atomicExch(problem.claims, 0);
  }
}
