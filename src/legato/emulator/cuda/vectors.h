// CUDA's scalar and vector types.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE inline __attribute__((always_inline))

namespace emu {

// These travel in registers, which spares the kernel's locals an access check.
using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));

// A GPU moves a vector in one access, which must be aligned to its size. Left alone, the host
// compiler would move the members one by one.
template <class Vector>
DEVICE void move_whole(Vector& to, const Vector& from) {
  typedef u32 Whole __attribute__((vector_size(sizeof(Vector)), may_alias));
  *reinterpret_cast<Whole*>(&to) = *reinterpret_cast<const Whole*>(&from);
}

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;

  Vector2() = default;
  DEVICE constexpr Vector2(T x, T y) : x(x), y(y) {}
  DEVICE Vector2(const Vector2& other) { move_whole(*this, other); }
  DEVICE void operator=(const Vector2& other) { move_whole(*this, other); }
};

template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;

  Vector4() = default;
  DEVICE constexpr Vector4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  DEVICE Vector4(const Vector4& other) { move_whole(*this, other); }
  DEVICE void operator=(const Vector4& other) { move_whole(*this, other); }
};

}  // namespace emu

using int2 = emu::Vector2<int>;
using uint2 = emu::Vector2<u32>;
using float2 = emu::Vector2<float>;
using ulonglong2 = emu::Vector2<u64>;
using int4 = emu::Vector4<int>;
using uint4 = emu::Vector4<u32>;
using float4 = emu::Vector4<float>;
