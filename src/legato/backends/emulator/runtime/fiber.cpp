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

void Fiber::switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

#else

constexpr int SAVED_REGISTERS = 6;

extern "C" void emu_switch_stacks(void** save, void* resume);

asm(R"(
  .pushsection .text
  .globl emu_switch_stacks
  .hidden emu_switch_stacks
emu_switch_stacks:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  ret
  .popsection
)");

void Fiber::prepare(void* stack, size_t bytes, void (*entry)()) {
  void** top = reinterpret_cast<void**>(static_cast<char*>(stack) + bytes);
  *--top = nullptr;  // where a call would have left its return address
  *--top = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - SAVED_REGISTERS;
}

void Fiber::switch_to(Fiber& next) { emu_switch_stacks(&stack_pointer_, next.stack_pointer_); }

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
