"""Replies that think first: where stop strings and a grammar start, and what closes the block."""

import asyncio
import dataclasses
import json
import threading
from unittest.mock import patch

import pytest
from engine.rig import BUDGET, Rig
from speculating import costs_of
from toy_text import EOS, TEMPLATE, ScriptedBackend, write_model
from transformers import AutoTokenizer

from legato import (
    LLM,
    AsyncLLM,
    ErrorEvent,
    FinishEvent,
    SamplingParams,
    StructuredOutputsParams,
    TokenEvent,
)
from legato.backends.protocol import Lookup
from legato.engine.decoder import Decoder
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram import NgramDecoder
from legato.engine.structured.grammar import Grammar
from legato.engine.thinking import Thinking
from legato.errors import SchemaMissError

ANSWER = '{"a":true}'
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": True}},
    "required": ["a"],
    "additionalProperties": False,
}
JSON = StructuredOutputsParams(json=SCHEMA)
ASK = [{"role": "user", "content": "What is <think>?"}]
# With `opens` it begins the block, and with enable_thinking=False it writes an empty one, as Qwen3's does.
THINKER = TEMPLATE + (
    "{% if opens %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
VOCABULARIES = {
    "one token": {"added": ["<think>", "</think>"]},
    "special": {"added": ["<think>", "</think>"], "special": True},
    "pieces": {},
    "sentencepiece": {"kind": "sentencepiece"},
    "running past": {"added": ["</th", ">\n", ">\n\n", '>{"', ">Sure"]},
}


class Writer(ScriptedBackend):
    """Writes `text` in the longest tokens that its mask allows. After a closer, it goes on from its own."""

    def __init__(self, vocabulary):
        super().__init__()
        self.text = ""
        self._vocabulary = sorted(vocabulary.items(), key=lambda item: -len(item[1]))
        self._spelling = vocabulary

    def _step(self, seq, history, token):
        words = seq.mask([*history, token][seq.row.position + 1 :]).tolist() if seq.mask else None
        allowed = [pair for pair in self._vocabulary if not words or words[pair[0] // 32] >> pair[0] % 32 & 1]
        self.next_token = lambda history: self._choose(history, allowed)
        return super()._step(seq, history, token)

    def _choose(self, history, allowed):
        said = b"".join(map(self._spelling.get, history)).rpartition(b"assistant:")[2]
        rest = self.text.encode() + b"</s>"
        if b"</think>" in said:
            said, rest = said.partition(b"</think>")[2], rest.rpartition(b"</think>")[2]
        wanted = rest.removeprefix(said) if rest.startswith(said) else ANSWER.encode() + b"</s>"
        if not rest.startswith(said) and b"{" in said:
            wanted = wanted.removeprefix(said[said.index(b"{") :])
        return next((token for token, data in allowed if data and wanted.startswith(data)), allowed[0][0])


def load(folder, front=LLM, kind="byte-level", added=(), special=False):
    write_model(folder, kind, THINKER)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(added), special_tokens=special)
    tokenizer.save_pretrained(folder)
    with patch("legato.engine.base.open_backend", return_value=ScriptedBackend()):
        spell = (llm := front(folder, device="cpu", load_format="dummy", max_model_len=512))._tokenizer
    llm.close()
    vocabulary = {token: spell.token_bytes(token, False) for token in range(spell.id_limit)}
    with patch("legato.engine.base.open_backend", return_value=Writer(vocabulary)):
        return front(folder, device="cpu", load_format="dummy", max_model_len=512)


@pytest.fixture(scope="module", params=VOCABULARIES)
def llm(request, tmp_path_factory):
    return load(tmp_path_factory.mktemp("thinker"), **VOCABULARIES[request.param])


def chat(llm, text, variables=None, **params):
    """The reply of a model that would like to write `text`, and all that its tokens spell."""
    llm._backend.text = text
    params = SamplingParams(**{"max_tokens": 200, "skip_special_tokens": False, **params})
    (output,) = llm.chat(ASK, params, chat_template_kwargs=variables)[0].outputs
    return output, spell(llm, output.token_ids)


def spell(llm, token_ids):
    return b"".join(llm._tokenizer.token_bytes(token, False) for token in token_ids).decode(errors="replace")


@pytest.mark.parametrize("variables", [{"opens": True}, {}], ids=["begun", "may open"])
@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_a_reply_thinks_and_then_its_schema_holds(llm, variables, gap):
    text = f"<think>\nIs 1 < 2? {{no JSON</think>{gap}{ANSWER}"
    output, spelled = chat(llm, text, variables, structured_outputs=JSON)
    assert (output.text, output.finish_reason) == (ANSWER, "stop")
    assert spelled == (text.removeprefix("<think>\n") if "opens" in variables else text) + "</s>"


@pytest.mark.parametrize("after", ["Sure, here", " " + ANSWER, "\n\nSure"])
def test_nothing_but_the_grammar_follows_the_closer(llm, after):
    output, spelled = chat(llm, f"<think>\nHm</think>{after}", {"opens": True}, structured_outputs=JSON)
    assert output.text == ANSWER
    assert spelled.replace("\n", "") == f"Hm</think>{ANSWER}</s>"


def test_a_reply_cannot_end_inside_the_block_if_an_answer_must_follow(llm):
    output, spelled = chat(llm, "<think>\nDone", {"opens": True}, structured_outputs=JSON)
    assert (output.text, spelled.replace("\n", "")) == (ANSWER, f"Done</think>{ANSWER}</s>")
    optional = StructuredOutputsParams(grammar='start: "yes"?')
    output, spelled = chat(llm, "<think>\nDone", {"opens": True}, structured_outputs=optional)
    assert (output.text, output.finish_reason, spelled) == ("", "stop", "Done</s>")


@pytest.mark.parametrize(
    ("text", "variables", "followed"),
    [("<think>\nHm", {"opens": True}, [1]), ("<think>\n", {"opens": True}, [1]), ("<think>\nHm", {}, [])],
    ids=["begun", "its first token is refused", "may open"],
)
def test_a_launch_follows_the_first_token_unless_that_may_open_the_block(llm, text, variables, followed):
    llm._backend.followed.clear()
    assert chat(llm, text, variables, structured_outputs=JSON)[0].text == ANSWER
    assert llm._backend.followed[:1] == followed


def test_the_first_tokens_choose_between_the_block_and_an_answer_that_begins_alike(llm):
    form = StructuredOutputsParams(grammar='start: "<tool>"')
    for text in ("<tool>", "<think>\nHm</think><tool>"):
        output, spelled = chat(llm, text, {"enable_thinking": True}, structured_outputs=form)
        assert (output.text, spelled) == ("<tool>", text + "</s>")


def test_a_schema_is_answered_at_once_if_the_prompt_has_closed_the_block(llm):
    output, spelled = chat(llm, "<think>\nHm", {"enable_thinking": False}, structured_outputs=JSON)
    assert (json.loads(output.text), spelled) == ({"a": True}, output.text + "</s>")


def test_a_stop_of_the_callers_own_that_cuts_the_answer_short_is_a_miss(llm):
    text = f"<think>\nHm</think>{ANSWER}"
    whole, _ = chat(llm, text, structured_outputs=JSON)
    for stop in ({"stop": "true"}, {"stop": "</think>"}, {"stop_token_ids": whole.token_ids[-2:-1]}):
        with pytest.raises(SchemaMissError):
            chat(llm, text, structured_outputs=JSON, **stop)
    output, _ = chat(llm, text, structured_outputs=JSON, max_tokens=len(whole.token_ids) - 2)
    assert output.finish_reason == "length"


def test_thinking_needs_no_mask_and_so_runs_in_one_launch(llm):
    llm._backend.launches.clear()
    chat(llm, f"<think>\n{'x' * 100}</think>{ANSWER}", {"opens": True}, structured_outputs=JSON)
    assert len(llm._backend.launches) <= len(ANSWER) + 3
    llm._backend.launches.clear()
    chat(llm, "<think>\nHm</think>Yes", stop="Task:")
    assert [seq.mask for seqs, *_ in llm._backend.launches for seq in seqs] == [None]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("<think>\nTask: add</think>\n\nFour. Task: more", "Task:", "<think>\nTask: add</think>\n\nFour. "),
        ("\n<think>\nHm</think>\n\nFour\nFive", "\n", "\n<think>\nHm</think>\n\nFour"),
        ("<think>\nHm</think>Sure thing", ["re t", ">S"], "<think>\nHm</think>Su"),
        ("<this is no block", "<th", ""),
        ("<thi", "hi", "<t"),
        ("Four <think> Task: more", "Task:", "Four <think> "),
        ("<think>\nHm</think>Four", "</think>", "<think>\nHm"),
    ],
)
def test_stop_strings_apply_to_the_answer(llm, text, stop, expected):
    output, _ = chat(llm, text, stop=stop)
    assert (output.text, output.finish_reason) == (expected, "stop")
    assert output.stop_reason in stop


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("form", [None, JSON], ids=["free", "schema"])
def test_a_budget_forces_the_closer(llm, budget, form):
    text = f"<think>\n{'x' * 50}</think>\n\n{ANSWER}"
    _, spelled = chat(llm, text, {"opens": True}, thinking_token_budget=budget, structured_outputs=form)
    assert spelled.replace("\n", "") == f"{'x' * budget}</think>{ANSWER}</s>"
    _, spelled = chat(llm, text.replace("\n", ""), thinking_token_budget=budget, structured_outputs=form)
    assert spelled == f"<think>{'x' * budget}</think>{ANSWER}</s>"


def test_a_budget_leaves_short_thinking_alone_and_a_cut_character_out_of_the_answer(llm):
    text = "<think>\nHm</think>" + "x" * 40
    assert chat(llm, text, thinking_token_budget=20)[0].text == text
    params = {"thinking_token_budget": 1, "structured_outputs": JSON, "skip_special_tokens": True}
    assert chat(llm, "<think>\n語", {"opens": True}, **params)[0].text == ANSWER


def test_a_budget_holds_in_a_plain_prompt(llm):
    llm._backend.text = "<think>So xxxxxx</think>Yes"
    params = SamplingParams(thinking_token_budget=2, max_tokens=30)
    ids = llm.get_tokenizer().encode(text := "assistant:<think>So ")
    for prompt in (text, {"prompt_token_ids": ids}):
        assert spell(llm, llm.generate(prompt, params)[0].outputs[0].token_ids) == "xx</think>Yes</s>"


def test_a_continued_message_may_have_begun_the_block(llm):
    llm.get_tokenizer().chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    variables = {"continue_final_message": True, "add_generation_prompt": False}
    try:
        for content, begun in [
            ("<think>\nSo far", True),
            ("<think>a</think>So far", False),
            ("So far", False),
        ]:
            messages = [*ASK, {"role": "assistant", "content": content}]
            thinking = llm._requests.from_chat(messages, None, None, variables).thinking
            assert bool(thinking and thinking.begun) == begun
    finally:
        llm.get_tokenizer().chat_template = THINKER


def test_events_say_what_is_thinking_and_markers_stay_in_the_text(tmp_path):
    llm = load(tmp_path, **VOCABULARIES["special"])
    request = llm._requests.from_chat(ASK, SamplingParams(max_tokens=20), None, None)
    llm._backend.text = "<think>x</think>\ny<end>"
    for markers, text in [((), "x\ny"), (("<think>", "</think>"), "<think>x</think>\ny")]:
        marked = dataclasses.replace(request, thinking=Thinking(), markers=frozenset(markers))
        events = [event for _, event in llm._events([marked]) if isinstance(event, TokenEvent)]
        assert "".join(event.text for event in events) == text
        assert [event.thinking for event in events] == [True] * 4 + [False] * 3


@pytest.mark.parametrize("speculation", [None, "ngram", "draft"])
def test_choices_think_alike_through_preemption_and_speculation(tmp_path, speculation):
    llm = load(tmp_path, **VOCABULARIES["running past"])
    target, draft = Writer(llm._backend._spelling), Writer(llm._backend._spelling)

    def decoder(_, cache):
        if speculation == "draft":
            policy = DraftLengthPolicy(costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B"))
            return DraftModelDecoder(target, Drafter(draft, cache, 1003, 512), 7, policy, BUDGET)
        return NgramDecoder(target, Lookup(7 if speculation else 0, 1, 16), costs_of("Qwen3-8B"))

    for ending, budget in [(f"</think>{ANSWER}", None), ("</think>Sure", None), ("", None), ("xyz" * 9, 90)]:
        target.text = draft.text = f"<think>\n{'xyz' * 30}{ending}"
        run = Rig(llm._requests, pages=5, decoder=decoder)
        params = SamplingParams(n=3, max_tokens=150, structured_outputs=JSON, thinking_token_budget=budget)
        group = run.submit(llm._requests.from_chat(ASK, params, None, {"opens": True}))
        run.finish()
        expected = f"{'xyz' * 30}</think>{ANSWER}</s>"
        assert [spell(llm, run.tokens(group, choice)) for choice in range(3)] == [expected] * 3
        totals = run.scheduler.totals
        assert run.of(group, FinishEvent)[-1].usage.completion_tokens == totals.generated_tokens
        assert totals.preemptions
        assert bool(totals.accepted_tokens) == bool(speculation)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_of_random_weights_thinks_within_its_budget_and_then_fits_its_schema(tmp_path, device):
    folder = write_model(tmp_path, template=THINKER, generation={"begin_suppress_tokens": [EOS]})
    llm = LLM(folder, device=device, load_format="dummy", max_model_len=128)
    params = SamplingParams(
        n=4, seed=0, max_tokens=40, logit_bias={EOS: 4}, thinking_token_budget=6, structured_outputs=JSON
    )
    lengths = []
    for output in llm.chat(ASK, params, chat_template_kwargs={"opens": True})[0].outputs:
        assert (json.loads(output.text), output.finish_reason) == ({"a": True}, "stop")
        ends = range(len(output.token_ids))
        lengths.append(next(at for at in ends if spell(llm, output.token_ids[at:]).startswith("</think>")))
    assert 0 < min(lengths) < max(lengths) == 6  # some tried to end first


def test_a_finished_request_keeps_no_thread(tmp_path):
    llm = load(tmp_path)
    before = set(threading.enumerate())
    run = Rig(llm._requests, decoder=lambda *_: Decoder(Writer(llm._backend._spelling)))
    request = llm._requests.from_chat(ASK, SamplingParams(structured_outputs=JSON), None, None)
    groups = [run.submit(request) for _ in range(3)]
    run.finish()
    assert all(run.of(group, FinishEvent) for group in groups)
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("legato-check"):
            thread.join(30)
            assert not thread.is_alive()


def test_a_missed_schema_fails_its_own_request_and_a_slow_check_holds_up_no_other(tmp_path):
    llm = load(tmp_path, front=AsyncLLM)
    llm._backend.text = "[1,1]"
    check, checking, proceed = Grammar.check, threading.Event(), threading.Event()

    def slow_once(grammar, text):
        if not checking.is_set():
            checking.set()
            assert proceed.wait(30)
            raise SchemaMissError(f"uniqueItems: {text}")
        check(grammar, text)

    def submit(**schema):
        form = StructuredOutputsParams(json={"type": "array", **schema})
        return llm.submit(llm.chat_request(ASK, SamplingParams(n=2, structured_outputs=form)))

    async def main():
        missed = submit()
        assert await asyncio.to_thread(checking.wait, 30)
        other = [event async for event in submit()]
        assert [event.finish_reason for event in other if isinstance(event, FinishEvent)] == ["stop"] * 2
        draining = asyncio.create_task(llm.drain())
        await asyncio.wrap_future(llm._engine.drain())
        assert not (await asyncio.wait([draining], timeout=0.01))[0]
        proceed.set()
        await draining
        return missed.take()

    with patch.object(Grammar, "check", slow_once):
        *tokens, last = asyncio.run(main())
    assert all(isinstance(event, TokenEvent) and event.token_id != EOS for event in tokens)
    assert isinstance(last, ErrorEvent)
    assert "uniqueItems" in str(last.error)
