import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from typer.testing import CliRunner

from legato.bench.report import Decode, FirstToken, KernelCosts, Report, Seconds
from legato.bench.table import print_report
from legato.cli.main import app

CHART = Path(__file__).parents[2] / "benchmarks" / "chart.py"
QUICK = ("--new-tokens", "4", "--repeats", "2")


@pytest.fixture
def bench(tiny_model):
    return lambda *arguments: CliRunner().invoke(
        app, ["bench", str(tiny_model("llama3")), *QUICK, *arguments]
    )


@pytest.fixture
def gpu_report():
    """Invented figures, in the form that a GPU gives."""
    per_token = {"legato": Seconds(1e-3, 0.99e-3, 1.01e-3), "transformers": Seconds.of([0.016])}
    decode = [Decode(32, 2_400_000_000, per_token, 0.8e-3, 0.8)]
    first_token = [FirstToken(4096, {"legato": Seconds.of([0.018])})]
    costs = KernelCosts(7.0, 0.004, 1_250_000_000)
    return Report("org/model", "dummy", "cuda", "Card", {"torch": "2"}, 128, 5, decode, first_token, costs)


def test_a_cpu_is_timed_beside_transformers(bench):
    report = json.loads(bench("--device", "cpu", "--position", "100", "--json").stdout)
    short, long = report["decode"]
    assert (short["position"], list(short["per_token"])) == (32, ["legato", "transformers"])
    assert (long["position"], list(long["per_token"])) == (100, ["legato"])
    assert long["step_bytes"] - short["step_bytes"] == (100 - 32) * 2 * 2 * 64 * 2
    assert all(0 < t["least"] <= t["median"] <= t["most"] for t in short["per_token"].values())
    assert (short["share"], report["kernel"]) == (None, None)


def test_the_table_of_a_cpu_has_no_share(bench):
    table = bench("--device", "cpu", "--load-format", "dummy").stdout
    assert "random weights" in table
    assert "1.00x" in table
    assert "Share" not in table


def test_the_table_of_a_gpu_has_every_figure(gpu_report, capsys):
    print_report(gpu_report)
    words = capsys.readouterr().out.split()
    assert {"1,000.0", "2.0%", "80.0%", "16.00x", "3.00", "18.00", "7.0", "0.004", "1.25"} <= set(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--compare", "graph"), "needs a GPU"),
        (("--compare", "vllm"), "transformers or graph"),
        (("--position", "8190"), "limit of 8,192"),
        (("--position", "0"), "at least 1"),
        (("--new-tokens", "1"), "at least 2"),
        (("--repeats", "0"), "at least 1"),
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
    runpy.run_path(str(CHART), run_name="__main__")
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_reports_every_figure(bench):
    result = bench("--device", "cuda", "--compare", "graph", "--compare", "transformers", "--json")
    assert result.exception is None
    report = json.loads(result.stdout)
    (decode,) = report["decode"]
    assert set(decode["per_token"]) == {"legato", "transformers", "graph"}
    assert decode["share"] == decode["ceiling_seconds"] / decode["per_token"]["legato"]["median"]
    assert [first["prompt_tokens"] for first in report["first_token"]] == [32, 4096]
    assert report["kernel"]["cached_compile_seconds"] < 0.5
    assert report["kernel"]["extra_memory_bytes"] > 0
