"""Keeps a user's or a tool's text from being read as the tokens that give a prompt its structure.

A template may trim, split, join or quote a text, so the text cannot be found again in the prompt. Instead it
gets a mark wherever a control token could begin. A spelling with a mark inside is no token, and a twin of the
tokenizer drops the marks after it has looked for tokens and before it reads the rest.
"""

import re
import secrets
from collections import Counter
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from legato.engine.prompts.messages import Chat, Message
from legato.errors import InputError

# No filter of a template changes digits. With its one 9, the mark cannot overlap itself.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(15))

_MAX_MARKS = 2**18
_TRUSTED_ROLES = ("system", "assistant")
# Such as Qwen's <think>, which is not marked special. Gemma's tokens for HTML are words like any other.
_HTML = "a|b|i|u|s|em|strong|sub|sup|code|span|div|img|ul|li|h[1-6]|blockquote|html|body|iframe|footer"
_TABLES = "table|caption|thead|tbody|tfoot|tr|th|td"
_MARKUP = re.compile(rf"(?!</?(?:{_HTML}|{_TABLES})>)[^\w\s▁].*[^\W\d_].*[^\w\s]|<\|.+\|>")
_FIRST_WORD = re.compile(r"\W{0,8}(\w{1,64})")
# Templates look these up, so they have to keep their spelling.
_KEYS = {"role", "content", "type", "function", "name", "description", "parameters", "text", "tool_call_id"}


class ControlTokens:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self._inner = inner
        self._spellings = {
            token_id: token.content
            for token_id, token in inner.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or _MARKUP.fullmatch(token.content))
        }
        texts = self._spellings.values()
        symbols = "".join({text[0] for text in texts if not text[0].isalnum()} | {"<"})
        # A run of symbols gets one mark, so that there are hardly more marks than tokens.
        starts = [f"[{re.escape(symbols)}]+", *(_start_of(text) for text in texts if text[0].isalnum())]
        self._start = re.compile("|".join(starts))
        self._first_words = {word[1] for text in texts if (word := _FIRST_WORD.match(text))} - _KEYS

    def mark(self, chat: Chat) -> Chat:
        messages = list(map(self._mark_message, chat.messages))
        variables = {name: self._mark_variable(name, value) for name, value in chat.variables.items()}
        return chat._replace(messages=messages, tools=self._mark(chat.tools), variables=variables)

    def could_spell(self, text: str) -> bool:
        return bool(self._mark(text) != text)

    def agree(self, text: str, token_ids: list[int], marked: str) -> bool:
        """Whether each control token among the ids of `text` is also there once the chat has its marks."""
        counts = Counter(map(self._spellings.get, filter(self._spellings.__contains__, token_ids)))
        # A normalizer can make a token of other characters, so the ids may have more than the text.
        return all(marked.count(each) == text.count(each) >= count for each, count in counts.items() if each)

    def encode(self, marked: str) -> list[int]:
        twin, own_ids = self._twin
        (encoding,) = twin.encode_batch_fast([marked], add_special_tokens=False)
        return [own_ids.get(token, token) for token in encoding.ids]

    def _mark_message(self, message: Message) -> Message:
        if message["role"] not in _TRUSTED_ROLES:
            return dict(self._mark(message), role=message["role"])
        if "tool_calls" not in message:
            return message
        # A template may look a result's call up by its id, so the two must stay alike.
        calls = (
            call | {"id": self._mark(call["id"])} if "id" in call else call for call in message["tool_calls"]
        )
        return message | {"tool_calls": list(calls)}

    def _mark_variable(self, name: str, value: object) -> object:
        if not isinstance(value, str):
            return self._mark(value)
        # A template compares a setting with its own words, and `eos_token` is meant to be a token.
        return value if name.endswith("_token") else self._mark_starts(value)

    def _mark(self, value: Any) -> Any:
        if isinstance(value, str):
            # The template may supply a token's start, as Qwen3-Coder's does with '<' ~ key ~ '>'.
            word = _FIRST_WORD.match(value)
            if word and word[1] in self._first_words:
                value = value[: word.start(1)] + MARK + value[word.start(1) :]
            return self._mark_starts(value)
        if isinstance(value, dict):
            return {self._mark(key): self._mark(inner) for key, inner in value.items()}
        return type(value)(map(self._mark, value)) if type(value) in (list, tuple) else value

    def _mark_starts(self, text: str) -> str:
        # With a function, `subn` lets other threads run.
        marked, count = self._start.subn(lambda start: start[0] + MARK, text, _MAX_MARKS + 1)
        if count > _MAX_MARKS:
            raise InputError(
                f"a text may have at most {_MAX_MARKS:,} places where a special token could begin"
            )
        return marked

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """It shares the vocabulary, but numbers added tokens anew, so the model's ids come with it."""
        if not self._inner.is_fast:
            raise InputError("a message spells a special token, which this tokenizer cannot read as text")
        backend = self._inner.backend_tokenizer
        twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer = normalizers.Sequence(
            [normalizers.Replace(MARK, ""), *filter(_is_set, [backend.normalizer])]
        )
        # Some vocabularies, such as Unigram's, have the tokens too, and would put them together again.
        whole = [
            _start_of(text)
            for token_id, text in self._spellings.items()
            if any(piece.id == token_id for piece in backend.model.tokenize(text))
        ]
        cut = pre_tokenizers.Split(tokenizers.Regex("|".join(whole)), "isolated") if whole else None
        twin.pre_tokenizer = pre_tokenizers.Sequence([*filter(_is_set, [backend.pre_tokenizer, cut])])
        added = self._inner.added_tokens_decoder
        twin.add_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                if token_id in self._spellings
                else token
                for token_id, token in added.items()
            ]
        )
        return twin, {twin.token_to_id(token.content): token_id for token_id, token in added.items()}


def _start_of(text: str) -> str:
    """A pattern for the first character of `text`, where the rest follows."""
    return f"{re.escape(text[0])}(?={re.escape(text[1:])})"


def _is_set(step: object) -> bool:
    return step is not None
