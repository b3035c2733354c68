"""What a chat's reply may be, from the grammar that holds it to the check that it kept its schemas."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from legato.engine.outputs import FinishReason
from legato.engine.params import StructuredOutputsParams
from legato.engine.structured.schema import Schema
from legato.engine.thinking import Thinking
from legato.errors import SchemaMissError
from legato.server.chat.call_grammar import CallGrammar
from legato.server.http.lanes import check_wanted
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.parser import Parsed, ReplyParser
from legato.server.parsing.tool_formats import BARE_LIST, ToolCall, ToolFormat


class Tool(NamedTuple):
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool


class ToolChoice(NamedTuple):
    """Which tools a reply may call, and whether it must."""

    tools: Mapping[str, Tool]
    required: bool
    parallel: bool


class ReplyForm:
    """Text and calls, calls alone, an answer with a schema, or either of the last two.

    A model without a `tool_format` can only be forced to call, and then writes a list in JSON.
    """

    def __init__(
        self, choice: ToolChoice, answer: Mapping[str, Any] | None, tool_format: ToolFormat | None
    ) -> None:
        self.choice = choice
        self.tool_format = (tool_format or BARE_LIST) if choice.tools else None
        self.forced = bool(choice.tools) and (choice.required or answer is not None)
        self._answer = answer
        self.or_answer = Schema(answer) if self.forced and not choice.required else None
        self.tools: dict[str, Parameters] = {}
        self.held: dict[str, Schema] = {}  # the tools whose calls must keep their schemas
        for name, tool in choice.tools.items():
            check_wanted()
            schema = Schema({"type": "object", **tool.parameters})
            self.tools[name] = Parameters(schema)
            if tool.strict or self.forced:
                self.held[name] = schema

    def structure(self, tokenizer: PreTrainedTokenizerBase | None) -> StructuredOutputsParams | None:
        if not (self.tool_format and self.held):
            return None if self._answer is None else StructuredOutputsParams(json=self._answer)
        schemas = dict.fromkeys(self.tools, Schema({"type": "object"})) | self.held
        grammar = CallGrammar(self.tool_format, schemas, tokenizer.get_added_vocab() if tokenizer else {})
        source = grammar.forced(self.choice.parallel, self.or_answer) if self.forced else grammar.in_text()
        return StructuredOutputsParams(grammar=source)


class ReplyReader:
    """Reads one choice. If the form holds any tool, it may block and raise SchemaMissError."""

    def __init__(self, form: ReplyForm, thinking: Thinking | None) -> None:
        self.calls = 0
        self._form = form
        self._parser = ReplyParser(thinking, form.tool_format, form.tools, leading_only=form.forced)
        self._content: list[str] = []  # of a forced reply

    def feed(self, text: str, last: bool = False) -> Parsed:
        parsed = self._parser.feed(text, last)
        if parsed.calls:
            if not self._form.choice.parallel:
                del parsed.calls[1 - self.calls :]
            for call in parsed.calls:
                self._check(call)
            self.calls += len(parsed.calls)
        if self._form.forced:
            self._content.append(parsed.content)
        return parsed

    def finish(self, reason: FinishReason) -> Parsed:
        parsed = self.feed("", last=True)
        if self._form.forced and reason == "stop":
            self._check_whole("".join(self._content))
        return parsed

    def _check(self, call: ToolCall) -> None:
        """A grammar cannot hold every rule, nor a call that the model makes while it thinks."""
        if schema := self._form.held.get(call.name):
            try:
                schema.check(call.arguments)
            except SchemaMissError as miss:
                raise SchemaMissError(f"in the call of {call.name}, {miss}") from None

    def _check_whole(self, content: str) -> None:
        if (answer := self._form.or_answer) and not self.calls:
            answer.check_text(content)
        elif content.strip() or not self.calls:
            raise SchemaMissError("the reply stopped before its call was whole, as at a stop string")
