"""Prefill's dense product: its builds, its choice of variant, and on a GPU its results."""

import pytest
import torch
import torch.nn.functional as F
from backends.dense_cases import CASES, Case

from legato.backends.dense_kernel import as_fragments, multiply
from legato.backends.dense_variant import VARIANTS, Variant, best_variant
from legato.ops.layer import swiglu
from legato.plan.formats import Format
from legato.plan.layout import Matrix
from legato.weights.packed import pack


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"{variant.width}x{variant.cluster}")
def test_it_compiles_without_a_spill_or_a_serialised_product(variant):
    cubin = variant.compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert not cubin.serialises_wgmma, cubin.log
    assert "warning" not in cubin.log


def test_a_row_major_matrix_is_viewed_as_its_tiles():
    rows = torch.randn(24, 1056).bfloat16()
    tiles = pack(rows, Matrix(("w",), False, *rows.shape, index=0), Format.BF16)
    assert torch.equal(as_fragments(rows), tiles.read_bf16())


def test_the_variant_suits_the_shape():
    assert best_variant(4096, 4096, False, sms=132) == Variant(256, cluster=2)
    assert best_variant(128, 4096, False, sms=132).width == 64
    assert best_variant(128, 4096, True, sms=132).can_gate


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_variant_and_layout_gives_the_rounded_float32_result(case, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *shape: self.new_full(shape, torch.nan))
    inputs, matrix, bias = case.arguments()
    expected = F.linear(inputs.float(), matrix.float(), None if bias is None else bias.float())
    first, *others = (
        multiply(inputs, fragments, bias, case.gated, variant)
        for variant in case.variants
        for fragments in (as_fragments(matrix), as_fragments(matrix).contiguous())
    )
    expected = swiglu(expected) if case.gated else expected
    torch.testing.assert_close(first.float(), expected, rtol=2**-8, atol=1e-4)
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.gpu
def test_a_token_ignores_the_others_and_repeats_exactly():
    inputs, matrix, bias = Case(4096, 4096, 512, bias=True).arguments()
    fragments = as_fragments(matrix)
    first = multiply(inputs, fragments, bias, gated=True)
    assert all(torch.equal(multiply(inputs, fragments, bias, gated=True), first) for _ in range(20))
    inputs[:1001] = torch.nan
    assert torch.equal(multiply(inputs[1000:1128], fragments, bias, gated=True)[1:], first[1001:1128])
