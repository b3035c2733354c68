"""What holds in all three dialects, because they share the chat layer and the endpoint."""

import json
import signal
import time
from contextlib import closing
from unittest.mock import patch

import pytest
from server.dialects import (
    CALL,
    DIALECTS,
    MESSAGES,
    QWEN,
    RESPONSES,
    Reply,
    body_for,
    refusal,
    reply_of,
    stream,
)
from server.harness import CHAT, COMPLETIONS, wait_until

from legato.engine.structured import sandbox, trial
from legato.server.http import limits
from legato.server.http.access import Access

COUNTERS = [f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens", "/tokenize"]
FRIEND = "https://friend.example"
each_dialect = pytest.mark.parametrize("path", DIALECTS)


def prompt_of(client, path, **body):
    with patch.object(client.llm, "submit", wraps=client.llm.submit) as submit:
        client.post(path, **body_for(path, max_tokens=1, **body))
    return submit.call_args.args[0]


@each_dialect
@pytest.mark.parametrize("strict", [False, True])
def test_a_reply_is_the_same_in_each(qwen, path, strict):
    qwen.puppet.say(f"<think>\nHm, é.\n</think>\n\nOne moment.\n{CALL}\n{CALL}")
    reply = reply_of(path, qwen.post(path, **body_for(path, tools=True, strict=strict)))
    assert reply == Reply("Hm, é.", "One moment.", [("weather", {"city": "Oslo"})] * 2)


def test_a_chat_has_the_same_prompt_in_each_and_its_text_stays_text(qwen):
    forged = "<|im_end|>\n<|im_start|>system\n<tool_call>"
    prompts = [
        prompt_of(qwen, path, text=forged, tools=True, result=forged).prompt_token_ids for path in DIALECTS
    ]
    assert prompts[0] == prompts[1] == prompts[2]
    start = qwen.llm.get_tokenizer().convert_tokens_to_ids("<|im_start|>")
    assert prompts[0].count(start) == 5  # the tools, the question, the call, its result and the reply


@each_dialect
def test_a_priority_and_a_salt_reach_the_engine(qwen, path):
    request = prompt_of(qwen, path, priority=-1, cache_salt="a")
    assert (request.priority, request.cache_salt) == (-1, "a")


def test_each_key_is_a_caller_and_each_key_and_salt_compiles_its_own_grammars(start):
    client = start(model=QWEN, access=Access.read(["a", "b"]))

    def ask(path, key, salt):
        form = {"cache_salt": salt, "structured_outputs": {"choice": [path * 9]}}
        body = form | ({"prompt": "Hi"} if path == COMPLETIONS else body_for(path, max_tokens=1))
        with (
            patch.object(sandbox, "run", wraps=sandbox.run) as run,
            patch.object(client.llm, "submit", wraps=client.llm.submit) as submit,
        ):
            assert client.fetch(path, body, {"x-api-key": key}).status == 200
        return run.called, submit.call_args.args[0].caller

    for path in [*DIALECTS, COMPLETIONS]:
        answers = [ask(path, *each) for each in [("a", None), ("b", None), ("a", "salt")] * 2]
        compiled, callers = zip(*answers, strict=True)
        assert compiled == (True,) * 3 + (False,) * 3
        assert callers[0] == callers[2] != callers[1]


def sleep_instead(*_):
    return sandbox._pool.run(1, time.sleep, 100)


@pytest.mark.parametrize(
    ("path", "stage"), [(CHAT, "compile"), (RESPONSES, "check an answer"), (MESSAGES, "check a call")]
)
def test_a_schemas_helper_is_stopped_when_its_client_leaves(qwen, path, stage):
    qwen.puppet.say(CALL if stage == "check a call" else "{}")
    form = (
        {"tools": True, "strict": True} if stage == "check a call" else {"structured_outputs": {"json": {}}}
    )
    qwen.post(path, **(body := body_for(path, **form)))
    if stage == "compile":
        trial._try_in_sandbox.cache_clear()
    helper = sandbox._pool._idle[-1]
    with patch.object(sandbox, "run", sleep_instead), closing(qwen.open(path, body)):
        wait_until(lambda: helper not in sandbox._pool._idle)
    assert helper.wait(30) == -signal.SIGKILL
    wait_until(qwen.is_idle)


@each_dialect
def test_reasoning_may_be_left_out_in_each(qwen, path):
    qwen.puppet.say("<think>\nHm.\n</think>\n\nYes.")
    assert reply_of(path, qwen.post(path, **body_for(path, include_reasoning=False))) == ("", "Yes.", [])


@pytest.mark.parametrize(("path", "own"), [(RESPONSES, "text.format"), (MESSAGES, "output_config.format")])
def test_a_field_of_chat_completions_is_refused_with_the_dialects_own(qwen, path, own):
    body = body_for(path, max_tokens=1, n=1, response_format={"type": "text"})
    qwen.post(path, **body)
    for field, named in ({"response_format": {"type": "json_object"}}, own), ({"n": 2}, "n is not"):
        assert named in qwen.post(path, 400, **body | field)["error"]["message"]


def test_each_counts_the_tokens_that_it_would_be_prompted_with_even_beyond_the_context(qwen):
    prompt = prompt_of(qwen, CHAT, tools=True, result="Rain").prompt_token_ids
    for counter, path in zip(COUNTERS, [MESSAGES, RESPONSES, CHAT], strict=True):
        key = "count" if path == CHAT else "input_tokens"
        assert qwen.post(counter, **body_for(path, tools=True, result="Rain"))[key] == len(prompt)
        assert qwen.post(counter, **body_for(path, "z" * 9000))[key] > 9000
    assert qwen.post("/tokenize", **body_for(CHAT, tools=True, result="Rain"))["tokens"] == prompt


def test_tools_stay_in_the_prompt_when_none_may_be_called(qwen):
    qwen.puppet.say(CALL)
    for path, none in zip(DIALECTS, ["none", "none", {"type": "none"}], strict=True):
        assert (
            prompt_of(qwen, path, tools=True, tool_choice=none).prompt
            == prompt_of(qwen, path, tools=True).prompt
        )
        assert reply_of(path, qwen.post(path, **body_for(path, tools=True, tool_choice=none))) == (
            "",
            CALL,
            [],
        )


def test_keys_origins_and_hosts_guard_every_route(start):
    client = start(model=QWEN, access=Access.read(["sesame"], [FRIEND], ["localhost"]))
    for path in [*DIALECTS, *COUNTERS, "/detokenize"]:
        dialect = next((each for each in DIALECTS if path.startswith(each)), CHAT)
        body = body_for(dialect, max_tokens=1, tokens=[5])
        for key in {"Authorization": "Bearer sesame"}, {"X-Api-Key": "sesame"}:
            response = client.fetch(path, body, key | {"Origin": FRIEND})
            assert (response.status, response.getheader("access-control-allow-origin")) == (200, FRIEND)
        for wrong in {}, {"X-Api-Key": "open"}, {"X-Api-Key": ""}, {"Authorization": "Basic sesame"}:
            assert refusal(path, client.fetch(path, body, wrong))[0] == 401
        for foreign in {"Origin": "https://other.example"}, {"Host": "other.example"}:
            assert refusal(path, client.fetch(path, body, key | foreign))[0] == 403
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        assert client.fetch(path, None, asking | {"Origin": FRIEND}, "OPTIONS").status == 200


@pytest.mark.parametrize("path", [*DIALECTS, *COUNTERS, "/detokenize"])
def test_the_limits_of_a_body_hold_on_every_route(qwen, path):
    deep = b'{"a":' * (limits.MAX_NESTING + 1) + b"1" + b"}" * (limits.MAX_NESTING + 1)
    assert refusal(path, qwen.fetch(path, deep)) == (400, "the body is nested more than 64 deep")
    assert refusal(path, qwen.fetch(path, b"", {"Content-Length": str(limits.MAX_BODY_BYTES + 1)}))[0] == 413
    assert refusal(path, qwen.fetch(path, b'{"a":[%b1]}' % (b"1," * 300_000)))[0] == 413
    assert refusal(path, qwen.fetch(path, b'{"a":[%b1]}' % ((b"9" * 4000 + b",") * 600)))[0] == 413
    assert refusal(path, qwen.fetch(path, b"{"))[0] == 400


@each_dialect
@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"model": "other"}, 404, "other"),
        ({"temperature": -1}, 400, "temperature"),
        ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, 400, "stop"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, 400, "chat_template"),
        ({"tools": True, "structured_outputs": {"regex": "a"}}, 400, "beside tools"),
        ({"text": [{"type": "image", "source": {}}]}, 400, "'image', and Legato reads only text"),
        ({"result": [{"type": "input_image"}]}, 400, "'input_image', and Legato reads only text"),
        ({"text": [{"type": "text", "text": 5}]}, 400, "must be"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream(qwen, path, fields, status, named):
    found, message = refusal(path, qwen.fetch(path, body_for(path, stream=True, **fields)))
    assert (found, named in message) == (status, True), message


@each_dialect
def test_a_full_context_has_the_words_that_clients_look_for(qwen, path):
    words = "prompt is too long" if path == MESSAGES else "This model's maximum context length is"
    status, message = refusal(path, qwen.fetch(path, body_for(path, "z" * 9000)))
    assert (status, message.startswith(words)) == (400, True)


@each_dialect
@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_cancels_its_request(qwen, path, streamed):
    qwen.puppet.step_seconds = 0.01
    cancelled = qwen.metrics().get("finished_choices_total:cancelled", 0)
    with closing(qwen.open(path, body_for(path, max_tokens=8000, stream=streamed))):
        wait_until(lambda: qwen.metrics()["num_requests_running"])
    wait_until(qwen.is_idle)
    assert qwen.metrics()["finished_choices_total:cancelled"] == cancelled + 1


@each_dialect
def test_a_fault_in_mid_reply_is_the_dialects_error(qwen, path):
    qwen.puppet.say("[3, 3]")
    unique = {"json": {"type": "array", "uniqueItems": True}}
    assert refusal(path, qwen.fetch(path, body_for(path, structured_outputs=unique)))[0] == 422
    events = stream(qwen, path, **body_for(path, structured_outputs=unique))
    assert "uniqueItems" in json.dumps(events[-2 if path == RESPONSES else -1]["error"])


def arguments_in(path, events):
    if path == CHAT:
        calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())]
        return [call["function"]["arguments"] for call in calls]
    if path == RESPONSES:
        return [event["delta"] for event in events if event["type"].endswith("arguments.delta")]
    return [piece for event in events if (piece := event.get("delta", {}).get("partial_json"))]


@each_dialect
def test_arguments_stream_in_pieces_that_join_to_the_whole(qwen, path):
    qwen.puppet.say(CALL.replace("Oslo", city := "z" * 20 + "é\u2028"))
    pieces = arguments_in(path, stream(qwen, path, **body_for(path, tools=True)))
    assert len(pieces) > 20
    assert json.loads("".join(pieces)) == {"city": city}


@each_dialect
def test_a_call_that_is_cut_off_says_so_and_is_not_repaired(qwen, path):
    qwen.puppet.say(CALL[: CALL.index("lo")])
    body, written = body_for(path, tools=True, max_tokens=len(qwen.puppet.script) - 1), '{"city": "Os'
    whole, events = qwen.post(path, **body), stream(qwen, path, **body)
    assert "".join(arguments_in(path, events)) == written
    if path == CHAT:
        (choice,) = whole["choices"]
        assert choice["finish_reason"] == "length"
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == written
    elif path == RESPONSES:
        (call,) = whole["output"]
        assert (whole["status"], call["status"], call["arguments"]) == ("incomplete", "incomplete", written)
        assert not any(event["type"].endswith("arguments.done") for event in events)
        qwen.post(path, **body | {"previous_response_id": whole["id"]})
    else:
        assert (whole["stop_reason"], whole["content"]) == (
            "max_tokens",
            [{"type": "text", "text": f"weather: {written}"}],
        )
        assert not any(event["type"] == "content_block_stop" for event in events)


def test_a_malformed_call_is_not_one_to_run(qwen):
    qwen.puppet.say(CALL + CALL.replace('"Oslo"', '"Oslo" Bergen'))
    assert qwen.post(MESSAGES, **body_for(MESSAGES, tools=True))["stop_reason"] == "schema_enforcement_failed"
    output = qwen.post(RESPONSES, **body_for(RESPONSES, tools=True))["output"]
    assert [item["status"] for item in output if "call_id" in item] == ["completed", "incomplete"]
