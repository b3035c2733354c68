"""Prefill's GEMM: its builds, its choice of variant, and on a GPU its results."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from awkward_weights import same_bits
from ops.gemm_cases import CASES, Case, awkward_tiles
from packing import pack

from legato.executor.arithmetic import gated
from legato.model.spec import Activation
from legato.ops.gemm_kernel import Decoding, as_fragments, multiply
from legato.ops.gemm_variant import VARIANTS, Variant, best_variant
from legato.plan.layout import Matrix
from legato.weights.codecs import BF16, CODECS

BUILDS = [replace(variant, codec=form) for variant in VARIANTS for form in CODECS]


@pytest.mark.parametrize("variant", BUILDS, ids=lambda v: f"{v.patch_rows}x{v.cluster}-{v.codec.name}")
def test_it_compiles_without_a_spill_or_a_serialised_wgmma(variant):
    cubin = variant.compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert not cubin.serialises_wgmma, cubin.log
    assert "warning" not in cubin.log


def test_a_row_major_matrix_is_viewed_as_its_tiles():
    rows = torch.randn(24, 1056).bfloat16()
    tiles = pack(rows, Matrix(("w",), False, *rows.shape, index=0), BF16)
    assert torch.equal(as_fragments(rows), tiles.read()[0])


def test_the_variant_suits_the_shape():
    assert best_variant(4096, 4096, None, sms=132) == Variant(256, cluster=2)
    assert best_variant(128, 4096, None, sms=132).patch_rows == 64
    assert best_variant(128, 4096, Activation.SILU, sms=132).can_gate


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_variant_and_layout_gives_the_rounded_float32_result(case, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *shape: self.new_full(shape, torch.nan))
    inputs, matrix, bias = case.arguments()
    expected = F.linear(inputs.float(), matrix.float(), None if bias is None else bias.float())
    first, *others = (
        multiply(inputs, fragments, bias, case.activation, variant)
        for variant in case.variants
        for fragments in (as_fragments(matrix), as_fragments(matrix).contiguous())
    )
    expected = gated(expected, case.activation) if case.activation else expected
    torch.testing.assert_close(first.float(), expected, rtol=2**-8, atol=1e-4)
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.gpu
def test_a_token_ignores_the_others_and_repeats_exactly():
    inputs, matrix, bias = Case(4096, 4096, 512, bias=True).arguments()
    fragments = as_fragments(matrix)
    first = multiply(inputs, fragments, bias, Activation.SILU)
    assert all(torch.equal(multiply(inputs, fragments, bias, Activation.SILU), first) for _ in range(20))
    inputs[:1001] = torch.nan
    assert torch.equal(multiply(inputs[1000:1128], fragments, bias, Activation.SILU)[1:], first[1001:1128])


@pytest.mark.gpu
@pytest.mark.parametrize("form", [form for form in CODECS if form is not BF16], ids=lambda form: form.name)
@pytest.mark.parametrize("case", [CASES[1], CASES[-1]], ids=str)
def test_it_decodes_another_matrix_meanwhile(case, form):
    inputs, matrix, bias = case.arguments()
    arguments, packed = (inputs, as_fragments(matrix), bias, case.activation), awkward_tiles(form)
    expected = as_fragments(packed.unpack())
    scratch = expected.new_ones(len(expected) + 2, *expected.shape[1:])
    assert torch.equal(multiply(*arguments, meanwhile=Decoding(packed, scratch[1:-1])), multiply(*arguments))
    assert same_bits(scratch[1:-1], expected.contiguous())
    assert (scratch[[0, -1]] == 1).all()
