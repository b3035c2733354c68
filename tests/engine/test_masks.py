"""Grammars in long launches: with drafts, beside neighbours, and when their masks are slow."""

import json
import random
import threading
from dataclasses import replace

import pytest
import torch
from engine.rig import BUDGET, CONTEXT, Rig
from speculating import costs_of
from toy_text import ScriptedBackend

from legato import ErrorEvent, FinishEvent, SamplingParams, StructuredOutputsParams, TokenEvent
from legato.backends.protocol import Lookup
from legato.engine import constraint
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram import NgramDecoder
from legato.engine.structured.cursor import Cursor, few_tokens, forced_token
from legato.engine.structured.grammar import Grammar

PET = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "€"]}, "name": {"type": "string", "maxLength": 4}},
    "required": ["animal", "name"],
    "additionalProperties": False,
}
FORMS = {
    "schema": {"json": {"type": "array", "items": PET, "minItems": 4, "maxItems": 4}},
    # Two texts of as many lexemes, which llguidance's cache of masks cannot tell apart after a rollback.
    "alike": {"grammar": 'start: ("a" D "x" | "b" D "y"){12}\nD: /[01]+/'},
    "no rollback": {"grammar": 'start: part{12}\npart[stop="c"]: /[ab]*/'},
}


def allowed(mask):
    return (mask[:, None] >> torch.arange(32) & 1).flatten().nonzero().flatten().tolist()


def heed_masks(backend, salt=0):
    """It takes the highest id that is allowed more often than not, so that its text repeats itself."""
    step, free_token = backend._step, backend.next_token

    def heeding_step(seq, history, token):
        backend.next_token = free_token
        if seq.mask:
            choices = allowed(seq.mask([*history, token][seq.row.position + 1 :]))
            rng = random.Random(hash((salt, *history, token)))
            backend.next_token = lambda _: choices[-1] if rng.random() < 0.6 else rng.choice(choices)
        return step(seq, history, token)

    backend._step = heeding_step
    return backend


def ngram(backend, cache):
    return NgramDecoder(backend, Lookup(7, 1, 16), costs_of("Qwen3-8B"))


def draft_model(backend, cache):
    drafter = Drafter(heed_masks(ScriptedBackend(), salt=1), cache, 1003, CONTEXT)
    policy = DraftLengthPolicy(costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B"))
    return DraftModelDecoder(backend, drafter, 7, policy, BUDGET)


@pytest.fixture(scope="module")
def requests(scripted):
    return scripted(max_model_len=CONTEXT)[0]._requests


@pytest.fixture
def rig(requests, monkeypatch):
    monkeypatch.setattr(constraint, "_SPARE_SECONDS", 1e9)  # or a busy machine would make masks slow

    def rig(decoder=None):
        run = Rig(requests, max_rows=16, decoder=decoder)
        heed_masks(run.backend)
        return run

    return rig


def shaped(run, form, max_tokens=250, **params):
    return run.add([5, 6], max_tokens, structured_outputs=StructuredOutputsParams(**form), **params)


def reply(run, form, **params):
    group = shaped(run, form, **params)
    run.finish()
    assert run.of(group, ErrorEvent) == []
    return group


def test_a_whole_reply_takes_one_launch(rig):
    group = reply(run := rig(), FORMS["schema"])
    assert len(json.loads("".join(event.text for event in run.of(group, TokenEvent)))) == 4
    assert len([steps for _, steps, _ in run.backend.launches if steps > 1]) == 1
    assert run.backend.followed == [1]


def test_a_reply_that_its_first_token_ends_allows_no_other_in_the_launch_behind_it(rig):
    run, masks = rig(), []
    step = run.backend._step
    (stop,) = run.tokens(reply(run, {"regex": "x[yz]+"}, max_tokens=1))

    def noting(seq, history, token):
        masks.append(allowed(seq.mask(history[seq.row.position :])))
        return step(replace(seq, mask=None) if len(masks) > 1 else seq, history, token)

    run.backend._step = noting
    assert run.tokens(reply(run, {"regex": "x[yz]+"}, stop=["x"])) == [stop]
    assert (run.backend.followed, masks[:2]) == ([1], [[stop], []])


def test_no_launch_is_queued_behind_a_first_token_whose_mask_was_slow(rig, monkeypatch):
    monkeypatch.setattr(constraint.Constraint, "slow", True)
    reply(run := rig(), FORMS["schema"])
    assert run.backend.followed == []


@pytest.mark.parametrize("decoder", [ngram, draft_model])
@pytest.mark.parametrize("name", FORMS)
def test_drafts_and_neighbours_change_no_token(rig, name, decoder):
    alone, run = rig(), rig(decoder)
    expected = alone.tokens(reply(alone, FORMS[name]))
    neighbour = run.add([7] * 9, 20)
    group = reply(run, FORMS[name])
    assert run.tokens(group) == expected
    assert run.is_whole(neighbour)
    assert run.of(group, FinishEvent)[0].acceptance.accepted > 0 or name == "no rollback"


@pytest.mark.parametrize("decoder", [None, ngram, draft_model])
def test_a_bad_word_is_never_completed_by_a_draft(rig, decoder):
    group = reply(run := rig(decoder), {"grammar": "start: /[xyz]{90}/"}, bad_words=["zzz"])
    text = "".join(event.text for event in run.of(group, TokenEvent))
    assert (len(text), "zz" in text, "zzz" in text) == (90, True, False)


def test_forced_text_is_drafted_though_it_never_came_before(rig):
    group = reply(run := rig(ngram), {"grammar": 'start: "0123456789ABCDEFGIJKLMNOPQRSTUVXYZ"'})
    assert run.of(group, FinishEvent)[0].acceptance.accepted > 20


@pytest.mark.parametrize(
    ("texts", "forced"),
    [
        (["n", "na", "name", "nam"], "name"),
        (['"', '":', '":"', '":""', '":"/'], '":'),
        ([" ", '"', ' "'], ' "'),
        (["}"], "}"),
        (["t", "true", "f", "false"], None),
        ([" "], None),
    ],
)
def test_forced_text_is_cut_as_a_model_would(texts, forced):
    token = forced_token(range(len(texts)), lambda token: texts[token].encode())
    assert (None if token is None else texts[token]) == forced


def test_a_mask_has_few_tokens_up_to_32():
    assert few_tokens(torch.tensor([-(2**31), 0, 5], dtype=torch.int32)) == (31, 64, 66)
    assert few_tokens(torch.tensor([-1, 1], dtype=torch.int32)) == ()


@pytest.mark.parametrize("name", FORMS)
def test_masks_are_the_same_after_any_detour(requests, name):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**FORMS[name]))
    request, rng = requests.from_prompt("a", params), random.Random(0)
    cursor, straight, text = Cursor(request.grammar), request.grammar.copy(), []

    def choose(grammar):
        return rng.choice(sorted({*allowed(grammar.mask())} - request.end_tokens) or [None])

    while True:
        detour = text[:]
        for _ in range(rng.randrange(4)):
            if (token := choose(cursor.seek(detour, 0, len(text)))) is not None:
                detour.append(token)
        cursor.seek(detour, 0, len(text)).mask()
        for _ in range(2):
            if (token := choose(straight)) is None:
                assert cursor.rewinds == (name != "no rollback")
                return
            straight.consume(token)
            text.append(token)
        assert torch.equal(cursor.seek(text, 0, len(text)).mask(), straight.mask())


def test_a_neighbour_goes_on_while_a_slow_mask_is_made(rig, monkeypatch):
    alone, run, released, mask = rig(), rig(), threading.Event(), Grammar.mask
    expected = alone.tokens(reply(alone, FORMS["alike"], max_tokens=30))
    engine_thread, inline = threading.current_thread(), []

    def slow_mask(grammar):
        if threading.current_thread() is engine_thread:
            inline.append(grammar)
        else:
            assert released.wait(30)
        return mask(grammar)

    monkeypatch.setattr(Grammar, "mask", slow_mask)
    monkeypatch.setattr(constraint, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(constraint, "_SECONDS_PER_TOKEN", -1)  # slow from its first token on
    group, neighbour, later = shaped(run, FORMS["alike"], 30), run.add([7], 100), run.add([8], 600)
    while not neighbour.done:
        run.step(hurry=False)
    assert len(inline) == len(run.tokens(group)) <= 3
    released.set()
    run.finish()
    assert run.tokens(group) == expected
    assert run.is_whole(neighbour)
    assert run.is_whole(later)
