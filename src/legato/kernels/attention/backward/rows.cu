// What comes before and after kernel.cu. Each block of threads takes one place of the workspace.
#include "attention/backward/problem.cuh"

static_assert(THREADS == CONSUMER_WARPS * LANES);

struct Place {
  Rows rows;  // there may be none, or more than a block
  int head;

  DEVICE explicit Place(const Problem& problem) : head(blockIdx.x % problem.queries.heads) {
    const u32 block = blockIdx.x / problem.queries.heads;
    auto rows_of = [&](int sequence) { return problem.queries.of(sequence, problem.sequences); };
    int sequence = 0;
    if (problem.queries.starts) {
      for (int last = problem.sequences; sequence < last;) {
        const int middle = (sequence + last + 1) / 2;
        problem.first_block(middle, rows_of(middle)) <= block ? sequence = middle : last = middle - 1;
      }
    } else {
      sequence = block / problem.first_block(1, rows_of(1));
    }
    rows = rows_of(sequence);
    const int skipped = int(block - problem.first_block(sequence, rows)) * BLOCK_ROWS;
    rows.first += skipped;
    rows.count = skipped < 0 ? 0 : rows.count - skipped;
  }
};

DEVICE float dot(Piece a, Piece b) {
  auto pair = [](u32 a, u32 b) {
    return fmaf(ptx::low_bf16(a), ptx::low_bf16(b), ptx::high_bf16(a) * ptx::high_bf16(b));
  };
  return pair(a.x, b.x) + pair(a.y, b.y) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// Fills in the statistics, and zeroes the counters. `lse` and its gradient, if any, are [batch][head][query].
extern "C" __global__ __launch_bounds__(THREADS) void prepare(const __grid_constant__ Problem problem, Strided outputs,
                                                              Strided output_grads, const float* lse,
                                                              const float* lse_grads) {
  constexpr int ROWS_AT_ONCE = THREADS / HEAD_PIECES, ROUNDS = BLOCK_ROWS / ROWS_AT_ONCE;
  const Place place(problem);
  const int first_row = threadIdx.x / HEAD_PIECES, piece = threadIdx.x % HEAD_PIECES;
  Piece factors[ROUNDS][2] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    if (const int row = first_row + round * ROWS_AT_ONCE; row < place.rows.count) {
      factors[round][0] = outputs.pieces[outputs.start(place.rows, row, place.head) + piece];
      factors[round][1] = output_grads.pieces[output_grads.start(place.rows, row, place.head) + piece];
    }
  }
  // Of the lanes that share some rows, each writes one.
  const int row = first_row + piece * ROWS_AT_ONCE;
  const long long head = 1ll * place.rows.batch * problem.queries.heads + place.head;
  const long long at = head * problem.queries.rows + place.rows.first + row;
  const bool is_real = piece < ROUNDS && row < place.rows.count;
  const float own_lse = is_real ? lse[at] : negative_infinity();
  float delta = is_real && lse_grads ? -lse_grads[at] : 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const float product = sum_lanes<HEAD_PIECES>(dot(factors[round][0], factors[round][1]));
    delta += piece == round ? product : 0;
  }
  if (piece < ROUNDS) {
    const bool is_blind = own_lse == negative_infinity();
    problem.statistics[blockIdx.x].lse[row] = is_blind ? -own_lse : own_lse * LOG2_E;
    problem.statistics[blockIdx.x].delta[row] = is_blind ? 0 : delta;
  }
  if (threadIdx.x == 0) {
    problem.turns[blockIdx.x] = 0;
  }
  if (blockIdx.x == 0 && threadIdx.x < 2) {
    problem.claims[threadIdx.x] = 0;
  }
}

// Rounds the sums of dQ. Those that no tile of keys has added to were never written.
extern "C" __global__ __launch_bounds__(THREADS) void finish(const __grid_constant__ Problem problem) {
  float sums[4 * QuerySums::QUADS] = {};
  if (problem.turns[blockIdx.x]) {
#pragma unroll
    for (int i = 0; i < QuerySums::QUADS; ++i) {
      const float4 quad = problem.query_sums[blockIdx.x].quads[i][threadIdx.x];
      sums[4 * i] = quad.x, sums[4 * i + 1] = quad.y, sums[4 * i + 2] = quad.z, sums[4 * i + 3] = quad.w;
    }
  }
  const Place place(problem);
  const int warpgroup = warp() / GROUP_WARPS, row = QuerySums::first_row(warpgroup) + warp() % GROUP_WARPS * WARP_ROWS;
  Piece* first = problem.query_grads + problem.queries.first_piece(place.rows, row, place.head);
  write_rows(sums, problem.scale, first + QuerySums::slab(warpgroup) * (GROUP_ROWS / PIECE_ELEMENTS),
             problem.queries.heads * HEAD_PIECES, place.rows.count - row);
}
