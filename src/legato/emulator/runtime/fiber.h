// Stacks that take turns on one host thread.
#pragma once
#include <cstddef>

#include "cuda/vectors.h"

// The last two add registers that `switch_to` does not list.
#if !defined(__x86_64__) || !defined(__ELF__) || defined(__AVX512F__) || defined(__APX_F__)
#define EMU_UCONTEXT  // portable, but each switch is a system call
#endif

#ifdef EMU_UCONTEXT
#include <ucontext.h>
#endif

namespace emu {

class Fiber {
 public:
  // The first switch to this fiber calls `entry`, which must never return.
  void prepare(void* stack, size_t bytes, void (*entry)());

  // Suspends the running code in this fiber, and resumes `next`.
#ifdef EMU_UCONTEXT
  void switch_to(Fiber& next);

 private:
  ucontext_t context_;
#else
  // Inline, since the host mispredicts a return to another fiber's caller.
  DEVICE void switch_to(Fiber& next) {
    Fiber* from = this;
    Fiber* to = &next;
    asm volatile(
        "lea 1f(%%rip), %%rax\n"
        "mov %%rsp, 0(%0)\n"
        "mov %%rbp, 8(%0)\n"
        "mov %%rax, 16(%0)\n"
        "mov 0(%1), %%rsp\n"
        "mov 8(%1), %%rbp\n"
        "jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "memory", "cc", "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12",
          "xmm13", "xmm14", "xmm15");
  }

 private:
  void* stack_pointer_;
  [[maybe_unused]] void* frame_pointer_;
  void (*code_)();
#endif
};

// A switch that has been decided, and is yet to be made. The two may be the same.
struct Handover {
  Fiber* from;
  Fiber* to;

  DEVICE void make() const { from->switch_to(*to); }
};

// Address space that costs memory only where it is touched.
class Pages {
 public:
  explicit Pages(size_t bytes);
  Pages(const Pages&) = delete;
  ~Pages();

  unsigned char* data() const { return data_; }

 private:
  unsigned char* data_;
  size_t bytes_;
};

}  // namespace emu
