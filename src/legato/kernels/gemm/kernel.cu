// outputs = inputs @ matrix.T + bias, or its gated activation, from bf16 fragments where they lie.
// One block stays on each SM.
#include "gemm/decoder.cuh"
#include "gemm/epilogue.cuh"

DEVICE void make_patches(const Problem& problem, const ptx::TensorMap& outputs, u32 warp) {
  Cursor cursor;
  Sender sender{outputs, warp};
  for_patches(problem, [&](u32 token, u32 row) {
    Sums sums;
    multiply_patch(sums, cursor, problem.steps, warp);
    if (problem.bias) {
      add_bias(sums, problem, row);
    }
    if (!problem.gated) {
      sender.send_sums(sums, token, row);
    } else if constexpr (CAN_GATE) {
      sender.send_activations(sums, token, row);
    }
  });
  ptx::wait_for_stores<0>();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1) void gemm(
    const __grid_constant__ ptx::TensorMap inputs, const __grid_constant__ ptx::TensorMap weights,
    const __grid_constant__ ptx::TensorMap outputs, const __grid_constant__ Problem problem) {
  const u32 warp = uniform(threadIdx.x / LANES);
  if (warp == CONSUMER_WARPS && ptx::elect()) {
    ptx::prefetch(inputs);
    ptx::prefetch(weights);
    ptx::prefetch(outputs);
    for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::init(shared().full[slot], 1);
      ptx::init(shared().empty[slot], CLUSTER * CONSUMER_WARPS);
    }
    ptx::fence_barrier_init();
  }
  ptx::sync_cluster();
  if (warp < CONSUMER_WARPS) {
    make_patches(problem, outputs, warp);
  } else if (DECODER_WARPS > 0 && warp > CONSUMER_WARPS) {
    decode_matrix<CODECS>(problem.next, warp - CONSUMER_WARPS - 1);
  } else if (ptx::elect()) {
    load_patches(problem, inputs, weights);
  }
  if constexpr (CLUSTER > 1) {
    ptx::sync_warp();
    ptx::sync_cluster();  // no block may leave while another can still arrive at its barriers
  }
}
