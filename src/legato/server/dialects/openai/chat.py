"""/v1/chat/completions."""

from collections.abc import Iterator
from itertools import chain
from typing import assert_never

from legato.engine.events import FinishEvent, TokenEvent
from legato.server.chat.events import (
    ArgumentsEvent,
    CallEndEvent,
    CallStartEvent,
    EndEvent,
    ReasoningEvent,
    TextEvent,
)
from legato.server.dialects.encoding import compact, encode, join
from legato.server.dialects.openai.chat_body import ChatBody
from legato.server.dialects.openai.logprobs import chat_logprobs
from legato.server.dialects.openai.translation import OpenAiTranslation, listed_of_prompt
from legato.server.http.body import Json
from legato.server.service import Service


class ChatTranslation(OpenAiTranslation):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, service: Service, data: Json, caller: str) -> None:
        self._body = body = ChatBody.parse(data)
        model = service.model_name(body.model)
        self._chat = service.prepare_chat(body.chat_request(data.get("tools") or []), body.salt(caller))
        request = self._chat.request
        super().__init__(body, model, [request], once=listed_of_prompt(request, body))
        if about := self._about_prompt(request):
            self._openings[0].append(compact(about))
        self.blocks = self._chat.blocks
        self._with_role: set[int] = set()  # the choices that have had their first delta

    def _part(self, index: int, event: TokenEvent | FinishEvent) -> Json | None:
        delta: Json = {} if index in self._with_role else {"role": "assistant", "content": ""}
        self._with_role.add(index)
        fields: Json = {}
        for each in self._chat.read(event):
            match each:
                case TextEvent():
                    delta["content"] = delta.get("content", "") + each.text
                case TokenEvent():
                    fields = self._token_ids(each)
                    if each.packed:
                        fields["logprobs"] = self._logprobs(each)
                case ReasoningEvent():
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + each.text
                case CallStartEvent():
                    function = {"name": each.name, "arguments": ""}
                    _add_to_call(
                        delta, each.number, {"id": each.id, "type": "function", "function": function}
                    )
                case ArgumentsEvent():
                    _add_to_call(delta, each.number, {"function": {"arguments": each.text}})
                case CallEndEvent():
                    pass  # a call that is not whole shows it by arguments that are no JSON
                case EndEvent():
                    fields["finish_reason"] = "tool_calls" if each.reason == "calls" else each.reason
                case _:
                    assert_never(each)
        return {"delta": delta, **fields} if delta or fields else None

    def _logprobs(self, token: TokenEvent) -> Json:
        top = None if self._body.logprob_token_ids else self._body.top_logprobs
        return {
            "content": [chat_logprobs(token.token_id, token.logprobs or {}, top, self._names)],
            "refusal": None,
        }

    def _opening(self, index: int) -> None:
        """A chat has one prompt, so what is said of it stands beside the choices, and in the first chunk."""

    def _start(self) -> Iterator[bytes]:
        about = join(self._openings.pop(0, []))
        yield self._envelope
        for name, value in (about or {}).items():
            yield from encode(value, b',"%b":' % name.encode())
        yield b',"choices":['

    def _event(self, part: Json, end: bytes) -> Iterator[bytes]:
        if not self._openings:
            return super()._event(part, end)
        return chain([b"data: ", *self._start()], encode(part, after=end))

    def _chunk(self, part: Json) -> Iterator[bytes]:
        if calls := part["delta"].get("tool_calls"):
            part["delta"]["tool_calls"] = [{"index": number, **call} for number, call in calls.items()]
        return super()._chunk(part)

    def _whole_choice(self, choice: Json) -> Json:
        message = choice.pop("delta") | {"refusal": None}
        if calls := message.get("tool_calls"):
            message |= {"tool_calls": list(calls.values()), "content": message["content"] or None}
        return choice | {"message": message}


def _add_to_call(delta: Json, number: int, piece: Json) -> None:
    """Until they are sent, calls are kept by number, so that joining two parts joins their arguments."""
    calls = delta.setdefault("tool_calls", {})
    calls[number] = join([calls.get(number), piece])
