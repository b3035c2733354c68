"""What the server refuses, and how it says so."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from server.harness import CHAT, COMPLETIONS, HELLO, wait_until
from typer.testing import CliRunner

from legato.cli.main import app
from legato.server import limits
from legato.server.body import parse_object
from legato.server.errors import ApiError

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
HUGE_SCHEMA = {"schema": {"const": "a" * limits.MAX_SCHEMA_CHARACTERS}}
BOTTOMLESS_CALL = [{"role": "assistant", "tool_calls": [{"function": {"arguments": "[" * 100_000}}]}]


def refusal(response):
    error = json.loads(response.body)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, {"messages": [{"role": "narrator", "content": "a"}]}, "no narrators"),
        (CHAT, {"messages": BOTTOMLESS_CALL}, "arguments"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"stop_token_ids": [5] * (limits.MAX_LISTED_TOKENS + 1)}, "stop_token_ids"),
        (CHAT, {"logit_bias": dict.fromkeys(range(limits.MAX_LISTED_TOKENS + 1), 1)}, "at most 1024"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": limits.MAX_CHOICES + 1}, "n:"),
        (CHAT, {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        (CHAT, {"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "stop"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"5": 10**400}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "compile",
        ),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": HUGE_SCHEMA}}, "262,144"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [5, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [5, 99999]}, "99999"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": limits.MAX_CHOICES}, "choices"),
        (COMPLETIONS, {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}, "5,376,000"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(toy, path, fields, named):
    status, message = refusal(toy.fetch(path, {"messages": HELLO, "prompt": "a", "stream": True} | fields))
    assert status == 400
    assert named in message


def test_unknown_null_and_neutral_fields_are_tolerated(toy):
    fields = {
        "flavour": [1],
        "user": "a",
        "n": None,
        "stop": None,
        "tools": None,
        "store": False,
        "best_of": 1,
    }
    assert toy.post(CHAT, messages=HELLO, max_tokens=1, temperature=1, **fields)["model"] == "toy"


def test_the_habits_of_editors_and_shells_are_tolerated(toy):
    body = json.dumps({"messages": HELLO, "max_tokens": 2.0, "top_k": 40.0, "stop": ""}).encode("utf-8-sig")
    response = toy.fetch(CHAT, body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert json.loads(response.body)["usage"]["completion_tokens"] == 2
    with closing(HTTPConnection("127.0.0.1", toy.port)) as probe:
        probe.request("HEAD", "/health")
        assert probe.getresponse().status == 200


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"\xff", rb'{"prompt": "\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=["cut", "list", "not UTF-8", "surrogate", "NaN", "bottomless"],
)
def test_a_body_must_be_a_json_object(toy, body):
    status, message = refusal(toy.fetch(COMPLETIONS, body))
    assert (status, "JSON" in message) == (400, True)


def test_a_body_of_many_values_is_read_alike_without_holding_the_gil(monkeypatch):
    good = json.dumps({"a": [1, -2.5e3, None, True, {"\N{GRINNING FACE}": "é\n\N{GRINNING FACE}"}]}).encode()
    expected = parse_object(good)
    monkeypatch.setattr("legato.server.body.VALUES_AT_ONCE", -1)
    monkeypatch.delattr("legato.server.body.from_json")
    assert parse_object(good) == expected
    for bad in (b"{", b"\xff", rb'{"a": "\ud800"}', rb'{"\ud800": 1}', b'{"a": NaN}', b"[" * 100_000):
        with pytest.raises(ApiError, match="not valid JSON"):
            parse_object(bad)


def test_nesting_is_limited(toy):
    def status(depth):
        return toy.fetch(
            COMPLETIONS, f'{{"prompt": "a", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'
        ).status

    assert [status(limits.MAX_NESTING), status(limits.MAX_NESTING + 1)] == [200, 400]


def test_a_large_body_is_refused_whether_declared_or_chunked(toy):
    declared_but_unsent = {"Content-Length": str(limits.MAX_BODY_BYTES + 1)}
    assert refusal(toy.fetch(COMPLETIONS, b"", declared_but_unsent))[0] == 413
    assert refusal(toy.fetch(COMPLETIONS, iter([b" " * limits.MAX_BODY_BYTES, b"{}"])))[0] == 413
    assert toy.fetch(COMPLETIONS, iter([b'{"prompt"', b': "a"}'])).status == 200


def test_a_small_body_of_very_many_values_is_refused(toy):
    structures, commas = limits.MAX_MARKS.values()
    for many in ([[]] * structures, dict.fromkeys(range(structures), 0), [0] * (commas + 1)):
        status, message = refusal(toy.fetch(COMPLETIONS, {"prompt": "a", "x": many}))
        assert (status, "characters" in message) == (413, True)


def test_the_context_is_counted_exactly(start):
    client = start(engine={"max_model_len": 100})
    error = client.post(COMPLETIONS, 400, prompt=[5] * 90, max_tokens=11, stream=True)["error"]
    assert all(number in error["message"] for number in ("90", "100", "11"))
    assert error["code"] == "context_length_exceeded"
    assert client.post(COMPLETIONS, prompt=[5] * 99, max_tokens=1)["usage"]["total_tokens"] == 100
    assert client.post(CHAT, messages=HELLO)["usage"]["total_tokens"] == 100


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_is_served(start):
    client = start(engine={"kv_cache_memory_bytes": 2**18})
    assert client.llm.max_model_len < 2000
    client.post(COMPLETIONS, 400, prompt=[5] * 2000)
    assert client.post(COMPLETIONS, prompt=[5])["usage"]["completion_tokens"] == 16


def test_a_full_queue_answers_429_and_keeps_no_part_of_the_request(start):
    client = start(engine={"max_num_seqs": 1, "max_waiting_seqs": 1})
    client.puppet.step_seconds = 0.01
    with closing(client.open(CHAT, {"messages": HELLO})):
        wait_until(lambda: client.llm.stats().running)
        response = client.fetch(COMPLETIONS, {"prompt": ["a", "b"], "stream": True})
        assert (refusal(response)[0], response.getheader("retry-after")) == (429, "1")
        wait_until(lambda: not client.llm.stats().waiting)


def test_unknown_models_paths_and_methods(toy):
    assert toy.post(CHAT, 404, messages=HELLO, model="other")["error"]["code"] == "model_not_found"
    assert [refusal(toy.fetch(path))[0] for path in ("/v1/models/other", "/v1/none", CHAT)] == [404, 404, 405]
    assert json.loads(toy.fetch("/v1/models/org/alias").body)["id"] == "org/alias"


def test_the_key_guards_all_but_health_and_metrics(start):
    client = start(api_key="sesame")
    for path, body in [("/v1/models", None), (COMPLETIONS, {"prompt": "a"})]:
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            assert refusal(client.fetch(path, body, {"Authorization": wrong}))[0] == 401
        assert client.fetch(path, body, {"Authorization": "bearer sesame"}).status == 200
    assert [client.fetch(path).status for path in ("/health", "/metrics")] == [200, 200]


def test_the_command_refuses_a_taken_port_or_an_empty_key_before_it_loads(toy):
    for options, cause in [(["--port", str(toy.port)], "cannot listen"), (["--api-key", ""], "key is empty")]:
        result = CliRunner().invoke(app, ["serve", "no-such-model", *options])
        assert (result.exit_code, cause in result.output) == (1, True)
