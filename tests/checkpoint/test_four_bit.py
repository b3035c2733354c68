"""Quantising to four bits at load."""

from weakref import WeakSet

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import NEWER, TINY, write_config
from torch.overrides import TorchFunctionMode

from legato.checkpoint import slicing
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.four_bit import INT4, MXFP4, NVFP4, Format, FourBit, FourBitTensor
from legato.model.spec import Split
from legato.oracle.verify import verify
from legato.plan.layout import WeightLayout
from legato.weights.tiled import TiledWeights
from legato.weights.update import UpdateSource, checked_update

CPU = torch.device("cpu")
SCHEMES = [INT4, FourBit(Format.INT4, 32, True, torch.float16), NVFP4, MXFP4]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=["int4", "symmetric", "nvfp4", "mxfp4"])


def weights(rows, columns, seed=0):
    """Rows differ widely in size, and so do groups."""
    chance = torch.Generator().manual_seed(seed)
    sizes = torch.exp2(torch.randint(-8, 3, (rows, 1), generator=chance) + torch.arange(columns) // 32 % 3)
    return (torch.randn(rows, columns, generator=chance) * sizes).bfloat16()


@settings(max_examples=60)
@given(st.sampled_from(SCHEMES), st.integers(1, 300), st.integers(0, 99))
def test_each_weight_gets_its_nearest_code_and_padding_is_zero(scheme, columns, seed):
    rows = weights(3, columns, seed)
    rows[1, : columns // 2] = 0
    own = scheme.quantize(rows)
    by_code = [own._replace(codes=torch.full_like(own.codes, code)).dequantize() for code in range(16)]
    errors = (own.dequantize() - rows).abs()
    assert (errors <= (torch.stack(by_code) - rows).abs().amin(0) * 1.0001).all()
    assert (errors <= rows.abs().amax(1, keepdim=True) * 0.2).all()
    padded = FourBitTensor(scheme, *own.planes).dequantize()
    assert padded.shape[1] % 32 == 0
    assert torch.equal(padded[:, :columns], own.dequantize())
    assert not padded[:, columns:].any()


@each_scheme
def test_the_error_is_that_of_four_bits(scheme):
    rows = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert 0.08 < (scheme.quantize(rows).dequantize() - rows).norm() / rows.float().norm() < 0.12


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4])
def test_bf16_holds_what_fp4_makes(scheme):
    values = scheme.quantize(weights(16, 200)).dequantize()
    assert torch.equal(values.bfloat16().float(), values)


@each_scheme
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_still_shows(scheme, value):
    rows = weights(2, 70)
    rows[0, 40] = value
    assert scheme.quantize(rows).dequantize().isfinite().all(1).tolist() == [False, True]


@pytest.mark.gpu
@each_scheme
def test_a_gpu_chooses_the_same_codes(scheme):
    rows = weights(256, 1000)
    for here, there in zip(scheme.quantize(rows).planes, scheme.quantize(rows.cuda()).planes, strict=True):
        assert torch.equal(here, there.cpu())


@pytest.mark.parametrize("name", ["qwen3.5", "olmoe"])
def test_the_head_the_routers_and_deltanets_gates_are_spared(name, tmp_path):
    plain = open_checkpoint(write_config((TINY | NEWER)[name], tmp_path), "dummy")
    checkpoint = plain.with_quantization("int4")
    matrices = (own for node in checkpoint.graph.nodes.values() if (own := node.weights.get("matrix")))
    spared = {own.name for own in matrices if checkpoint.scheme_of(part.name for part in own.parts) is None}
    wanted = {"embedding", "delta_in_tail"} if name == "qwen3.5" else {"embedding", "head", "router"}
    assert {own.rpartition(".")[2] for own in spared} == wanted
    assert torch.equal(checkpoint.tensor("embedding", CPU), plain.tensor("embedding", CPU))
    assert (plain.quantization, checkpoint.packs_losslessly) == ("none", True)


class PeakMemory(TorchFunctionMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        self.nbytes, self._storages = 0, WeakSet()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self._storages:
            self._storages.add(result.untyped_storage())
            self.nbytes = max(self.nbytes, sum(storage.nbytes() for storage in self._storages))
        return result


@pytest.mark.parametrize(
    ("name", "width", "quantization"), [("llama", 1024, "int4"), ("olmoe", 128, "mxfp4")]
)
def test_a_load_holds_less_than_a_layer_in_bf16_beside_the_tiles(
    name, width, quantization, tmp_path, monkeypatch
):
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 1 << 16)  # as small a part of a matrix as in a real model
    config = TINY[name] | {"num_hidden_layers": 6, "hidden_size": 768, "intermediate_size": width}
    checkpoint = open_checkpoint(write_config(config, tmp_path), "dummy").with_quantization(quantization)
    layout = WeightLayout(checkpoint.graph)
    with PeakMemory() as peak:
        weights = TiledWeights(checkpoint, layout, CPU)
    assert 0 < peak.nbytes - weights.nbytes < layout.nbytes / 6


@each_scheme
@pytest.mark.parametrize("split", [Split(), Split(4), Split(4, by_experts=True)], ids=str)
def test_an_update_gets_the_codes_of_a_load(scheme, split, tiny_model):
    """The last rank has padding, or no expert at all."""
    plain = open_checkpoint(tiny_model("mixtral"))
    keys = [key for key in plain.state_keys if key.startswith("model.layers.0.")]
    update = checked_update(plain, {key: plain.state_tensor(key, CPU) for key in keys})
    for rank in {0, split.ranks - 1}:
        shard = plain.with_scheme(scheme).of_rank(split, rank)
        source = UpdateSource(update, shard)
        for name in source.names & shard.schemes.keys():
            runs = zip(source.quantized_slices(name, CPU), shard.quantized_slices(name, CPU), strict=True)
            for updated, loaded in runs:
                assert updated.scheme == loaded.scheme == shard.schemes[name]
                assert all(map(torch.equal, updated.planes, loaded.planes))
        assert {"layers.0.q", "layers.0.out"} <= source.names


def test_verify_judges_the_rounded_weights_and_reports_their_cost(tiny_model):
    report = verify(tiny_model("llama"), device="cpu", quantization="int4", steps=3, positions=[4])
    figures = report.checks["divergence from bf16"].figures
    assert report.passed
    assert figures["mean"] > 10 * figures["bf16_mean"]
