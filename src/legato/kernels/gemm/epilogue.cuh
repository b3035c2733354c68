// The epilogues. A warpgroup's sums are [row][token], so they turn on their way through an outbox, which TMA empties.
#pragma once
#include "common/activation.cuh"
#include "common/transpose.cuh"
#include "gemm/mainloop.cuh"

constexpr int PANEL_ROWS = PANEL_BLOCKS * BLOCK_ROWS;

// Of the matrix, for the first two of each four sums.
DEVICE u32 upper_row(u32 patch_row, u32 panel) { return patch_row + panel * PANEL_ROWS + ptx::fresh_lane() / ROW_LANES; }

// Those of `row` and of the row 8 later. Rows past the matrix take the last block's.
DEVICE float2 row_factors(const Problem& problem, u32 row) {
  auto factor_of = [&](u32 own) {
    const u32 block = min(own, problem.rows - 1) / BLOCK_ROWS;
    return Codec::row_factor(problem.matrix + u64(block) * problem.block_bytes, ptx::fresh_lane());
  };
  return {factor_of(row), factor_of(row + BLOCK_ROWS)};
}

// The first wgmma ignores them, but ptxas would keep the last patch's for it, beside their scaled copies.
DEVICE void clear(Sums& sums) {
#pragma unroll
  for (float& sum : sums) {
    sum = 0;
  }
  ptx::pin(sums);
}

DEVICE void scale_rows(Sums& sums, float2 factors) {
#pragma unroll
  for (int i = 0; i < PATCH_TOKENS / 2; ++i) {
    sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  }
}

DEVICE void add_bias(Sums& sums, const Problem& problem, u32 row) {
  auto bias_of = [&](u32 own) { return ptx::low_bf16(__ldg(problem.bias + min(own, problem.rows - 1))); };
  const float upper = bias_of(row), lower = bias_of(row + BLOCK_ROWS);
#pragma unroll
  for (int i = 0; i < PATCH_TOKENS / 2; ++i) {
    sums[i] += i / 2 % 2 ? lower : upper;
  }
}

// With no outbox: for floats, of which eight lanes fill a sector, for thin patches, which have few outputs, and for cards
// without wgmma, whose ring needs the room.
// Each output is finish(sum), and stands for SHRINK rows.
template <class Output, int SHRINK = 1, class Finish>
DEVICE void store_directly(const Sums& sums, const Problem& problem, u32 token, u32 row, Finish finish) {
  token += ptx::fresh_lane() % ROW_LANES * 2;
  const u32 pitch = problem.rows / SHRINK;
  Output* own = static_cast<Output*>(problem.outputs) + u64(token) * pitch + row / SHRINK;
#pragma unroll
  for (int i = 0; i < PATCH_TOKENS / 2; ++i) {
    const u32 later = i / 4 * 8 + i % 2, lower = i / 2 % 2 * BLOCK_ROWS;
    if (lower < PANEL_ROWS) {
      const Output output = finish(sums[i]);
      if (token + later < problem.tokens && row + lower < problem.rows && row % SHRINK == 0) {
        own[u64(later) * pitch + lower / SHRINK] = output;
      }
    }
  }
}

DEVICE void store_rounded(const Sums& sums, const Problem& problem, u32 token, u32 row) {
  auto round = [](float value) { return bf16(ptx::pack_bf16(value, 0.0f)); };
  if (problem.epilogue == Epilogue::GATED) {
    auto activate = [&](float gate) { return round(gated(gate, ptx::shuffle_xor(gate, ROW_LANES))); };
    store_directly<bf16, 2>(sums, problem, token, row, activate);
  } else {
    store_directly<bf16>(sums, problem, token, row, round);
  }
}

DEVICE void store_floats(const Sums& sums, const Problem& problem, u32 token, u32 row) {
  store_directly<float>(sums, problem, token, row, [](float sum) { return sum; });
}

#if HAS_WGMMA
// The warp's 8 activations for 8 tokens, laid out as the upper half of an mma's sums. Gates and ups alternate.
DEVICE u32 activate_octet(const float* sums, u32 lane) {
  auto activation = [&](int odd) {
    float gate = sums[odd], up = sums[2 + odd];
    trade(gate, up, ROW_LANES);  // even rows take the upper block's pair, and odd ones the lower's
    return gated(gate, up);
  };
  const u32 row = lane / ROW_LANES, holder = row % 4 * 2 + row / 4;
  return ptx::shuffle(ptx::pack_bf16(activation(0), activation(1)), holder * ROW_LANES + lane % ROW_LANES);
}

struct Writer {
  const ptx::TensorMap& outputs;
  const u32 warp;
  u32 sent = 0;

  DEVICE void write(const Sums& sums, const Problem& problem, u32 token, u32 row, u32 panel) {
    if (WARP_BLOCKS == 1 && problem.epilogue != Epilogue::FLOAT32) {
      store_rounded(sums, problem, token, upper_row(row, panel));
    } else if (WARP_BLOCKS == 2 && problem.epilogue == Epilogue::GATED) {
      send_activations(sums, token, row);
    } else if (WARP_BLOCKS == 1 || problem.epilogue == Epilogue::FLOAT32) {
      store_floats(sums, problem, token, upper_row(row, panel));
    } else {
      send_sums(sums, token, row);
    }
  }

  DEVICE void finish() const { ptx::wait_for_stores<0>(); }

  // Calls fill(outbox) in the whole warpgroup, and stores that at this corner of the outputs.
  template <class Fill>
  DEVICE void send(u32 token, u32 column, Fill fill) {
    const u32 outbox = ptx::shared_address(shared().outboxes[warp / 4][sent++ % 2]);
    fill(outbox);
    ptx::fence_shared_for_copies();
    ptx::wait_for_stores<0>();  // the other outbox is then free for the next call
    ptx::meet_at<ptx::WARPGROUP_THREADS>(1 + warp / 4);
    if (warp % 4 == 0 && is_copier()) {
      ptx::tensor_store(outputs, outbox, column, token);
    }
  }

  DEVICE void send_sums(const Sums& sums, u32 token, u32 row) {
    const u32 lane = ptx::fresh_lane(), piece = warp % 4 * 2 + lane / 8 % 2;
    const u32 own = (lane / 16 * 8 + lane % 8) * ptx::SLAB_ROW_BYTES + (piece ^ lane % 8) * PIECE_BYTES;
#pragma unroll
    for (int first = 0; first < PATCH_TOKENS; first += OUTBOX_TOKENS) {
      send(token + first, row + warp / 4 * ptx::WGMMA_ROWS, [&](u32 outbox) {
#pragma unroll
        for (int i = 0; i < OUTBOX_TOKENS; i += 16) {
          ptx::store_matrices_transposed(outbox + own + i * ptx::SLAB_ROW_BYTES, narrow(sums + (first + i) / 2));
        }
      });
    }
  }

  // A token has half a slab's row here, with the swizzle of that size.
  DEVICE void send_activations(const Sums& sums, u32 token, u32 row) {
    constexpr int TOKEN_BYTES = ptx::SLAB_ROW_BYTES / 2;
    const u32 lane = ptx::fresh_lane(), own = lane * TOKEN_BYTES + (warp ^ lane / 2) % 4 * PIECE_BYTES;
#pragma unroll
    for (int first = 0; first < PATCH_TOKENS; first += OUTBOX_TOKENS) {
      send(token + first, (row + warp / 4 * ptx::WGMMA_ROWS) / 2, [&](u32 outbox) {
#pragma unroll
        for (int i = 0; i < OUTBOX_TOKENS; i += LANES) {
          auto octet = [&](int index) { return activate_octet(sums + (first + i) / 2 + 4 * index, lane); };
          ptx::store_matrices_transposed(outbox + own + i * TOKEN_BYTES, {octet(0), octet(1), octet(2), octet(3)});
        }
      });
    }
  }
};
#else
struct Writer {
  DEVICE Writer(const ptx::TensorMap&, u32) {}

  DEVICE void write(const Sums& sums, const Problem& problem, u32 token, u32 row, u32 panel) const {
    if (problem.epilogue == Epilogue::FLOAT32) {
      store_floats(sums, problem, token, upper_row(row, panel));
    } else {
      store_rounded(sums, problem, token, upper_row(row, panel));
    }
  }

  DEVICE void finish() const {}
};
#endif
