// What a consumer thread carries from task to task, and the waits that all ops share.
#pragma once
#include "common/arithmetic.cuh"
#include "decode/runtime/instruments.cuh"
#include "decode/runtime/mail.cuh"
#include "decode/runtime/shared.cuh"
#include "decode/runtime/watchdog.cuh"
#include "ptx/warp.cuh"

struct Tile {
  const u8* bytes;
  ptx::Mbarrier* empty;
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int warp;
  Watchdog watchdog{args};
  Tracer tracer{};
  Jitter jitter{};
  Cursor ring{};
  int side = 0;  // of GemvWork::sums
  int step = 0;
  RowSet live = 0;  // SPECULATIVE: Drafts::live
  bool leaves = false;  // the launch ends with this task
  int lane = threadIdx.x % LANES;
  int task_word = 0;  // this lane's of the current task

  // This changes nothing. But the compiler would keep all that later code derives from the lane in registers, and spill.
  DEVICE void renew_lane() { lane = ptx::shuffle(lane, lane) % u32(LANES); }

  // This is the same task. But a wide GEMV has no registers for the fields that it needs only outside its loop.
  DEVICE decltype(auto) renewed(const Task& task) const {
    if constexpr (IS_WIDE) {
      return make_task([&](int index) { return ptx::shuffle(task_word, index); });
    } else {
      return task;
    }
  }

  DEVICE bool is_live(int row) const { return SPECULATIVE ? live >> row & 1 : row < row_count(args); }

  // Not from `live`, so that a wide GEMV's loop need not keep that.
  DEVICE RowSet live_rows() const {
    return SPECULATIVE ? shared.drafts.live : ~RowSet(0) >> (8 * sizeof(RowSet) - row_count(args));
  }

  DEVICE int position(int row) const {
    return SPECULATIVE ? shared.drafts.positions[row] : plain_position(args, shared, row, step);
  }

  // The first row of its sequence.
  DEVICE int leader(int row) const { return SPECULATIVE ? row - shared.drafts.indices[row] : row; }

  // Warp w finishes batch row w, and every CONSUMER_WARPS-th after it.
  template <class Visit>
  DEVICE void for_own_rows(Visit visit) const {
    if constexpr (WIDTH == 1) {
      if (warp == 0) {
        visit(0);
      }
    } else {
#pragma unroll 1
      for (int row = warp; row < args.row_count; row += CONSUMER_WARPS) {
        if (is_live(row)) {
          visit(row);
        }
      }
    }
  }

  // The whole warp visits each batch row that `is_active`, having asked about a row in each lane at once.
  template <class IsActive, class Visit>
  DEVICE void for_active_rows(IsActive is_active, Visit visit) const {
    if constexpr (WIDTH == 1) {
      if (is_active(0)) {
        visit(0);
      }
    } else {
      int first = 0;
#pragma unroll 1
      do {
#pragma unroll 1
        for (u32 rows = ptx::ballot(is_live(first + lane) && is_active(first + lane)); rows; rows &= rows - 1) {
          visit(first + __ffs(rows) - 1);
        }
      } while (WIDTH > LANES && (first += LANES) < args.row_count);
    }
  }

  DEVICE u32 tag(int task_tag) const { return step * TAGS_PER_STEP + task_tag; }

  template <class Words>
  DEVICE Words* mailbox(int offset) const {
    return reinterpret_cast<Words*>(args.mail + offset);
  }

  template <class Work>
  DEVICE Work& work() const {
    static_assert(sizeof(Work) <= WORK_BYTES && alignof(Work) <= 16, "the op's work_bytes must cover its Work");
    return *reinterpret_cast<Work*>(shared.work);
  }

  DEVICE void sync() {
    jitter.maybe_pause(args);
    ptx::sync_threads<CONSUMERS>();
    jitter.maybe_pause(args);
  }

  // Fills words[i] from address_of(i) wherever bit i of `wanted` is set, once they all carry `tag`.
  // The others hold zeros. The loads are in flight together, and only the stale ones are repeated.
  //
  // The whole warp calls this and leaves it together. Lanes that left one by one would stay apart,
  // which makes every later shuffle several times slower.
  template <int N, class Words, class AddressOf>
  DEVICE void receive(Words (&words)[N], u64 wanted, u32 tag, AddressOf address_of) {
    u32 stale[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      set_fresh_zeros(words[i], tag);
      stale[i] = wanted >> i & 1;
    }
    refresh(words, stale, tag, address_of);
  }

  // The same in two halves, between which the first loads are in flight.
  template <int N, class Words, class AddressOf>
  DEVICE void request(Words (&words)[N], u64 wanted, u32 tag, AddressOf address_of) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      set_fresh_zeros(words[i], tag);
      if (wanted >> i & 1) {
        words[i] = poll(address_of(i));
      }
    }
  }

  // Of the first N words.
  template <int N, class Words, class AddressOf>
  DEVICE void complete(Words* words, u32 tag, AddressOf address_of) {
    u32 stale[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      stale[i] = staleness(words[i], tag);
    }
    refresh(words, stale, tag, address_of);
  }

  template <int N, class Words, class AddressOf>
  DEVICE void refresh(Words* words, u32 (&stale)[N], u32 tag, AddressOf address_of) {
    watchdog.wait<IS_IN_INBOX<decltype(address_of(0))>>([&] {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (stale[i]) {
          words[i] = poll(address_of(i));
        }
      }
      u32 any = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        stale[i] = staleness(words[i], tag);
        any |= stale[i];
      }
      return ptx::ballot(any) == 0;
    });
  }

  // Hands values from `column` on to the next GEMV: as tagged words, or as bf16 under a counter.
  DEVICE void send(const Task& task, int row, int column, float value) const {
    if constexpr (WIDTH == 1) {
      ptx::post(mailbox<u32>(task.target + column), activation_word(value, tag(task.target_tag)));
    } else {
      ptx::publish(mailbox<bf16>(task.target) + row * task.pitch + column, bf16(ptx::pack_bf16(value, 0.0f)));
    }
  }

  DEVICE void send(const Task& task, int row, int column, float2 values) const {
    if constexpr (WIDTH == 1) {
      send_tagged(task, row, column, values);
    } else {
      ptx::publish(mailbox<u32>(task.target + (row * task.pitch + column) / 2), ptx::pack_bf16(values.x, values.y));
    }
  }

  DEVICE void send(const Task& task, int row, int column, float4 values) const {
    if constexpr (WIDTH == 1) {
      ptx::post(mailbox<uint4>(task.target + column), activation_words(values, tag(task.target_tag)));
    } else {
      ptx::publish(mailbox<uint2>(task.target + (row * task.pitch + column) / 2), pack_bf16(values));
    }
  }

  DEVICE void send_tagged(const Task& task, int row, int column, float2 values) const {
    ptx::post(mailbox<uint2>(task.target + row * task.pitch + column), activation_words(values, tag(task.target_tag)));
  }

  DEVICE void signal(const Task& task) {
    // The release covers every warp's stores, since they come before this barrier.
    sync();
    if (threadIdx.x == CONSUMERS - 1) {
      ptx::signal(mailbox<u32>(task.signal));
    }
  }

  DEVICE void await_counter(const Task& task) {
    if (warp == 0) {
      u32 wanted = (step + 1) * task.arrivals;
      watchdog.wait([&] { return ptx::ballot(lane == 0 && ptx::count(mailbox<u32>(task.counter)) >= wanted) != 0; });
    }
    // The acquire covers every warp's loads, since they come after this barrier.
    sync();
  }

  // A look at a barrier takes long, so a loop may ask this well before it takes the next tile.
  DEVICE bool has_next_landed() const { return ptx::test_wait(shared.full[ring.index], ring.parity); }

  DEVICE Tile tile_at(Cursor place) const { return {shared.ring[place.index], &shared.empty[place.index]}; }

  // The next tile of the ring, once it has landed. Every warp takes and releases every tile.
  DEVICE Tile take_tile(bool has_landed = false) {
    Cursor place = ring.take();
    tracer.time_tile_wait([&] {
      auto landed = [&] { return ptx::try_wait(shared.full[place.index], place.parity); };
      // It usually has, and even to prepare for a wait costs a tenth of a tile's time.
      if (__builtin_expect(!has_landed && !landed(), false)) {
        watchdog.wait(landed);
      }
    });
    jitter.maybe_pause(args);
    return tile_at(place);
  }

  // `loaded` derives from every load of the tile whose result has not been used yet.
  DEVICE void release(Tile tile, u32 loaded = 0) const {
    // Lane 0 speaks for the warp, so every lane must have finished reading.
    ptx::sync_warp();
    if (lane == 0) {
      ptx::arrive_after(*tile.empty, loaded);
    }
  }
};
