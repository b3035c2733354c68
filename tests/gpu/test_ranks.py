"""Ranks that share one GPU's SMs in one launch, and exchange their sums through the real inboxes."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("Llama-3.1-8B", 2),
        ("Llama-3.1-8B", 4),
        ("trained", 3),
        ("llama-biases", 2),
        ("qwen3", 4),  # it has two KV heads
    ],
)
def test_verify_passes_with_a_dense_model(name, ranks, assert_verifies):
    assert_verifies(name, ranks=ranks)


@pytest.mark.parametrize(
    ("name", "ranks", "by_experts"),
    [
        ("olmoe", 2, False),  # its norms span the heads of all ranks
        ("olmoe", 4, True),
        ("mixtral", 4, False),
        ("mixtral", 4, True),  # the last rank holds no expert
        ("qwen3-moe", 2, True),  # with a dense layer
    ],
)
def test_verify_passes_with_experts(name, ranks, by_experts, assert_verifies):
    assert_verifies(name, ranks=ranks, by_experts=by_experts)


@pytest.mark.parametrize(
    ("name", "ranks", "quantization"), [("llama3", 4, "lossless"), ("mistral", 2, "fp8")]
)
def test_verify_passes_with_narrow_weights(name, ranks, quantization, assert_verifies):
    assert_verifies(name, ranks=ranks, quantization=quantization)
