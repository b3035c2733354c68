"""The chat layer by itself, with no HTTP and no dialect."""

import asyncio
import os
import subprocess
import sys
from itertools import groupby

import pytest
from server.chats import MARKERS, THINK, real_model, taking, written
from server.puppet import puppet_llm, write_toy

from legato import SamplingParams, StructuredOutputsParams, TokenEvent
from legato.errors import SchemaMissError
from legato.server.chat.events import (
    ArgumentsEvent,
    CallEndEvent,
    CallEvent,
    CallStartEvent,
    EndEvent,
    ReasoningEvent,
    TextEvent,
)
from legato.server.chat.markup import Markup
from legato.server.chat.prepared import PreparedChat
from legato.server.chat.request import ChatRequest, Tool, ToolChoice
from legato.server.errors import FieldError

ASK = [{"role": "user", "content": "It is hot."}]
FAN = Tool("set_fan", taking(level={"enum": [1, 2, 3]}), description="Cools the room")


def call(level):
    return written("hermes", ("set_fan", {"level": level}))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """`chat(script, **fields)` gives the prompt and the events of a model that would write `script`."""
    model = real_model("qwen3", added=THINK + MARKERS["hermes"])
    llm, puppet = puppet_llm(write_toy(tmp_path_factory.mktemp("toy"), **model))
    markup = Markup(llm.get_tokenizer(), "auto", "auto")

    async def run(script, n=1, max_tokens=300, form=None, **fields):
        puppet.say(script)
        sampling = SamplingParams(n=n, max_tokens=max_tokens, structured_outputs=form)
        request = ChatRequest(messages=ASK, sampling=sampling, **fields)
        prepared = PreparedChat(request, llm, markup)
        with llm.submit(prepared.request) as stream:
            return prepared.request.prompt, [each async for event in stream for each in prepared.read(event)]

    yield lambda script, **fields: asyncio.run(run(script, **fields))
    llm.close()


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


def text_of(events, kind=TextEvent):
    return "".join(event.text for event in of(events, kind))


def test_each_choice_has_reasoning_then_text_then_calls_and_an_end(chat):
    prompt, events = chat(f"<think>\nHm.\n</think>\n\nSure.\n{call(3)}\n{call(1)}", tools=[FAN], n=2)
    assert "Cools the room" in prompt
    for choice in range(2):
        own = [event for event in events if event.choice == choice and not isinstance(event, TokenEvent)]
        kinds = [ReasoningEvent, TextEvent, *[CallStartEvent, ArgumentsEvent, CallEndEvent] * 2, EndEvent]
        assert [kind for kind, _ in groupby(own, type)] == kinds
        assert (text_of(own, ReasoningEvent), text_of(own), own[-1].reason) == ("Hm.", "Sure.", "calls")
        assert [(each.number, each.name) for each in of(own, CallStartEvent)] == [
            (0, "set_fan"),
            (1, "set_fan"),
        ]
        assert text_of(own, ArgumentsEvent) == '{"level": 3}{"level": 1}'
    assert len({each.id for each in of(events, CallStartEvent)}) == 4
    assert events[-1].usage.completion_tokens == len(of(events, TokenEvent))


def test_a_required_call_and_an_answer_keep_their_schemas(chat):
    _, events = chat(call(752), tools=[FAN], tool_choice=ToolChoice(required=True))
    assert text_of(events, ArgumentsEvent) == '{"level": 2}'
    _, events = chat('{"level": 752}', form=StructuredOutputsParams(json=FAN.parameters))
    assert (text_of(events), events[-1].reason) == ('{"level": 2}', "stop")
    with pytest.raises(SchemaMissError, match="set_fan"):
        chat(f"<think>{call(752)}", tools=[FAN._replace(strict=True)])


def test_a_tool_that_is_not_chosen_is_shown_but_not_called(chat):
    prompt, events = chat(call(3), tools=[FAN], tool_choice=ToolChoice(names=()))
    assert ("set_fan" in prompt, text_of(events), of(events, CallEvent)) == (True, call(3), [])


def test_thinking_can_be_turned_off_or_left_out(chat):
    assert chat("Yes.", thinking=False)[0].endswith("</think>\n\n")
    _, events = chat("<think>Hm.</think>Yes.", include_reasoning=False)
    assert (of(events, ReasoningEvent), text_of(events), text_of(events, TokenEvent)) == ([], "Yes.", "Yes.")


def test_a_call_in_thinking_that_max_tokens_cuts_off_is_not_made(chat):
    script = f"<think>Should I run\n{call(3)}"
    _, ended = chat(script, tools=[FAN])
    _, cut = chat(script, tools=[FAN], max_tokens=ended[-1].usage.completion_tokens - 1)
    assert (ended[-1].reason, cut[-1].reason, of(cut, CallEvent)) == ("calls", "length", [])
    assert text_of(cut, ReasoningEvent) == script.removeprefix("<think>")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [FAN, FAN]}, "tools"),
        ({"tool_choice": ToolChoice(required=True)}, "tool_choice"),
        ({"tools": [FAN], "tool_choice": ToolChoice(names=["other"])}, "tool_choice"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
    ],
)
def test_a_refusal_names_its_field(chat, fields, named):
    with pytest.raises(FieldError) as refusal:
        chat("Yes.", **fields)
    assert refusal.value.field == named


def test_it_imports_no_dialect_and_no_http():
    program = """
import importlib, pkgutil, sys, legato.server.chat as chat
for module in pkgutil.walk_packages(chat.__path__, "legato.server.chat."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()
    parts = {name.split(".")[2] for name in modules if name.startswith("legato.server.")}
    assert parts == {"chat", "parsing", "errors"}
    assert not {"fastapi", "starlette", "uvicorn", "openai"}.intersection(modules)
