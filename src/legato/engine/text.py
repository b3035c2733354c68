"""Tokens become text as they arrive. Text is held back while a later token could still change it."""

import codecs
from collections.abc import Sequence

from legato.engine.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3  # of one UTF-8 character


class Detokenizer:
    """Gives whole characters only: one that the prompt began is completed, and one cut short is dropped."""

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt_token_ids[-_MAX_UNFINISHED_BYTES:]:
            self.add(token)

    def add(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token, self._skip_special))


class StopStrings:
    """Passes text on, up to the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # text that may turn out to begin a stop string
        self.found: str | None = None

    def add(self, text: str, may_stop: bool) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if matches := [(text.find(stop), stop) for stop in self._stops if may_stop and stop in text]:
            start, self.found = min(matches)
            self.held = ""
        else:
            start = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
            self.held = text[start:]
        return text[:start]

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
