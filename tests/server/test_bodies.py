"""Whatever a body holds, the answer is a reply or a refusal. FUZZ_EXAMPLES makes it a longer search."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from server.harness import CHAT, COMPLETIONS, HELLO

from legato.server.dialects.openai.chat_body import ChatBody
from legato.server.dialects.openai.fields import CompletionBody

SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"type": "array", "items": {"enum": [1, "x"]}}},
    "required": ["a"],
    "$defs": {"b": {"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": "^a"}]}},
}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "reasoning": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
]
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
SAMPLING = {
    "n": 2,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "stream": True,
    "stream_options": {"include_usage": True},
}
SEEDS = [
    (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 1} | SAMPLING),
    (COMPLETIONS, {"prompt": [[5, 6]], "prompt_logprobs": 1, "echo": True, "logprobs": 0, "max_tokens": 0}),
    (COMPLETIONS, {"prompt": ["a", "b"], "logprobs": 1, "logprob_token_ids": [5]} | FORMAT),
    (CHAT, {"messages": HELLO, "logprobs": True, "chat_template_kwargs": {"speaker": "a"}} | SAMPLING),
    (CHAT, {"messages": HISTORY, "tools": [FUNCTION], "tool_choice": "required"}),
    (CHAT, {"messages": HISTORY, "tools": [FUNCTION], "tool_choice": FUNCTION, "stream": True}),
    (CHAT, {"messages": HISTORY, "tools": [FUNCTION], "thinking_token_budget": 1} | FORMAT),
]
FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields})
KEYWORDS = """type const enum $ref $id allOf oneOf not items format pattern multipleOf maximum maxLength
minItems properties required additionalProperties role content name function arguments tool_calls
function_call"""
WORDS = [
    "",
    "#",
    "auto",
    "none",
    "object",
    "integer",
    "system",
    "assistant",
    "function",
    "<s>",
    "<think>",
    "(",
    "語",
]

leaves = (
    st.sampled_from([None, True, False, -1, 0, 1, 2, 5.0, 0.5, 2**31, 2**64, 10**400, 1e308, 1e-320, "1e999"])
    | st.sampled_from(WORDS)
    | st.text(max_size=4)
)
keys = st.sampled_from(KEYWORDS.split())
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2), max_leaves=4
)


def places(value):
    """Each container in `value`."""
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from places(inner)


@st.composite
def requests(draw):
    path, seed = draw(st.sampled_from(SEEDS))
    body = json.loads(json.dumps({"max_tokens": 3} | seed))
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.just(body) | st.sampled_from([*places(body)]))
        if isinstance(place, list):
            at = draw(st.integers(0, len(place)))
            place[at : at + 1] = draw(st.lists(values, max_size=1))
        else:
            new = st.sampled_from(FIELDS) if place is body else keys
            place[draw(st.sampled_from([*place, "a"]) | new)] = json.loads(json.dumps(draw(values)))
    return path, json.dumps(body).replace('"1e999"', "1e999")


@pytest.fixture
def thinker(start):
    client = start(engine={"max_model_len": 400}, tool_call_parser="hermes", reasoning_parser="qwen3")
    client.puppet.say('{"a":1}')
    return client


def check(client, path, body):
    response = client.fetch(path, body)
    assert response.status < 500, response.body
    assert b'"server_error"' not in response.body


def test_no_body_fails_the_server(thinker):
    examples = os.environ.get("FUZZ_EXAMPLES")

    @settings(
        max_examples=int(examples or 100),
        derandomize=not examples,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(requests())
    def search(request):
        check(thinker, *request)

    search()
