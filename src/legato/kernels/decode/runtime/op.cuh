// What the decode loop asks of an op. Each in decode/ops has a class of the same name in plan/ops.
#pragma once
#include "decode/runtime/consumer.cuh"
#include "decode/runtime/producer.cuh"

// An op has `static void consume(Consumer&, const Task&)`, which all consumer warps call. If it takes tiles
// from the ring, it also has a `produce` that copies them in the same order.
struct Op {
  DEVICE static void produce(Producer&, const Task&, int step) {}
};
