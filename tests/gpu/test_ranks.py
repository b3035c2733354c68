"""Ranks that share one GPU's SMs in one launch, and exchange their sums through the real inboxes."""

from functools import partial

import pytest
from rank_traces import assert_sums_wait_for_every_rank

from legato.oracle.trace.outputs import write_output
from legato.oracle.trace.run import trace_model
from legato.oracle.trace.summary import summary

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("Llama-3.1-8B", 4, {}),
        ("trained", 3, {}),
        ("llama3", 4, {"quantization": "lossless"}),  # it has one KV head
        ("olmoe", 2, {}),  # its norms span the heads of all ranks
        ("mixtral", 4, {"by_experts": True}),  # the last rank holds no expert
    ],
)
def test_verify_passes(name, ranks, options, assert_verifies, one_width):
    assert_verifies(name, ranks=ranks, **options)


def test_a_trace_shows_both_ranks(locate, tmp_path, alone):
    folder, load_format = locate("Llama-3.2-1B")
    run = partial(
        trace_model, str(folder), 128, device="cuda:0", load_format=load_format, tensor_parallel_size=2
    )
    run()
    alone()
    trace = run()
    print(summary(trace))
    assert (trace.backend, trace.ranks.count) == ("cuda", 2)
    assert_sums_wait_for_every_rank(trace, skew=0.5)
    write_output(trace, tmp_path / "step.html")
    assert "rank 1, SM 0" in (tmp_path / "step.html").read_text(encoding="utf-8")
