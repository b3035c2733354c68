"""Structured output: llguidance says which tokens may come next. It is imported on first use."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from legato.engine.params import StructuredOutputsParams
from legato.engine.schema import Schema
from legato.engine.tokenizer import Tokenizer
from legato.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_WORD_BITS = 32


class Grammar:
    """Follows one reply."""

    def __init__(self, matcher: "LLMatcher", vocab: int, schema: Schema | None) -> None:
        self.error: InputError | None = None  # once it is set, the masks mean nothing
        self._matcher = matcher
        self._vocab = vocab
        self._schema = schema

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab, self._schema)

    def consume(self, token_id: int) -> None:
        """A token that the mask ruled out sets `error`."""
        if not self._matcher.consume_token(token_id):
            self.error = _failure("the grammar failed in mid-reply", self._matcher.get_error())

    def check(self, text: str) -> None:
        """Raises SchemaMissError if the text that this grammar has ended breaks its schema."""
        if self._schema:
            self._schema.check(json.loads(text))

    def mask(self) -> torch.Tensor:
        """What may come next. It reports failure in `error`, as raising would end a whole batch."""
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
        schema = None if form.json is None else Schema(form.json)
        source = form.grammar
        if source is None:
            source = f"start: {(schema or Schema({'type': 'object'})).lark()}"
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(source), log_level=0)
        if matcher.is_error():
            raise _failure("cannot compile the structured output", matcher.get_error())
        return Grammar(matcher, self._vocab, schema)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        """It takes about a second to build."""
        from llguidance.hf import from_tokenizer

        size = max(self._vocab, self._tokenizer.id_limit)
        return from_tokenizer(self._tokenizer.inner, size, self._end_tokens)  # type: ignore[arg-type]


def _failure(what: str, detail: str) -> InputError:
    """llguidance follows its message with a dump of the parser's state."""
    return InputError(f"{what}: {' '.join(detail.partition('<state>')[0].split())[:500]}")
