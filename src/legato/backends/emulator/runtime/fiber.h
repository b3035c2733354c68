// Stacks that take turns on one host thread.
#pragma once
#include <cstddef>

#if !defined(__x86_64__) || !defined(__ELF__)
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
  void switch_to(Fiber& next);

 private:
#ifdef EMU_UCONTEXT
  ucontext_t context_;
#else
  void* stack_pointer_;
#endif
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
