"""What one model's replies may hold besides plain text, as its chat template tells."""

import os
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase

from legato.engine.prompts.chat_template import try_render
from legato.engine.prompts.messages import ToolCall
from legato.engine.structured.schema import Schema
from legato.engine.thinking import Thinking
from legato.errors import checks
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.parser import ReplyParser
from legato.server.parsing.tool_formats import TOOL_FORMATS, ToolFormat

_Parser = TypeVar("_Parser")

_THINKING = {"qwen3": Thinking(), "mistral": Thinking("[THINK]", "[/THINK]")}

_QUESTION: dict[str, Any] = {"role": "user", "content": "Is it raining?"}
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
_CALL_ID = "abcdefghi"  # Mistral's templates want nine characters
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL._asdict()}],
}


class Markup:
    """Each parser is a name, "none", or "auto" to go by the chat template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, tool_call_parser: str, reasoning_parser: str
    ) -> None:
        self._tokenizer = tokenizer
        if reasoning_parser == "auto":
            text = "" if tokenizer is None else str(tokenizer.chat_template)  # some have several, by name
            named = (each for each in _THINKING.values() if each.opener in text or each.closer in text)
            self.thinking = next(named, None)
        else:
            self.thinking = _named(_THINKING, "reasoning", reasoning_parser)
        self.tool_format = self._probe_format()
        if tool_call_parser != "auto":
            # A name leaves it to the template which of a family's forms the model writes.
            chosen = _named(TOOL_FORMATS, "tool call", tool_call_parser)
            if not (chosen and self.tool_format and self.tool_format.read is chosen.read):
                self.tool_format = chosen

    def markers(self, with_tools: bool) -> frozenset[str]:
        """What the parser must see, though it may be a special token."""
        markers = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        if with_tools and self.tool_format:
            markers += *self.tool_format.openers, *self.tool_format.closers
        return frozenset(markers)

    def _probe_format(self) -> ToolFormat | None:
        """The format that parses what the template writes for a call, or else the one that it asks for."""
        prompt = try_render(self._tokenizer, [_QUESTION], {"tools": [_TOOL]})
        finished = {"tools": [_TOOL], "add_generation_prompt": False}
        turn = try_render(self._tokenizer, [_QUESTION, _CALLING], finished)
        if _CALL.arguments["city"] not in turn:
            asked = "".join(prompt.split())
            return next((each for each in TOOL_FORMATS.values() if each.hint and each.hint in asked), None)
        header, turn = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, turn))
        if self.thinking:
            header = header.partition(self.thinking.opener)[0]
        reply = turn[len(os.path.commonprefix([header, turn])) :]  # noqa: RUF071 (these are no paths)
        fitting = [each for each in TOOL_FORMATS.values() if self._parses(each, reply)]
        # One reader may know several forms, of which the model's own is the one most like the template's.
        return max(
            fitting, key=lambda each: SequenceMatcher(None, each.write([_CALL]), reply).ratio(), default=None
        )

    def _parses(self, tool_format: ToolFormat, reply: str) -> bool:
        tools = {_CALL.name: Parameters(Schema(_PARAMETERS))}
        parsed = ReplyParser(self.thinking, tool_format, tools).feed(reply, last=True)
        return parsed.calls == [_CALL] and reply.endswith(parsed.content)  # all that is left ends the turn


def _named(parsers: Mapping[str, _Parser], kind: str, name: str) -> _Parser | None:
    if name != "none" and name not in parsers:
        raise checks.must_be(f"the {kind} parser", f"one of auto, none, {', '.join(parsers)}", name)
    return parsers.get(name)
