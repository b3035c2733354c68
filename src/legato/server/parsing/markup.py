"""What one model's replies may hold besides plain text."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from legato.server.parsing.cursor import MalformedError, load_json
from legato.server.parsing.parser import THINK_CLOSER, THINK_OPENER, Thinking
from legato.server.parsing.tool_formats import TOOL_FORMATS

# The first text that a chat template holds names its format. Qwen's XML has Hermes's tags around it.
_TELLTALES = {
    "<parameter=": "qwen3_xml",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "ipython": "llama3_json",
}


class Markup:
    """Each parser is a name, "none", or "auto" to go by the chat template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, tool_call_parser: str, reasoning_parser: str
    ) -> None:
        template = str(tokenizer.chat_template) if tokenizer is not None else ""  # some have several, by name
        if tool_call_parser == "auto":
            tool_call_parser = next((name for text, name in _TELLTALES.items() if text in template), "none")
        self.tool_format = TOOL_FORMATS.get(tool_call_parser)
        self.thinks = THINK_CLOSER in template if reasoning_parser == "auto" else reasoning_parser != "none"
        self._template_omits_calls = tool_call_parser == "granite" and "tool_calls" not in template
        added = tokenizer.added_tokens_decoder if tokenizer is not None else {}
        self._special = {token_id: token.content for token_id, token in added.items() if token.special}

    def thinking_after(self, prompt: str) -> Thinking:
        if not self.thinks:
            return Thinking.NEVER
        return Thinking.BEGUN if prompt.rstrip().endswith(THINK_OPENER) else Thinking.MAYBE

    def tokens_to_hide(self, with_tools: bool) -> dict[int, str] | None:
        """None if the engine may skip all special tokens. If some are markers, the others and their text."""
        markers = {THINK_OPENER, THINK_CLOSER} if self.thinks else set()
        if with_tools and self.tool_format:
            markers.update(self.tool_format.openers, self.tool_format.closers)
        others = {token_id: text for token_id, text in self._special.items() if text not in markers}
        return others if len(others) < len(self._special) else None

    def keep_calls(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Granite's template would drop an earlier turn's calls, so they become the text that it wrote."""
        match message:
            case {"tool_calls": [_, *_] as calls} if self._template_omits_calls:
                content = message.get("content") or []
                parts = content if isinstance(content, list) else [content]
                written = "<|tool_call|>" + json.dumps(list(map(_as_written, calls)), ensure_ascii=False)
                return {**message, "content": [*parts, written]}
        return message


def _as_written(call: object) -> object:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            try:
                value = load_json(arguments or "{}") if isinstance(arguments, str) else arguments
            except MalformedError:
                value = arguments  # the engine refuses the message, and says why
            return {"name": name, "arguments": value}
    return call
