// kernels/attention/softmax.cuh on the CPU. One lane holds both rows whole, so a shuffle adds nothing new.
#include <math.h>

#define DEVICE inline
using u32 = unsigned;
struct float2 {
  float x, y;
};

int max(int a, int b) { return a > b ? a : b; }
int __vimax3_s32(int a, int b, int c) { return max(max(a, b), c); }
int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }

// For a whole number `b`.
float __fadd_rd(float a, float b) {
  const float nearest = a + b;
  return nearest - b > a ? nextafterf(nearest, -INFINITY) : nearest;
}

namespace ptx {
float exp2(float x) { return exp2f(x); }
float shuffle_xor(float value, int) { return value; }
}  // namespace ptx

#include "attention/softmax.cuh"

extern "C" void exp2_in_place(float* values, int count) {
  for (int i = 0; i < count; ++i) {
    values[i] = polynomial_exp2(values[i]);
  }
}

// Turns scores into weights as consumer.cuh does, and keeps the state after each block.
extern "C" void run_softmax(Scores* blocks, int count, Softmax* states) {
  Softmax softmax;
  for (int block = 0; block < count; ++block) {
    Scores& scores = blocks[block];
    const float2 peaks = Softmax::peaks(scores, 1);
    if (block == 0) {
      softmax.start(peaks);
    } else if (RESCALE_SLACK == 0 || softmax.is_suspect(scores, 1)) {
      softmax.raise(0, peaks.x);
      softmax.raise(1, peaks.y);
    }
    softmax.weigh(scores, 1);
    states[block] = softmax;
  }
}
