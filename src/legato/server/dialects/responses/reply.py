"""/v1/responses."""

import time
import uuid
from collections.abc import Iterable

from legato.engine.events import TokenEvent
from legato.server.chat.events import CallStartEvent, EndEvent
from legato.server.dialects.conversation import pack_reasoning
from legato.server.dialects.encoding import Items, encode, one_line
from legato.server.dialects.items import ItemTranslation, Kind, event_start
from legato.server.dialects.openai.errors import error_body
from legato.server.dialects.openai.logprobs import TokenNames, chat_logprobs
from legato.server.dialects.responses.body import ResponsesBody
from legato.server.dialects.responses.custom import InputReader
from legato.server.dialects.responses.store import Store, Stored, item_id
from legato.server.dialects.responses.tools import Toolset
from legato.server.http.body import Json
from legato.server.http.errors import HttpError
from legato.server.service import Service

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "prompt_cache_key",
    "user",
)
# By the type of an item's one part: its field in the item, and the stems of its own events and of its text's.
_PARTS = {
    "output_text": ("content", "response.content_part", "response.output_text"),
    "reasoning_text": ("content", "response.content_part", "response.reasoning_text"),
    "summary_text": ("summary", "response.reasoning_summary_part", "response.reasoning_summary_text"),
}
# By the type of a call: the prefix of its id, the field of its text, and the stem of that text's events.
_CALLS = {
    "function_call": ("fc", "arguments", "response.function_call_arguments"),
    "custom_tool_call": ("ctc", "input", "response.custom_tool_call_input"),
}


class ResponsesTranslation(ItemTranslation):
    def __init__(self, service: Service, store: Store, data: Json, caller: str) -> None:
        self._body = body = ResponsesBody.parse(data)
        model, self._toolset = service.model_name(body.model), Toolset(body.tools)
        items, history = store.expand(caller, body.previous_response_id, body.input, service.lanes.parse)
        super().__init__(
            body, service.prepare_chat(body.chat_request(items, self._toolset), body.salt(caller))
        )
        self.ignored = body.ignored(self._toolset)
        self._store = store if body.store and store.capacity else None
        self._caller, self._history = caller, history if self._store else b""
        self._id = f"resp_{uuid.uuid4().hex}"
        self._fixed = self._fixed_fields(data, model)
        self.held = len(self._history) + len(self._fixed)
        self._output: list[Json] = []
        self._events = 0
        self._place: Json = {}  # what the events of the open item say of where they belong
        self._delta_start = b""
        self._custom_input: InputReader | None = None  # if the open item is a custom tool's call
        self._logprobs, self._unsent_logprobs = Items([]), list[bytes]()
        self._whole: list[bytes] = []
        if self.streamed:
            for name in ("response.created", "response.in_progress"):
                self._send_response(name, self._response("in_progress"))

    def whole(self) -> Iterable[bytes]:
        return self._whole

    def _fixed_fields(self, data: Json, model: str) -> bytes:
        """The start of the response's JSON. It can be long, and a stream has it three times."""
        body, params = self._body, self.requests[0].params
        fields = {name: data.get(name) for name in _ECHOED} | {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "background": False,
            "store": self._store is not None,
            "truncation": "disabled",
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": body.top_logprobs,
            "reasoning": body.reasoning.model_dump(),
            "text": {"format": {"type": "text"}} | (data.get("text") or {}),
            "tools": self._toolset.listed,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }
        return one_line(fields).removesuffix(b"}") + b","

    def _response(self, status: str, **fields: object) -> list[bytes]:
        unknown = dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"])
        first, *rest = encode({"status": status, "output": self._output, **unknown, **fields})
        return [self._fixed, first.removeprefix(b"{"), *rest]

    def _open(self, kind: Kind) -> None:
        prefix, item = self._empty_item(kind)
        name, index = item_id(prefix, self._id, len(self._output)), len(self._output)
        self._output.append(item := {"id": name, "status": "in_progress", **item})
        self._send("response.output_item.added", {"output_index": index, "item": item})
        self._place = {"item_id": name, "output_index": index}
        if isinstance(kind, CallStartEvent):
            _, _, stem = _CALLS[item["type"]]
            self._custom_input = InputReader() if item["type"] == "custom_tool_call" else None
            self._unsent_logprobs.clear()  # of the call's markup
        else:
            part = self._part(kind, "")
            field, part_stem, stem = _PARTS[part["type"]]
            self._place[f"{field}_index"] = 0
            self._send(f"{part_stem}.added", self._place | {"part": part})
        self._delta_start = event_start(f"{stem}.delta", self._place)

    def _delta(self, text: str) -> None:
        logprobs = b""
        if self._kind == "text":
            logprobs = b',"logprobs":[%b]' % b",".join(self._unsent_logprobs)
        event = self._delta_start, self._events, one_line(text), logprobs
        self._unsent.append(b'%b"sequence_number":%d,"delta":%b%b}\n\n' % event)
        self._events += 1

    def _add(self, kind: Kind | None, text: str) -> None:
        if self._custom_input and not (text := self._custom_input.read(text)):
            return
        super()._add(kind, text)
        if self._unsent_logprobs and kind == "text":
            self._logprobs.add(entries := b",".join(self._unsent_logprobs))
            self.held += len(entries)
            self._unsent_logprobs.clear()

    def _note_logprobs(self, token: TokenEvent) -> None:
        """Only the answer's text has them, so they wait for it."""
        if not (token.thinking or isinstance(self._kind, CallStartEvent)):
            names, top = TokenNames(self.requests[0].token_bytes), self._body.top_logprobs
            entry = chat_logprobs(token.token_id, token.logprobs or {}, top, names)
            self._unsent_logprobs.append(one_line(entry))

    def _close(self, kind: Kind, text: str, whole: bool) -> None:
        item = self._output[-1]
        item["status"] = "completed" if whole else "incomplete"
        if isinstance(kind, CallStartEvent):
            custom, self._custom_input = self._custom_input, None
            _, field, stem = _CALLS[item["type"]]
            item[field] = text
            if whole:
                self._send(f"{stem}.done", self._place | {"name": item["name"], field: text})
            elif custom:  # any text is a valid input, and clients run a call once its item is done
                _, message = self._empty_item("text")
                message["content"].append(self._part("text", f"{item['name']}: {text}"))
                self._output[-1] = {"id": item["id"], "status": "incomplete", **message}
                return
        else:
            part = self._part(kind, text)
            field, part_stem, stem = _PARTS[part["type"]]
            item[field] = [part]
            self._send(
                f"{stem}.done", self._place | {key: part[key] for key in part.keys() & {"text", "logprobs"}}
            )
            self._send(f"{part_stem}.done", self._place | {"part": part})
            self._logprobs = Items([])
        if kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = pack_reasoning(text)
        self._send("response.output_item.done", {"output_index": len(self._output) - 1, "item": item})

    def _empty_item(self, kind: Kind) -> tuple[str, Json]:
        """With the prefix of its id."""
        if isinstance(kind, CallStartEvent):
            call = self._toolset.calls[kind.name]
            prefix, field, _ = _CALLS[call["type"]]
            return prefix, {**call, "call_id": kind.id, field: ""}
        if kind == "reasoning":
            return "rs", {"type": "reasoning", "summary": [], "content": []}
        return "msg", {"type": "message", "role": "assistant", "content": []}

    def _part(self, kind: Kind, text: str) -> Json:
        """Clients that ask for a summary show nothing else, so they get all the reasoning as that."""
        if kind == "text":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}
        return {"type": "summary_text" if self._body.reasoning.summary else "reasoning_text", "text": text}

    def _end(self, end: EndEvent) -> None:
        prompt, cached, generated = (
            end.usage.prompt_tokens,
            end.usage.cached_tokens,
            end.usage.completion_tokens,
        )
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        status, details = "completed", dict[str, object](completed_at=int(time.time()))
        if end.reason == "length":
            status, details = "incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}
        self._whole = self._response(status, usage=usage, **details)
        if self._store:
            output = {item["id"]: one_line(item, lambda logprobs: []) for item in self._output}
            self._store.add(self._caller, self._id, Stored(self._history, output, self._whole))
        if self.streamed:
            self._send_response(f"response.{status}", self._whole)

    def _fail(self, error: HttpError) -> None:
        """OpenAI's SDK raises for an event with an `error`, and other clients wait for the response's end."""
        details = error_body(error)["error"]
        self._send(
            "error", {name: details[name] for name in ("code", "message", "param")} | {"error": details}
        )
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._output = []  # it could be long, and its events have been sent
        self._send_response(
            "response.failed", self._response("failed", error={"code": code, "message": error.message})
        )

    def _send(self, name: str, fields: Json) -> None:
        super()._send(name, {"sequence_number": self._events, **fields})
        self._events += 1

    def _send_response(self, name: str, response: list[bytes]) -> None:
        self._unsent += (
            event_start(name, {"sequence_number": self._events}),
            b'"response":',
            *response,
            b"}\n\n",
        )
        self._events += 1
