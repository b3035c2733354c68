// What keeps a worker's ring full: one thread, or without bulk copies four warps, which each copy a part of every tile.
//
// Weights and old KV depend on no activation, so it runs ahead of the consumers across ops, layers and
// tokens. That is what keeps memory busy while they wait for one another.
#pragma once
#include "common/piece.cuh"
#include "decode/runtime/instruments.cuh"
#include "decode/runtime/shared.cuh"
#include "decode/runtime/watchdog.cuh"
#include "ptx/copy.cuh"
#include "ptx/warp.cuh"

static_assert(1 <= TILES_WHILE_HELD && TILES_WHILE_HELD <= TILES_IN_FLIGHT && TILES_IN_FLIGHT <= SLOTS);

// Bytes for a slot of the ring.
struct Copy {
  const u8* source = nullptr;
  u32 bytes = 0;
  u32 offset = 0;  // in the slot
};

struct Producer {
  const Arguments& args;
  Shared& shared;
  Watchdog watchdog{args};
  Jitter jitter{};
  Cursor next{};
  // These two trail `next`. They start in the lap before the first, which counts as finished.
  Cursor recent{SLOTS - TILES_WHILE_HELD, 1};
  Cursor oldest{SLOTS - TILES_IN_FLIGHT, 1};
  u32 routing_parity = 0;
  u32 copied_tiles = 0;
  bool dismissed = false;
  const u64 policy = ptx::evict_first_policy();

  DEVICE bool stopped() const { return dismissed || watchdog.gave_up(); }

  DEVICE static u32 thread() { return HAS_TMA ? 0 : threadIdx.x - CONSUMERS; }

  DEVICE u32& produced() const { return shared.produced_steps[thread() / LANES]; }

  // A warp decides as one. Lanes that left a wait one by one would also copy one by one.
  DEVICE static bool all_agree(bool mine) { return HAS_TMA ? mine : ptx::ballot(!mine) == 0; }

  // Waits for something that the consumers do, unless they have left.
  template <class Ready>
  DEVICE void wait_for_consumers(Ready ready) {
    auto is_over = [&] {
      if (ready()) {
        return true;
      }
      dismissed = ptx::load_acquire(shared.leaving);
      return dismissed;
    };
    if constexpr (HAS_TMA) {
      watchdog.wait(is_over);
    } else {
      watchdog.wait([&] { return all_agree(is_over()); });
      dismissed = !all_agree(!dismissed);
    }
  }

  // A bulk copy always lands. A tile of pieces may not, if another warp was dismissed before it.
  template <class Ready>
  DEVICE void wait_for_copies(Ready ready) {
    if constexpr (HAS_TMA) {
      watchdog.wait(ready);
    } else {
      wait_for_consumers(ready);
    }
  }

  DEVICE void wait_for_oldest() {
    wait_for_copies([&] { return ptx::try_wait(shared.full[oldest.index], oldest.parity); });
  }

  // Hand-offs queue behind copies, so few are in flight: TILES_IN_FLIGHT while the consumers keep up with
  // them, and only TILES_WHILE_HELD while the consumers are held up by a hand-off.
  DEVICE bool may_copy() {
    return ptx::test_wait(shared.full[recent.index], recent.parity) |
           ptx::test_wait(shared.empty[oldest.index], oldest.parity);
  }

  // Whether the next slot may be filled. Each look at a barrier takes long, so these all go at once.
  DEVICE bool is_turn(bool is_small) {
    return ptx::test_wait(shared.empty[next.index], next.parity ^ 1) &
           ptx::test_wait(shared.full[oldest.index], oldest.parity) & (is_small | may_copy());
  }

  DEVICE void wait_for_turn(bool is_small) {
    // Every warp has released the slot's last tile.
    wait_for_consumers([&] { return ptx::try_wait(shared.empty[next.index], next.parity ^ 1); });
    wait_for_oldest();
    wait_for_copies([&] { return is_small | may_copy(); });
  }

  // Has start_copies() fill the next slot with so many bytes. A small one does not yield to hand-offs, or too few bytes
  // would be in flight.
  template <class StartCopies>
  DEVICE void fill(u32 bytes, bool is_small, StartCopies start_copies) {
    if (stopped()) {
      return;
    }
    jitter.maybe_pause(args);
    if (!all_agree(is_turn(is_small))) {
      wait_for_turn(is_small);
      if (stopped()) {
        return;
      }
    }
    if constexpr (HAS_TMA) {
      ptx::arrive_expecting(shared.full[next.index], bytes);
      start_copies();
    } else {
      start_copies();
      ptx::arrive_after_pieces(shared.full[next.index]);
    }
    next.advance();
    recent.advance();
    oldest.advance();
  }

  DEVICE void start(Copy copy) {
    u8* to = shared.ring[next.index] + copy.offset;
    if constexpr (HAS_TMA) {
      ptx::bulk_copy(to, copy.source, copy.bytes, shared.full[next.index], policy);
    } else {
      // A turn of the loop waits until its copies have read their addresses, so several share that wait.
      constexpr u32 PITCH = PRODUCERS * PIECE_BYTES, TURN_BYTES = 4 * PITCH;
#pragma unroll 1
      for (u32 first = thread() * PIECE_BYTES; first < copy.bytes; first += TURN_BYTES) {
#pragma unroll
        for (u32 at = 0; at < TURN_BYTES; at += PITCH) {
          if (first + at < copy.bytes) {
            ptx::copy_piece(to + first + at, copy.source + first + at);
          }
        }
      }
    }
  }

  template <bool MAY_BE_EMPTY = SPECULATIVE || SPLITS_EXPERTS>
  DEVICE void fill_slot(Copy first, Copy second = {}, Copy third = {}) {
    fill(first.bytes + second.bytes + third.bytes, false, [&] {
      if (!MAY_BE_EMPTY || first.bytes) {
        start(first);
      }
      if (second.bytes) {
        start(second);
      }
      if (third.bytes) {
        start(third);
      }
    });
  }

  // With `count` copies of so many bytes, `pitch` apart in the slot. The i-th comes from after(the source before it, i).
  template <class After>
  DEVICE void fill_slot_in_parts(int count, const u8* source, u32 bytes, u32 pitch, After after) {
    fill(count * bytes, 2 * count * pitch <= SLOT_PITCH, [&] {
#pragma unroll 1
      for (int i = 0;;) {
        start({source, bytes, i * pitch});
        if (++i == count) {
          break;
        }
        source = after(source, i);
      }
    });
  }

  DEVICE void report_progress() {
    if constexpr (LOOKAHEAD_TILES > 0) {
      ptx::store_relaxed(shared.copied_tiles, copied_tiles);
    }
  }

  // Until the next report, the lookahead takes itself to be too far ahead.
  DEVICE void hold_lookahead() {
    if constexpr (LOOKAHEAD_TILES > 0) {
      ptx::store_relaxed(shared.copied_tiles, copied_tiles - (1 << 20));
    }
  }

  // The keys and values of all earlier steps are written, and speculation has placed this step's rows.
  DEVICE void await_seal(int step) {
    step = RUNS_DRAFT ? produced() : step;
    wait_for_consumers([&] { return ptx::load_acquire(shared.sealed_steps) >= step + SPECULATIVE; });
  }

  // Speculation may now place the next step's rows.
  DEVICE void finish_step(int step) {
    if constexpr (HAS_TMA) {
      ptx::store_release(produced(), step + 1);
    } else {
      ptx::sync_warp();  // its first lane speaks for it
      if (thread() % LANES == 0) {
        ptx::store_release(produced(), step + 1);
      }
      ptx::sync_warp();  // and all read that
    }
  }

  // No copy may land in shared memory that the block has given back.
  DEVICE void drain() {
    if constexpr (!HAS_TMA) {
      ptx::wait_for_pieces();
      return;
    }
    watchdog.patience = args.patience;
#pragma unroll 1
    for (int i = 0; i < TILES_IN_FLIGHT; ++i) {
      wait_for_oldest();
      oldest.advance();
    }
  }
};
