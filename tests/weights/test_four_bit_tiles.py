"""Four-bit tiles hold exactly the weights that they were given, in the bytes that the manual describes."""

import pytest
import torch
from four_bit_tiles import FOUR_BIT, awkward, pack_four_bit

from legato.checkpoint import slicing
from legato.checkpoint.four_bit import FourBitTensor
from legato.errors import CheckpointError
from legato.plan.layout import Matrix


def matrix_of(rows, columns, experts=1):
    return Matrix(("w",), False, rows, columns, index=0, experts=experts)


@pytest.mark.parametrize("columns", [32, 1024, 2144])
@pytest.mark.parametrize("name", FOUR_BIT)
def test_the_weights_round_trip_and_so_do_the_bytes(name, columns, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 40_000)  # several slabs
    codec = FOUR_BIT[name]
    tensor = awkward(codec.scheme, 72, columns)
    packed = pack_four_bit(tensor, matrix_of(24, columns, experts=3), codec)
    assert torch.equal(packed.unpack(), tensor.dequantize().bfloat16())
    before = packed.data.clone()
    codec.write(packed, *packed.read())  # as an update of a neighbouring part does
    assert torch.equal(packed.data, before)


@pytest.mark.parametrize("name", ["int4_128_zeros", "int4_64_float16", "nvfp4", "mxfp4"])
def test_zeros_may_be_rounded_at_load(name):
    """A rank's padding is, and so are pruned weights."""
    rows = torch.zeros(8, 256, dtype=torch.bfloat16)
    rows[4:].neg_()
    tensor = FOUR_BIT[name].scheme.quantize(rows)
    assert not pack_four_bit(tensor, matrix_of(8, 256), FOUR_BIT[name]).unpack().any()


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("int4_128", 4.125),
        ("int4_128_zeros", 4.25),
        ("int4_32_zeros", 5),
        ("nvfp4", 4.53125),
        ("mxfp4", 4.25),
    ],
)
def test_the_bits_of_a_weight(name, bits):
    assert FOUR_BIT[name].nbytes(matrix := matrix_of(16, 2048)) * 8 == bits * matrix.elements


def test_an_int4_tile_has_the_documented_bytes():
    codec = FOUR_BIT["int4_64_zeros_float16"]
    codes, scales, zeros = torch.zeros(8, 256).byte(), torch.zeros(8, 4).half(), torch.zeros(8, 4).byte()
    codes[5, 208:216], scales[5, 3], zeros[5, 3] = torch.arange(1, 9), 1.5, 12
    tensor = FourBitTensor(codec.scheme, codes, scales, zeros)
    words = pack_four_bit(tensor, matrix_of(8, 256), codec).data.view(torch.uint32)
    assert words[1 * 16 + 5 * 2 + 1].item() == 0xBE40_3E00  # -12 / 64 in bf16, and 1.5 in float16
    assert words[128 + 6 * 32 + 5 * 4 + 2].item() == 0x8642_7531


@pytest.mark.parametrize(("name", "scale"), [("mxfp4", 161), ("mxfp4", 254), ("nvfp4", 0x81)])
def test_a_scale_that_a_tile_cannot_hold_is_refused_by_name(name, scale):
    tensor = awkward(FOUR_BIT[name].scheme, 8, 64)
    tensor.scales[3, 1] = scale
    with pytest.raises(CheckpointError, match=f"^w or a neighbour has .* {name.upper()} scale"):
        pack_four_bit(tensor, matrix_of(8, 64), FOUR_BIT[name])


@pytest.mark.parametrize(("name", "scales"), [("mxfp4", [0, 160, 0xFF]), ("nvfp4", [0, 1, 0x7E, 0x7F])])
def test_the_extreme_scales_and_nan_are_kept(name, scales):
    tensor = awkward(FOUR_BIT[name].scheme, 8, 128)
    tensor.scales[0, : len(scales)] = torch.tensor(scales)
    held = pack_four_bit(tensor, matrix_of(8, 128), FOUR_BIT[name]).read()[1]
    assert held[0, : len(scales), 0, 0].tolist() == scales
