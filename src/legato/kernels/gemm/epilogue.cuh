// The epilogue. Each warp sends its results, 64 columns at a time, through slabs that TMA empties meanwhile.
#pragma once
#include "common/activation.cuh"
#include "gemm/mainloop.cuh"

DEVICE void add_bias(Sums& sums, const Problem& problem, u32 row) {
  const u32 first_pair = row / 2 + ptx::fresh_lane() % 4;
#pragma unroll
  for (int block = 0; block < PATCH_ROWS / BLOCK_ROWS; ++block) {
    const u32 pair = __ldg(problem.bias + min(first_pair + block * BLOCK_ROWS / 2, problem.rows / 2 - 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[4 * block + i] += i % 2 ? ptx::high_bf16(pair) : ptx::low_bf16(pair);
    }
  }
}

struct Sender {
  const ptx::TensorMap& outputs;
  const u32 warp;
  u32 sent = 0;

  // Calls fill(slab), and stores that at this corner of the outputs.
  template <class Fill>
  DEVICE void send(u32 token, u32 column, Fill fill) {
    u8* slab = shared().outboxes[warp][sent++ % OUTBOXES];
    ptx::wait_for_stores<OUTBOXES - 1>();
    ptx::sync_warp();
    fill(slab);
    ptx::fence_shared_for_copies();
    ptx::sync_warp();
    if (ptx::elect()) {
      ptx::tensor_store(outputs, ptx::shared_address(slab), column, token + warp * WARP_TOKENS);
    }
  }

  DEVICE void send_sums(const Sums& sums, u32 token, u32 row) {
    const u32 lane = ptx::fresh_lane();
#pragma unroll
    for (int first = 0; first < PATCH_ROWS; first += ptx::SLAB_COLUMNS) {
      send(token, row + first, [&](u8* slab) {
        const u32 own_row = ptx::shared_address(slab) + lane % WARP_TOKENS * ptx::SLAB_ROW_BYTES;
#pragma unroll
        for (int piece = 0; piece < SLAB_PIECES; piece += 2) {
          const u32 place = (piece + lane / WARP_TOKENS) ^ lane % 8;
          ptx::store_matrices(own_row + place * PIECE_BYTES, narrow(sums + first / 2 + 4 * piece));
        }
      });
    }
  }

  // A lane's activations are four columns apart, and storing them singly costs less than trading them.
  DEVICE void send_activations(const Sums& sums, u32 token, u32 row) {
    const u32 lane = ptx::fresh_lane();
#pragma unroll
    for (int first = 0; first < PATCH_ROWS / 2; first += ptx::SLAB_COLUMNS) {
      send(token, row / 2 + first, [&](u8* slab) {
        bf16* own_row = reinterpret_cast<bf16*>(slab) + lane / 4 * ptx::SLAB_COLUMNS + lane % 4;
#pragma unroll
        for (int block = 0; block < 2 * SLAB_PIECES; ++block) {
          const float* own = sums + first + 4 * block;
          const u32 both = ptx::pack_bf16(gated(own[0], own[1]), gated(own[2], own[3]));
          bf16* place = own_row + (block / 2 ^ lane / 4) * 8 + block % 2 * 4;
          place[0] = both;
          place[8 * ptx::SLAB_COLUMNS] = both >> 16;
        }
      });
    }
  }
};
