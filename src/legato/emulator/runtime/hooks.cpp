// The functions that the compiler's instrumentation calls from the kernel.
// No sanitizer library is linked: these take its place.
#include <cstring>

#include "runtime/runtime.h"

using emu::caller;
using emu::Use;

DEVICE void hook(const void* address, size_t bytes, size_t alignment, Use use) {
  // Most accesses are to the thread's own locals, so those return at once.
  bool is_local = uintptr_t(address) - uintptr_t(emu::running->stack) < emu::STACK_BYTES - bytes;
  if (!is_local || bytes > emu::STACK_BYTES || uintptr_t(address) & (alignment - 1)) {
    emu::check_access(caller(), address, bytes, alignment, use);
  }
}

#define HOOKS(BYTES)                                                                            \
  void __tsan_read##BYTES(void* address) { hook(address, BYTES, BYTES, Use::READ); }            \
  void __tsan_write##BYTES(void* address) { hook(address, BYTES, BYTES, Use::WRITE); }          \
  void __tsan_unaligned_read##BYTES(void* address) { hook(address, BYTES, 1, Use::READ); }      \
  void __tsan_unaligned_write##BYTES(void* address) { hook(address, BYTES, 1, Use::WRITE); }

extern "C" {

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(void* address, size_t bytes) { hook(address, bytes, 1, Use::READ); }

void __tsan_write_range(void* address, size_t bytes) { hook(address, bytes, 1, Use::WRITE); }

void* __tsan_memset(void* to, int byte, size_t bytes) {
  hook(to, bytes, 1, Use::WRITE);
  return std::memset(to, byte, bytes);
}

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  hook(from, bytes, 1, Use::READ);
  hook(to, bytes, 1, Use::WRITE);
  return std::memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }

void __tsan_init() {}

void __tsan_func_entry(void*) {}

void __tsan_func_exit() {}

void __sanitizer_cov_trace_pc() {
  // Null in the library's constructor, which is instrumented too.
  if (emu::running) {
    caller();
    emu::beat();
  }
}

void __ubsan_handle_out_of_bounds(void*, uintptr_t index) {
  emu::fail(caller(), "out-of-bounds access", "indexes an array with " + std::to_string(int(index)));
}

void __ubsan_handle_divrem_overflow(void*, uintptr_t, uintptr_t) {
  emu::fail(caller(), "division by zero", "divides an integer by zero");
}

}  // extern "C"
