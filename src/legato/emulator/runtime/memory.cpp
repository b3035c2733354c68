// Checks that each access is aligned, and lies in memory that the thread may use that way.
#include <dlfcn.h>

#include "cuda/poison.h"
#include "runtime/runtime.h"

namespace emu {

static bool lies_in(const void* address, size_t bytes, const void* start, size_t length) {
  size_t offset = uintptr_t(address) - uintptr_t(start);
  return offset < length && bytes <= length - offset;
}

static bool is_shared(const Thread& me, const void* address, size_t bytes) {
  return lies_in(address, bytes, me.block->shared, machine->launch.shared_bytes);
}

// Its own rank's come first, as that is quicker, and all ranks list the arguments.
static const Buffer* find_buffer(const Thread& me, const void* address, size_t bytes) {
  for (auto buffers : {me.block->buffers, std::span(machine->launch.buffers, machine->launch.buffer_count)}) {
    for (const Buffer& buffer : buffers) {
      if (lies_in(address, bytes, buffer.data, buffer.bytes)) {
        return &buffer;
      }
    }
  }
  return nullptr;
}

// A table of constants that the compiler put beside the kernel's code.
static bool is_constant(const void* address) {
  Dl_info found, library;
  return dladdr(address, &found) && dladdr(SHARED_FIELDS, &library) && found.dli_fbase == library.dli_fbase;
}

[[noreturn, gnu::cold]] static void refuse(Thread& me, const char* kind, const void* address, size_t bytes) {
  fail(me, kind, "touches " + std::to_string(bytes) + " bytes at " + name(address, *me.block));
}

static void check_alignment(Thread& me, const void* address, size_t bytes, size_t alignment) {
  if (uintptr_t(address) & (alignment - 1)) {
    refuse(me, "misaligned access", address, bytes);
  }
}

void check_shared_bounds(Thread& me, const void* address, size_t bytes, size_t alignment) {
  if (!is_shared(me, address, bytes)) {
    refuse(me, "out-of-bounds access", address, bytes);
  }
  check_alignment(me, address, bytes, alignment);
}

const Buffer& check_global_bounds(Thread& me, const void* address, size_t bytes, size_t alignment, Use use,
                                  ptx::Scope scope) {
  const Buffer* buffer = find_buffer(me, address, bytes);
  if (!buffer) {
    refuse(me, "out-of-bounds access", address, bytes);
  }
  if (buffer->is_inbox || buffer->rank != me.block->rank) {
    check_between_ranks(me, *buffer, address, bytes, use, scope);
  }
  if (use >= Use::WRITE && !buffer->writable) {
    refuse(me, "write to a const buffer", address, bytes);
  }
  check_alignment(me, address, bytes, alignment);
  // Of a const buffer, only what is polled can change: the host writes it.
  if (machine->launch.records_touches && (buffer->writable || use == Use::ATOMIC_READ)) {
    record_touch(me, *buffer, address, bytes, use);
  }
  return *buffer;
}

void check_shared(Thread& me, const void* address, size_t bytes, size_t alignment, Use use) {
  check_shared_bounds(me, address, bytes, alignment);
  if (use < Use::WRITE) {
    track_shared_read(me, address, bytes, use);
  } else {
    track_shared_write(me, address, bytes, {me.origin, now(me), 0, use});
  }
}

void check_global(Thread& me, const void* address, size_t bytes, size_t alignment, Use use, ptx::Scope scope) {
  if (check_global_bounds(me, address, bytes, alignment, use, scope).writable) {
    track_global(me, address, bytes, {me.origin, now(me), 0, use});
  }
}

void check_access(Thread& me, const void* address, size_t bytes, size_t alignment, Use use) {
  if (is_shared(me, address, bytes)) {
    check_shared(me, address, bytes, alignment, use);
  } else if (lies_in(address, bytes, me.stack, STACK_BYTES)) {
    check_alignment(me, address, bytes, alignment);
  } else if (find_buffer(me, address, bytes) || use != Use::READ || !is_constant(address)) {
    check_global(me, address, bytes, alignment, use);
  }
}

void poison(void* data, size_t bytes) { std::fill_n(static_cast<u16*>(data), bytes / 2, POISON); }

u32 thread_index() { return running->index; }

u32 block_index() { return running->block->index; }

}  // namespace emu

u8* ptx::shared_memory() { return emu::running->block->shared; }
