"""/v1/messages."""

import uuid
from collections.abc import Iterable

import msgspec

from legato.server.chat.events import CallStartEvent, EndEvent
from legato.server.dialects.anthropic.body import MessagesBody
from legato.server.dialects.anthropic.errors import error_body
from legato.server.dialects.conversation import pack_reasoning
from legato.server.dialects.encoding import one_line
from legato.server.dialects.items import ItemTranslation, Kind, event_start
from legato.server.http.body import Json
from legato.server.http.errors import HttpError
from legato.server.service import Service


class MessagesTranslation(ItemTranslation):
    def __init__(self, service: Service, data: Json, caller: str) -> None:
        self._body = body = MessagesBody.parse(data)
        model = service.model_name(body.model)
        super().__init__(body, service.prepare_chat(body.chat_request(), body.salt(caller)))
        self.ignored = body.ignored()
        self._room = service.llm.max_model_len - self.requests[0].prompt_length
        self._content: list[Json] = []
        self._delta_start = b""  # empty for a block whose text is not shown
        self._broken_call = False
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(cached=0, generated=0),  # the last event corrects it
        }
        self._send("message_start", {"message": self._message})

    def whole(self) -> Iterable[bytes]:
        return [msgspec.json.encode(self._message)]

    def _open(self, kind: Kind) -> None:
        block: Json
        if isinstance(kind, CallStartEvent):
            block = {"type": "tool_use", "id": kind.id, "name": kind.name, "input": {}}
            delta = b'"input_json_delta","partial_json"'
        elif kind == "reasoning":
            block, delta = (
                {"type": "thinking", "thinking": "", "signature": ""},
                b'"thinking_delta","thinking"',
            )
        else:
            block, delta = {"type": "text", "text": ""}, b'"text_delta","text"'
        place = {"index": len(self._content)}
        self._content.append(block)
        self._send("content_block_start", place | {"content_block": block})
        self._delta_start = b""
        if kind != "reasoning" or self._body.thinking.display != "omitted":
            self._delta_start = b'%b"delta":{"type":%b:' % (event_start("content_block_delta", place), delta)

    def _delta(self, text: str) -> None:
        if self._delta_start:
            self._unsent.append(b"%b%b}}\n\n" % (self._delta_start, one_line(text)))

    def _close(self, kind: Kind, text: str, whole: bool) -> None:
        place, block = {"index": len(self._content) - 1}, self._content[-1]
        if kind == "reasoning":
            shown, hidden = (text, "") if self._delta_start else ("", text)
            block |= {"thinking": shown, "signature": (signature := pack_reasoning(hidden))}
            self._send(
                "content_block_delta", place | {"delta": {"type": "signature_delta", "signature": signature}}
            )
        elif kind == "text":
            block["text"] = text
        elif whole:
            block["input"] = msgspec.Raw(text)
        else:
            # `input` must be an object, and any would be a repair. Clients run a call once its block stops.
            self._content[-1], self._broken_call = {"type": "text", "text": f"{block['name']}: {text}"}, True
            return
        self._send("content_block_stop", place)

    def _end(self, end: EndEvent) -> None:
        reason = self._stop_reason(end)
        stop = {
            "stop_reason": reason,
            "stop_sequence": end.stop_reason if reason == "stop_sequence" else None,
        }
        usage = self._usage(end.usage.cached_tokens, end.usage.completion_tokens)
        self._message |= stop | {"usage": usage}
        self._send("message_delta", {"delta": stop, "usage": usage})
        self._send("message_stop", {})

    def _fail(self, error: HttpError) -> None:
        self._send("error", error_body(error))

    def _stop_reason(self, end: EndEvent) -> str:
        if end.reason == "length":
            full = end.usage.completion_tokens == self._room != self._body.max_tokens
            return "model_context_window_exceeded" if full else "max_tokens"
        if end.reason == "calls" and not self._broken_call:
            return "tool_use"
        if isinstance(end.stop_reason, str):
            return "stop_sequence"
        return "schema_enforcement_failed" if self._broken_call else "end_turn"

    def _usage(self, cached: int, generated: int) -> Json:
        """Unlike OpenAI's, these input tokens leave the cached ones out."""
        return {
            "input_tokens": self.requests[0].prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }
