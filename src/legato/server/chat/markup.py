"""What one model's replies may hold besides plain text, as its chat template tells."""

import os
from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from transformers import PreTrainedTokenizerBase

from legato.engine.prompts.messages import Conversation, normalise
from legato.engine.structured.schema import Schema
from legato.engine.thinking import Thinking
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.parser import ReplyParser
from legato.server.parsing.tool_formats import TOOL_FORMATS, ToolCall, ToolFormat

_THINKING = {"qwen3": Thinking(), "mistral": Thinking("[THINK]", "[/THINK]")}

_QUESTION = {"role": "user", "content": "Is it raining?"}
_CALL = ToolCall("probe_weather", {"city": "Valparaiso", "days": 3})
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city", "days"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "Rain", "parameters": _PARAMETERS},
}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "abcdefghi", "type": "function", "function": _CALL._asdict()}
    ],  # Mistral wants nine
}


class Markup:
    """Each parser is a name, "none", or "auto" to go by the chat template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, tool_call_parser: str, reasoning_parser: str
    ) -> None:
        self._tokenizer = tokenizer
        self._thinking = _THINKING.get(reasoning_parser)
        if reasoning_parser == "auto":
            text = "" if tokenizer is None else str(tokenizer.chat_template)  # some have several, by name
            named = (each for each in _THINKING.values() if each.opener in text or each.closer in text)
            self._thinking = next(named, None)
        self.thinks = self._thinking is not None
        self.tool_format = self._choose_format(tool_call_parser)

    def markers(self, with_tools: bool) -> frozenset[str]:
        """What the parser must see, though it may be a special token."""
        markers = [self._thinking.opener, self._thinking.closer] if self._thinking else []
        if with_tools and self.tool_format:
            markers += *self.tool_format.openers, *self.tool_format.closers
        return frozenset(markers)

    def thinking_after(
        self, prompt: str, messages: Conversation, variables: Mapping[str, Any]
    ) -> Thinking | None:
        """How the reply to `prompt`, the rendering of the other two, may think. None if it no longer can."""
        if (thinking := self._thinking) is None:
            return None
        tags, prompt = (thinking.opener, thinking.closer), prompt.rstrip()
        (last,) = normalise(messages[-1:])
        field = variables.get("continue_final_message")
        said = str(last.get(field if isinstance(field, str) else "content") or "").strip()
        if field and said:
            if last["role"] != "assistant" or thinking.closer in said:
                return None
            before = prompt.removesuffix(said).rstrip()
            begun = said.startswith(thinking.opener) or before.endswith(thinking.opener)
            return replace(thinking, begun=True) if begun else None
        if said.endswith(tags) and prompt.endswith(tags):  # the tag may be the message's own
            prompt = self._render([_QUESTION], **{**variables, "continue_final_message": False}).rstrip()
        if prompt.endswith(thinking.closer):
            return None
        return replace(thinking, begun=prompt.endswith(thinking.opener))

    def _choose_format(self, name: str) -> ToolFormat | None:
        """A name leaves it to the template which of a family's forms the model writes."""
        named, found = TOOL_FORMATS.get(name), self._probe_format()
        return found if name == "auto" or (found and named and found.read is named.read) else named

    def _probe_format(self) -> ToolFormat | None:
        """The format that parses what the template writes for a call, or else the one that it asks for."""
        prompt = self._render([_QUESTION], tools=[_TOOL])
        turn = self._render([_QUESTION, _CALLING], tools=[_TOOL], add_generation_prompt=False)
        if _CALL.arguments["city"] not in turn:
            asked = "".join(prompt.split())
            return next((each for each in TOOL_FORMATS.values() if each.hint and each.hint in asked), None)
        header, turn = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, turn))
        if self._thinking:
            header = header.partition(self._thinking.opener)[0]
        reply = turn[len(os.path.commonprefix([header, turn])) :]  # noqa: RUF071 (these are no paths)
        fitting = [each for each in TOOL_FORMATS.values() if self._parses(each, reply)]
        # One reader may know several forms, of which the model's own is the one most like the template's.
        return max(
            fitting, key=lambda each: SequenceMatcher(None, each.write([_CALL]), reply).ratio(), default=None
        )

    def _parses(self, tool_format: ToolFormat, reply: str) -> bool:
        tools = {_CALL.name: Parameters(Schema(_PARAMETERS))}
        parsed = ReplyParser(self._thinking, tool_format, tools).feed(reply, last=True)
        return parsed.calls == [_CALL] and reply.endswith(parsed.content)  # all that is left ends the turn

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        if self._tokenizer is None:
            return ""
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception:  # a chat that needs what the template cannot write is told why
            return ""
