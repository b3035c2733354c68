// The host twin of kernels/ptx/memory.cuh. Plain accesses need no call: the compiler hooks each one.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

enum class Scope { GPU, RANKS, SYSTEM };

}  // namespace ptx

namespace emu {

// In runtime/posts.cpp. An access is `bytes` long, and each of its elements is atomic.
void post(void* address, const void* value, u32 bytes, u32 element_bytes, ptx::Scope scope);
void peek(const void* address, void* value, u32 bytes, ptx::Scope scope);
void check_not_poison(const void* address, u32 word);
void check_no_poison_among_bf16(const void* address, u32 bytes);

// In runtime/counters.cpp.
void check_published(const void* address, u32 bytes);

template <class T>
constexpr u32 ELEMENT_BYTES = sizeof(T);

template <class T>
constexpr u32 ELEMENT_BYTES<Vector2<T>> = sizeof(T);

template <class T>
constexpr u32 ELEMENT_BYTES<Vector4<T>> = sizeof(T);

}  // namespace emu

namespace ptx {

template <class T>
DEVICE T read(const T* address) {
  return *address;
}

template <class T>
DEVICE T read_once(const T* address) {
  return *address;
}

template <class T>
DEVICE T read_back(const T* address) {
  return *address;
}

template <class T>
DEVICE void write(T* address, T value) {
  *address = value;
}

template <class T>
DEVICE void write_once(T* address, T value) {
  *address = value;
}

DEVICE void write(float* address, float value) {
  *address = value;
  emu::check_not_poison(address, __builtin_bit_cast(u32, value));
}

template <Scope SCOPE = Scope::GPU, class T>
DEVICE void post(T* address, decltype(T(*address)) words) {
  emu::post(address, &words, sizeof(T), emu::ELEMENT_BYTES<T>, SCOPE);
}

template <Scope SCOPE = Scope::GPU, class T>
DEVICE T peek(const T* address) {
  T words;
  emu::peek(address, &words, sizeof(T), SCOPE);
  return words;
}

void post_max(u32* address, u32 word);

template <class T>
DEVICE void publish(T* address, T value) {
  *address = value;
  emu::check_no_poison_among_bf16(address, sizeof(T));
}

DEVICE void publish(float* address, float value) { write(address, value); }

void signal(u32* counter);
u32 count(const u32* counter);

template <class T>
DEVICE T fetch(const T* address) {
  T words = *address;
  emu::check_published(address, sizeof words);
  return words;
}

}  // namespace ptx
