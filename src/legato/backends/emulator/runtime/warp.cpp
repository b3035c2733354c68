// Warp collectives. Each lane brings its operands, and the last to arrive computes every lane's result.
#include "ptx/warp.cuh"

#include <bit>
#include <cstring>
#include <functional>

#include "runtime/runtime.h"

namespace emu {

constexpr int ANY_LINE = 0;

[[noreturn, gnu::cold]] static void refuse_divergence(Thread& me, const std::string& action) {
  const Thread& other = me.warp->lanes[__builtin_ctz(me.warp->arrived)];
  fail(me, "divergent warp", action + " while " + name(other, other.origin) + " waits in " + me.warp->collective);
}

void leave_collectives(Thread& me, const char* action) {
  if (me.warp->arrived) {
    refuse_divergence(me, action);
  }
  ++me.warp->away;
}

// Waits for the whole warp. `combine` gets a pointer to each lane's `mine`, and leaves the results there.
template <class Operands, class Combine>
DEVICE void collective(Thread& me, const char* operation, int line, Operands& mine, Combine combine) {
  Warp& warp = *me.warp;
  if (!warp.arrived) {
    if (warp.away) {
      fail(me, "divergent warp", std::string("calls ") + operation + " while other lanes have exited or wait at a barrier");
    }
    warp.collective = operation;
    warp.collective_line = line;
  } else if (warp.collective != operation || warp.collective_line != line) {
    refuse_divergence(me, std::string("calls ") + operation);
  }
  warp.operands[me.lane()] = &mine;
  warp.arrived |= 1u << me.lane();
  if (warp.arrived != ptx::ALL_LANES) {
    suspend(me, Waiting::COLLECTIVE);
    return;
  }
  combine(reinterpret_cast<Operands* const*>(warp.operands));
  warp.arrived = 0;
  warp.runnable = ptx::ALL_LANES;
}

template <class Fold>
DEVICE u32 reduce(Thread& me, const char* operation, u32 value, Fold fold) {
  collective(me, operation, ANY_LINE, value, [&](u32* const* lanes) {
    u32 result = *lanes[0];
    for (int lane = 1; lane < LANES; ++lane) {
      result = fold(result, *lanes[lane]);
    }
    for (int lane = 0; lane < LANES; ++lane) {
      *lanes[lane] = result;
    }
  });
  return value;
}

struct MmaOperands {
  Floats d;
  Words a;
  u32 b[2];
};

// Each sum runs over k in order and depends on no other row. The layout is in kernels/ptx/warp.cuh.
static void multiply_fragments(MmaOperands* const* lanes) {
  float a[16][16];
  Floats b[16][2];
  for (int lane = 0; lane < LANES; ++lane) {
    int group = lane / 4;
    int pair = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      a[group + i % 2 * 8][pair + i / 2 * 8] = ptx::low_bf16(lanes[lane]->a[i]);
      a[group + i % 2 * 8][pair + i / 2 * 8 + 1] = ptx::high_bf16(lanes[lane]->a[i]);
    }
    for (int i = 0; i < 2; ++i) {
      b[pair + i * 8][group / 4][group % 4] = ptx::low_bf16(lanes[lane]->b[i]);
      b[pair + i * 8 + 1][group / 4][group % 4] = ptx::high_bf16(lanes[lane]->b[i]);
    }
  }
  for (int group = 0; group < 8; ++group) {
    Floats upper[2] = {};
    Floats lower[2] = {};
    for (int k = 0; k < 16; ++k) {
      for (int half = 0; half < 2; ++half) {
        upper[half] += a[group][k] * b[k][half];
        lower[half] += a[group + 8][k] * b[k][half];
      }
    }
    for (int t = 0; t < 4; ++t) {
      int half = t / 2;
      int column = t % 2 * 2;
      lanes[4 * group + t]->d +=
          Floats{upper[half][column], upper[half][column + 1], lower[half][column], lower[half][column + 1]};
    }
  }
}

Floats mma(Floats d, Words a, u32 b0, u32 b1, int line) {
  MmaOperands mine = {d, a, {b0, b1}};
  collective(caller(), "mma", line, mine, multiply_fragments);
  return mine.d;
}

struct MatrixOperands {
  u16 row[8];
  Words fragments;
};

Words load_matrices(const void* row, bool transposed, int line) {
  Thread& me = caller();
  MatrixOperands mine;
  check_shared(me, row, sizeof mine.row, sizeof mine.row, Use::READ);
  std::memcpy(mine.row, row, sizeof mine.row);
  collective(me, "ldmatrix", line, mine, [&](MatrixOperands* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        auto element = [&](int i) -> u32 {
          return transposed ? lanes[8 * matrix + i]->row[lane / 4] : lanes[8 * matrix + lane / 4]->row[i];
        };
        lanes[lane]->fragments[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
  return mine.fragments;
}

struct ShuffleOperands {
  u32 value;
  int source;
  u32 result;
};

static u32 shuffle(Thread& me, u32 value, int source) {
  ShuffleOperands mine = {value, source & (LANES - 1), 0};
  collective(me, "a shuffle", ANY_LINE, mine, [](ShuffleOperands* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      lanes[lane]->result = lanes[lanes[lane]->source]->value;
    }
  });
  return mine.result;
}

}  // namespace emu

// The only collective that orders memory.
void ptx::sync_warp() {
  emu::Thread& me = emu::caller();
  emu::collective(me, "sync_warp", emu::ANY_LINE, me,
                  [](emu::Thread* const* lanes) { emu::synchronize({lanes, emu::LANES}); });
}

float ptx::shuffle_xor(float value, int mask) {
  emu::Thread& me = emu::caller();
  return std::bit_cast<float>(emu::shuffle(me, std::bit_cast<u32>(value), me.lane() ^ mask));
}

u32 ptx::warp_max(u32 value) { return emu::reduce(emu::caller(), "warp_max", value, std::ranges::max); }

u32 ptx::warp_min(u32 value) { return emu::reduce(emu::caller(), "warp_min", value, std::ranges::min); }

u32 ptx::warp_or(u32 value) { return emu::reduce(emu::caller(), "warp_or", value, std::bit_or()); }
