// A worker's shared memory. plan/shared_memory.py budgets it.
#pragma once
#include "common/dispatch.cuh"
#include "common/lanes.cuh"
#include "common/ring.cuh"
#include "generated.cuh"
#include "generated/architecture.cuh"
#include "ptx/sync.cuh"

constexpr int CONSUMERS = CONSUMER_WARPS * LANES;

// One thread can start a bulk copy of a whole tile. Pieces of 16 bytes take all the other warps.
constexpr int PRODUCERS = HAS_TMA ? 1 : THREADS - CONSUMERS;
constexpr int PRODUCER_WARPS = (PRODUCERS + LANES - 1) / LANES;

constexpr int NEW_ROWS = !SPECULATIVE ? 1 : WIDTH < MAX_DEPTH ? WIDTH : MAX_DEPTH;  // the most that one sequence has in a step

using RowSet = Either<WIDTH <= 32, u32, u64>;  // a bit for each row

static_assert(WIDTH <= 8 * sizeof(RowSet));

DEVICE int count_rows(RowSet rows) { return __popc(u32(rows)) + __popc(u32(u64(rows) >> 32)); }

constexpr bool RUNS_DRAFT = HAS_DRAFT && SPECULATIVE;  // other builds only write its context

// A token, and two floats as bits whose unsigned order is the floats' order. 0 is below them all.
struct Candidate {
  u32 score = 0;  // the highest wins
  u32 token = 0;
  u32 key = 0;  // the logit that filters judge
};

// Only the warp that finishes a row touches its state.
struct RowState {
  int token;  // this step's input
  u32 round;  // of SAMPLE's messages
  u32 flags;
  u32 top_key;  // these two are over this worker's part of the vocabulary
  Candidate best;
};

// One layer's choices. A row's experts are numbered by slot, in ascending order.
// Where the ranks divide the experts, it lists only those of this rank, and numbers them from its first.
struct Routing {
  static constexpr u8 NOT_ROUTED = 0xff;
  static constexpr int PADDED_EXPERTS = (HELD_EXPERTS + LANES - 1) / LANES * LANES;
  int used;  // how many experts any row is routed to
  float weights[WIDTH][TOP_K + SHARED_GATE];  // by slot, then that of any shared expert
  u16 experts[WIDTH * TOP_K * (1 + EXPERT_BIASES)];  // those, in ascending order; then for `in_slot`
  alignas(IS_WIDE ? 8 : 1) u8 slots[WIDTH + IS_WIDE * sizeof(RowSet)][PADDED_EXPERTS];  // by row; then for `rows_of`

  DEVICE u16& in_slot(int row, int slot) { return experts[(WIDTH + row) * TOP_K + slot]; }  // EXPERT_BIASES only

  // Those that are routed to it. IS_WIDE only.
  DEVICE RowSet& rows_of(int expert) { return reinterpret_cast<RowSet*>(slots + WIDTH)[expert]; }
};

// A speculative step's rows. Their inputs are in their RowState.
struct Drafts {
  static constexpr int ROWS = SPECULATIVE ? WIDTH : 1;
  static constexpr int SEQUENCES = (ROWS + 1) / 2;
  RowSet live;            // the rows that have an input
  int gained[SEQUENCES];  // tokens, in this launch
  u32 matches[SEQUENCES][CONSUMER_WARPS];
  int positions[IS_WIDE ? WIDTH : ROWS];        // see `plain_position` too
  int sequences[ROWS];
  int indices[ROWS];                            // among their sequence's rows
  int query_tile_rows[HEAD_SHAPE_COUNT][ROWS];  // 0 unless the row leads a query tile
  int given[ROWS];                              // the inputs that the host proposes, or NONE
  int sampled[ROWS];                            // a token or a fault
  int ends[ROWS];                               // nothing can follow what was sampled
};

// What passes between the sections of a step with a trained draft.
struct Proposals {
  static constexpr int ROWS = RUNS_DRAFT ? WIDTH : 1;
  static constexpr int CLUSTER_WORDS = DRAFT_CLUSTERS && RUNS_DRAFT ? (DRAFT_CLUSTERS + CLUSTER_RUN - 1) / CLUSTER_RUN * 4 : 1;
  int pass;             // the draft's that is running, or 0
  u32 leaves;           // the launch ends with this section, or with the context
  int last_rows[ROWS];  // each sequence's last that was accepted
  int tokens[ROWS];     // the inputs of the model's next pass
  int block_ends[ROWS];  // the last position of each row's block
  u64 floors[DRAFT_TOP_K ? ROWS : 1];  // the lowest standing of a token that each row may draft
  u32 clusters[DRAFT_CLUSTERS ? ROWS : 1][CLUSTER_WORDS];  // a bit for each whose tokens it may
};

struct Shared {
  alignas(128) u8 ring[SLOTS][SLOT_PITCH];  // SLOT_BYTES, or more for four-bit tiles
  alignas(16) u8 work[WORK_BYTES];  // the ops take turns in it
  alignas(8) float2 softmax[CONSUMER_WARPS][MOST_JOINED_QUERIES];  // each warp's maximum and total
  alignas(8) float2 qk_squares[CONSUMER_WARPS];
  // [the stream, then each kept branch][row]. Only the warp that finishes a row touches it.
  alignas(16) float residual[(1 + KEPT_BRANCHES) * WIDTH][RESIDUAL_ROWS];
  RowState rows[WIDTH];
  Routing routing;
  Drafts drafts;

  ptx::Mbarrier full[SLOTS];   // the tile has landed
  ptx::Mbarrier empty[SLOTS];  // every consumer warp is done with it
  ptx::Mbarrier routed;        // `routing` lists the next layer's experts
  u64 started;                 // the launch's first nanosecond
  u32 sealed_steps;            // steps whose keys and values a bulk copy may read; SPECULATIVE: one more
  u32 produced_steps[PRODUCER_WARPS];  // SPECULATIVE: steps that each is done with. RUNS_DRAFT: both count passes
  u32 copied_tiles;            // by the producer, of those that the lookahead is offered
  u32 leaving;                 // the consumers have left
  Proposals proposals;
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the planner's budget must cover Shared");

DEVICE int row_count(const Arguments& args) { return WIDTH == 1 ? 1 : args.row_count; }

// Of a row in a step without drafts. A wide build keeps the first step's in shared memory: its rows' arguments overflow
// the constant cache, which also serves a warp's lanes one at a time.
DEVICE int plain_position(const Arguments& args, const Shared& shared, int row, int step) {
  return (IS_WIDE ? shared.drafts.positions[row] : args.rows[row].position) + step;
}

// The producer and the consumers walk the same tiles in the same order.
using Cursor = RingCursor<SLOTS, int>;
