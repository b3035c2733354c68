// What one DeltaNet head keeps for one sequence. model/blocks.py has the same fields, and plan/recurrent.py explains the log.
#pragma once
#include "common/activation.cuh"

constexpr int CONV_INPUTS = 3;  // before a position's own
constexpr int HISTORY_POSITIONS = LOG_POSITIONS + CONV_INPUTS;
constexpr float L2_EPS = 1e-6f;

// The columns of a DeltaNet's input.
constexpr int DELTA_KEYS = DELTA_KEY_HEADS * DELTA_DIM;
constexpr int DELTA_VALUES = 2 * DELTA_KEYS;
constexpr int DELTA_GATES = DELTA_VALUES + DELTA_HEADS * DELTA_DIM;
constexpr int DELTA_BETAS = DELTA_GATES + DELTA_HEADS * DELTA_DIM;
constexpr int DELTA_DECAYS = DELTA_BETAS + DELTA_HEADS;
constexpr int DELTA_COLUMNS = DELTA_DECAYS + DELTA_HEADS;
constexpr int DELTA_PITCH = (DELTA_COLUMNS + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS;
constexpr int DELTA_GROUP = DELTA_HEADS / DELTA_KEY_HEADS;

static_assert(DELTA_DIM == 128);
constexpr float QUERY_SCALE = 0.08838834764831845f;  // 1 / sqrt(DELTA_DIM)

struct alignas(128) RecurrentHead {
  float matrix[DELTA_DIM][DELTA_DIM];  // [value][key], as the positions before `position` left it
  // The log. Position p does matrix = decay * matrix + outer(update, key), and has entry p % LOG_POSITIONS.
  float updates[LOG_POSITIONS][DELTA_DIM];
  bf16 keys[LOG_POSITIONS][DELTA_DIM];
  bf16 history[HISTORY_POSITIONS][3][DELTA_DIM];  // the convolution's inputs q, k and v, at p % HISTORY_POSITIONS
  float decays[LOG_POSITIONS];
  int position;
};

static_assert(sizeof(RecurrentHead) == RECURRENT_HEAD_BYTES);

DEVICE RecurrentHead& recurrent_head(u8* pool, int slot, int state, int head) {
  return reinterpret_cast<RecurrentHead*>(pool)[(slot * RECURRENT_STATES + state) * DELTA_HEADS + head];
}

// Of a head's first query (0), key (1), value (2) or gate (3).
DEVICE int delta_column(int part, int head) {
  return part < 2 ? part * DELTA_KEYS + head / DELTA_GROUP * DELTA_DIM
                  : DELTA_VALUES + ((part - 2) * DELTA_HEADS + head) * DELTA_DIM;
}

DEVICE float widen(bf16 value) { return ptx::low_bf16(value); }

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// `inputs` and `taps` end with the position's own.
DEVICE float convolved(float4 inputs, float4 taps) {
  return activate<Activation::SILU>(fmaf(inputs.w, taps.w, fmaf(inputs.z, taps.z, fmaf(inputs.y, taps.y, inputs.x * taps.x))));
}

// The logarithm of a position's decay. Above 20, softplus(x) is x in float32.
DEVICE float log_decay(float a, float a_log, float dt_bias) {
  float x = a + dt_bias;
  return -fast_exp(a_log) * (x > 20.0f ? x : log1pf(fast_exp(x)));
}
