import json
import sys

import pytest
from tiny_models import TINY, write_config
from typer.testing import CliRunner

from legato.cli.main import app


def trace(*arguments):
    return CliRunner().invoke(app, ["trace", *map(str, arguments)])


@pytest.fixture
def on_cpu(tmp_path):
    return write_config(TINY["qwen3"], tmp_path / "model"), "--device", "cpu", "--load-format", "dummy"


def test_one_run_prints_the_breakdown_and_writes_every_file(on_cpu, tmp_path):
    events, page, picture = (tmp_path / f"step.{suffix}" for suffix in ("json", "html", "png"))
    result = trace(*on_cpu, "--position", 70, "--batch", 2, "-o", events, "-o", page, "--output", picture)
    assert result.exit_code == 0, result.output
    for phrase in (
        "random weights",
        "position 70, in a batch of 2",
        "GATE_UP",
        "Read ceiling",
        "tracing costs",
    ):
        assert phrase in result.stdout
    assert json.loads(events.read_text())["summary"] == result.stdout.rstrip()
    assert "position 70" in page.read_text(encoding="utf-8")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_title_names_the_format(on_cpu):
    assert "random weights, fp8\n" in trace(*on_cpu, "--position", 1, "--quantization", "fp8").stdout


def test_the_earliest_position_needs_no_prompt(on_cpu):
    assert "the step at position 1\n" in trace(*on_cpu, "--position", 1).stdout


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--position", 0, "position must be"),
        ("--position", 4096, "last is 4,095"),
        ("--batch", 65, "batch must be"),
        ("--spec-method", "ngram", "no round to trace"),
        ("--num-sms", 0, "num_sms"),
        ("--quantization", "int3", "'int3'"),
    ],
)
def test_a_value_out_of_range_is_refused(on_cpu, option, value, complaint):
    result = trace(*on_cpu, option, value)
    assert result.exit_code == 1
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("step.svg", "must end in .html, .json or .png"),
        ("missing/step.html", "No such file or directory"),
        ("folder.json", "Is a directory"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_is_looked_for(tmp_path, name, complaint):
    (tmp_path / "folder.json").mkdir()
    result = trace(tmp_path / "no-model", "-o", tmp_path / name)
    assert result.exit_code == 1
    assert complaint in result.stderr


def test_a_picture_without_matplotlib_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "legato.oracle.trace.picture", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    result = trace(tmp_path / "no-model", "-o", tmp_path / "step.png")
    assert result.exit_code == 1
    assert "pip install matplotlib" in result.stderr
