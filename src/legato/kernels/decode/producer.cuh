// The one thread of each worker that keeps the ring full.
//
// Weights and old KV depend on no activation, so it runs ahead of the consumers across ops, layers and
// tokens. That is what keeps memory busy while they wait for one another.
#pragma once
#include "decode/bundle.cuh"
#include "decode/instruments.cuh"
#include "decode/lookahead.cuh"
#include "decode/product.cuh"
#include "decode/shared.cuh"
#include "decode/watchdog.cuh"
#include "ptx/copy.cuh"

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
  bool dismissed = false;
  const u64 policy = ptx::evict_first_policy();

  DEVICE bool stopped() const { return dismissed || watchdog.gave_up(); }

  // Waits for something that the consumers do, unless they have left.
  template <class Ready>
  DEVICE void wait_for_consumers(Ready ready) {
    watchdog.wait([&] {
      if (ready()) {
        return true;
      }
      dismissed = ptx::load_acquire(shared.leaving);
      return dismissed;
    });
  }

  DEVICE void wait_for_oldest() {
    watchdog.wait([&] { return ptx::try_wait(shared.full[oldest.slot], oldest.lap_parity); });
  }

  // Hand-offs queue behind copies, so few are in flight: TILES_IN_FLIGHT while the consumers keep up with
  // them, and only TILES_WHILE_HELD while the consumers are held up by a hand-off.
  DEVICE bool may_copy() {
    return ptx::test_wait(shared.full[recent.slot], recent.lap_parity) |
           ptx::test_wait(shared.empty[oldest.slot], oldest.lap_parity);
  }

  // Whether the next slot may be filled. Each look at a barrier takes long, so these all go at once.
  DEVICE bool is_turn() {
    return ptx::test_wait(shared.empty[next.slot], next.lap_parity ^ 1) &
           ptx::test_wait(shared.full[oldest.slot], oldest.lap_parity) & may_copy();
  }

  DEVICE void wait_for_turn() {
    // Every warp has released the slot's last tile.
    wait_for_consumers([&] { return ptx::try_wait(shared.empty[next.slot], next.lap_parity ^ 1); });
    wait_for_oldest();
    watchdog.wait([&] { return may_copy(); });
  }

  DEVICE void fill_slot(Copy first, Copy second = {}) {
    if (stopped()) {
      return;
    }
    jitter.maybe_pause(args);
    if (!is_turn()) {
      wait_for_turn();
      if (stopped()) {
        return;
      }
    }
    ptx::arrive_expecting(shared.full[next.slot], first.bytes + second.bytes);
    if (!(SPECULATIVE || SPLITS_EXPERTS) || first.bytes) {
      ptx::bulk_copy(shared.ring[next.slot], first.source, first.bytes, shared.full[next.slot], policy);
    }
    if (second.bytes) {
      u8* place = shared.ring[next.slot] + second.offset;
      ptx::bulk_copy(place, second.source, second.bytes, shared.full[next.slot], policy);
    }
    next.advance();
    recent.advance();
    oldest.advance();
  }

  template <class Codec>
  DEVICE void prefetch_while_ring_is_full(Lookahead& lookahead) {
    wait_for_consumers([&] {
      if (stopped() || !lookahead.has_more() || ptx::test_wait(shared.empty[next.slot], next.lap_parity ^ 1)) {
        return true;
      }
      if (ptx::test_wait(shared.full[recent.slot], recent.lap_parity)) {
        lookahead.prefetch_if_due<Codec>();
      }
      return false;
    });
  }

  // In the order of `project`: by group of row blocks, then by chunk of columns, then by block.
  template <class Codec>
  DEVICE void copy_weights(const Product& product) {
    Lookahead lookahead{product};
#pragma unroll 1
    for (int group = product.first; group < product.end; group += GROUP_BLOCKS) {
      int end = min(group + GROUP_BLOCKS, product.end);
#pragma unroll 1
      for (int chunk = 0; chunk < product.chunks; ++chunk) {
        u32 bytes = product.tile_bytes<Codec>(chunk);
#pragma unroll 1
        for (int block = group; block < end; block += SLOT_TILES<Codec>) {
          // A batch's hand-offs outlast a ring of lossless tiles. With experts, no registers are left for this.
          if constexpr (WIDTH > 1 && Codec::HAS_ESCAPES && !HAS_EXPERTS) {
            static_assert(SLOT_TILES<Codec> == 1, "the lookahead counts one tile for each slot");
            prefetch_while_ring_is_full<Codec>(lookahead);
            lookahead.count_copy();
          }
          Copy second;
          if (SLOT_TILES<Codec> == 2 && block + 1 < end) {
            second = {product.tile<Codec>(block + 1, chunk), bytes, SLOT_BYTES / 2};
          }
          fill_slot({product.tile<Codec>(block, chunk), bytes}, second);
        }
      }
    }
  }

  DEVICE void copy_weights(const Task& task) {
    Product product(task, shared.routing);
    with_codec(product.packed, [&](auto codec) { copy_weights<decltype(codec)>(product); });
  }

  // The keys and values of all earlier steps are written, and speculation has placed this step's rows.
  DEVICE void await_seal(int step) {
    wait_for_consumers([&] { return ptx::load_acquire(shared.sealed_steps) >= step + SPECULATIVE; });
  }

  DEVICE void copy_kv(const Task& task, int step) {
    if constexpr (SPECULATIVE) {
      await_seal(step);
    }
#pragma unroll 1
    for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
#pragma unroll 1
      for (int row = 0; row < row_count(args) && !stopped(); ++row) {
        Bundle bundle(args, shared, step, row);
        if (!bundle.needs(task, unit)) {
          continue;
        }
        if constexpr (!SPECULATIVE) {
          await_seal(step);
        }
        Context context = bundle.context(task);
        context.for_each_tile(split_of(unit, row), [&](u32 start) {
          const u8* strips = strip_address(args, row, task.layer, unit % KV_HEADS, start);
          if constexpr (SPECULATIVE) {
            copy_cached(strips, min(max(int(bundle.fresh - start), 0), TILE_POSITIONS));
          } else {
            fill_slot({strips, context.tile_bytes(start)});
          }
        });
      }
    }
  }

  // Just so many positions, since other workers are writing the later ones.
  DEVICE void copy_cached(const u8* strips, u32 positions) {
    u32 whole = positions / STRIP_POSITIONS * STRIP_BYTES;
    u32 rest = positions % STRIP_POSITIONS * HEAD_BYTES;
    u32 last_values = whole + STRIP_BYTES / 2;
    fill_slot({strips, whole + rest}, {strips + last_values, rest, last_values});
  }

  // The one point where the weight stream depends on an activation. The consumers cannot route again
  // before they have used tiles that follow this wait, so no phase is missed.
  DEVICE void await_routing() {
    if constexpr (SPLITS_EXPERTS) {
      // The last routing may have given this worker no tile, so an empty one says that it is done with.
      fill_slot({});
    }
    wait_for_consumers([&] { return ptx::try_wait(shared.routed, routing_parity); });
    routing_parity ^= 1;
  }

  // No copy may land in shared memory that the block has given back.
  DEVICE void drain() {
    watchdog.patience = args.patience;
#pragma unroll 1
    for (int i = 0; i < TILES_IN_FLIGHT; ++i) {
      wait_for_oldest();
      oldest.advance();
    }
  }
};
