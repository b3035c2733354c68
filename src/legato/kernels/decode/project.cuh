// The projections: some rows of a matrix times each batch row's input, and what each op does with them.
#pragma once
#include "decode/logits.cuh"
#include "decode/multiply.cuh"
#include "decode/sum.cuh"

static_assert(GROUP_ROWS <= 2 * LANES, "a lane finishes one pair of outputs");

// This lane's pair of outputs, added over the warps in their order, and normed.
DEVICE float2 add_warps(const Consumer& me, int row, bool normed) {
  float2 y = {};
#pragma unroll
  for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
    float2 share = reinterpret_cast<const float2*>(me.shared.work.product.sums[me.side][warp][row])[me.lane];
    y = {y.x + share.x, y.y + share.y};
  }
  if (!normed) {
    return y;
  }
  const float4* shares = reinterpret_cast<const float4*>(me.shared.work.product.squares[me.side][row]);
  float4 low = shares[0];
  float4 high = shares[1];
  float squares = ((low.x + low.y) + (low.z + low.w)) + ((high.x + high.y) + (high.z + high.w));
  float scale = ptx::rsqrt(fmaf(squares, 1.0f / HIDDEN, NORM_EPS));
  return {y.x * scale, y.y * scale};
}

DEVICE float swiglu(float2 gate_and_up) {
  return gate_and_up.x * ptx::reciprocal(1.0f + fast_exp(-gate_and_up.x)) * gate_and_up.y;
}

// What each op but HEAD does with outputs `output` and `output + 1` of a batch row.
DEVICE void finish_pair(Consumer& me, const Task& task, const Product& product, int row, u32 output, float2 y) {
  if (task.op == Op::QKV) {
    me.send_tagged(task, row, output, y);
    if (RANKS > 1 && QK_NORM_WHOLE && output < (HEADS + KV_HEADS) * HEAD_DIM) {
      post_to_every_rank(me.args, task.exchange + row * task.pitch + output, activation_words(y, me.tag(task.target_tag)));
    }
  } else if (task.op == Op::GATE_UP) {
    me.send(task, row, output / 2, swiglu(y));
  } else if (HAS_EXPERTS && task.op == Op::ROUTER) {
    ulonglong2 words = partial_words(y.x, y.y, me.tag(task.target_tag));
    ptx::post(me.mailbox<ulonglong2>(task.target) + (row * task.pitch + output) / 2, words);
  } else if (product.stacks_experts) {
    const Routing& routing = me.shared.routing;
    int slot = routing.slots[row][product.expert_of_block(output / BLOCK_ROWS)];
    if (slot != Routing::NOT_CHOSEN) {
      me.send(task, row, slot * EXPERT_PITCH + output / 2 % EXPERT_WIDTH, swiglu(y) * routing.weights[row][slot]);
    }
  } else if constexpr (RANKS > 1) {
    post_terms(me, task, row, output, y);
  } else {
    add_to_stream(me, task, row, output, y);
  }
}

DEVICE void project(Consumer& me, const Task& task) {
  Product product(task, me.shared.routing);
  if (SPLITS_EXPERTS && product.is_empty()) {
    // Nobody would wait for this task, so it must not read its input.
    if (product.joins_experts) {
      me.for_own_rows([&](int row) { post_zero_terms(me, task, row); });
    }
    return;
  }
  Input input(me, task, product);
  // The first tiles are decoded while the input is on its way.
  TilePair pair = {};
  if (product.first < product.end) {
    pair.take(me, product, product.first, 0);
  }
  me.tracer.await_inputs();
  input.await(me, task, product);
#pragma unroll 1
  for (int group = product.first; group < product.end; group += GROUP_BLOCKS) {
    int blocks = min(GROUP_BLOCKS, product.end - group);
    int output = group * BLOCK_ROWS + 2 * me.lane;
    bool finishes = 2 * me.lane < blocks * BLOCK_ROWS;
    u32 bias = 0;
    if (HAS_BIASES && task.bias != NONE && finishes && me.warp < WIDTH) {
      bias = ptx::read(reinterpret_cast<const u32*>(me.args.vectors + task.bias + output));
    }
    multiply(me, task, product, input, pair, group);
    // All sums of this side are written, and any other side has been added up.
    me.sync();
    me.for_own_rows([&](int row) {
      float2 y = finishes ? add_warps(me, row, task.gain != NONE) : float2{};
      y = {y.x + ptx::low_bf16(bias), y.y + ptx::high_bf16(bias)};
      if (task.op == Op::HEAD) {
        offer_logits(me, row, first_token(me.args) + output, y, finishes);
      } else if (finishes) {
        finish_pair(me, task, product, row, output, y);
      }
    });
    if constexpr (SIDES == 2) {
      me.side ^= 1;
    } else if (group + GROUP_BLOCKS < product.end) {
      // The sums have been added up. After the last group, the next task's first barrier says so.
      me.sync();
    }
  }
}
