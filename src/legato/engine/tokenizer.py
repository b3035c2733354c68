"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from legato.checkpoint.checkpoint import Checkpoint
from legato.engine import checks
from legato.engine.messages import normalise
from legato.errors import CheckpointError, InputError, TooLongError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

_SUSPICIOUS_CHARACTERS_PER_TOKEN = 8  # twice those of prose, so that hardly any prompt is read twice
_PIECE_CHARACTERS = 2**14
_TOKENS_PER_CUT = 128  # far more than cutting a text in two can add

# How a raw byte is spelled in a token's name: by SentencePiece, and by byte-level BPE.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class Tokenizer:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self.inner = inner
        self.id_limit = max(inner.get_vocab().values()) + 1
        self.end_tokens = frozenset(() if inner.eos_token_id is None else (inner.eos_token_id,))
        self._token_bytes: dict[tuple[int, bool], bytes] = {}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = ascii(text[max(0, error.start - 12) : error.end])
            raise InputError(f"the prompt is not valid Unicode at the end of {near}") from None
        # The wrapper is slower, but it undoes any truncation or padding that the backend was left with.
        backend = self.inner.backend_tokenizer if self.inner.is_fast else None
        if backend is None or backend.truncation or backend.padding:
            return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        (encoding,) = backend.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )  # frees the GIL
        token_ids: list[int] = encoding.ids
        return token_ids

    def encode_prompt(self, text: str, context: int, add_special_tokens: bool = True) -> list[int]:
        if self.surely_exceeds(text, context):
            raise TooLongError(
                f"the prompt has {len(text):,} characters, "
                f"which make more tokens than the {context:,} that the context holds"
            )
        return self.encode(text, add_special_tokens)

    def encode_chat(
        self, messages: object, tools: object, variables: object, context: int
    ) -> tuple[str, list[int]]:
        text = self.render_chat(messages, tools, variables)
        # The template writes BOS itself, if the model wants one.
        return text, self.encode_prompt(text, context, add_special_tokens=False)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Reads only as much of a suspiciously long text as it takes to tell, and none of any other."""
        if len(text) <= max(2 * _PIECE_CHARACTERS, _SUSPICIOUS_CHARACTERS_PER_TOKEN * tokens):
            return False
        pieces = (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
        counts = (len(self.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT for piece in pieces)
        return any(total > tokens for total in accumulate(counts))

    def render_chat(self, messages: object, tools: object, variables: object) -> str:
        if not self.inner.chat_template:
            raise InputError("this model has no chat template, so give it plain text with generate")
        conversation, options = normalise(messages), _template_options(tools, variables)
        try:
            return str(self.inner.apply_chat_template(conversation, tokenize=False, **options))
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken on line {error.lineno}: {error}") from error
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template rejected these messages: {error}") from error

    def token_bytes(self, token: int, skip_special: bool = True) -> bytes:
        """What `token` adds in the middle of a text, which may be part of a character."""
        if (known := self._token_bytes.get((token, skip_special))) is None:
            known = self._token_bytes[token, skip_special] = self._spell(token, skip_special)
        return known

    def token_text(self, token: int) -> str:
        return self.token_bytes(token, skip_special=False).decode(errors="replace")

    def _spell(self, token: int, skip_special: bool) -> bytes:
        alone = self._decode([token], skip_special)
        if _REPLACEMENT in alone:
            name = str(self.inner.convert_ids_to_tokens(token))
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF_LETTER for letter in name):
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        # SentencePiece drops the space that starts a text, so read the second of two copies.
        return self._decode([token, token], skip_special)[len(alone) :].encode()

    def _decode(self, token_ids: list[int], skip_special: bool) -> str:
        # This runs between tokens, and the wrapper in transformers takes several times as long as the work.
        if self.inner.is_fast:
            return str(self.inner.backend_tokenizer.decode(token_ids, skip_special))
        return str(self.inner.decode(token_ids, skip_special, clean_up_tokenization_spaces=False))


def _template_options(tools: object, variables: object) -> dict[str, Any]:
    if not isinstance(variables, Mapping | None):
        raise checks.must_be("chat_template_kwargs", "a dict", variables)
    options = {"add_generation_prompt": True, **(variables or {})}
    if "chat_template" in options:  # transformers would run it, and a server's client may have sent it
        raise InputError(
            "chat_template_kwargs holds the template's variables, and cannot replace the template"
        )
    if tools:
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
            raise checks.must_be("tools", "a list of dicts", tools)
        options["tools"] = list(tools)
    return options


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """None if the folder has no vocabulary, for which transformers would make up an empty tokenizer."""
    folder = checkpoint.folder
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    try:
        # Given the config, transformers does not read config.json again, in fewer encodings than we do.
        return Tokenizer(
            AutoTokenizer.from_pretrained(folder, config=checkpoint.config, trust_remote_code=False)
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot read the tokenizer in {folder}: {cause}") from error
