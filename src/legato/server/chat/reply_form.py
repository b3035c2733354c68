"""What a chat's reply may be, and the grammar that holds it to that."""

from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from legato.engine.cancellation import check_wanted
from legato.engine.params import StructuredOutputsParams
from legato.engine.structured.schema import Schema
from legato.engine.thinking import Thinking
from legato.server.chat.call_grammar import CallGrammar
from legato.server.chat.harmony_grammar import HarmonyGrammar
from legato.server.chat.request import ChatRequest
from legato.server.errors import UnsupportedError
from legato.server.parsing.harmony import NEXT
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.tool_formats import BARE_LIST, HARMONY_CALLS, ToolFormat


class ReplyForm:
    """Text and calls, calls alone, an answer with a schema, or either of the last two.

    A model without a `tool_format` can only be forced to call, and then writes a list in JSON.
    """

    def __init__(self, chat: ChatRequest, tool_format: ToolFormat | None) -> None:
        tools, required, answer = chat.allowed_tools(), chat.tool_choice.required, chat.answer_schema
        if tools and not (required or tool_format):
            raise UnsupportedError(
                "tools",
                'this model has no known format for tool calls: set tool_choice to "required" or a function, '
                "or start the server with --tool-call-parser",
            )
        self.tool_format = (tool_format or BARE_LIST) if tools else None
        self.parallel = chat.tool_choice.parallel
        self.forced = bool(tools) and (required or answer is not None)
        self._answer = answer
        self._budgeted = chat.sampling.thinking_token_budget is not None
        self.or_answer = Schema(answer) if self.forced and not required else None
        self.tools: dict[str, Parameters] = {}
        self.enforced: dict[str, Schema] = {}  # the tools whose calls must keep their schemas
        for name, tool in tools.items():
            check_wanted()
            schema = Schema({"type": "object", **tool.parameters})
            self.tools[name] = Parameters(schema)
            if tool.strict or self.forced:
                self.enforced[name] = schema

    def thinking(self, thinking: Thinking | None) -> Thinking | None:
        """In Harmony the header after the thinking is no part of its closer if it may be that of a call."""
        harmony = thinking and thinking.message_end and self.tool_format is HARMONY_CALLS
        return replace(thinking, closer=NEXT) if thinking and harmony else thinking

    def structure(self, tokenizer: PreTrainedTokenizerBase | None) -> StructuredOutputsParams | None:
        harmony = self.tool_format is HARMONY_CALLS
        # Only a grammar keeps such a model from opening another analysis once its budget is spent.
        if not (self.tool_format and (self.enforced or (harmony and self._budgeted))):
            return None if self._answer is None else StructuredOutputsParams(json=self._answer)
        schemas = dict.fromkeys(self.tools, Schema({"type": "object"})) | self.enforced
        added = tokenizer.get_added_vocab() if tokenizer else {}
        grammar = HarmonyGrammar(schemas, added) if harmony else CallGrammar(self.tool_format, schemas, added)
        source = grammar.forced(self.parallel, self.or_answer) if self.forced else grammar.in_text()
        return StructuredOutputsParams(grammar=source)
