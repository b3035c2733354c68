"""Structured output: llguidance says which tokens may come next. It is imported on first use."""

import time
from collections.abc import Collection
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch

from legato.backends.sampling.masks import WORD_BITS
from legato.engine.params import StructuredOutputsParams
from legato.engine.prompts.tokenizer import Tokenizer
from legato.engine.structured.forms import as_lark
from legato.engine.structured.schema import Schema
from legato.engine.structured.trial import Vocabulary, compile_safely, failure
from legato.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A reply may spend so much of the processor's time on its grammar, and earns more with each token, though
# never more than it began with. That also bounds `consume`, which holds the GIL.
_SPARE_SECONDS, _SECONDS_PER_TOKEN = 0.1, 0.03


class Grammar:
    """Follows one reply. It reports failure in `error`, as raising would end a whole batch."""

    def __init__(self, matcher: "LLMatcher", vocab: int, known_tokens: int, schema: Schema | None) -> None:
        """The matcher's tokenizer has `known_tokens`, which may be more than the model."""
        self.error: InputError | None = None  # once it is set, the masks mean nothing
        self._matcher = matcher
        self._vocab, self._known_tokens = vocab, known_tokens
        # To return a mask as bytes takes llguidance longer than to make most, so it writes them here.
        self._words = np.empty(-(-known_tokens // WORD_BITS), np.int32)
        self._address = self._words.ctypes.data
        self._schema = schema
        self._seconds_left = _SPARE_SECONDS

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab, self._known_tokens, self._schema)

    def mask(self) -> torch.Tensor:
        """What may come next."""
        start = time.thread_time()
        self._matcher.unsafe_compute_mask_ptr(self._address, self._words.nbytes)
        self._account(time.thread_time() - start)
        return torch.from_numpy(self._words[: -(-self._vocab // WORD_BITS)].copy())

    def rewind(self, tokens: int) -> bool:
        """Forget the latest tokens. False if the grammar cannot, and is of no more use."""
        if not self._matcher.rollback(tokens):
            return False
        # llguidance keeps its last mask through a rollback, and would take it for that of another text with
        # as many lexemes. This replaces it with one that is true of the text so far.
        self.mask()
        return True

    def consume(self, token_id: int) -> None:
        start = time.thread_time()
        self._matcher.consume_token(token_id)
        self._account(time.thread_time() - start - _SECONDS_PER_TOKEN)

    def check(self, text: str) -> None:
        """Raises SchemaMissError if a finished reply breaks its schema. It waits for another process."""
        if self._schema:
            self._schema.check_text(text)

    def _account(self, seconds: float) -> None:
        self._seconds_left = min(self._seconds_left - seconds, _SPARE_SECONDS)
        if self._matcher.is_error():
            self.error = failure("the grammar failed in mid-reply", self._matcher.get_error())
        elif self._seconds_left < 0:
            reason = (
                f"it takes over {_SECONDS_PER_TOKEN * 1000:.0f} ms a token; simplify its unions and patterns"
            )
            self.error = failure("the grammar failed in mid-reply", reason)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._end_tokens = sorted(end_tokens)

    def compile(self, form: StructuredOutputsParams, salt: str = "") -> Grammar:
        if not self._end_tokens:
            raise InputError("structured output needs a model with an end token")
        if not find_spec("llguidance"):
            raise InputError("structured output needs the package llguidance: pip install it")
        schema, source = None, as_lark(form)
        if source is None:
            schema = Schema({"type": "object"} if form.json_object else form.json)
            source = f"start: {schema.lark()}"
        whole, vocabulary = self._vocabularies
        matcher = compile_safely(source, whole, vocabulary, salt)
        return Grammar(matcher, self._vocab, whole.vocab_size, schema)

    @cached_property
    def _vocabularies(self) -> tuple["LLTokenizer", Vocabulary]:
        """They take about a second to build."""
        from llguidance.hf import from_tokenizer

        size, inner = max(self._vocab, self._tokenizer.id_limit), self._tokenizer.inner
        try:
            whole = from_tokenizer(inner, size, self._end_tokens)  # type: ignore[arg-type]
        except ValueError as error:
            raise failure("structured output cannot use this model's tokenizer", str(error)) from None
        added = inner.added_tokens_decoder.items()
        return whole, Vocabulary(
            size, tuple((at, str(name)) for at, name in added if whole.is_special_token(at))
        )
