// Keeps memory busy while the ring is full. One thread walks the queue ahead of the producer, and whenever that
// stands still, brings its next tiles as far as L2. Nothing waits for this thread, and it changes no result.
#pragma once
#include "decode/runtime/shared.cuh"
#include "ptx/copy.cuh"

struct Lookahead {
  Shared& shared;
  u32 index = 0;  // of the next tile, among those that the producer counts
  u32 seen = 0;   // its count at the last look
  u32 last_time = ptx::cycles();
  bool dismissed = false;

  // Returns once the tile is prefetched or the producer has it. It goes hardly faster than memory delivers, or
  // hand-offs would queue behind it.
  DEVICE void offer(const u8* tile, u32 bytes) {
    u32 most_ahead = LOOKAHEAD_TILES;  // as a constant, 0 would draw a warning
    while (!dismissed) {
      u32 copied = ptx::load_relaxed(shared.copied_tiles);
      u32 now = ptx::cycles();
      if (int(index - copied) < 0) {
        break;
      }
      if (copied != seen) {
        seen = copied;
        last_time = now;
      } else if (now - last_time > LOOKAHEAD_CYCLES && index - copied < most_ahead) {
        ptx::bulk_prefetch(tile, bytes);
        last_time = now;
        break;
      }
      dismissed = ptx::load_relaxed(shared.leaving);
      ptx::poll_later();
    }
    ++index;
  }
};
