"""/v1/chat/completions."""

import json
import secrets
from dataclasses import dataclass

from legato.engine.events import FinishEvent, TokenEvent
from legato.engine.schema import Schema
from legato.server.errors import ApiError
from legato.server.openai_api.chat_body import ChatBody
from legato.server.openai_api.logprobs import chat_logprobs
from legato.server.openai_api.template import template_variables
from legato.server.openai_api.tool_choice import ToolChoice, tool_choice
from legato.server.openai_api.translation import Json, OpenAiTranslation
from legato.server.parsing.call_schema import call_schema
from legato.server.parsing.markup import Markup
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.parser import Parsed, ReplyParser
from legato.server.parsing.tool_formats import BARE_LIST, ToolCall, ToolFormat
from legato.server.service import Service


@dataclass
class _Choice:
    parser: ReplyParser
    begun: bool = False
    calls: int = 0


class ChatTranslation(OpenAiTranslation):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, service: Service, data: Json) -> None:
        self._body = body = ChatBody.parse(data)
        model, markup = service.model_name(body.model), service.markup
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        self._allowed = allowed = tool_choice(body)
        schema, tool_format = _reply_form(body, allowed, markup)
        hidden = markup.tokens_to_hide(with_tools=bool(allowed.tools)) if body.skip_special_tokens else {}
        params = body.sampling_params(
            schema,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            skip_special_tokens=hidden is None,
        )
        # The template gets the tools as the client wrote them, with every field in its order.
        tools = [tool for tool in data.get("tools") or () if tool["function"]["name"] in allowed.tools]
        request = service.llm.chat_request(
            body.messages,
            params,
            tools=tools or None,
            chat_template_kwargs=template_variables(body, markup),
        )
        super().__init__(body, model, [request])
        thinking = None if schema else markup.thinking_after(request.prompt or "", body.messages, {})
        known = {name: Parameters(Schema(each)) for name, each in allowed.tools.items()}
        self._choices = [_Choice(ReplyParser(thinking, tool_format, known)) for _ in range(body.n)]
        self._hidden = hidden or {}
        self._token_bytes = service.llm.token_bytes

    def _token_part(self, index: int, event: TokenEvent) -> Json | None:
        choice, text, part = self._choices[index], event.text, self._count(event)
        if special := self._hidden.get(event.token_id):
            text = text.replace(special, "")
        delta = self._delta(choice, choice.parser.feed(text))
        if event.logprobs is not None:
            top = self._body.top_logprobs
            part["logprobs"] = chat_logprobs(event.token_id, event.logprobs, top, self._token_bytes)
        return {"delta": delta, **part} if delta or part else None

    def _finish_part(self, index: int, event: FinishEvent) -> Json:
        choice = self._choices[index]
        delta = self._delta(choice, choice.parser.feed("", last=True))
        called = choice.calls and event.finish_reason == "stop"
        return {"delta": delta, "finish_reason": "tool_calls" if called else event.finish_reason}

    def _delta(self, choice: _Choice, parsed: Parsed) -> Json:
        delta: Json = {} if choice.begun else {"role": "assistant", "content": ""}
        choice.begun = True
        if parsed.reasoning:
            delta["reasoning"] = delta["reasoning_content"] = parsed.reasoning
        if parsed.content:
            delta["content"] = parsed.content
        for call in parsed.calls:
            if self._allowed.parallel or not choice.calls:
                position = {"index": choice.calls} if self.streamed else {}
                delta.setdefault("tool_calls", []).append(position | _call_fields(call))
                choice.calls += 1
        return delta

    def _whole_choice(self, choice: Json) -> Json:
        message = choice.pop("delta") | {"refusal": None}
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return choice | {"message": message}


def _reply_form(body: ChatBody, allowed: ToolChoice, markup: Markup) -> tuple[Json | None, ToolFormat | None]:
    """The schema that the reply is held to, and the format of its calls."""
    answer = body.response_format.answer_schema()
    if not allowed.tools:
        return answer, None
    if allowed.required:
        return call_schema(allowed.tools, allowed.parallel), BARE_LIST
    if markup.tool_format is None:
        message = (
            'this model has no known format for tool calls: set tool_choice to "required" or a function, '
            "or start the server with --tool-call-parser"
        )
        raise ApiError(message, param="tools", code="unsupported_parameter")
    if answer is not None:
        return call_schema(allowed.tools, allowed.parallel, or_answer=answer), BARE_LIST
    return None, markup.tool_format


def _call_fields(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
