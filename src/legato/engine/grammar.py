"""Structured output: llguidance says which tokens may come next. It is imported on first use."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from legato.engine.params import StructuredOutputsParams
from legato.engine.tokenizer import Tokenizer
from legato.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

_WORD_BITS = 32

# Given free whitespace, a model that favours newlines would write them until it ran out of tokens.
_ONE_LINE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class Grammar:
    """Follows one reply."""

    def __init__(self, matcher: "LLMatcher", vocab: int) -> None:
        self.error: InputError | None = None  # once it is set, the masks mean nothing
        self._matcher = matcher
        self._vocab = vocab
        self._consumed = 0

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab)

    def mask(self, token_ids: Sequence[int], prompt_length: int) -> torch.Tensor:
        """What may follow `token_ids`. It reports failure in `error`, as raising would end a whole batch."""
        self._matcher.consume_tokens(list(token_ids[prompt_length + self._consumed :]))
        self._consumed = len(token_ids) - prompt_length
        words = torch.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=torch.int32)
        if self._matcher.is_error():
            self.error = _failure("the grammar failed in mid-reply", self._matcher.get_error())
        return words[: -(-self._vocab // _WORD_BITS)]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._end_tokens = sorted(end_tokens)

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        if not self._end_tokens:
            raise InputError("structured output needs a model with an end token")
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise InputError("structured output needs the package llguidance: pip install it") from None
        try:
            if form.grammar is not None:
                source = LLMatcher.grammar_from_lark(form.grammar)
            else:
                schema = {"type": "object"} if form.json_object else form.json
                text = schema if isinstance(schema, str) else json.dumps(schema)
                source = LLMatcher.grammar_from_json_schema(text, overrides=_ONE_LINE)
            matcher = LLMatcher(self._vocabulary, source, log_level=0)
        except (TypeError, ValueError, RecursionError) as error:
            raise _failure("cannot compile the structured output", str(error)) from None
        if matcher.is_error():
            raise _failure("cannot compile the structured output", matcher.get_error())
        return Grammar(matcher, self._vocab)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        """It takes about a second to build."""
        from llguidance.hf import from_tokenizer

        size = max(self._vocab, self._tokenizer.id_limit)
        return from_tokenizer(self._tokenizer.inner, size, self._end_tokens)  # type: ignore[arg-type]


def _failure(what: str, detail: str) -> InputError:
    """llguidance follows its message with a dump of the parser's state."""
    return InputError(f"{what}: {' '.join(detail.partition('<state>')[0].split())[:500]}")
