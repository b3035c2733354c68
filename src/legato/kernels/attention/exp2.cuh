// 2^x without the special-function unit.
#pragma once
#include "generated.cuh"
#include "ptx/types.cuh"

// For x below 128. It is exactly 1 at 0, and exactly 0 from -127 down.
DEVICE float polynomial_exp2(float x) {
  constexpr float SHIFTER = 0x1.8p23f;  // a sum with it keeps only the integer part, in its lowest bits
  x = fmaxf(x, -127.f);
  const float shifted = __fadd_rd(x, SHIFTER);
  const float fraction = x - (shifted - SHIFTER);
  const float power = fmaf(fmaf(fmaf(EXP2_CUBIC, fraction, EXP2_SQUARE), fraction, EXP2_LINEAR), fraction, 1.f);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(shifted) << 23));
}
