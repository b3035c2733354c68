// One thread claims the block's tiles, and fetches their queries.
#pragma once
#include "attention/shared.cuh"

// The queries and keys of one sequence. Without pages all sequences are alike, so they count as one with more heads.
struct Span {
  int sequence = -1;
  int first_query = 0, queries = 0, keys = 0;
  u32 heads = 0;
  u32 first_claim = 0;

  DEVICE u32 tiles() const { return u32(queries + TILE_QUERIES - 1) / TILE_QUERIES; }

  // Moves on to the sequence that holds `claim`, if one does.
  DEVICE bool seek(const Problem& problem, u32 claim) {
    while (claim - first_claim >= heads * tiles()) {
      first_claim += heads * tiles();
      if (++sequence > (PAGED ? problem.sequences : 0)) {
        return false;
      }
      read(problem);
    }
    return true;
  }

  // The host cannot check lengths that are on the device, so they are clamped to the tensors. Queries after the
  // last sequence form one more, with no keys.
  DEVICE void read(const Problem& problem) {
    if constexpr (PAGED) {
      const bool real = sequence < problem.sequences;
      first_query = clamp(problem.query_starts[sequence], 0, problem.queries);
      const int stop = real ? problem.query_starts[sequence + 1] : problem.queries;
      queries = clamp(stop, first_query, problem.queries) - first_query;
      keys = real ? clamp(problem.key_counts[sequence], 0, problem.keys) : 0;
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

// Heads go in sections whose keys and values fit in L2, and a section's longest tiles go first. The section
// that is short of heads leads, since only a full one has enough small tiles to level the end of the launch.
DEVICE Place place_of(const Problem& problem, const Span& span, u32 claim) {
  const u32 tiles = span.tiles();
  u32 section_heads = min(max(u32(problem.section_keys) / max(span.keys, 1), 1) * problem.group, span.heads);
  const u32 odd_heads = span.heads % section_heads;
  u32 index = claim - span.first_claim, first_head = 0;
  if (index < odd_heads * tiles) {
    section_heads = odd_heads;
  } else {
    index -= odd_heads * tiles;
    first_head = odd_heads + index / (section_heads * tiles) * section_heads;
    index %= section_heads * tiles;
  }
  // Padding costs least in the first tile, which sees fewest keys. The last takes what aligns the diagonal.
  const int trailing = min(int(tiles) * TILE_QUERIES - span.queries, -span.keys & (ptx::WGMMA_ROWS * 2 - 1));
  return {first_head + index % section_heads, span.queries + trailing - int(index / section_heads + 1) * TILE_QUERIES};
}

DEVICE void describe(Tile& tile, const Problem& problem, const Span& span, int batch, u32 head, int first_query) {
  const int position = first_query + span.keys - span.queries;  // the last query is level with the last key
  const int first_row = max(-first_query, 0), stop_row = min(span.queries - first_query, TILE_QUERIES);
  const int oldest = position - problem.left, beyond = position + problem.right + 1;
  const int first_key = u32(max(oldest + first_row, 0)) / BLOCK_KEYS * BLOCK_KEYS;
  const int row = span.first_query + first_query;
  tile = {
      .first_key = first_key,
      .stop_key = max(min(beyond + stop_row - 1, span.keys), first_key + 1),  // even blind rows take a block
      .oldest = oldest,
      .beyond = beyond,
      .keys = span.keys,
      .sequence = PAGED ? span.sequence : batch,
      .kv_head = int(head / problem.group),
      .first_row = first_row,
      .stop_row = stop_row,
      .output_row = (1ll * batch * problem.queries + row) * problem.heads + head,
      .lse_place = (1ll * batch * problem.heads + head) * problem.queries + row,
  };
}

DEVICE void plan_tiles(const Problem& problem, const ptx::TensorMap& queries) {
  Span span;
  Seat seats;
  for (u32 claim = blockIdx.x;; claim = gridDim.x + atomicAdd(problem.claims, 1)) {
    const Seat seat = seats.take();
    Tile& tile = shared().tiles[seat.index];
    ptx::Mbarrier& full = shared().queries_full[seat.index];
    wait(shared().seat_empty[seat.index], seat.parity ^ 1);
    ptx::fence_shared_for_copies();  // outputs have passed through the seat
    if (!span.seek(problem, claim)) {
      tile.first_key = tile.stop_key = 0;
      ptx::arrive(shared().tile_planned[seat.index]);
      ptx::arrive(full);
      break;
    }
    const Place place = place_of(problem, span, claim);
    const int batch = PAGED ? 0 : place.head / problem.heads, head = place.head - batch * problem.heads;
    describe(tile, problem, span, batch, head, place.first_query);
    ptx::arrive(shared().tile_planned[seat.index]);
    ptx::arrive_expecting(full, QUERY_BYTES);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      ptx::tensor_copy(address_of(seat) + slab * QUERY_SLAB_BYTES, queries, full, slab * ptx::SLAB_COLUMNS, head,
                       span.first_query + place.first_query, batch);
    }
    wait(shared().tile_wanted, seat.index);
  }
  // The last block to leave readies the counters for the next launch.
  __threadfence();
  if (atomicInc(problem.claims + 1, gridDim.x - 1) == gridDim.x - 1) {
    atomicExch(problem.claims, 0);
  }
}
