import json
import runpy
import sys
import weakref
from dataclasses import asdict
from pathlib import Path

import pytest
from tiny_models import TINY, write_config
from typer.testing import CliRunner

from legato.bench import run, serving
from legato.bench.report import (
    CachedPrefix,
    Decode,
    DraftedReply,
    DraftPass,
    FirstToken,
    HeldWeights,
    KernelCosts,
    Pause,
    Report,
    Runs,
    Seconds,
    Speculation,
    StateBytes,
    Wait,
)
from legato.bench.table import print_report
from legato.bench.workload import Workload
from legato.cli.main import app
from legato.config import ModelConfig
from legato.engine.memory import Footprint, pool_costs

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
QUICK = ("--new-tokens", "4", "--repeats", "2")


@pytest.fixture
def bench(tiny_model):
    return lambda *arguments, model="llama3": CliRunner().invoke(
        app, ["bench", str(tiny_model(model)), *QUICK, *arguments]
    )


@pytest.fixture
def gpu_report():
    """Invented figures, in the form that a GPU gives."""
    per_token = {"legato": Seconds(1e-3, 0.99e-3, 1.01e-3), "transformers": Seconds.of([0.016])}
    report = Report("org/model", "dummy", "cuda", "Card", {"torch": "2"}, 128, 5, Runs(16, 3))
    reads = {"step_bytes": 2_400_000_000, "experts_used": 8, "ceiling_seconds": 0.8e-3, "share": 0.8}
    report.decode = [Decode(32, per_token | {"http": Seconds.of([1.02e-3])}, 1.06e-3, 1.06, **reads)]
    report.first_token = [FirstToken(32, {"legato": Seconds.of([0.018]), "http": Seconds.of([0.0195])})]
    batch = report.add_batch(8, Seconds.of([1.25e-3]))
    batch.experts_used, batch.share = 51.5, 0.91
    report.sampling = {"greedy": Seconds.of([1e-3]), "top_k": Seconds.of([1.013e-3])}
    report.cached_prefix = CachedPrefix(4096, 32, Seconds.of([0.0044]))
    report.pause = Pause(16_000, Seconds.of([0.077]))
    report.waits = [Wait("prompt", 32_000, 20, Seconds.of([0.0081]))]
    report.cancel = Seconds.of([0.00093])
    report.kernel = KernelCosts(7.0, 0.004, 1_250_000_000, 4_710_000_000)
    report.decode[0].state = StateBytes(4_350_000_000, 4_352_100_000)
    report.weights = HeldWeights("lossless", 1_930_000_000, 2_500_000_000, ["head"], 1.27e-4, 17)
    rejected = DraftedReply(7, Seconds.of([1.021e-3]), Seconds.of([1e-3]), 1.021, 0.992, 0.008, 14, 1)
    loop = DraftedReply(7, Seconds.of([0.16e-3]), Seconds.of([1e-3]), 0.16, 1, 1, 108, 108)
    passes = [DraftPass(32, 8, 7.94, Seconds.of([1.09e-3]), Seconds.of([1e-3]), 1.09)]
    report.speculation = Speculation(passes, rejected, loop)

    bf16 = Report("org/model", "dummy", "cuda", "Card", {"torch": "2"}, 128, 5)
    bf16.weights = HeldWeights("none", 2_500_000_000, 2_500_000_000)
    bf16.decode = [Decode(32, {"legato": Seconds.of([1.234e-3])}, 1.06e-3, 0.859, ceiling_seconds=1.06e-3)]
    bf16.add_first_token(32, {"legato": Seconds.of([0.0171])})
    bf16.add_batch(8, Seconds.of([11.25e-3]))
    report.other_formats = [bf16]
    report.compare_formats()
    return report


def test_a_cpu_is_timed_beside_transformers(bench):
    report = json.loads(bench("--device", "cpu", "--position", "100", "--json").stdout)
    short, long = report["decode"]
    assert (short["position"], list(short["per_token"])) == (32, ["legato", "transformers"])
    assert (long["position"], list(long["per_token"])) == (100, ["legato"])
    assert long["step_bytes"] - short["step_bytes"] == (100 - 32) * 2 * 2 * 64 * 2
    assert long["state"] == {"predicted": 100 * 2 * 2 * 64 * 2, "held": 128 * 2 * 2 * 64 * 2}
    assert all(0 < t["least"] <= t["median"] <= t["most"] for t in short["per_token"].values())
    assert (short["share"], report["kernel"]) == (None, None)


@pytest.mark.parametrize("shape", ["Qwen3.6-35B-A3B", "gemma-4-26B-A4B", "Llama-3.2-1B"])
def test_every_kind_of_state_has_room_for_the_whole_batch(shape):
    config = ModelConfig(BENCHMARKS / "shapes" / shape, device="cpu", load_format="dummy")
    benchmark = run._Benchmark(config, Workload(positions=(32, 4096), batches=(16,)))
    costs = pool_costs([Footprint.of(benchmark._choice, benchmark._checkpoint)])
    sizes = costs.within(budget := benchmark._kv_bytes(), context_pages=66)
    assert min(sizes.of_kv) >= 16 * 6
    assert budget < 5e9
    assert sizes.slots > 16 or not costs.slot_bytes


def test_a_model_with_recurrent_state_is_timed_alone_and_in_a_batch(bench):
    options = "--device cpu --batch 2 --new-tokens 16 --repeats 1 --json"
    report = json.loads(bench(*options.split(), model="qwen3.5").stdout)
    assert (report["failures"], len(report["decode"]), len(report["batches"])) == ({}, 1, 1)


def test_the_table_of_a_cpu_has_no_share(bench):
    table = bench("--device", "cpu", "--load-format", "dummy").stdout
    assert "random weights" in table
    assert "1.00x" in table
    assert "Share" not in table


def test_the_table_of_a_gpu_has_every_figure(gpu_report, capsys):
    print_report(gpu_report)
    words = capsys.readouterr().out.split()
    assert {"1,000.0", "2.0%", "80.0%", "16.00x", "3.00", "18.00", "7.0", "0.004", "1.25"} <= set(words)
    assert {"0.93", "4.71", "4,350.0", "4,352.1"} <= set(words)
    assert {"6,400.0", "1.250x", "51.5", "91.0%", "+1.3%", "+2.0%", "+1.50", "4.40", "77.0"} <= set(words)


def test_the_table_sets_the_formats_side_by_side(gpu_report, capsys):
    print_report(gpu_report)
    text = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "32 lossless 1,000.0 2.0% 1.234x 800.0 80.0% 106.0%" in lines
    assert "8 lossless 1,250.0 0.0% 6,400.0 1.250x 9.000x 51.5 91.0%" in lines
    assert lines.index("32 Legato none 17.10 0.0% 1.000x") > lines.index(
        "32 Legato lossless 18.00 0.0% 0.950x"
    )
    assert "32 8 7.94 1,090.0 0.0% 1,000.0 1.090x" in lines
    for phrase in (
        "1,930.0 MB, 77.2% of bf16; matrices left in bf16: 1",
        "escapes per weight: 1.27e-04; extended tiles: 17",
        "rejected: +2.1% time per token",
        "drafts at 99.2% of positions, and the first is right at 0.8%",
        "Upper bound of speculation, a loop: 6.25 times as fast",
    ):
        assert phrase in text


def test_a_lossless_default_is_timed_beside_none(bench, monkeypatch):
    monkeypatch.setattr(
        "legato.backends.resolve.choose_quantization",
        lambda _, model, asked: model.with_quantization(asked or "lossless"),
    )
    options = "--device cpu --serving sampling --prompt-tokens 1 --json"
    report = json.loads(bench(*options.split()).stdout)
    (bf16,) = report["other_formats"]
    assert [first["prompt_tokens"] for first in bf16["first_token"]] == [32, 1]
    assert [own["weights"]["quantization"] for own in (report, bf16)] == ["lossless", "none"]
    for part, times in (("decode", "per_token"), ("first_token", "wait")):
        ours, theirs = report[part][-1], bf16[part][-1]
        assert ours["speed_up"] == theirs[times]["legato"]["median"] / ours[times]["legato"]["median"]
        assert list(theirs[times]) == ["legato"]
    assert report["sampling"] != bf16["sampling"] == {}
    assert report["weights"]["nbytes"] == bf16["weights"]["nbytes"]  # as torch holds bf16 either way


def test_a_format_that_fails_spares_the_others(bench, monkeypatch):
    load = run._Benchmark._load
    monkeypatch.setattr(
        run._Benchmark, "_load", lambda self, name: 1 / 0 if name == "none" else load(self, name)
    )
    result = bench("--device=cpu", "--quantization=fp8", "--quantization=none", "--json")
    assert "quantization none failed: ZeroDivisionError" in result.stderr
    report = json.loads(result.stdout)
    assert (report["weights"]["quantization"], report["other_formats"]) == ("fp8", [])
    assert report["decode"][0]["speed_up"] is None


def test_a_batch_of_an_expert_model_reads_more_experts(bench):
    result = bench("--device", "cpu", "--batch", "2", "--new-tokens", "12", "--json", model="olmoe")
    report = json.loads(result.stdout)
    (alone,), (batch,) = report["decode"], report["batches"]
    assert alone["experts_used"] == 3 < batch["experts_used"] <= 6
    assert batch["step_bytes"] > alone["step_bytes"]
    assert batch["ratio"] == batch["step"]["median"] / alone["per_token"]["legato"]["median"]
    assert batch["tokens_per_second"] == 2 / batch["step"]["median"]


def test_the_graph_refuses_experts(bench):
    assert "dense models only" in bench("--device", "cpu", "--compare", "graph", model="olmoe").stderr


def test_a_model_that_cannot_fit_is_refused_before_any_peer_loads(tmp_path):
    folder = write_config(TINY["llama"] | {"intermediate_size": 2**30}, tmp_path)
    result = CliRunner().invoke(app, ["bench", str(folder), "--load-format", "dummy", "--device", "cpu"])
    assert result.exit_code == 1
    assert "not enough memory" in result.stderr


def test_only_the_prefix_case_hits_the_cache_and_the_model_is_freed(tmp_path, monkeypatch):
    seen, measure = {}, run.LegatoCases.measure

    def watched(legato, *arguments):
        measure(legato, *arguments)
        seen.update(stats=legato._llm.stats(), weights=weakref.ref(legato._llm._backend.weights))

    monkeypatch.setattr(run.LegatoCases, "measure", watched)
    folder = write_config(TINY["llama"] | {"max_position_embeddings": 512}, tmp_path)
    cases = ["sampling", "prefix", "pause", "cancel"]
    workload = run.Workload(batches=[2], serving=cases, new_tokens=12, repeats=2)
    report = run.run_benchmark(ModelConfig(folder, device="cpu", load_format="dummy"), workload)
    assert report.failures == {}
    assert list(report.sampling) == ["greedy", "top_k", "no_top_k"]
    assert (report.cached_prefix.cached_tokens, report.cached_prefix.fresh_tokens) == (448, 32)
    assert report.pause.prompt_tokens == 511
    assert (report.cancel.least > 0, seen["stats"].running) == (True, 0)
    assert (seen["stats"].cached_tokens_total, seen["stats"].preemptions_total) == (3 * 448, 0)
    assert seen["weights"]() is None


def test_a_part_that_fails_spares_the_others(bench, monkeypatch):
    monkeypatch.setattr(serving, "time_sampling", lambda *_: 1 / 0)
    result = bench("--device", "cpu", "--serving", "sampling", "--json")
    assert result.exit_code == 1
    assert "sampling failed: ZeroDivisionError" in result.stderr
    assert json.loads(result.stdout)["decode"][0]["step_bytes"] > 0


@pytest.mark.slow
def test_a_real_server_is_timed(bench):
    report = json.loads(bench("--device", "cpu", "--serving", "http", "--json").stdout)
    assert report["failures"] == {}
    assert report["decode"][0]["per_token"]["http"]["median"] > 0
    assert report["first_token"][0]["wait"]["http"]["median"] > 0


def test_first_tokens_are_timed_with_what_the_cache_really_held(bench):
    report = json.loads(bench("--device", "cpu", "--first-token", "--json", model="llama").stdout)
    assert report["failures"] == {}
    cases = {(wait["case"], wait["cached_tokens"], wait["new_tokens"]) for wait in report["waits"]}
    assert cases >= {
        *(("prompt", 0, length) for length in (32, 128, 129, 512)),
        *(("prompt", 512, length) for length in (20, 200)),
        ("the last of 4 prompts at once", 0, 32),
        ("next turn, after a reply of 100 and a pause", 128, 24),
    }


def test_run_all_goes_on_after_a_failure(tmp_path, monkeypatch):
    main = runpy.run_path(str(BENCHMARKS / "run_all.py"))["main"]
    write_config(TINY["olmoe"], tmp_path / "OLMoE-1B-7B")
    monkeypatch.setitem(main.__globals__, "SHAPES", tmp_path)
    monkeypatch.setitem(main.__globals__, "compile_kernels", lambda commands: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    models = ["--model", "Qwen3-8B", "--model", "OLMoE-1B-7B"]
    options = ["--quantization=none", "--device=cpu", *QUICK]
    monkeypatch.setattr(sys, "argv", ["run_all.py", str(tmp_path / "out"), *models, *options])
    with pytest.raises(SystemExit, match="True"):
        main()
    (written,) = (tmp_path / "out").iterdir()
    assert written.name == "OLMoE-1B-7B.json"
    assert json.loads(written.read_text())["decode"][0]["experts_used"] == 3


def test_each_target_has_its_command_and_is_read_from_its_report(gpu_report, tmp_path, monkeypatch, capsys):
    commands = runpy.run_path(str(BENCHMARKS / "run_all.py"))["commands_of"](
        ["four-bit", "fp8-kv"], None, None
    )
    script = runpy.run_path(str(BENCHMARKS / "targets.py"))
    assert commands.keys() == script["MICROSECONDS"].keys()
    for name, words in commands.items():
        for quantization, position in script["MICROSECONDS"][name]:
            assert {quantization, str(position)} <= {*words, "32"}
        assert (Path(words[1]) / "config.json").exists()

    report = asdict(gpu_report)
    report["weights"]["quantization"], report["other_formats"][0]["weights"]["quantization"] = (
        "int4",
        "lossless",
    )
    report["decode"][0]["per_token"]["int4"] = {"median": 2.6e-3}
    (tmp_path / "Qwen3-8B-four-bit.json").write_text(json.dumps(report))
    # Its position of 32,000 failed, so the short prompt's time must not stand in.
    (tmp_path / "Qwen3-8B-fp8-kv.json").write_text(json.dumps(asdict(gpu_report)))
    monkeypatch.setattr(sys, "argv", ["targets.py", str(tmp_path)])
    script["main"]()
    assert [line.split("| ", 3)[3] for line in capsys.readouterr().out.splitlines()[2:]] == [
        "1,700 | 1,000 | 800 | 2,600 | yes |",
        "1,850 |  |  |  | not timed |",
        "1.200 | 1.250 |  |  | no |",
        "1.000 | 1.053 |  |  | no |",
        *(f"{target:,} |  |  |  | not timed |" for target in (5300, 12_700, 1350, 1400, 2000, 4600)),
    ]


def test_run_all_compiles_what_its_commands_need():
    script = runpy.run_path(str(BENCHMARKS / "run_all.py"))

    def builds(model, formats, parts):
        return {job[1:] for job in script["builds"](script["command"](model, formats, parts))}

    assert builds("Qwen3-8B", ["fp8"], ["formats"]) == {("fp8", width, False) for width in (1, None, 0)}
    plain = {(name, width, False) for name in ("lossless", "none") for width in (1, 8, 16, None, 0)}
    speculative = {("lossless", 8, True), ("lossless", 16, True)}
    assert builds("Qwen3-8B", ["lossless", "none"], script["DEFAULT_PARTS"]) == plain | speculative
    shared = {*script["op_builds"]((str(BENCHMARKS / "shapes" / "gpt-oss-20b"), False), "mxfp4", 132)}
    assert {(build.entry, *(codec.name for codec in build.held_codecs())) for build in shared} == {
        ("attention/kernel.cu",),
        ("gemm/kernel.cu", "lossless"),
        ("moe/kernel.cu", "bf16", "lossless", "mxfp4"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--compare", "graph"), "needs a GPU"),
        (("--compare", "vllm"), "one of transformers, graph, int4"),
        (("--compare", "int4"), "needs a GPU"),
        (("--position", "8190"), "limit of 8,192"),
        (("--prompt-tokens", "8191"), "2 tokens after position 8,191"),
        (("--prompt-tokens", "0"), "at least 1"),
        (("--position", "0"), "at least 1"),
        (("--new-tokens", "1"), "at least 2"),
        (("--repeats", "0"), "at least 1"),
        (("--batch", "65"), "at most 64"),
        (("--serving", "fast"), "http or all"),
        (("--quantization", "none", "--quantization", "int3"), "'int3'"),
        (("--position", "8180", "--speculation"), "19 tokens after position 8,180"),
    ],
)
def test_a_bad_option_gets_one_line(bench, arguments, message):
    result = bench("--device", "cpu", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_the_chart_is_drawn_from_the_json(gpu_report, tmp_path, monkeypatch):
    report, picture = tmp_path / "report.json", tmp_path / "chart.png"
    report.write_text(json.dumps(asdict(gpu_report)))
    monkeypatch.setattr(sys, "argv", ["chart.py", str(report), "--output", str(picture)])
    runpy.run_path(str(BENCHMARKS / "chart.py"), run_name="__main__")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_chart_has_a_bar_for_each_format_against_the_bf16_ceiling(gpu_report):
    (axes,) = runpy.run_path(str(BENCHMARKS / "chart.py"))["draw"]([asdict(gpu_report)]).axes
    assert [bar.get_width() for bar in axes.patches[:2]] == pytest.approx([1 / 1.06, 1.234 / 1.06])


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_reports_every_figure(tmp_path):
    """With so many layers and tokens, streams overlap even on a busy host."""
    folder = write_config(TINY["llama3"] | {"num_hidden_layers": 24}, tmp_path)
    options = (
        "--device cuda --load-format dummy --compare graph --compare transformers --batch 8 --serving all"
    )
    options += " --quantization lossless --quantization none --new-tokens 128 --repeats 1 --json"
    result = CliRunner().invoke(app, ["bench", str(folder), *options.split()])
    assert result.exception is None, result.stderr
    report = json.loads(result.stdout)
    (decode,) = report["decode"]
    assert set(decode["per_token"]) == {"legato", "http", "transformers", "graph"}
    assert report["batches"][0]["share"] > 0
    assert decode["share"] == decode["ceiling_seconds"] / decode["per_token"]["legato"]["median"]
    assert [first["prompt_tokens"] for first in report["first_token"]] == [32, 4096]
    assert min(report["kernel"]["cached_compile_seconds"], report["cancel"]["least"]) > 0
    assert report["kernel"]["extra_memory_bytes"] > 0
    assert report["weights"]["escape_rate"] > 0
    assert decode["step_bytes"] < report["other_formats"][0]["decode"][0]["step_bytes"]
    assert min(decode["bf16_share"], decode["speed_up"]) > 0


def test_fp8_kv_is_named_and_makes_a_step_read_less(bench):
    plain, fp8 = (
        json.loads(bench("--device", "cpu", "--json", "--kv-cache-dtype", dtype).stdout)
        for dtype in ("auto", "fp8")
    )
    assert (fp8["kv_cache_dtype"], fp8["failures"]) == ("fp8", {})
    assert fp8["decode"][0]["step_bytes"] < plain["decode"][0]["step_bytes"]


def test_the_bytes_of_a_split_model_are_those_on_one_device(bench):
    whole, split = (
        json.loads(bench("--device", "cpu", "--json", *flags, model="olmoe").stdout)
        for flags in ((), ("-tp", "2", "--enable-expert-parallel"))
    )
    assert (split["split"], split["ranks_on_device"]) == ({"ranks": 2, "by_experts": True}, 2)
    assert split["failures"] == {}
    # Both ranks read the norms and the router, and their shards of the vocabulary are padded.
    assert 1 < split["decode"][0]["step_bytes"] / whole["decode"][0]["step_bytes"] < 1.05
