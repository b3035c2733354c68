// The one thread of each worker that keeps the ring full.
//
// Weights and old KV depend on no activation, so it runs ahead of the consumers across ops, layers and
// tokens. That is what keeps memory busy while they wait for one another.
#pragma once
#include "decode/context.cuh"
#include "decode/instruments.cuh"
#include "decode/product.cuh"
#include "decode/shared.cuh"
#include "decode/watchdog.cuh"
#include "ptx/copy.cuh"

static_assert(1 <= TILES_WHILE_HELD && TILES_WHILE_HELD <= TILES_IN_FLIGHT && TILES_IN_FLIGHT <= SLOTS);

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

  DEVICE void copy_tile(const u8* source, u32 bytes) {
    if (stopped()) {
      return;
    }
    jitter.maybe_pause(args);
    // Every warp has released the slot's last tile.
    wait_for_consumers([&] { return ptx::try_wait(shared.empty[next.slot], next.lap_parity ^ 1); });
    wait_for_oldest();
    if (stopped()) {
      return;
    }
    ptx::arrive_expecting(shared.full[next.slot], bytes);
    // Hand-offs queue behind copies, so few are in flight: TILES_IN_FLIGHT while the consumers keep up
    // with them, and only TILES_WHILE_HELD while the consumers are held up by a hand-off.
    watchdog.wait([&] {
      return ptx::test_wait(shared.full[recent.slot], recent.lap_parity) |
             ptx::test_wait(shared.empty[oldest.slot], oldest.lap_parity);
    });
    ptx::bulk_copy(shared.ring[next.slot], source, bytes, shared.full[next.slot], policy);
    next.advance();
    recent.advance();
    oldest.advance();
  }

  // In the order of `project`: by group of row blocks, then by chunk of columns, then by block.
  DEVICE void copy_weights(const Task& task) {
    Product product(task, shared.routing);
    const u8* matrix = args.tiles + u64(task.weights) * FRAGMENT_BYTES;
#pragma unroll 1
    for (int group = product.first; group < product.end; group += GROUP_BLOCKS) {
#pragma unroll 1
      for (int chunk = 0; chunk < product.chunks; ++chunk) {
#pragma unroll 1
        for (int block = group; block < min(group + GROUP_BLOCKS, product.end); ++block) {
          copy_tile(matrix + product.tile_offset(block, chunk), product.tile_bytes(chunk));
        }
      }
    }
  }

  DEVICE void copy_kv(const Task& task, int step) {
#pragma unroll 1
    for (u32 unit = task.first; unit < task.first + task.count; ++unit) {
#pragma unroll 1
      for (int row = 0; row < row_count(args); ++row) {
        Context context(task, args.rows[row].position + step);
        if (!context.is_active(split_of(unit, row)) || stopped()) {
          continue;
        }
        // The keys and values of all earlier steps are written. Only this worker wrote this unit's.
        wait_for_consumers([&] { return ptx::load_acquire(shared.sealed_steps) >= step; });
        context.for_each_tile(split_of(unit, row), [&](u32 start) {
          copy_tile(strip_address(args, row, task.layer, unit % KV_HEADS, start), context.tile_bytes(start));
        });
      }
    }
  }

  // The one point where the weight stream depends on an activation. The consumers cannot route again
  // before they have used tiles that follow this wait, so no phase is missed.
  DEVICE void await_routing() {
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
