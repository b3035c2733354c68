// Plain bf16.
#pragma once
#include "codecs/codec.cuh"

struct Bf16Codec : CodecDefaults {
  static constexpr int HEADER = 0;  // bytes
  static constexpr int FRAGMENT = 2 * FRAGMENT_WEIGHTS;

  struct Header {};

  using Codes = uint4;

  // What the lane needs of the header, for this fragment and the others of its 128 columns.
  DEVICE static Header header(const u8* tile, int fragment, int lane) { return {}; }

  DEVICE static Codes codes(const u8* fragment, int lane) { return element<uint4>(fragment, lane); }

  DEVICE static uint4 widen(Codes codes, Header) { return codes; }
};
