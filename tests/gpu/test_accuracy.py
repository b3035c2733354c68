"""`verify` passes on the GPU: small real shapes, trained weights, long positions and awkward routing.

The tiny odd shapes are in tests/kernel, at less cost.
"""

import pytest

pytestmark = pytest.mark.gpu


def test_verify_passes_at_every_width(assert_verifies):
    assert_verifies("Llama-3.2-1B", positions=(256, 4096))


def test_verify_passes_at_long_positions(assert_verifies, one_width):
    """At 8,192, the spans of a model with one KV head have gone once round all its splits."""
    assert_verifies("llama-long", positions=(8192, 32_768))


@pytest.mark.parametrize(
    ("name", "quantization"), [("trained", "lossless"), ("trained", "int4"), ("Qwen3-0.6B", "fp8")]
)
def test_verify_passes_with_narrow_weights(name, quantization, assert_verifies, one_width):
    assert_verifies(name, quantization=quantization)


def test_verify_passes_with_all_tokens_on_the_same_experts_and_with_tied_scores(assert_verifies):
    for routing in ("same", "tied"):
        assert_verifies("olmoe", routing)
