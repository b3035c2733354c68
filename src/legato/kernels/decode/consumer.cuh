// What a consumer thread carries from task to task, and the waits that all ops share.
#pragma once
#include "decode/instruments.cuh"
#include "decode/mail.cuh"
#include "decode/shared.cuh"
#include "decode/watchdog.cuh"
#include "ptx/warp.cuh"

// A lane's best token so far, with a score whose unsigned order is the float's order.
struct Candidate {
  u32 score = 0;
  u32 token = 0;
  u32 flags = 0;
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int warp;
  Watchdog watchdog{args};
  Tracer tracer{};
  Jitter jitter{};
  Cursor ring{};
  int side = 0;  // of Shared::sums
  int step = 0;
  int token = 0;      // this step's input; warp 0 only
  Candidate best{};   // warp 0 only
  const int lane = threadIdx.x % LANES;

  DEVICE int position() const { return args.position + step; }

  DEVICE u32 tag(int task_tag) const { return step * TAGS_PER_STEP + task_tag; }

  template <class Words>
  DEVICE Words* mailbox(int offset) const {
    return reinterpret_cast<Words*>(args.mail + offset);
  }

  DEVICE void sync() {
    jitter.maybe_pause(args);
    ptx::sync_threads<CONSUMERS>();
    jitter.maybe_pause(args);
  }

  // Fills words[i] from address_of(i) wherever bit i of `wanted` is set, once they all carry `tag`.
  // The loads are in flight together, and only the stale ones are repeated.
  //
  // The whole warp calls this and leaves it together. Lanes that left one by one would stay apart,
  // which makes every later shuffle several times slower.
  template <int N, class Words, class AddressOf>
  DEVICE void receive(Words (&words)[N], u32 wanted, u32 tag, AddressOf address_of) {
    bool stale[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      words[i] = {};
      stale[i] = wanted >> i & 1;
    }
    watchdog.wait([&] {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (stale[i]) {
          words[i] = ptx::peek(address_of(i));
        }
      }
      bool any = false;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        stale[i] = stale[i] && !is_fresh(words[i], tag);
        any |= stale[i];
      }
      return ptx::ballot(any) == 0;
    });
  }

  // The next tile of the ring, once it has landed. Every warp takes and releases every tile.
  DEVICE const u8* take_tile() {
    tracer.time_tile_wait([&] {
      watchdog.wait([&] { return ptx::try_wait(shared.full[ring.slot], ring.lap_parity); });
    });
    jitter.maybe_pause(args);
    return shared.ring[ring.slot];
  }

  DEVICE void release_tile() {
    // Lane 0 speaks for the warp, so every lane must have finished reading.
    ptx::sync_warp();
    if (lane == 0) {
      ptx::arrive(shared.empty[ring.slot]);
    }
    ring.advance();
  }
};

DEVICE u32 low_bits(int count) { return (1u << min(max(count, 0), 31)) - 1; }

// Butterflies over each run of WIDTH lanes. They leave the same bits in every lane of the run.
template <int WIDTH>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < WIDTH; mask *= 2) {
    value += ptx::shuffle_xor(value, mask);
  }
  return value;
}

template <int WIDTH>
DEVICE float max_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < WIDTH; mask *= 2) {
    value = fmaxf(value, ptx::shuffle_xor(value, mask));
  }
  return value;
}

DEVICE float sum_of_squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

DEVICE float4 scaled(float4 v, float factor) { return {v.x * factor, v.y * factor, v.z * factor, v.w * factor}; }

DEVICE float4 with_gain(float4 v, uint2 gain) {
  return {v.x * ptx::low_bf16(gain.x), v.y * ptx::high_bf16(gain.x), v.z * ptx::low_bf16(gain.y),
          v.w * ptx::high_bf16(gain.y)};
}

DEVICE uint2 pack_bf16(float4 v) { return {ptx::pack_bf16(v.x, v.y), ptx::pack_bf16(v.z, v.w)}; }
