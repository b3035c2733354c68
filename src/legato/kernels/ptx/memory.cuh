// Every access to global and host memory, except bulk copies.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

// Data that nothing writes during the launch.
template <class T>
DEVICE T read(const T* address) {
  return *address;
}

// The same, for data that would only push more useful lines out of L1.
DEVICE uint2 read_once(const uint2* address) {
  uint2 value;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(address));
  return value;
}

// Data that no other SM touches during the launch.
template <class T>
DEVICE T read_back(const T* address) {
  return *address;
}

template <class T>
DEVICE void write(T* address, T value) {
  *address = value;
}

// The same, for data that would only push more useful lines out of L2.
DEVICE void write_once(float4* address, float4 value) {
  asm volatile("st.global.cs.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

// `post` and `peek` cross SMs with no fence. Each element of a vector is atomic and nothing more
// is ordered, so each element must carry its own proof of freshness.
enum class Scope {
  GPU,
  RANKS,   // other GPUs
  SYSTEM,  // the host. The instructions are those of RANKS, but the emulator tells them apart.
};

template <Scope SCOPE = Scope::GPU>
DEVICE void post(u32* address, u32 word) {
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
  } else {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
  }
}

template <Scope SCOPE = Scope::GPU>
DEVICE u32 peek(const u32* address) {
  u32 word;
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  }
  return word;
}

template <Scope SCOPE = Scope::GPU>
DEVICE void post(uint2* address, uint2 words) {
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words.x), "r"(words.y)
                 : "memory");
  } else {
    asm volatile("st.relaxed.sys.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words.x), "r"(words.y)
                 : "memory");
  }
}

DEVICE void post(uint4* address, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

template <Scope SCOPE = Scope::GPU>
DEVICE uint4 peek(const uint4* address) {
  uint4 words;
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address)
                 : "memory");
  }
  return words;
}

template <Scope SCOPE = Scope::GPU>
DEVICE void post(ulonglong2* address, ulonglong2 words) {
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(words.x), "l"(words.y)
                 : "memory");
  } else {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(words.x), "l"(words.y)
                 : "memory");
  }
}

template <Scope SCOPE = Scope::GPU>
DEVICE ulonglong2 peek(const ulonglong2* address) {
  ulonglong2 words;
  if constexpr (SCOPE == Scope::GPU) {
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(address)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(address)
                 : "memory");
  }
  return words;
}

DEVICE void post_max(u32* address, u32 word) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// `publish` and `fetch` cross SMs under a counter: the writers `signal` it after a barrier, and the
// readers pass a barrier after one of them has seen the full `count`.
template <class T>
DEVICE void publish(T* address, T value) {
  *address = value;
}

DEVICE void signal(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE u32 count(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE uint2 fetch(const uint2* address) {
  uint2 words;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(address) : "memory");
  return words;
}

DEVICE uint4 fetch(const uint4* address) {
  uint4 words;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address)
               : "memory");
  return words;
}

}  // namespace ptx
