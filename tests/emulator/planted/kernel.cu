// Stands in for the decode kernel. The input token picks one small case, and the last SM runs it.
#include "decode/runtime/shared.cuh"
#include "generated.cuh"
#include "ptx/copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr u32 TILE_BYTES = sizeof(Shared::ring[0]);

// Words of `mail` that the first SM writes.
constexpr int PUBLISHED = 400;
constexpr int SIGNALLED = 416;
constexpr int SIGNALLED_EARLY = 417;
constexpr int ALL_DONE = 418;

struct Case {
  const Arguments& args;
  Shared& shared;
  const u8* const tiles =  // the embedding
      reinterpret_cast<const u8*>(u64(args.tasks->tiles_high) << 32 | u32(args.tasks->tiles_low));
  const int thread = threadIdx.x;
  const int one = args.steps;  // which the compiler cannot see through

  template <class Ready>
  DEVICE static void wait(Ready ready) {
    while (!ready()) {
      ptx::poll_failed();
    }
  }

  DEVICE void keep(u32 value) { ptx::post(args.mail + thread, value); }

  DEVICE void copy(const void* from, int slot = 0, u32 expected = TILE_BYTES) {
    ptx::arrive_expecting(shared.full[slot], expected);
    ptx::bulk_copy(shared.ring[0], from, TILE_BYTES, shared.full[slot], 0);
  }

  DEVICE void wait_for_tile(int slot = 0) {
    wait([&] { return ptx::try_wait(shared.full[slot], 0); });
  }

  // Thread 0 stores to the KV pool, and thread 32 copies from it.
  DEVICE void hand_over_kv(bool fence, bool release) {
    if (thread == 0) {
      ptx::write(reinterpret_cast<u32*>(args.kv), 7u);
      if (fence) {
        ptx::fence_global_for_copies();
      }
      release ? ptx::store_release(shared.flag, 1) : keep(1);
    } else if (thread == 32) {
      wait([&] { return release ? ptx::load_acquire(shared.flag) : ptx::peek(args.mail); });
      copy(args.kv);
      wait_for_tile();
    }
  }

  // Thread 0 writes a word, and `reader` reads it once a relaxed post says so.
  DEVICE void hand_over_word(int reader) {
    if (thread == 0) {
      shared.words[3] = 1;
      keep(1);
    } else if (thread == reader) {
      wait([&] { return ptx::peek(args.mail); });
      keep(shared.words[3]);
    }
  }

  // What the first SM does here is in `observe`.
  DEVICE void take_published(int counter, bool acquires, bool meets) {
    if (thread == 0) {
      wait([&] { return acquires ? ptx::count(args.mail + counter) : ptx::peek(args.mail + counter); });
      keep(1);
    }
    if (meets) {
      ptx::sync_block();
    }
    if (thread == 32) {
      wait([&] { return ptx::peek(args.mail) && ptx::peek(args.mail + ALL_DONE); });
      keep(ptx::fetch(reinterpret_cast<const uint4*>(args.mail + PUBLISHED)).x);
    }
  }

  void sound_publication() { take_published(SIGNALLED, true, true); }

  void missing_acquire() { take_published(SIGNALLED, false, true); }

  void missing_barrier_after_acquire() { take_published(SIGNALLED, true, false); }

  void missing_release() { take_published(ALL_DONE, true, true); }

  void missing_barrier_before_release() { take_published(SIGNALLED_EARLY, true, true); }

  void fetch_before_any_publish() { keep(ptx::fetch(reinterpret_cast<const uint4*>(args.mail + PUBLISHED) + 1).x); }

  void published_poison() {
    if (thread == 0) {
      ptx::publish(args.mail, ptx::read(reinterpret_cast<const u32*>(args.kv) + 1) & 0xffff);
    }
  }

  void integer_like_poison() {
    if (thread == 0) {
      u64 word = ptx::read(reinterpret_cast<const u64*>(args.kv) + 1);
      ptx::post(reinterpret_cast<ulonglong2*>(args.mail), {word, word});
    }
  }

  void sound_hand_over() { hand_over_kv(true, true); }

  void unfenced_source() { hand_over_kv(false, true); }

  void unreleased_source() { hand_over_kv(true, false); }

  void missing_barrier() { hand_over_word(32); }

  void missing_sync_warp() { hand_over_word(1); }

  void plain_read_across_sms() {
    wait([&] { return ptx::peek(args.mail + ALL_DONE); });
    keep(ptx::read(args.mail + ALL_DONE));
  }

  void unfenced_destination() {
    if (thread == 0) {
      shared.ring[0][5] = 1;
      copy(tiles);
    }
  }

  void unawaited_tile() {
    if (thread == 0) {
      copy(tiles);
      keep(shared.ring[0][0]);
    }
  }

  void early_release() {
    if (thread == 0) {
      copy(tiles);
      wait([&] { return ptx::load_acquire(shared.flag) && ptx::peek(args.mail + 32); });
      copy(tiles, 1);
    } else if (thread == 32) {
      wait_for_tile();
      ptx::store_release(shared.flag, 1);
      keep(shared.ring[0][0] | 1);
    }
  }

  void unexpected_bytes() {
    if (thread == 0) {
      copy(tiles, 0, TILE_BYTES - 16);
      wait_for_tile();
    }
  }

  void undrained_copy() {
    if (thread == 0) {
      copy(tiles);
    }
  }

  void over_arrival() { ptx::arrive(shared.full[1]); }

  void uninitialised_mbarrier() { ptx::arrive(*reinterpret_cast<ptx::Mbarrier*>(shared.words)); }

  void unwritten_shared() { keep(shared.words[9]); }

  void poison_through_a_maximum() {
    keep(ptx::pack_bf16(0.0f, fmaxf(1.0f, 0.0f * ptx::read(reinterpret_cast<const float*>(args.kv) + 1))));
  }

  void read_past_a_buffer() { keep(args.queue_starts[WORKERS + one]); }

  void post_before_a_buffer() { ptx::post(args.stalls - one, 1u); }

  void null_pointer() { keep(*args.trace); }

  void copy_past_a_buffer() { ptx::bulk_copy(shared.ring[0], args.queue_starts, TILE_BYTES, shared.full[0], 0); }

  void write_past_shared() { ptx::shared_memory()[SHARED_BYTES] = 1; }

  void index_past_an_array() { shared.ring[0][64 * one] = 1; }

  void misaligned_global() {
    uint4 words = ptx::read(reinterpret_cast<const uint4*>(tiles + 8 * one));
    keep(words.x ^ words.y ^ words.z ^ words.w);
  }

  void misaligned_shared() { *reinterpret_cast<uint2*>(shared.words + one) = {1, 2}; }

  void write_to_const() { *const_cast<u8*>(tiles) = 1; }

  void divide_by_zero() { keep(thread / (one - 1)); }

  void lane_skips_a_collective() {
    if (thread != 5) {
      ptx::sync_warp();
    }
  }

  void lanes_in_different_collectives() { keep(thread == 5 ? ptx::warp_max(1) : ptx::warp_min(1)); }

  void mismatched_barrier() { thread < 32 ? ptx::sync_threads<THREADS>() : ptx::sync_threads<THREADS + 32>(); }

  void warp_skips_a_barrier() {
    if (thread >= 32) {
      ptx::sync_block();
    }
  }

  void endless_loop() {
    while (one) {
    }
  }

  void endless_poll() {
    while (!ptx::peek(args.mail)) {
    }
  }

  // The first SM writes 1 to the first logit if it sees the later post alone.
  void post_order() {
    if (thread == 0) {
      ptx::post(args.mail, 1u);
      ptx::post(args.mail + 1, 1u);
    }
  }

  // The logits get A[16 x 16] * B[16 x 8] + 1, both matrices being the first bf16s of `tiles` in row order.
  void matrix_product() {
    if (thread >= 32) {
      return;
    }
    const bf16* matrices = reinterpret_cast<const bf16*>(shared.ring);
    if (thread == 0) {
      ptx::arrive_expecting(shared.full[0], sizeof shared.ring);
      ptx::bulk_copy(shared.ring, tiles, sizeof shared.ring, shared.full[0], 0);
    }
    wait_for_tile();
    uint4 a = ptx::load_matrices(matrices + thread % 16 * 16 + thread / 16 * 8);
    uint4 b = ptx::load_matrices_transposed(matrices + thread * 8);
    float d[4] = {1.0f, 1.0f, 1.0f, 1.0f};
    ptx::mma(d, a, b.x, b.y);
    for (int i = 0; i < 4; ++i) {
      ptx::write(args.logits + i / 2 * 64 + 2 * thread + i % 2, d[i]);
    }
  }
};

#define CASE(name) &Case::name,

constexpr void (Case::*CASES[])() = {
#include "decode/cases.cuh"
};

// The first SM only gives the last something to see, and watches its posts.
DEVICE void observe(const Arguments& args, bool watches_posts) {
  if (threadIdx.x == 32) {
    ptx::publish(reinterpret_cast<uint4*>(args.mail + PUBLISHED), uint4{1, 2, 3, 4});
  } else if (threadIdx.x == 0) {
    ptx::signal(args.mail + SIGNALLED_EARLY);
  }
  ptx::sync_block();
  if (threadIdx.x != 0) {
    return;
  }
  ptx::signal(args.mail + SIGNALLED);
  ptx::post(args.mail + ALL_DONE, 1u);
  if (watches_posts) {
    Case::wait([&] { return ptx::peek(args.mail + 1); });
    ptx::write(args.logits, float(ptx::peek(args.mail) == 0));
  }
  ptx::post(args.tokens_out, 0u);
}

extern "C" __global__ void decode(const Launch launch) {
  const Arguments& args = launch.ranks[0];
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  if (threadIdx.x == 0) {
    ptx::init(shared.full[0], 1);
    ptx::init(shared.full[1], 1);
    shared.flag = 0;
    ptx::fence_shared_for_copies();
  }
  ptx::sync_block();
  ptx::enter_task(0, ptx::read(args.queue_starts + blockIdx.x) + 1);
  auto chosen = CASES[ptx::read(args.inputs)];
  if (blockIdx.x == WORKERS - 1) {
    (Case{args, shared}.*chosen)();
  } else {
    observe(args, chosen == &Case::post_order);
  }
}
