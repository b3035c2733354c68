"""`legato bench --clients`."""

import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from server.harness import ServerThread
from tiny_models import TINY, write_config
from typer.testing import CliRunner

from legato.bench import run
from legato.bench.batch import Stream
from legato.bench.clients import time_load
from legato.bench.report import Decode, HeldWeights, Load, Percentiles, Report, Runs, Seconds
from legato.bench.table import print_report
from legato.bench.workload import Prompts
from legato.cli.main import app

CHART = str(Path(__file__).parents[2] / "benchmarks" / "chart.py")


def bench(folder, options, model="llama", **config):
    arguments = [
        "bench",
        str(write_config(TINY[model] | config, folder)),
        "--load-format",
        "dummy",
        *options.split(),
    ]
    return CliRunner().invoke(app, arguments)


@pytest.fixture
def report():
    """Invented figures, in the form that a GPU gives."""
    report = Report("org/model", "dummy", "cuda", "Card", {}, 128, 5, weights=HeldWeights("none", 1, 1))
    report.decode = [Decode(32, {"legato": Seconds.of([0.004])}, 0.003)]
    report.add_first_token(32, {"legato": Seconds.of([0.01])})
    for clients, step in ((1, 0.005), (64, 0.008)):
        batch = report.add_batch(clients, Seconds.of([0.8 * step]))
        batch.ceiling_seconds, batch.cublas = 0.4 * step, Seconds.of([0.5 * step])
        waits = Percentiles(0.02, 0.3), Percentiles(step, 0.05)
        report.add_load(Load(clients, Seconds.of([step]), 1 / step, clients / step, *waits))
    return report


def test_rates_leave_out_the_arrival_and_waits_do_not():
    def server(prompts, new_tokens):
        """The first stream pauses while the second's prompt is prefilled."""
        steady = [105 + step / 10 for step in range(new_tokens)]
        return [Stream(prompts[0], [101, *steady[:-1]], sent=100), Stream(prompts[1], steady, sent=102)]

    load = time_load(server, Prompts(range(9), 0), 2, Runs(new_tokens=20, repeats=3))
    assert (load.tokens_per_second_each, load.tokens_per_second) == pytest.approx((10, 20))
    assert load.first_token == Percentiles(3, 3)
    assert (load.gap.median, load.gap.p99) == pytest.approx((0.1, 4))
    assert Percentiles.of(range(1000, 0, -1)) == Percentiles(501, 991)


def test_clients_are_timed_beside_the_same_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "ServerProcess", ServerThread)
    monkeypatch.setattr(run._Benchmark, "_transformers", lambda _: {})
    found = json.loads(bench(tmp_path, "--device cpu --clients 2 --new-tokens 32 --repeats 1 --json").stdout)
    assert found["failures"] == {}
    (load,), (batch,) = found["loads"], found["batches"]
    assert load["clients"] == batch["sequences"] == 2
    assert load["engine_share"] == load["tokens_per_second"] / batch["tokens_per_second"]
    assert 0 < load["first_token"]["median"] <= load["first_token"]["p99"] < 60


def test_the_tables_have_every_figure(report, capsys):
    print_report(report)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "64 125.0 8,000 0.0% 80.0% 10,000 20,000 16,000" in lines
    assert "64 20.00 300.00 8.00 50.00" in lines


def test_the_chart_has_both_bounds_and_both_rates(report):
    rates, first_token, gap = runpy.run_path(CHART)["draw_serving"]([asdict(report)]).axes
    ends = [value for line in rates.lines for value in line.get_xydata()[-1]]
    assert ends == pytest.approx([20_000, 312.5, 16_000, 250, 10_000, 156.25, 8000, 125])
    assert [line.get_ydata()[-1] for line in (*first_token.lines, *gap.lines)] == [300, 20, 50, 8]


def test_the_chart_refuses_a_report_with_no_clients(report, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "report.json").write_text(json.dumps(asdict(report) | {"loads": []}))
    monkeypatch.setattr(sys, "argv", ["chart.py", str(path), "--serving"])
    with pytest.raises(SystemExit):
        runpy.run_path(CHART, run_name="__main__")
    assert "--clients" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama", "--clients 65", "at most 64"),
        ("llama", "--compare cublas", "pass --batch or --clients"),
        ("llama", "--compare cublas --clients 2", "needs a GPU"),
        ("olmoe", "--compare cublas --batch 2", "dense models only"),
    ],
)
def test_a_bad_option_is_explained(tmp_path, model, options, message):
    assert message in bench(tmp_path, f"--device cpu {options}", model).stderr


@pytest.mark.gpu
def test_a_gpu_has_both_bounds(tmp_path):
    options = "--quantization none --clients 2 --compare cublas --new-tokens 1000 --repeats 1 --json"
    result = bench(tmp_path, options, num_hidden_layers=32)  # so that the two overlap even on a busy host
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert min(found["batches"][0]["cublas"]["median"], found["batches"][0]["ceiling_seconds"]) > 0
    assert found["loads"][0]["engine_share"] > 0
