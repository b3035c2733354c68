// What unwritten memory holds: a NaN that nothing else makes, as bf16 and as float32.
// The host's arithmetic keeps a NaN's payload, so whatever is computed from poison is poison.
#pragma once
#include "cuda/vectors.h"

namespace emu {

constexpr u16 POISON = 0x7fdb;

DEVICE bool is_poison(u32 bits) { return (bits >> 16 & 0x7fff) == POISON; }

DEVICE bool is_poison(float value) { return is_poison(__builtin_bit_cast(u32, value)); }

}  // namespace emu
