"""/v1/chat/completions."""

import json
import secrets
import string
from dataclasses import replace

from legato.engine.events import FinishEvent, TokenEvent
from legato.server.chat.reply_form import ReplyForm, ReplyReader
from legato.server.dialects.openai.chat_body import ChatBody
from legato.server.dialects.openai.logprobs import chat_logprobs
from legato.server.dialects.openai.template import template_variables
from legato.server.dialects.openai.tool_choice import tool_choice
from legato.server.dialects.openai.translation import Json, OpenAiTranslation
from legato.server.http.errors import ApiError
from legato.server.parsing.parser import Parsed
from legato.server.parsing.tool_formats import ToolCall
from legato.server.service import Service


class ChatTranslation(OpenAiTranslation):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, service: Service, data: Json) -> None:
        self._body = body = ChatBody.parse(data)
        model, markup, llm = service.model_name(body.model), service.markup, service.llm
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        choice = tool_choice(body, has_format=markup.tool_format is not None)
        form = ReplyForm(choice, body.response_format.answer_schema(), markup.tool_format)
        params = body.sampling_params(
            form.structure(llm.get_tokenizer()),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        # The template gets the tools as the client wrote them, with every field in its order.
        tools = [tool for tool in data.get("tools") or () if tool["function"]["name"] in choice.tools]
        variables = template_variables(body, markup)
        request = llm.chat_request(body.messages, params, tools=tools or None, chat_template_kwargs=variables)
        if thinking := markup.thinking_after(request.prompt or "", body.messages, variables):
            thinking = replace(thinking, budget=params.thinking_token_budget)
        request = replace(request, thinking=thinking, markers=markup.markers(with_tools=bool(tools)))
        super().__init__(body, model, [request])
        self.blocks = bool(form.held)
        self._readers = [ReplyReader(form, thinking) for _ in range(body.n)]
        self._begun: set[int] = set()
        self._token_bytes = llm.token_bytes

    def _token_part(self, index: int, event: TokenEvent) -> Json | None:
        body, part = self._body, self._count(event)
        if event.thinking and not body.include_reasoning:
            part = {}  # ids and logprobs would spell the thinking out
        elif (logprobs := event.logprobs) is not None:
            part["logprobs"] = chat_logprobs(
                event.token_id,
                logprobs,
                body.top_logprobs,
                self._token_bytes,
                named=bool(body.logprob_token_ids),
            )
        delta = self._delta(index, self._readers[index].feed(event.text))
        return {"delta": delta, **part} if delta or part else None

    def _finish_part(self, index: int, event: FinishEvent) -> Json:
        reader = self._readers[index]
        delta = self._delta(index, reader.finish(event.finish_reason))
        called = reader.calls and event.finish_reason == "stop"
        return {"delta": delta, "finish_reason": "tool_calls" if called else event.finish_reason}

    def _delta(self, index: int, parsed: Parsed) -> Json:
        delta: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(index)
        if parsed.reasoning and self._body.include_reasoning:
            delta["reasoning"] = delta["reasoning_content"] = parsed.reasoning
        if parsed.content:
            delta["content"] = parsed.content
        if parsed.calls:
            numbered = enumerate(parsed.calls, self._readers[index].calls - len(parsed.calls))
            delta["tool_calls"] = [
                ({"index": number} if self.streamed else {}) | _call_fields(call) for number, call in numbered
            ]
        return delta

    def _whole_choice(self, choice: Json) -> Json:
        message = choice.pop("delta") | {"refusal": None}
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return choice | {"message": message}


def _call_fields(call: ToolCall) -> Json:
    # Mistral's templates take no other id, and all others take any.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
