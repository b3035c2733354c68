#include "runtime/fiber.h"

#include <sys/mman.h>

#include <new>

namespace emu {

#ifdef EMU_UCONTEXT

void Fiber::prepare(void* stack, size_t bytes, void (*entry)()) {
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = bytes;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) {
  if (&next != this) {
    swapcontext(&context_, &next.context_);
  }
}

#else

void Fiber::prepare(void* stack, size_t bytes, void (*entry)()) {
  void** top = reinterpret_cast<void**>(static_cast<char*>(stack) + bytes);
  *--top = nullptr;  // where a call would have left its return address
  stack_pointer_ = top;
  code_ = entry;
}

#endif

Pages::Pages(size_t bytes) : bytes_(bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    throw std::bad_alloc();
  }
#ifdef MADV_NOHUGEPAGE
  madvise(pages, bytes, MADV_NOHUGEPAGE);
#endif
  data_ = static_cast<unsigned char*>(pages);
}

Pages::~Pages() { munmap(data_, bytes_); }

}  // namespace emu
