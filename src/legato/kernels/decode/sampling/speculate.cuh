// Speculation's two ends of a step: assigning drafts to the rows, and accepting them.
//
// Each sequence has `depth` rows: its next input, then drafts of the tokens after it. Every row samples as if
// its input were right, with the noise that its position always has. So a draft is accepted if it is what
// the row before it sampled, and the tokens are those of plain decoding.
#pragma once
#include "decode/sampling/logits.cuh"
#include "decode/sampling/lookup.cuh"

// Whole sequences, whose rows have a lane each.
struct RowRun {
  int first;
  int count;

  DEVICE bool has(int lane) const { return lane < count; }

  // Spare lanes repeat the last.
  DEVICE int row_of(int lane) const { return first + min(lane, count - 1); }
};

// Warp 0 visits every row in such runs, and gets the union of what they return. A ballot's last bit is always spare.
template <class Visit>
DEVICE RowSet for_row_runs(const Arguments& args, Visit visit) {
  static_assert(MAX_DEPTH < LANES);
  if constexpr (WIDTH < LANES) {
    return visit(RowRun{0, args.row_count});
  } else {
    const int most = (LANES - 1) / args.depth * args.depth;
    RowSet rows = 0;
#pragma unroll 1
    for (int first = 0; first < args.row_count; first += most) {
      rows |= RowSet(visit(RowRun{first, min(most, args.row_count - first)})) << first;
    }
    return rows;
  }
}

DEVICE void start_drafts(Consumer& me) {
  Drafts& drafts = me.shared.drafts;
  if (threadIdx.x < me.args.row_count) {
    drafts.sequences[threadIdx.x] = threadIdx.x / me.args.depth;
    drafts.indices[threadIdx.x] = threadIdx.x % me.args.depth;
    drafts.given[threadIdx.x] = ptx::read(me.args.inputs + threadIdx.x);
    if constexpr (RUNS_DRAFT) {
      // A block that is cut short proposes nothing for its last rows, and other passes have no block.
      me.shared.proposals.tokens[threadIdx.x] = me.shared.proposals.block_ends[threadIdx.x] = 0;
      if constexpr (DRAFT_TOP_K > 0) {
        me.shared.proposals.floors[threadIdx.x] = 0;
      }
    }
  }
  if (threadIdx.x < Drafts::SEQUENCES) {
    drafts.gained[threadIdx.x] = 0;
  }
}

// While SMs are idle, rows spread over them. With a longer past they form query tiles, to read it less often.
template <class Shape, class... Others>
DEVICE void form_query_tiles(Drafts& drafts, int row, int index, int past, int rows_left) {
  int spans = past / Shape::SPAN + 1;
  int most = min(Shape::QUERY_TILE_ROWS, (spans * WIDTH + Shape::SPLITS - 1) / Shape::SPLITS);
  drafts.query_tile_rows[Shape::INDEX][row] = index % most == 0 ? min(most, rows_left) : 0;
  if constexpr (sizeof...(Others) > 0) {
    form_query_tiles<Others...>(drafts, row, index, past, rows_left);
  }
}

// Warp 0 sets each row's input and place, from the warps' matches or from the host's drafts. Returns the live lanes.
DEVICE u32 assign_drafts(Consumer& me, RowRun run, int step) {
  const Arguments& args = me.args;
  Drafts& drafts = me.shared.drafts;
  int row = run.row_of(me.lane);
  int lane = row - run.first;
  int sequence = drafts.sequences[row];
  int index = RUNS_DRAFT ? row - first_row_of(me, row) : drafts.indices[row];
  int token = drafts.given[row];
  int proposed = has_draft_passes(args) && step > 0 ? me.shared.proposals.tokens[row] : NONE;
  if (RUNS_DRAFT && step > 0 && !args.lookup_longest) {
    token = proposed;
  }
  if (args.lookup_longest) {
    u32 match = 0;
#pragma unroll
    for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
      match = max(match, drafts.matches[sequence][warp]);
    }
    Text text(me, sequence);
    int last = text.at(text.length - 1);
    int found = index == 0 ? last : match ? text.draft(match, index - 1) : proposed;
    // What a grammar forces comes first, if the host foresaw the input. A match that agrees may go further.
    bool differs = drafts.given[row - index] == last && token != NONE && token != found;
    token = ptx::ballot(differs) >> (lane - index) & low_bits(args.depth) ? token : found;
  }
  int ahead = drafts.gained[sequence] + index;
  u32 live = ptx::ballot(run.has(me.lane) && token != NONE && ahead < args.steps);
  int position = args.rows[row].position + ahead;
  int rows_left = __popc(live >> lane & low_bits(args.depth - index));
  if (run.has(me.lane)) {
    me.shared.rows[row].token = token;
    drafts.positions[row] = position;
    if constexpr (RUNS_DRAFT) {
      drafts.indices[row] = index;
    }
    form_query_tiles<HEAD_SHAPES>(drafts, row, index, position - index, rows_left);
    if (args.rows[row].masked && worker() == 0) {
      int input = live >> lane & 1 ? token : TOKEN_UNUSED;
      ptx::post<ptx::Scope::SYSTEM>(args.drafts_out + step * args.row_count + row, input);
    }
  }
  return live;
}

// The same for one of a trained draft's passes.
DEVICE u32 assign_pass(Consumer& me, RowRun run, int pass) {
  Drafts& drafts = me.shared.drafts;
  int row = run.row_of(me.lane);
  PassRow own = row_of_pass(me, row, pass);
  u32 live = ptx::ballot(run.has(me.lane) && own.is_live);
  if (run.has(me.lane)) {
    me.shared.rows[row].token = own.token;
    me.shared.proposals.block_ends[row] = own.position + own.rows_left - 1;
    drafts.positions[row] = own.position;
    drafts.indices[row] = own.index;
    form_query_tiles<HEAD_SHAPES>(drafts, row, own.index, own.position - own.index, own.is_live ? own.rows_left : 0);
  }
  return live;
}

// Has warp 0 assign(run) the rows of a pass, which is the model's if it is 0. All consumers call this, after a barrier.
template <class Assign>
DEVICE void place_rows(Consumer& me, int step, int pass, Assign assign) {
  const int passes = RUNS_DRAFT ? step * (1 + me.args.draft_passes) + pass : step;  // before it
  if (me.warp == 0) {
    // A producer with few tiles to copy may be a pass behind, and still reading the last one's places.
    const u32& produced = me.shared.produced_steps[u32(me.lane) % PRODUCER_WARPS];
    me.watchdog.wait([&] { return ptx::ballot(ptx::load_acquire(produced) < passes) == 0; });
    RowSet live = for_row_runs(me.args, assign);
    if (me.lane == 0) {
      me.shared.drafts.live = live;
    }
    // Lane 0 speaks for the warp. Its release also covers the last pass's KV.
    ptx::sync_warp();
    if (me.lane == 0) {
      if constexpr (RUNS_DRAFT) {
        me.shared.proposals.pass = pass;
      }
      ptx::store_release(me.shared.sealed_steps, passes + 1);
    }
  }
  // Every warp reads the rows' inputs and places.
  me.sync();
  me.live = me.shared.drafts.live;
}

// Readies the rows for step `step`.
DEVICE void draft(Consumer& me, int step) {
  if (me.args.lookup_longest) {
#pragma unroll 1
    for (int sequence = 0; sequence * me.args.depth < me.args.row_count; ++sequence) {
      u32 match = find_match(me, Text(me, sequence));
      if (me.lane == 0) {
        me.shared.drafts.matches[sequence][me.warp] = match;
      }
    }
    // Every warp's matches are written.
    me.sync();
  }
  place_rows(me, step, 0, [&](RowRun run) { return assign_drafts(me, run, step); });
}

// A draft's context pairs each row with the token after it: one that the host gives, or else what the row sampled.
DEVICE void hand_to_draft(Consumer& me, int row, bool is_last_accepted) {
  const Arguments& args = me.args;
  int token = args.forced > 1 ? ptx::read(args.inputs + args.row_count + row) : me.shared.drafts.sampled[row];
  me.shared.rows[row].token = token = u32(token) < VOCAB ? token : 0;
  if (is_last_accepted) {
    me.shared.proposals.last_rows[me.shared.drafts.sequences[row]] = row;
    me.shared.proposals.tokens[first_row_of(me, row)] = token;
  }
}

// Keeps each sequence's accepted tokens, and tells the host. Returns whether a sequence has ended.
DEVICE bool accept_run(Consumer& me, const Task& task, RowRun run) {
  const Arguments& args = me.args;
  Drafts& drafts = me.shared.drafts;
  int row = run.row_of(me.lane);
  int sequence = drafts.sequences[row];
  int index = drafts.indices[row];
  bool live = me.live >> run.first >> me.lane & 1 && (WIDTH < LANES || run.has(me.lane));
  // The host rejects a draft by giving its row an empty mask, or a late one.
  bool declined = live && args.rows[row].masked &&
                  (drafts.sampled[row] == TOKEN_NONE_ALLOWED || drafts.sampled[row] == TOKEN_PENDING);
  bool follows = live && (index == 0 || (!declined && !drafts.ends[row - 1] &&
                                         drafts.sampled[row - 1] == me.shared.rows[row].token));
  int count = min(__ffs(~ptx::ballot(follows) >> (row - run.first - index)) - 1, args.depth);
  bool accepted = live && index < count;
  int sampled = accepted ? drafts.sampled[row] : live ? TOKEN_REJECTED : TOKEN_UNUSED;
  if (worker() == 0 && run.has(me.lane)) {
    ptx::post<ptx::Scope::SYSTEM>(args.tokens_out + me.step * args.row_count + row, sampled);
  }
  if (RUNS_DRAFT && live) {
    hand_to_draft(me, row, index == count - 1);
  }
  int gained = drafts.gained[sequence] + count;
  if (ptx::ballot(accepted && (drafts.ends[row] || gained == args.steps)) || !(args.lookup_longest || has_draft_passes(args))) {
    return true;
  }
  if (accepted) {
    ptx::write(Text(me, sequence).added + (gained - count + index), sampled);
  }
  // Every lane has read the old count.
  ptx::sync_warp();
  if (live && index == 0) {
    drafts.gained[sequence] = gained;
#pragma unroll 1
    for (int i = 0; args.rows[row].adjusted && i < count; ++i) {
      count_occurrence(me, task, row, drafts.sampled[row + i]);
    }
  }
  return false;
}

// Warp 0 does so for all.
DEVICE bool accept(Consumer& me, const Task& task) {
  return for_row_runs(me.args, [&](RowRun run) { return accept_run(me, task, run); });
}
