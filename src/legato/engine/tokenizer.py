"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from legato.engine.messages import normalise
from legato.errors import CheckpointError, InputError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# How a raw byte is spelled in a token's name: by SentencePiece, and by byte-level BPE.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class Tokenizer:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self.inner = inner
        self.id_limit = max(inner.get_vocab().values()) + 1
        self.end_tokens = frozenset(() if inner.eos_token_id is None else (inner.eos_token_id,))
        self._token_bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def render_chat(self, messages: object, variables: Mapping[str, Any]) -> str:
        if not self.inner.chat_template:
            raise InputError("this model has no chat template, so give it plain text with generate")
        conversation = normalise(messages)
        try:
            options = {"add_generation_prompt": True, **variables}
            return str(self.inner.apply_chat_template(conversation, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template rejected these messages: {error}") from error

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text: maybe part of a character, and nothing if special."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._spell(token)
        return self._token_bytes[token]

    def _spell(self, token: int) -> bytes:
        alone = self._decode([token])
        if _REPLACEMENT in alone:
            name = str(self.inner.convert_ids_to_tokens(token))
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF_LETTER for letter in name):
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        # SentencePiece drops the space that starts a text, so read the second of two copies.
        return self._decode([token, token])[len(alone) :].encode()

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.inner.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def open_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has no vocabulary, for which transformers would make up an empty tokenizer."""
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    try:
        return Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot read the tokenizer in {folder}: {cause}") from error
