"""Packing into 12 bits loses nothing, whatever the weights are."""

import logging
from unittest.mock import patch

import pytest
import torch
from awkward_weights import every_pattern, patterns_among_weights, same_bits, with_escapes
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import pack

from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.codecs import BF16, lossless
from legato.weights.codecs.lossless import LOSSLESS
from legato.weights.tiled import TiledWeights

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def packed(rows):
    return pack(rows, Matrix(("w",), False, *rows.shape, index=0), LOSSLESS)


def through_the_codec(tiles):
    encoded = lossless.encode(tiles, extensions_at=64)
    matrix = torch.cat([encoded.extensions.new_zeros(64), encoded.extensions.flatten()])
    return lossless.decode(encoded.headers, encoded.payloads, matrix), encoded


@settings(max_examples=12)
@given(top=st.integers(0, 255), seed=st.integers(0, 2**16), per_tile=st.sampled_from([8, 64]))
def test_every_pattern_round_trips_beside_any_largest_weight(top, seed, per_tile):
    """With 8 patterns a tile, those that are no code are escapes; with 64, tiles need extensions."""
    patterns = every_pattern()[torch.randperm(2**16, generator=torch.Generator().manual_seed(seed))]
    tiles = torch.zeros(2**16 // per_tile, 1, 8, 32, dtype=torch.bfloat16)
    tiles.view(torch.int16)[..., 31] = top << 7
    tiles[..., : per_tile // 8] = patterns.view(len(tiles), 1, 8, -1)
    decoded, encoded = through_the_codec(tiles)
    assert same_bits(decoded, tiles)
    assert len(encoded.extensions) > 0 if per_tile == 64 else encoded.escapes > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_matrix_with_every_pattern_round_trips(device):
    rows = patterns_among_weights().to(device)
    own = packed(rows)
    assert (own.codec, own.counts["extended_tiles"] > 16, own.counts["escapes"] > 1000) == (
        LOSSLESS,
        True,
        True,
    )
    assert same_bits(own.unpack(), rows)
    assert torch.equal(own.data.cpu(), packed(rows.cpu()).data)


def test_zeros_cost_no_escapes_and_a_weight_costs_12_bits():
    rows = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    rows[rows.abs() < 0.7] = 0
    rows[:, ::5] = -0.0
    own = packed(rows)
    assert (own.counts["escapes"], own.counts["extended_tiles"]) == (0, 0)
    assert 8 * own.data.nbytes / rows.numel() < 12.2
    assert same_bits(own.unpack(), rows)


def test_flushing_subnormals_does_no_harm():
    rows = with_escapes(torch.randn(256, 64).bfloat16())
    torch.set_flush_denormal(True)
    try:
        assert same_bits(packed(rows).unpack(), rows)
    finally:
        torch.set_flush_denormal(False)


def test_a_matrix_that_packs_badly_stays_bf16_until_it_packs_well(tiny_model, caplog):
    checkpoint = open_checkpoint(tiny_model("llama")).with_quantization("lossless")
    weights = TiledWeights(checkpoint, WeightLayout(checkpoint.graph), "cpu")
    good, before = (
        checkpoint.tensor("layers.0.k", torch.device("cpu")),
        weights.packed["layers.0.qkv"].data.clone(),
    )
    wide = good * torch.exp2(torch.arange(good.shape[1]) % 40).bfloat16()

    with caplog.at_level(logging.WARNING, "legato"):
        weights.update({"layers.0.k": wide})
    assert [name for name, own in weights.packed.items() if own.codec is BF16] == ["layers.0.qkv"]
    assert same_bits(weights.matrix("layers.0.qkv")[192:256], wide)
    assert "1 of 9 matrices pack badly" in caplog.text

    weights.update({"layers.0.k": good})
    assert torch.equal(weights.packed["layers.0.qkv"].data, before)


@pytest.mark.parametrize("before", [LOSSLESS, BF16])
def test_running_out_of_memory_while_packing_leaves_a_whole_matrix(before):
    torch.manual_seed(0)
    old, new = (with_escapes(torch.randn(320, 1056).bfloat16(), seed) for seed in range(2))
    own = pack(old, Matrix(("w",), False, *old.shape, index=0), before)
    fragments = pack(new, own.matrix, BF16).read()[0]
    # The whole tiles are written, and the short ones are not.
    first = lossless.encode(fragments[:, :32], LOSSLESS.block_bytes(1056) * 40)
    failing = patch.object(lossless, "encode", side_effect=[first, torch.OutOfMemoryError])
    with failing, pytest.raises(torch.OutOfMemoryError):
        LOSSLESS.write(own, fragments)
    assert same_bits(own.unpack(), new)

    LOSSLESS.write(own, own.read()[0])
    assert torch.equal(own.data, packed(new).data)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["smollm2", "granite"])
def test_every_trained_weight_round_trips(request, model):
    checkpoint = open_checkpoint(request.getfixturevalue(model))
    layout = WeightLayout(checkpoint.graph)
    plain = TiledWeights(checkpoint, layout, "cpu")
    weights = TiledWeights(checkpoint.with_quantization("lossless"), layout, "cpu")
    for own, original in zip(weights.packed.values(), plain.packed.values(), strict=True):
        assert same_bits(own.read()[0], original.read()[0]), own.matrix.parts[0]
    in_bf16 = [name for name, own in weights.packed.items() if own.codec is BF16]
    assert in_bf16 == {"smollm2": [], "granite": ["layers.0.expert_down"]}[model]
    lossless_weights = sum(own.matrix.elements for own in weights.packed.values() if own.codec is LOSSLESS)
    rate = sum(own.counts.get("escapes", 0) for own in weights.packed.values()) / lossless_weights
    print(f"{model}: {rate:.3e} escapes a weight, {weights.nbytes / layout.nbytes:.4f} of the bytes")
    assert 0.8e-4 < rate < 1.1e-4
    assert weights.nbytes < 0.78 * layout.nbytes
