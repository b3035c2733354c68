import json
from contextlib import closing
from functools import partial
from itertools import count

import pytest
from typer.testing import CliRunner

from legato import LLM
from legato.backends.protocol import Lookup
from legato.bench import passes
from legato.bench.report import Runs
from legato.bench.speculation import lookup_fractions
from legato.bench.workload import Prompts
from legato.cli.main import app
from legato.engine.spec_decode import costs


def speculation(folder, device, *arguments):
    options = ["--device", device, "--quantization", "none", "--repeats", "1", "--speculation", "--json"]
    result = CliRunner().invoke(app, ["bench", str(folder), *options, *arguments])
    return result, json.loads(result.stdout)["speculation"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_pass_checks_its_drafts_and_the_replies_are_what_they_claim(tiny_model, device, monkeypatch):
    monkeypatch.setattr(passes, "_MOST_TOKENS", 6)
    monkeypatch.setattr(costs, "LAUNCH_MICROSECONDS", 0)  # or drafts would never pay on a model this small
    result, found = speculation(tiny_model("llama"), device, "--new-tokens", "32", "--position", "70")
    assert result.exit_code == 0, result.stderr
    expected = [(position, drafts, drafts) for position in (32, 70) for drafts in (1, 2, 3, 7, 8, 15)]
    assert [(own["position"], own["drafts"], own["drafts_checked"]) for own in found["passes"]] == expected
    assert all(p["ratio"] == p["per_pass"]["median"] / p["plain_step"]["median"] for p in found["passes"])

    rejected, loop = found["rejected"], found["upper_bound"]
    assert rejected["found"] == loop["found"] == loop["first_right"] == 1
    assert rejected["first_right"] < 0.1
    assert rejected["accepted"] <= 2
    assert loop["accepted"] == loop["drafted"]
    assert loop["accepted"] > 12 or device == "cuda"  # there a tiny model outruns the switch to drafts


def test_a_reply_that_speculation_changes_is_a_failure(tiny_model, monkeypatch):
    seeds = count()
    monkeypatch.setattr(
        "legato.bench.speculation.uniform_sampling",
        lambda size: passes.SamplingMetadata(size, temperature=9, seed=next(seeds)),
    )
    monkeypatch.setattr(passes, "DRAFTS", (1,))
    result, found = speculation(tiny_model("llama"), "cpu", "--new-tokens", "4")
    assert "speculation changed the tokens" in result.stderr
    assert (len(found["passes"]), found["rejected"]) == (1, None)


def test_a_pass_costs_the_time_between_passes_and_not_between_tokens(tiny_model, monkeypatch):
    monkeypatch.setattr(passes, "ALPHABET", 1)  # every draft is accepted
    monkeypatch.setattr(passes, "time", type("Clock", (), {"perf_counter": count().__next__}))
    with closing(LLM(tiny_model("llama"), device="cpu", max_model_len=128)) as llm:
        engine = llm._engine
        timed = engine.call(partial(passes.time_passes, engine.scheduler, [0] * 8, Runs(20, 1))).result()
    assert [(own.drafts_checked, own.ratio) for own in timed] == [(drafts, 1) for drafts in passes.DRAFTS]


def test_the_fractions_count_each_position_of_the_reply():
    # The drafts are none, 2, 3 and 2.
    assert lookup_fractions([1, 2, 3], [1, 2, 2, 4], Lookup(3, 1, 4)) == (0.75, 0.25)


def test_a_covering_prompt_holds_its_whole_alphabet():
    prompts = Prompts(range(1000), seed=0)
    assert sorted(prompts.covering(32, 32)) == sorted(set(prompts.covering(32, 50))) == list(range(32))
    assert len(prompts.covering(32, 5)) == 5
