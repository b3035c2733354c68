"""The kernels against torch's operators: on the CPU through `host_prefill`, and on a GPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from awkward_weights import patterns_among_weights, same_bits, with_escapes
from executor.host_prefill import HostExecutor
from executor.prefill_rig import Rig, assert_same_kv, forced_routes, layer_of, mix_experts, recorded_routes
from mixed_layers import MIXED, checkpoint_of
from packing import beside_bf16, pack
from tiny_models import TINY, write_config

from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.build import PrefillBuild
from legato.executor.chunk import Segment
from legato.executor.cuda import CudaExecutor
from legato.executor.layers.experts import Routing, route
from legato.plan.cards import HOPPER
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.codecs.fp8 import FP8_BLOCKS, FP8_ROWS
from legato.weights.codecs.lossless import LOSSLESS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
HOST, GPU = (HostExecutor, "cpu"), (CudaExecutor, "cuda")
ESCAPING = ("embedding", ".q", ".out", "experts.1.gate", "experts.1.down")


def runners(*host_names, gpu_names=None):
    """Each model costs the host a build."""
    on_gpu = [pytest.param(GPU, n, marks=pytest.mark.gpu, id=f"gpu-{n}") for n in gpu_names or host_names]
    on_host = [pytest.param(HOST, name, id=f"host-{name}") for name in host_names]
    return pytest.mark.parametrize(("runner", "name"), on_host + on_gpu)


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    empty = torch.Tensor.new_empty

    def new_empty(self, *shape, **options):
        return empty(self, *shape, **options).fill_(torch.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def rigs(tiny_model, name, runner, positions):
    """The kernels, and torch."""
    checkpoint = open_checkpoint(tiny_model(name))
    return Rig(checkpoint, positions, *runner), Rig(checkpoint, positions, device=runner[1])


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ("Llama-3.2-1B", FP8_ROWS),
        ("Qwen3-30B-A3B", LOSSLESS),
        ("OLMoE-1B-7B", FP8_BLOCKS),
        ("gemma-4-E4B", LOSSLESS),
    ],
)
def test_the_kernels_compile_without_spills(shape, form):
    cubin = PrefillBuild(open_checkpoint(SHAPES / shape, "dummy").graph, beside_bf16(form)).compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)


@runners("olmoe", "mistral", gpu_names=["olmoe", "mixtral", "qwen3-wide"])
@pytest.mark.parametrize("quantization", ["lossless", "fp8"])
def test_narrow_weights_write_the_very_kv_of_bf16(tiny_model, runner, name, quantization):
    original = open_checkpoint(tiny_model(name))
    checkpoint = original.with_quantization(quantization)
    narrow, plain = Rig(checkpoint, 100, *runner), Rig(original, 100, *runner)
    values = {key: checkpoint.tensor(key, torch.device("cpu")) for key in original.graph.shapes}
    if quantization == "lossless":
        values |= {key: with_escapes(value) for key, value in values.items() if key.endswith(ESCAPING)}
        narrow.weights.update(values)
        assert narrow.weights.packed["layers.0.qkv"].counts["extended_tiles"]
    plain.weights.update(values)
    assert torch.equal(narrow.run(20, 100), plain.run(20, 100))


@runners("olmoe")
def test_the_embedding_gives_back_every_pattern(tiny_model, runner, name):
    rig = Rig(open_checkpoint(tiny_model(name)).with_quantization("lossless"), 64, *runner)
    rows = patterns_among_weights().to(runner[1])
    matrix = Matrix(("w",), False, *rows.shape, index=0)
    rig.weights.packed["embedding"] = packed = pack(rows, matrix, LOSSLESS)
    assert packed.codec is LOSSLESS
    tokens = torch.arange(512, dtype=torch.int32, device=rows.device)
    assert same_bits(layer_of(rig.executor, "embed")._look_up(tokens), rows[:512])


@runners("mistral", "qwen3-moe", "olmoe", "granite-moe", gpu_names=TINY)
def test_the_kernels_write_the_same_kv_as_torch(tiny_model, runner, name):
    rig, plain = rigs(tiny_model, name, runner, 700)
    with recorded_routes(plain.executor, plain.spec, 700) as routes:
        expected = plain.run(700)
    if rig.spec.experts:
        # A graph would replay one chunk's forced routes.
        rig.executor.route_observer = lambda *heard: None
    with forced_routes(routes):
        assert_same_kv(rig.run(5, 6, 77, 670, 700), expected)


@runners("gemma4", "gemma4-moe", "gpt-oss", "qwen3.5-moe")
def test_the_newer_blocks_give_the_same_residuals_as_torch(tiny_model, runner, name):
    rig, plain = rigs(tiny_model, name, runner, 20)
    segments = [Segment(Row(0, rig.pages), rig.tokens, outputs=20)]
    with recorded_routes(plain.executor, plain.spec, 20) as routes:
        expected = plain.executor.prefill(segments).float()
    rig.executor.route_observer = lambda *heard: None
    with forced_routes(routes):
        assert_same_kv(rig.executor.prefill(segments).float(), expected)


def graphed_rig(tiny_model, name, runner, positions):
    rig = Rig(open_checkpoint(tiny_model(name)), positions, *runner)
    if runner != GPU:
        rig.executor._is_graphed, rig.executor._capture = True, lambda work: SimpleNamespace(replay=work)
    return rig


@runners("llama", "gemma4", gpu_names=("llama", "gemma4", "gemma4-moe", "gpt-oss"))
def test_a_long_chunk_finishes_only_its_last_rows_and_they_keep_their_bits(tiny_model, runner, name):
    rig = graphed_rig(tiny_model, name, runner, 256)
    parts = [
        Segment(Row(0, rig.pages[own : own + pages]), rig.tokens[own : own + count], outputs)
        for own, pages, count, outputs in ((0, 1, 40, 1), (1, 1, 60, 0), (2, 2, 99, 1))
    ]
    last = rig.executor.prefill(parts)
    every = rig.executor.prefill([part._replace(outputs=len(part.token_ids)) for part in parts])
    assert torch.equal(last, every[[39, 198]])


@runners("llama")
def test_once_graphs_are_captured_no_chunk_captures_one(tiny_model, monkeypatch, runner, name):
    monkeypatch.setattr("legato.executor.cuda._LONGEST_GRAPH", 32)
    compiled = []
    monkeypatch.setattr("legato.executor.cuda.precompile", compiled.append)
    if runner != GPU:
        monkeypatch.setattr("legato.ops.gemm_kernel.sm_count", lambda _: 132)
        monkeypatch.setattr("legato.ops.gemm_kernel.architecture_of", lambda _: HOPPER)
    rig = graphed_rig(tiny_model, name, runner, 68)
    first, rest = Segment(Row(0, rig.pages), rig.tokens[:64]), Segment(Row(64, rig.pages), rig.tokens[64:], 4)

    def run(graphs):
        rig.poison()
        rig.executor.prefill([first])
        residuals = rig.executor.prefill([rest])
        assert len(rig.executor._graphs) == graphs
        return residuals

    rig.executor.capture_graphs()
    replayed = run(graphs=1)
    rig.executor.forget_addresses()
    assert torch.equal(run(graphs=0), replayed)
    rig.executor.capture_graphs()
    assert torch.equal(run(graphs=1), replayed)
    assert [{build.patch_tokens for build in builds} for builds in compiled] == [{32}]


@runners("qwen3.5-moe")
def test_a_graphs_first_use_advances_a_recurrent_state_once(tiny_model, runner, name):
    rig = graphed_rig(tiny_model, name, runner, 68)
    row = Row(0, rig.pages)
    rig.executor.prefill([Segment(row, rig.tokens[:64])])
    rest = rig.executor.prefill([Segment(row.after(64), rig.tokens[64:], outputs=4)])
    assert torch.equal(rest, rig.executor.prefill([Segment(row, rig.tokens, outputs=4)]))


@runners("llama")
def test_they_do_so_for_layers_that_differ(tiny_model, runner, name):
    checkpoint = checkpoint_of(MIXED, open_checkpoint(tiny_model(name), "dummy"))
    expected = Rig(checkpoint, 150, device=runner[1]).run(150)
    assert_same_kv(Rig(checkpoint, 150, *runner).run(100, 150), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3-moe", "olmoe"])
def test_graphs_route_as_single_launches_do(tiny_model, name):
    rig, cuts = Rig(open_checkpoint(tiny_model(name)), 700, *GPU), (5, 6, 77, 670, 700)
    replayed = rig.run(*cuts)
    rig.executor.route_observer = lambda *heard: None
    assert torch.equal(rig.run(*cuts), replayed)
    assert torch.equal(rig.run(700), replayed)


@runners("qwen3-moe", "olmoe")
def test_the_kernel_routes_as_torch_does(tiny_model, runner, name):
    rig = Rig(open_checkpoint(tiny_model(name)), 64, *runner)
    experts, columns = rig.spec.experts, rig.weights.layout.matrices["layers.0.router"].rows
    logits = torch.randn(64, columns, generator=torch.Generator().manual_seed(0)).round()  # many ties
    logits[0], logits[1, 2], logits[2, :3], logits[3] = torch.nan, torch.nan, -torch.inf, logits[3] * 1e4
    logits[:, experts.count :] = 99  # padding
    routing = layer_of(rig.executor, "layers.0.route")._select(logits.to(runner[1]))
    expected = route(logits, experts)
    torch.testing.assert_close(routing, expected, equal_nan=True, check_device=False)


@runners(gpu_names=["qwen3-moe", "olmoe", "mixtral", "granite-moe"])
@pytest.mark.parametrize("spread", [True, False], ids=["all experts", "the same experts"])
def test_grouped_gemms_match_torch_and_ignore_other_tokens(tiny_model, runner, name, spread):
    rig, plain = rigs(tiny_model, name, runner, 300)
    experts, device, generator = rig.spec.experts, runner[1], torch.Generator().manual_seed(0)
    inputs = torch.randn(512, rig.weights.layout.matrices["layers.0.router"].columns, generator=generator)
    scores = torch.rand(512 if spread else 1, experts.count, generator=generator).expand(512, -1)
    choice = scores.topk(experts.top_k).indices.sort().values
    assert len(choice[:300].unique()) == (experts.count if spread else experts.top_k)
    tensors = inputs.bfloat16(), choice, torch.rand(choice.shape, generator=generator)

    def mix(executor, rows, count):
        inputs, *routing = (tensor[rows].to(device) for tensor in tensors)
        return mix_experts(executor, inputs, Routing(*routing), count)

    mixed = mix(rig.executor, slice(512), 300)
    assert_same_kv(mixed[:300], mix(plain.executor, slice(300), 300), tolerance=0.01)
    assert not mixed[300:].any()
    assert torch.equal(mix(rig.executor, slice(200, 232), 32), mixed[200:232])


@runners("granite-moe")
def test_scoring_matches_torch(tiny_model, runner, name):
    rig, plain = rigs(tiny_model, name, runner, 41)
    call = Row(0, rig.pages), rig.tokens[:-1], rig.tokens[1:], 0, rig.spec.vocab
    with recorded_routes(plain.executor, plain.spec, 40) as routes:
        expected = torch.tensor([sampled.logprob for sampled in plain.scored(*call)])
    with forced_routes(routes), recorded_routes(rig.executor, rig.spec, 40):  # which turns graphs off
        logprobs = torch.tensor([sampled.logprob for sampled in rig.scored(*call)])
    assert (logprobs - expected).norm() < 0.05 * (expected - expected.mean()).norm()


@runners("olmoe")
def test_warming_up_writes_no_kv(tiny_model, runner, name):
    rig = Rig(open_checkpoint(tiny_model(name)), 64, *runner)
    before = rig.run(20, 64)
    rig.poison()
    rig.executor.warm_up()
    assert rig.kv.data.isnan().all()
    assert torch.equal(rig.run(20, 64), before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3-moe"])
def test_graphs_serve_any_place_and_match_plain_launches(tiny_model, name):
    rig = Rig(open_checkpoint(tiny_model(name)), 1700, *GPU)
    rig.executor.warm_up()
    for cuts in [(32, 64), (300, 600), (1, 2, 3), (33, 500, 531), (257, 353), (1024, 1700)]:
        with recorded_routes(rig.executor, rig.spec, 1700):  # which rules out graphs
            launched = rig.run(*cuts)
        assert torch.equal(rig.run(*cuts), launched)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_a_long_prompt_has_the_same_bits_however_it_is_cut(tiny_model, name):
    rig, plain = rigs(tiny_model, name, GPU, 4500)
    expected = plain.run(4500)
    whole = rig.run(4500)
    assert_same_kv(whole, expected)
    for cuts in [(2100,), (1, 33, 2040, 2060, 2400, 4090, 4100), (1000, 4400, 4496)]:
        assert torch.equal(rig.run(*cuts), whole[:, :, : cuts[-1]])


@pytest.mark.gpu
def test_a_run_repeats_exactly_on_any_stream(tiny_model):
    rig = Rig(open_checkpoint(tiny_model("qwen3")), 100, *GPU)
    first = rig.run(20, 100)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(rig.run(20, 100), first)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "positions"), [("Llama-3.1-8B", 131_072), ("Qwen3-30B-A3B", 131_072), ("Mixtral-8x7B", 32_768)]
)
def test_the_longest_prompt_needs_under_2_gb(tmp_path, room, shape, positions):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    checkpoint = open_checkpoint(write_config(config | {"num_hidden_layers": 3}, tmp_path), "dummy")
    room(WeightLayout(checkpoint.graph).nbytes + 2 * 10**9)
    torch.cuda.empty_cache()
    others = torch.cuda.memory_reserved()
    rig = Rig(checkpoint, positions, *GPU)
    torch.cuda.reset_peak_memory_stats()
    rig.executor.warm_up()
    rig.prefill(Row(0, rig.pages), rig.tokens)
    assert torch.cuda.max_memory_reserved() - others - rig.weights.nbytes - rig.kv.data.nbytes < 2e9
