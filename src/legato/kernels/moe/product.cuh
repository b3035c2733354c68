// A job's product. Each of the two consumer warpgroups has two wgmmas' worth of the span's rows.
#pragma once
#include "moe/decoder.cuh"

constexpr int DEPTH_BYTES = ptx::WGMMA_DEPTH * sizeof(bf16);

struct Sums {
  float halves[2][BATCH_ROWS / 2];

  // Row lane / 4 of the warp's block `index`, times row 8 * octet + 2 * (lane % 4) + odd of the batch.
  DEVICE float at(int index, int octet, int odd) const { return halves[index / 2][4 * octet + 2 * (index % 2) + odd]; }

  template <int WIDTH>
  DEVICE auto& first(int half) {
    return reinterpret_cast<float(&)[WIDTH / 2]>(halves[half]);
  }
};

// Calls visit<WIDTH>() with the narrowest wgmma that holds `rows`.
template <int LEAST = BATCH_GRAIN, int MOST = BATCH_ROWS, class Visit>
DEVICE void with_width(u32 rows, Visit visit) {
  constexpr int MIDDLE = (LEAST + MOST) / 2 / BATCH_GRAIN * BATCH_GRAIN;
  if constexpr (LEAST == MOST) {
    visit.template operator()<LEAST>();
  } else if (rows <= MIDDLE) {
    with_width<LEAST, MIDDLE>(rows, visit);
  } else {
    with_width<MIDDLE + BATCH_GRAIN, MOST>(rows, visit);
  }
}

struct Multiplier {
  const u32 warp;
  u32 use = 0;  // of the ring

  DEVICE void run(Sums& sums, const Product& product, u32 rows) {
    if constexpr (TILED) {
      with_codec(product.packed, [&]<class Codec>(Codec) {
        multiply_tiles<Codec>(sums, product, rows);
        finish<BATCH_ROWS>(sums);
      });
    } else {
      with_width(rows, [&]<int WIDTH>() {
        multiply_rows<WIDTH>(sums, product);
        finish<WIDTH>(sums);
      });
    }
  }

  template <int WIDTH>
  DEVICE void finish(Sums& sums) const {
    ptx::wgmma_wait<0>();
    ptx::pin(sums.first<WIDTH>(0));
    ptx::pin(sums.first<WIDTH>(1));
    release_last_slot();
  }

  DEVICE const Slot& next_slot() {
    wait(shared().slot_full, use);
    if constexpr (FENCE) {
      ptx::fence_shared_for_copies();  // the batch was not written by the copy engine
    }
    return shared().ring[use % SLOTS];
  }

  DEVICE void release_last_slot() const { ptx::arrive_as_warp(shared().slot_empty[(use - 1) % SLOTS]); }

  template <int WIDTH>
  DEVICE void multiply_rows(Sums& sums, const Product& product) {
#pragma unroll 1
    for (u32 step = 0, steps = product.steps; step < steps; ++step, ++use) {
      const Slot& slot = next_slot();
      const u32 own_rows = warp / 4 * ptx::WGMMA_ROWS * ptx::SLAB_ROW_BYTES;
      const auto weights = ptx::Operand::at(ptx::shared_address(slot.weights) + own_rows);
      const auto batch = ptx::Operand::at(ptx::shared_address(slot.batch));
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * STEP_PRODUCTS; ++i) {
        const int half = i % 2, depth = i / 2 * DEPTH_BYTES;
        ptx::wgmma(sums.first<WIDTH>(half), weights + (half * WEIGHT_BYTES / 2 + depth), batch + depth, step || depth);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step) {
        release_last_slot();
      }
    }
  }

  // One half is decoded while the other is multiplied. Every format gives wgmma the same operands in the same order.
  // The width is chosen inside the loop: with a loop for each, ptxas serialises the products.
  template <class Codec>
  DEVICE void multiply_tiles(Sums& sums, const Product& product, u32 rows) {
    Decoder<Codec> decoders[] = {{{block_of(warp, 0), block_of(warp, 1)}}, {{block_of(warp, 2), block_of(warp, 3)}}};
    uint4 operands[2][STEP_PRODUCTS];
#pragma unroll 1
    for (u32 step = 0, steps = product.steps; step < steps; ++step, ++use) {
      const Slot& slot = next_slot();
      const auto batch = ptx::Operand::at(ptx::shared_address(slot.batch));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decoders[half].decode(operands[half], slot, product.matrix, step);
        ptx::pin(operands[half]);
        with_width(rows, [&]<int WIDTH>() {
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < STEP_PRODUCTS; ++i) {
            ptx::wgmma(sums.first<WIDTH>(half), operands[half][i], batch + i * DEPTH_BYTES, step || i);
          }
          ptx::wgmma_commit();
        });
        ptx::wgmma_wait<1>();
        if (half == 0 && step) {
          release_last_slot();
        }
      }
    }
  }
};
