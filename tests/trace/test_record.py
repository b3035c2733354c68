from functools import partial
from itertools import pairwise

import pytest
from planted_faults import MODELS, SPLITS
from rank_traces import assert_sums_wait_for_every_rank
from tiny_models import TINY, write_config
from trained_drafts.recordings import recording

from legato.backends.choice import choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.oracle.trace.breakdown import breakdown
from legato.oracle.trace.record import record
from legato.oracle.trace.run import trace_model
from legato.oracle.trace.summary import EMULATOR_CAVEAT, summary
from legato.plan.abi import HEADER_BYTES, SPAN_POSITIONS

LAYER = ["QKV", "ATTEND", "OUT", "GATE_UP", "DOWN"]
PAGES = range(8)
CLOCK_SKEW = {"emulator": 0.01, "cuda": 0.5}  # µs between two SMs, once their clocks are aligned

# A Llama with 1.2 billion weights: enough for a step to be bound by memory.
BILLION = TINY["llama"] | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}


def load(device, folder, options):
    checkpoint = open_checkpoint(write_config(TINY["llama"], folder), "dummy")
    backend = open_backend(choose_backend(device), checkpoint, len(PAGES), 512, options)
    backend.prefill(Row(0, PAGES), range(SPAN_POSITIONS + 8))
    return backend


@pytest.fixture(scope="module", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request, tmp_path_factory):
    return load(request.param, tmp_path_factory.mktemp("model"), KernelOptions(num_sms=3))


@pytest.fixture(scope="module")
def kernel_trace(kernel):
    return record(kernel, [Row(8, PAGES)], steps=2)


def test_torch_is_traced_op_by_op_and_left_as_it_was(tmp_path):
    backend = load("cpu", tmp_path, KernelOptions())
    trace = record(backend, [Row(8, PAGES)], steps=3)
    assert [stage.label for stage in trace.stages] == ["EMBED", *LAYER, *LAYER, "HEAD"]
    assert trace.track_names == ["EMBED", *LAYER, "HEAD"]
    assert trace.position == 10
    assert 0 < trace.ceiling < trace.duration
    assert backend.executor.observer is None


def test_the_kernel_reports_each_task_that_had_work_in_its_order(kernel, kernel_trace):
    def has_work(task):
        label = kernel.program.stages[task.stage].label
        return label != "MERGE" and (label != "ATTEND" or task.first == 0)

    for queue, track in zip(kernel.program.queues, kernel_trace.tracks, strict=True):
        expected = [(task.stage, kernel.program.describe(task)) for task in filter(has_work, queue)]
        assert [(span.task.stage, span.task.text) for span in track] == expected
        edges = [edge for span in track for edge in span.edges]
        assert edges == sorted(edges)
    assert not kernel.options.trace


def test_no_sm_has_its_inputs_before_the_sms_that_make_them_had_theirs(kernel, kernel_trace):
    chain = [stage for stage in kernel_trace.stages if stage.label in LAYER]
    for maker, reader in pairwise(chain):
        if reader.label != "ATTEND":  # which needs only its own heads
            made_after = max(span.ready for span in maker.spans)
            assert min(span.ready for span in reader.spans) > made_after - CLOCK_SKEW[kernel.name]


def test_a_long_context_adds_the_merge(kernel):
    trace = record(kernel, [Row(SPAN_POSITIONS + 4, PAGES)], steps=2)
    assert [stage.layer for stage in trace.stages if stage.label == "MERGE"] == [0, 1]


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("routing", ["same", "spread"])
def test_a_batch_counts_each_selected_expert_once(device, routing, tiny_model):
    trace = trace_model(
        str(tiny_model("olmoe", routing)), 3, batch=4, device=device, quantization="none", num_sms=3
    )
    layers, expert_bytes = 2, 2 * 256 * 70
    used = trace.op_bytes["EXPERT_DOWN"] / layers / expert_bytes
    assert used == 3 if routing == "same" else 3 < used <= 4 * 3
    assert [end > start for start, end in trace.routing_gaps] == [True] * layers
    assert len(trace.layer_bounds) == layers


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_bytes_are_those_of_the_format(device, tiny_model):
    trace = trace_model(str(tiny_model("llama")), 3, device=device, quantization="lossless", num_sms=3)
    layers, blocks = 2, 192 // 8
    assert trace.op_bytes["OUT"] == layers * blocks * (8 * 192 * 12 // 8 + HEADER_BYTES)


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_round_is_the_drafts_passes_then_the_models_and_then_the_context(device, tmp_path):
    folder = write_config(recording("mtp-experts").target["config"], tmp_path)
    options = {"device": device, "load_format": "dummy", "quantization": "none", "num_sms": 3}
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    trace = trace_model(str(folder), 70, batch=2, speculative_config=drafts, **options)
    labels = [stage.label for stage in trace.stages if stage.label.endswith(("HEAD", "STORE_KV"))]
    assert labels == ["DRAFT_HEAD", "DRAFT_HEAD", "HEAD", "CONTEXT_STORE_KV"]
    for track in trace.tracks:
        edges = [edge for span in track for edge in span.edges]
        assert edges == sorted(edges)
    drafted, *_, checked = (stage for stage in trace.stages if stage.label.endswith("HEAD"))
    assert 0 < drafted.end < checked.start < checked.end
    assert trace.op_bytes["DRAFT_HEAD"] == 2 * trace.op_bytes["HEAD"]
    assert trace.op_bytes["EXPERT_DOWN"] > 0
    assert len(trace.layer_bounds) == len(trace.routing_gaps)
    assert max(op.workers for op in breakdown(trace)) == 3
    assert "the round of 2 drafts" in summary(trace)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("dflash2", {"DRAFT_MLP_BEFORE": 2, "DRAFT_MIXER_AFTER": 2, "DRAFT_HEAD": 1, "DRAFT_SELECTOR": 3}),
        ("assistant-best", {"DRAFT_POST_PROJECTION": 2, "DRAFT_SHORTLIST": 3, "CONTEXT_ARRIVE": 1}),
    ],
)
def test_a_round_has_the_ops_of_its_kind_of_draft(tmp_path, name, labels):
    _, target, draft = recording(name)
    folder, own = (write_config(each["config"], tmp_path / str(id(each))) for each in (target, draft))
    options = {"device": "emulator", "load_format": "dummy", "quantization": "none", "num_sms": 3}
    trace = trace_model(str(folder), 70, speculative_config={"model": own}, **options)
    stages = [stage.label for stage in trace.stages]
    assert {label: stages.count(label) for label in labels} == labels
    assert trace.op_bytes["DRAFT_HEAD"] > 0


def test_a_trace_has_every_ranks_sums_and_bytes(tmp_path):
    config = MODELS["experts in 4 ranks"]
    folder, split = write_config(config, tmp_path), SPLITS["experts in 4 ranks"]
    trace = trace_model(str(folder), 1, device="emulator", load_format="dummy", **split)
    assert trace.track_names == [f"rank {rank}, SM 0" for rank in range(4)]
    assert_sums_wait_for_every_rank(trace, skew=0)
    layers, hidden, width = (config[key] for key in ("num_hidden_layers", "hidden_size", "intermediate_size"))
    assert trace.op_bytes["EXPERT_DOWN"] == layers * config["num_experts_per_tok"] * 2 * hidden * width
    assert trace.op_bytes["OUT"] == layers * 2 * hidden * config["num_attention_heads"] * config["head_dim"]


def test_the_emulator_claims_no_speed(kernel_trace):
    emulated, text = kernel_trace.backend == "emulator", summary(kernel_trace)
    assert (EMULATOR_CAVEAT in text) == emulated
    assert ("ceiling" in text) == ("Per token" in text) == (not emulated)


@pytest.mark.gpu
def test_a_traced_step_lasts_as_long_as_a_token_and_costs_under_3_percent(tmp_path, alone):
    run = partial(trace_model, str(write_config(BILLION, tmp_path)), 128, device="cuda", load_format="dummy")
    run()
    alone()
    trace = run()
    assert trace.duration == pytest.approx(trace.per_token.traced, rel=0.05)
    assert trace.per_token.traced < 1.03 * trace.per_token.untraced
