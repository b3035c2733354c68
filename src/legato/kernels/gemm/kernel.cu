// outputs = inputs @ matrix.T + bias, or its gated activation, straight from the matrix's tiles.
// One block stays on each SM.
#include "gemm/epilogue.cuh"
#include "gemm/loader.cuh"

constexpr bool NEEDS_REGISTERS = CONSUMERS == 2 && PATCH_TOKENS > 64 || CONSUMERS == 3;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;

DEVICE void make_patches(const Problem& problem, const ptx::TensorMap& outputs, u32 warp) {
  Cursor cursor;
  Writer writer{outputs, warp};
  for_patches(problem, [&](u32 token, u32 row) {
    Sums sums[WARP_PANELS];
    float2 factors[WARP_PANELS];
    if constexpr (Codec::HAS_ROW_FACTOR) {
#pragma unroll
      for (int i = 0; i < WARP_PANELS; ++i) {
        factors[i] = row_factors(problem, upper_row(row, warp * WARP_PANELS + i));
        clear(sums[i]);
      }
    }
    multiply_patch(sums, cursor, problem, warp);
#pragma unroll
    for (int i = 0; i < WARP_PANELS; ++i) {
      if constexpr (Codec::HAS_ROW_FACTOR) {
        scale_rows(sums[i], factors[i]);
      }
      if (problem.bias) {
        add_bias(sums[i], problem, upper_row(row, warp * WARP_PANELS + i));
      }
      writer.write(sums[i], problem, token, row, warp * WARP_PANELS + i);
    }
  });
  writer.finish();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void gemm(
    const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
  const u32 warp = uniform(threadIdx.x / LANES);
  if (warp == CONSUMER_WARPS && ptx::elect()) {
    ptx::prefetch(maps.codes);
    ptx::prefetch(maps.headers);
    ptx::prefetch(maps.inputs);
    ptx::prefetch(maps.outputs);
    for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::init(shared().full[slot], 2 * COPIER_THREADS);
      ptx::init(shared().empty[slot], CONSUMER_WARPS);
    }
    ptx::fence_barrier_init();
  }
  ptx::admit_next_kernel();
  ptx::sync_block();
  if (warp < CONSUMER_WARPS) {
    if constexpr (NEEDS_REGISTERS) {
      ptx::grow_registers<CONSUMER_REGISTERS>();
    }
    make_patches(problem, maps.outputs, warp);
  } else {
    if constexpr (NEEDS_REGISTERS) {
      ptx::shrink_registers<PRODUCER_REGISTERS>();
    }
    if (warp == CONSUMER_WARPS && is_copier()) {
      load_weights(problem, maps);
    } else if (warp == CONSUMER_WARPS + 1 && is_copier()) {
      load_inputs(problem, maps);
    }
  }
}
