"""Ranks that share one GPU's SMs in one launch, and exchange their sums through the real inboxes."""

import pytest
from rank_traces import assert_sums_wait_for_every_rank

from legato.oracle.trace.outputs import write_output
from legato.oracle.trace.run import trace_model
from legato.oracle.trace.summary import summary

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


def test_a_trace_shows_both_ranks(locate, tmp_path):
    folder, load_format = locate("Llama-3.2-1B")
    trace = trace_model(str(folder), 128, device="cuda:0", load_format=load_format, tensor_parallel_size=2)
    print(summary(trace))
    assert (trace.backend, trace.ranks.count) == ("cuda", 2)
    assert_sums_wait_for_every_rank(trace, skew=0.5)
    write_output(trace, tmp_path / "step.html")
    assert "rank 1, SM 0" in (tmp_path / "step.html").read_text(encoding="utf-8")
