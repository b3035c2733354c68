import json

import pytest
from typer.testing import CliRunner

from legato.bench.attention import AttentionTiming
from legato.bench.attention_backward import BackwardTiming
from legato.bench.moe import MoeTiming
from legato.bench.ops import OpsReport, print_ops_report
from legato.cli.main import app


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a MODEL"),
        (["some/model", "--ops"], "--ops times no model"),
        (["--ops", "--batch", "8"], "--ops times no model"),
        (["--ops", "--repeats", "0"], "repeats"),
        (["--ops", "--device", "cpu"], "kernels cannot run"),
    ],
)
def test_what_cannot_be_timed_is_refused(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_tables_turn_seconds_into_rates_and_ratios(capsys):
    seconds = {"legato": 1e-3, "cudnn": 1.25e-3, "paged": 1.02e-3}
    moe = MoeTiming(128, False, 128, 14, {"legato": 4e-4, "torch": 6e-4})
    backward = BackwardTiming(128, True, 4096, {"legato": 2e-3, "unordered": 1e-3, "cudnn": 2.2e-3})
    print_ops_report(
        OpsReport("a card", {}, 5, [AttentionTiming(64, False, 4096, seconds)], [backward], [moe])
    )
    printed = " ".join(capsys.readouterr().out.split())
    assert "64 none 4,096 550 440 1.25x 539 +2.0%" in printed
    assert "128 causal 4,096 312 344 1.10x 687 2.20x" in printed
    assert "1.50x" in printed


@pytest.mark.gpu
@pytest.mark.slow
def test_every_case_is_timed(room):
    room(8 * 10**9)
    result = CliRunner().invoke(app, ["bench", "--ops", "--repeats", "1", "--json"])
    report = json.loads(result.stdout)
    tables = [report[name] for name in ("attention", "attention_backward", "moe")]
    assert [*map(len, tables)] == [18, 18, 6]
    assert all(min(case["seconds"].values()) > 0 for table in tables for case in table)
