"""Logprobs in the shapes of the two endpoints."""

import codecs
from collections.abc import Callable
from typing import Any

from legato.engine.outputs import Logprob, Logprobs

TokenBytes = Callable[[int], bytes]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def chat_logprobs(token_id: int, logprobs: Logprobs, top: int, token_bytes: TokenBytes) -> dict[str, Any]:
    def entry(token: int) -> dict[str, Any]:
        spelled = token_bytes(token)
        return {"token": _name(token, spelled), "logprob": _finite(logprobs[token]), "bytes": list(spelled)}

    likeliest = [entry(token) for token in _likeliest(logprobs, top)]
    return {"content": [entry(token_id) | {"top_logprobs": likeliest}], "refusal": None}


def ranked_logprobs(logprobs: Logprobs | None) -> dict[int, dict[str, Any]] | None:
    """One position of vLLM's `prompt_logprobs`."""
    if logprobs is None:
        return None
    return {token: entry._asdict() | {"logprob": _finite(entry)} for token, entry in logprobs.items()}


class CompletionLogprobs:
    """Follows one choice's tokens, to know where each stands in the text."""

    def __init__(self, top: int, token_bytes: TokenBytes) -> None:
        self._top = top
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def of_prompt(
        self, text: str, token_ids: list[int], logprobs: list[Logprobs | None]
    ) -> list[dict[str, Any]]:
        encoded, at, parts = text.encode(), 0, []
        for token_id, position in zip(token_ids, logprobs, strict=True):
            # The tokenizer may have added a BOS or a leading space, which the text lacks.
            spelled = self._token_bytes(token_id)
            shown = next(s for s in (spelled, spelled.removeprefix(b" "), b"") if encoded.startswith(s, at))
            parts.append(self._part(token_id, position, shown))
            at += len(shown)
        self._offset = len(text)
        self._utf8.reset()
        return parts

    def of_token(self, token_id: int, logprobs: Logprobs) -> dict[str, Any]:
        return self._part(token_id, logprobs, self._token_bytes(token_id))

    def _part(self, token_id: int, logprobs: Logprobs | None, shown: bytes) -> dict[str, Any]:
        offset = self._offset
        self._offset += len(self._utf8.decode(shown))
        top = None
        if logprobs is not None:
            tokens = [*_likeliest(logprobs, self._top), token_id]
            top = {_name(token, self._token_bytes(token)): _finite(logprobs[token]) for token in tokens}
        return {
            "tokens": [_name(token_id, self._token_bytes(token_id))],
            "token_logprobs": [None if logprobs is None else _finite(logprobs[token_id])],
            "top_logprobs": [top],
            "text_offset": [offset],
        }


def _likeliest(logprobs: Logprobs, top: int) -> list[int]:
    ranked = sorted((entry.rank, token) for token, entry in logprobs.items() if entry.rank is not None)
    return [token for rank, token in ranked if rank <= top]


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _IMPOSSIBLE)


def _name(token_id: int, spelled: bytes) -> str:
    """Names are keys, so parts of characters must not all become U+FFFD."""
    try:
        return spelled.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
