// What Python calls. launcher.py mirrors these types.
#pragma once
#include "cuda/vectors.h"

#define EMU_EXPORT extern "C" __attribute__((visibility("default")))

namespace emu {

struct Machine;

// A piece of global memory that the kernel may use.
struct Buffer {
  const char* name;
  u8* data;
  u64 bytes;
  u32 rank;  // whose it is
  bool writable;
  bool is_inbox;  // which has an equal section for each rank to post to
};

struct Launch {
  void* arguments;
  const Buffer* buffers;  // in the order of their ranks
  u64 seed;
  u32 buffer_count;
  u32 ranks;
  u32 blocks;  // an equal run for each rank
  u32 threads;
  u32 shared_bytes;
  u32 tick_cycles;
  u32 deadlock_ticks;  // how long the clock runs on in a deadlock, for the kernel's watchdog to act
  bool records_touches;
};

// A run of bytes that one task read or wrote in one step.
struct Touch {
  int block;
  int step;
  int record;  // of the task table
  int buffer;
  bool writes;
  u64 start;
  u64 stop;
};

// A member of the kernel's `Shared`, for reports.
struct SharedField {
  const char* name;
  u64 offset;
  u64 bytes;
  u64 element_bytes;  // 0 unless it is an array
};

template <class T>
constexpr u64 ARRAY_STRIDE = 0;

template <class T, u64 N>
constexpr u64 ARRAY_STRIDE<T[N]> = sizeof(T);

// entry.cpp defines these beside the kernel.
void call_kernel(const void* arguments);
extern const SharedField SHARED_FIELDS[];  // ends with a null name

}  // namespace emu

// Null if there is no memory for the machine. All that `launch` points to must outlive it.
EMU_EXPORT emu::Machine* emu_create(const emu::Launch* launch);

// Runs for a moment. Returns null until the launch is over, and then its report: empty if all went well.
EMU_EXPORT const char* emu_advance(emu::Machine* machine);

// Copies out the touches so far, unless `touches` is null, and returns their number.
EMU_EXPORT u64 emu_touches(const emu::Machine* machine, emu::Touch* touches);

EMU_EXPORT void emu_destroy(emu::Machine* machine);

EMU_EXPORT void emu_poison(void* data, u64 bytes);
