"""Where each token of a completion starts in the returned text: `text_offset`."""

import codecs
from collections import deque
from typing import Any

from legato.engine.request import Request


def echo(request: Request, with_offsets: bool) -> tuple[str, list[int]]:
    """A prompt's text, and the offsets of its tokens if they are asked for."""
    text, tokenizer = request.prompt, request.tokenizer
    if text is not None and not with_offsets:
        return text, []
    if text is not None and tokenizer and tokenizer.inner.is_fast:
        # Only the tokenizer knows what it added, stripped or normalised.
        offsets, reached = [], 0
        for start, end in tokenizer.inner(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]:
            start = start if end else reached  # a token that was added has no span
            skipped = text[reached:start]  # and others' may leave out their leading spaces
            offsets.append(start - (len(skipped) - len(skipped.rstrip())))
            reached = max(reached, end)
        return text, offsets
    detokenizer = _Detokenizer(request, skip_special=text is not None)
    starts, pieces = zip(*map(detokenizer.add, request.packed_prompt), strict=True)
    return "".join(pieces), list(starts)


class ReplyOffsets:
    """Holds a token's logprobs back for as long as its text is, since a stop string may yet cut that text."""

    def __init__(self, request: Request, start: int) -> None:
        self._text = _Detokenizer(request, request.params.skip_special_tokens)
        for token in request.packed_prompt[-3:]:  # which may end in the middle of a character
            self._text.add(token)
        self._text.length = start
        self._returned = start
        self._waiting: deque[tuple[int, dict[str, Any]]] = deque()

    def add(self, token: int, logprobs: dict[str, Any], released: str, last: bool) -> list[dict[str, Any]]:
        """The positions whose offsets are now certain."""
        offset, _ = self._text.add(token)
        self._waiting.append((offset, logprobs))
        self._returned += len(released)
        certain = []
        while self._waiting and (last or self._waiting[0][0] <= self._returned):
            offset, position = self._waiting.popleft()
            certain.append(position | {"text_offset": [min(offset, self._returned)]})
        return certain


class _Detokenizer:
    def __init__(self, request: Request, skip_special: bool) -> None:
        self.length = 0
        self._tokenizer = request.tokenizer
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> tuple[int, str]:
        """A token's offset, and the text that it completes."""
        data = self._tokenizer.token_bytes(token, self._skip_special) if self._tokenizer else b""
        offset, text, own = self.length, self._utf8.decode(data), data.decode(errors="replace")
        self.length += len(text)
        # A character that earlier tokens left unfinished comes first, as U+FFFD.
        return (self.length - len(own) if text.endswith(own) else offset), text
