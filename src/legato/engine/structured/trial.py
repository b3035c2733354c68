"""A grammar is first compiled in the sandbox, since llguidance bounds neither its recursion nor its time."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from legato.engine.cancellation import check_wanted
from legato.engine.structured import sandbox
from legato.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS = 2**21
MAX_SECONDS = 5

_LEXER_FUEL = 4_000_000  # four times the default, which the patterns of many tools would use up
_REMEMBERED_GRAMMARS = 32


class Vocabulary(NamedTuple):
    """As much of a tokenizer as a grammar can name."""

    size: int
    special: tuple[tuple[int, str], ...]


def compile_safely(source: str, tokenizer: "LLTokenizer", vocabulary: Vocabulary, salt: str) -> "LLMatcher":
    if len(source) > MAX_CHARACTERS:
        raise InputError(f"the grammar has {len(source):,} characters, of at most {MAX_CHARACTERS:,}")
    error = _try_in_sandbox(source, vocabulary, salt)
    check_wanted()
    if error or (error := (matcher := _compile(source, tokenizer)).get_error()):
        raise failure("cannot compile the structured output", error)
    return matcher


def failure(what: str, detail: str) -> InputError:
    """llguidance follows its message with a part of the grammar, or a backtrace."""
    message = re.split(r"\n +\d+ \| |<backtrace>|<non-verbose/>", detail[:500])[0]
    if "grammar.symbols.len()" in message:
        message = "it needs more than 65,000 rules; use fewer properties, unions or tools"
    return InputError(f"{what}: {' '.join(message.split())}")


@lru_cache(_REMEMBERED_GRAMMARS)
def _try_in_sandbox(source: str, vocabulary: Vocabulary, salt: str) -> str:
    """A hit shows in the latency, so each `salt` has its own."""
    try:
        return sandbox.run(MAX_SECONDS, _find_error, source, vocabulary)
    except sandbox.TooCostlyError as cost:
        return f"it takes {cost}; use fewer or simpler references, unions and patterns"


def _find_error(source: str, vocabulary: Vocabulary) -> str:
    try:
        return _compile(source, _stand_in(vocabulary)).get_error()[:1000]
    except ValueError as error:
        return str(error)


def _compile(source: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # Where only one text can follow, llguidance would force its tokens. It would follow that text however
    # long it is, and take any part of it that spells a special token for that token.
    grammar = LLMatcher.grammar_from_lark(source + '\n%llguidance {"no_forcing": true}')
    limits = LLParserLimits(initial_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


@lru_cache(1)
def _stand_in(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    names = dict(vocabulary.special)
    spellings = [names.get(token, "").encode() for token in range(vocabulary.size)]

    class Bytes:
        tokens = spellings + [bytes([byte]) for byte in range(255)]  # the last byte marks a special token
        special_token_ids = tuple(names)
        bos_token_id = eos_token_id = None

        def __call__(self, text: bytes) -> list[int]:
            return [vocabulary.size + byte for byte in text]

    return LLTokenizer(TokenizerWrapper(Bytes()), slices=[])
