"""`legato soak` passes a sound server, and fails each kind of fault that is planted in one."""

import json
import math
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
from server.harness import COMPLETIONS, ServerThread
from tiny_models import TINY, write_config
from toy_text import ScriptedBackend
from typer.testing import CliRunner

from legato.backends.protocol import SampledToken
from legato.cli.main import app
from legato.engine.cache.manager import CacheManager
from legato.errors import LegatoError
from legato.oracle.soak import run, traffic
from legato.oracle.soak.replies import Choice, Reply

LLAMA_1B = Path(__file__).parents[2] / "benchmarks" / "shapes" / "Llama-3.2-1B"
PLAIN = {"prompt": [5], "max_tokens": 9, "stream": True, "return_token_ids": True}
SMALL = "--device cpu --max-model-len 192 --clients 8"


class Obedient(ScriptedBackend):
    """It keeps to masks, and has a small vocabulary otherwise, so that some drafts are right."""

    def _step(self, seq, history, token):
        self._slots[seq.row.pages[len(history) // 64], len(history) % 64] = token
        history.append(token)
        allowed = range(70, 73)
        if seq.mask:
            words = seq.mask(history[seq.row.position + 1 :]).tolist()
            allowed = [at for at in range(32 * len(words)) if words[at // 32] >> at % 32 & 1] or [0]
        token = allowed[hash(tuple(history)) % len(allowed)]
        if seq.sampling.logprobs is None:
            return SampledToken(token)
        return SampledToken(token, -1.0, ((token, -1.0),), ranks=(1,))


def soak(model, options):
    return CliRunner().invoke(app, ["soak", str(model), "--load-format", "dummy", *options.split()])


@pytest.fixture
def model(tmp_path):
    return write_config(TINY["llama"], tmp_path)


@pytest.fixture
def scripted(model, monkeypatch):
    """Soaks the real engine and server, in this process, over a backend of the given class."""
    monkeypatch.setattr(run, "ServerProcess", ServerThread)
    monkeypatch.setattr(traffic, "_LONGEST_PAUSE", 0.002)

    def scripted(backend, options):
        with patch("legato.engine.base.open_backend", side_effect=lambda *_: backend()):
            return soak(model, f"{SMALL} {options}")

    return scripted


@pytest.fixture
def plain_traffic(monkeypatch):
    monkeypatch.setattr(traffic.Traffic, "visit", lambda _: traffic.Visit(PLAIN))


def first_fault(result):
    assert result.exit_code == 1, result.output
    (outcome,) = json.loads(result.stdout)["scenarios"].values()
    return outcome["faults"][0]["what"]


def test_a_sound_server_passes_every_scenario(scripted):
    result = scripted(Obedient, "--tokens 12000 --sample 8 --json")
    assert result.exit_code == 0, result.output
    default, drafts, small = outcomes = json.loads(result.stdout)["scenarios"].values()
    assert all(own["tokens"] >= 4000 and own["compared"] == 8 for own in outcomes)
    assert default["drafted_tokens"] == 0 < drafts["accepted_tokens"]
    assert default["preemptions"] == 0 < small["preemptions"]


def test_one_wrong_token_is_noticed(scripted, plain_traffic):
    planted = []

    class Wrong(Obedient):
        def decode_batch(self, seqs, *limits):
            for samples in super().decode_batch(seqs, *limits):
                if not planted and seqs[0].sampling.vocab_limit > 1:  # which the warm-up's is not
                    samples = [samples[0]._replace(token=99), *samples[1:]]
                    planted.append(True)
                yield samples

    result = scripted(Wrong, "--scenario default --tokens 1 --json")
    faults = json.loads(result.stdout)["scenarios"]["default"]["faults"]
    assert result.exit_code == 1
    assert "differs from its run alone: choice 0 has [99] at token_ids[1]" in faults[-1]["what"]
    assert faults[-1]["request"] == PLAIN
    assert "proves too little" in faults[0]["what"]


def test_a_hang_is_noticed(scripted, plain_traffic):
    class Stuck(Obedient):
        def _pass_gate(self):
            if len(self.launches) > 3 and not once.is_set():
                once.set()
                threading.Event().wait(1)

    once = threading.Event()
    assert "hung" in first_fault(scripted(Stuck, "--scenario default --patience 0.3 --sample 1 --json"))


def test_growing_memory_is_noticed(scripted, plain_traffic, monkeypatch):
    leaked, rounds = [], run._Soak._run_rounds

    def leaking(*arguments):
        leaked.append(b"x" * 96 * 2**20)
        return rounds(*arguments)

    monkeypatch.setattr(run._Soak, "_run_rounds", leaking)
    assert "host grew" in first_fault(scripted(Obedient, "--scenario default --tokens 1 --sample 1 --json"))


def test_pages_that_are_never_freed_are_noticed(scripted, plain_traffic, monkeypatch):
    monkeypatch.setattr(CacheManager, "free", lambda *_: None)
    result = scripted(Obedient, "--scenario default --tokens 1 --patience 1 --sample 1")
    assert result.exit_code == 1
    assert "after the last client left, legato_kv_cache_usage_ratio" in result.stdout


def test_an_answer_to_a_schema_does_not_go_on_with_a_character_that_the_prompt_began(start):
    server = start()
    server.puppet.say("7")
    lead_byte = server.puppet.tokenizer("é", add_special_tokens=False).input_ids[:1]
    reply = server.post(COMPLETIONS, prompt=lead_byte, structured_outputs={"json": {"enum": [7]}})
    assert reply["choices"][0]["text"] == "7"


def reply_of(*choice, **body):
    reply = Reply({"max_tokens": 2} | body)
    reply.choices = [Choice(*choice)]
    return reply


def test_one_bit_of_a_logprob_counts_even_in_a_cancelled_reply():
    alone = reply_of([1, 2], [-0.5, -0.25], [], "ab", "length")
    reply_of([1], [-0.5], [], "a").check_against(alone)
    with pytest.raises(LegatoError, match=r"logprobs\[0\]"):
        reply_of([1], [math.nextafter(-0.5, 0)], [], "a").check_against(alone)
    with pytest.raises(LegatoError, match=r"token_ids\[1\]"):
        reply_of([1], [-0.5], [], "a", "stop").check_against(alone)


def test_a_whole_reply_has_its_length_or_keeps_its_schema():
    form = {"json": {"type": "integer"}}
    reply_of([1], [], [], "7", "stop", structured_outputs=form).check_whole()
    with pytest.raises(LegatoError, match="misses its schema"):
        reply_of([1], [], [], "true", "stop", structured_outputs=form).check_whole()
    with pytest.raises(LegatoError, match="of 2 tokens came with 1"):
        reply_of([1], [], [], "a", "length").check_whole()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--scenario fast", "small-cache"),
        ("--clients 1", "at least 2"),
        ("--max-model-len 64", "at least 192"),
    ],
)
def test_a_bad_option_is_explained(model, option, message):
    assert message in soak(model, f"--device cpu {option}").stderr


@pytest.mark.slow
def test_soak_on_the_cpu(model):
    result = soak(model, f"{SMALL} --scenario small-cache --tokens 12000 --sample 10")
    assert result.exit_code == 0, result.output


@pytest.mark.gpu
def test_soak_on_the_gpu(alone, monkeypatch):
    rounds = run._Soak._run_rounds  # they count the whole card's memory
    monkeypatch.setattr(run._Soak, "_run_rounds", lambda *arguments: alone() or rounds(*arguments))
    result = soak(LLAMA_1B, "--device cuda --scenario small-cache --tokens 80000 --sample 20")
    assert result.exit_code == 0, result.output
