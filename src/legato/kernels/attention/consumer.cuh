// A warpgroup takes 64 rows of each tile through both GEMMs and the softmax.
//
// A step starts this block's scores and the previous block's values together, and runs the softmax while the
// second GEMM, and then the other warpgroups' GEMMs, keep the tensor cores busy. Steps run on from one tile
// into the next, so the tensor cores do not drain between tiles.
#pragma once
#include "attention/mask.cuh"

constexpr int QUERY_STEPS = HEAD_DIM / ptx::WGMMA_DEPTH;
constexpr int VALUE_STEPS = BLOCK_KEYS / ptx::WGMMA_DEPTH;
constexpr int HEAD_PIECES = HEAD_DIM * sizeof(bf16) / PIECE_BYTES;
constexpr int SUMS = HEAD_DIM / 2;
constexpr auto OPERANDS = FP8_KV ? ptx::Type::F16 : ptx::Type::BF16;
constexpr float LN_2 = 0.69314718056f;

// A 16-byte piece of a seat's rows.
struct Spot {
  u32 offset;

  DEVICE Spot(Seat seat, u32 row, u32 piece)
      : offset(seat.index * QUERY_BYTES + piece / 8 * QUERY_SLAB_BYTES + row * ptx::SLAB_ROW_BYTES +
               (piece ^ row) % 8 * PIECE_BYTES) {}

  // A move that shares no bit with the row or the piece, which makes it cheap despite the swizzle.
  DEVICE uint4* moved(u32 rows, u32 pieces) const {
    u8* swizzled = shared().queries[0] + (offset ^ (rows ^ pieces) % 8 * PIECE_BYTES);
    return reinterpret_cast<uint4*>(swizzled + pieces / 8 * QUERY_SLAB_BYTES + rows * ptx::SLAB_ROW_BYTES);
  }
};

struct Consumer {
  const Problem& problem;
  const u32 warp;  // among the consumers
  Seat seats, seat;
  Slot slots;
  int key, stop_key;
  int first_clear, last_clear;  // blocks that start from the one to the other need no mask in this warp
  Softmax softmax;
  uint4 weights[VALUE_STEPS];
  float sums[SUMS];

  DEVICE Consumer(const Problem& problem, u32 warp) : problem(problem), warp(warp) {}

  DEVICE void run() {
    if (!take_tile()) {
      return;
    }
    if (warpgroup() == CONSUMERS - 1) {
      pass_turn();
    }
    ptx::initialize(sums);
    Scores scores;
    const Slot keys = await_slot();
    await_turn();
    multiply_keys(scores, keys);
    pass_turn();
    collect<0>(scores, keys);
    open_softmax(scores);
    softmax.weigh(scores, problem.scale);
    round_weights(scores);
    for (;;) {
      bool has_sums = false;
#pragma unroll 1
      for (key += BLOCK_KEYS; key < stop_key; key += BLOCK_KEYS, has_sums = true) {
        step_within_tile(has_sums);
      }
      const Seat finished = seat;
      if (!take_tile()) {
        const Slot values = await_slot();
        await_turn();
        multiply_values(values, has_sums);
        if (warpgroup() <= u32(CONSUMERS - 2)) {  // the last one passed a turn at the start
          pass_turn();
        }
        close_tile(finished, softmax, values);
        return;
      }
      step_into_tile(finished, has_sums);
    }
  }

  DEVICE void step_within_tile(bool has_sums) {
    Scores scores;
    const Slot values = start_wgmmas(scores, has_sums);
    hide_unseen(scores);
    const bool rescales = RESCALE_SLACK == 0 || ptx::any_lane(softmax.is_suspect(scores, problem.scale));
    float2 decays;
    if (rescales) [[unlikely]] {
      ptx::pin(scores);  // keeps the exact peaks out of the common path
      const float2 peaks = Softmax::peaks(scores, problem.scale);
      decays = {softmax.raise(0, peaks.x), softmax.raise(1, peaks.y)};
    }
    softmax.weigh<0, EARLY_SCORES>(scores, problem.scale);
    ptx::pin(scores);
    // ptxas hoists a wait to the nearest branch, so this one's place gives the values time to finish.
    if (rescales) [[unlikely]] {
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      scale_sums(decays);
    }
    collect<0>(sums, values);
    softmax.weigh<EARLY_SCORES, SCORES>(scores, problem.scale);
    round_weights(scores);
  }

  // The values are the finished tile's last, and the scores the next tile's first.
  DEVICE void step_into_tile(Seat finished, bool has_sums) {
    Scores scores;
    const Slot values = start_wgmmas(scores, has_sums);
    const Softmax closed = softmax;
    if constexpr (EARLY_SCORES > 0) {
      open_softmax(scores);
      softmax.weigh<0, EARLY_SCORES>(scores, problem.scale);
      ptx::pin(scores);
    }
    close_tile(finished, closed, values);
    if constexpr (EARLY_SCORES == 0) {  // with three warpgroups, the other order runs out of registers
      open_softmax(scores);
    }
    ptx::pin(scores);
    softmax.weigh<EARLY_SCORES, SCORES>(scores, problem.scale);
    round_weights(scores);
  }

  DEVICE u32 warpgroup() const { return warp / 4; }

  DEVICE bool take_tile() {
    seat = seats.take();
    wait(shared().queries_full[seat.index], seat.parity);
    if constexpr (!HAS_TMA) {  // pieces that land say nothing of the planner's stores
      wait(shared().tile_planned[seat.index], seat.parity);
    }
    const Tile& tile = shared().tiles[seat.index];
    key = uniform(tile.first_key);
    stop_key = uniform(tile.stop_key);
    first_clear = uniform(tile.oldest + token_of((warp + 1) * WARP_ROWS - 1));
    last_clear = uniform(min(tile.beyond + token_of(warp * WARP_ROWS), tile.keys) - BLOCK_KEYS);
    return key < stop_key;
  }

  // Warpgroups start their GEMMs in turn, which keeps their softmaxes apart. With `mma` a turn would last until
  // its GEMMs end, so they take none.
  DEVICE void await_turn() const {
    if constexpr (HAS_WGMMA) {
      ptx::meet_at<2 * ptx::WARPGROUP_THREADS>(1 + warpgroup());
    }
  }

  DEVICE void pass_turn() const {
    if constexpr (HAS_WGMMA) {
      ptx::pass_by<2 * ptx::WARPGROUP_THREADS>(1 + (warpgroup() + 1) % CONSUMERS);
    }
  }

  DEVICE Slot await_slot() {
    const Slot slot = slots.take();
    wait(shared().slot_full[slot.index], slot.parity);
    return slot;
  }

  // Returns once the scores are there, with the slot of the values that are still being multiplied.
  DEVICE Slot start_wgmmas(Scores& scores, bool has_sums) {
    const Slot keys = await_slot();
    await_turn();
    multiply_keys(scores, keys);
    if constexpr (!HAS_WGMMA) {  // the scores are there already, and the values may need the same slot
      collect<0>(scores, keys);
    }
    const Slot values = await_slot();
    multiply_values(values, has_sums);
    pass_turn();
    if constexpr (HAS_WGMMA) {
      collect<1>(scores, keys);
    }
    return values;
  }

  DEVICE void multiply_keys(Scores& scores, Slot slot) {
    const auto rows = ptx::Operand::at(address_of(seat) + warpgroup() * ptx::WGMMA_ROWS * ptx::SLAB_ROW_BYTES);
    const auto keys = ptx::Operand::at(address_of(slot));
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; ++step) {
      const u32 slab = step / SLAB_WGMMAS, within = step % SLAB_WGMMAS * DEPTH_BYTES;
      ptx::wgmma<ptx::Major::K, OPERANDS>(scores, rows + (slab * QUERY_SLAB_BYTES + within),
                                          keys + (slab * KEY_SLAB_BYTES + within), step > 0);
    }
    ptx::wgmma_commit();
  }

  DEVICE void multiply_values(Slot slot, bool has_sums) {
    constexpr u32 STEP_BYTES = ptx::WGMMA_DEPTH * ptx::SLAB_ROW_BYTES;
    const auto values = ptx::Operand::at(address_of(slot), KEY_SLAB_BYTES);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
      ptx::wgmma<ptx::Major::MN, OPERANDS>(sums, weights[step], values + step * STEP_BYTES, has_sums || step > 0);
    }
    ptx::wgmma_commit();
  }

  // Waits for a GEMM, and frees the slot that it read.
  template <int PENDING, int COUNT>
  DEVICE void collect(float (&results)[COUNT], Slot slot) {
    ptx::wgmma_wait<PENDING>();
    ptx::pin(results);
    ptx::arrive_as_warp(shared().slot_empty[slot.index]);
  }

  DEVICE void hide_unseen(Scores& scores) const {
    if (key < first_clear || key > last_clear) [[unlikely]] {
      mask(scores, shared().tiles[seat.index], warp, key);
    }
  }

  DEVICE void open_softmax(Scores& scores) {
    hide_unseen(scores);
    softmax.start(Softmax::peaks(scores, problem.scale));
  }

  DEVICE void round_weights(Scores& scores) {
    ptx::pin(scores);
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
      weights[step] = Kv::pack(scores + 8 * step);
    }
    ptx::pin(weights);
  }

  DEVICE void scale_sums(float2 factors) {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      sums[i] *= row_of(i) ? factors.y : factors.x;
    }
    ptx::pin(sums);
  }

  DEVICE void close_tile(Seat finished, const Softmax& closed, Slot values) {
    if constexpr (SINKS) {
      const float sink = shared().tiles[finished.index].sink;
      Softmax whole = closed;
      const float2 decays = {whole.add_sink(0, sink), whole.add_sink(1, sink)};
      write_tile(finished, whole, values, decays);
    } else {
      write_tile(finished, closed, values, {1, 1});
    }
  }

  DEVICE void write_tile(Seat finished, const Softmax& closed, Slot values, float2 decays) {
    if (!CHUNKED && problem.lse) {
      write_lse(finished, closed);
    }
    collect<0>(sums, values);
    const Tile& tile = shared().tiles[finished.index];
    Weighed weighed[] = {{closed.offsets[0], closed.total(0)}, {closed.offsets[1], closed.total(1)}};
    const u32 upper_row = warp * WARP_ROWS + ptx::fresh_lane() / ROW_LANES;
    if (CHUNKED && uniform(tile.folds)) {
      fold_earlier_splits(weighed, tile.partial_row + upper_row);
    }
    if (CHUNKED && uniform(tile.stays_partial)) {
      write_partials(weighed, tile, upper_row);
    } else {
      auto inverse = [&](int row) {
        const u32 head = tile.kv_head * TILE_HEADS + (upper_row + 8 * row) % TILE_HEADS;
        return weighed[row].inverse(CHUNKED ? problem.sinks : nullptr, head) * value_scale<FP8_KV>(problem.kv_scales, tile.kv_head);
      };
      scale_sums({inverse(0) * decays.x, inverse(1) * decays.y});
      write_outputs(finished);
    }
    ptx::sync_warp();
    ptx::arrive_as_warp(shared().seat_empty[finished.index]);
  }

  // This lane's part of one of its rows, for the 16 columns of a step.
  DEVICE float4 quad(int row, int step) const {
    const float* own = sums + 8 * step + 2 * row;
    return {own[0], own[1], own[4], own[5]};
  }

  DEVICE float4* partial_quads(int place) const {
    return problem.partials.sums + (place * (HEAD_DIM / 4) + int(ptx::fresh_lane() % ROW_LANES));
  }

  // Each lane reads only what it wrote.
  DEVICE void fold_earlier_splits(Weighed (&weighed)[2], int upper_place) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float2 factors = weighed[row].fold(problem.partials.weighed[upper_place + 8 * row]);
      const float4* earlier = partial_quads(upper_place + 8 * row);
#pragma unroll
      for (int step = 0; step < QUERY_STEPS; ++step) {
        const float4 folded = fold_sums(earlier[step * ROW_LANES], quad(row, step), factors);
        float* own = sums + 8 * step + 2 * row;
        own[0] = folded.x, own[1] = folded.y, own[4] = folded.z, own[5] = folded.w;
        if (HEAD_DIM > 128 && step % 4 == 3) {
          ptx::pin(sums);
          ptx::sync_warp();  // or more loads would start than there are registers for
        }
      }
    }
    ptx::sync_warp();  // a row's lanes share its `Weighed`
  }

  DEVICE void write_partials(const Weighed (&weighed)[2], const Tile& tile, int upper_row) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = upper_row + 8 * row, place = tile.partial_row + own;
      if (own >= tile.first_row && own < tile.stop_row) {
        problem.partials.weighed[place] = weighed[row];
        float4* quads = partial_quads(place);
#pragma unroll
        for (int step = 0; step < QUERY_STEPS; ++step) {
          quads[step * ROW_LANES] = quad(row, step);
        }
      }
    }
  }

  DEVICE void write_lse(Seat finished, const Softmax& closed) const {
    const Tile& tile = shared().tiles[finished.index];
    const float upper = closed.offsets[0] + __log2f(closed.total(0));
    const float lower = closed.offsets[1] + __log2f(closed.total(1));
    const u32 lane = ptx::fresh_lane();
    const int place = warp * WARP_ROWS + lane / ROW_LANES + lane % 2 * 8;
    if (lane % ROW_LANES < 2 && place >= tile.first_row && place < tile.stop_row) {
      problem.lse[tile.lse_place + place] = (lane % 2 ? lower : upper) * LN_2;
    }
    ptx::sync_warp();
  }

  // The outputs cross the tile's spent queries, to leave in whole rows.
  DEVICE void write_outputs(Seat finished) {
    const Tile& tile = shared().tiles[finished.index];
    const int first_row = tile.first_row, stop_row = tile.stop_row;
    const u32 lane = ptx::fresh_lane();
    const Spot by_matrix(finished, warp * WARP_ROWS + lane % WARP_ROWS, lane / WARP_ROWS);
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; ++step) {
      ptx::store_matrices(ptx::shared_address(by_matrix.moved(0, 2 * step)), narrow(sums + 8 * step));
    }
    ptx::sync_warp();
    constexpr int ROWS_AT_ONCE = LANES / HEAD_PIECES;
    const u32 row = warp * WARP_ROWS + lane / HEAD_PIECES, piece = lane % HEAD_PIECES;
    const Spot by_row(finished, row, piece);
    const u32 token_pieces = problem.heads * HEAD_PIECES;
    uint4* outputs = problem.outputs + tile.output_row * HEAD_PIECES + piece;
    constexpr int IN_FLIGHT = WARP_ROWS / ROWS_AT_ONCE < 8 ? WARP_ROWS / ROWS_AT_ONCE : 8;
#pragma unroll
    for (int first = 0; first < WARP_ROWS; first += IN_FLIGHT * ROWS_AT_ONCE) {
      uint4 pieces[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        pieces[i] = *by_row.moved(first + i * ROWS_AT_ONCE, 0);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const u32 own = row + first + i * ROWS_AT_ONCE;
        const u32 place = token_of(own) * token_pieces + own % TILE_HEADS * HEAD_PIECES;
        ptx::write_if(own - first_row < u32(stop_row - first_row), outputs + place, pieces[i]);
      }
    }
  }
};
