"""What a caller gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

FinishReason = Literal["stop", "length"]
StopReason = str | int | None  # the entry of `stop` or `stop_token_ids` that ended the reply


class TextPiece(str):
    """The text that one token adds to a stream. It is empty while that text is held back."""

    token_ids: list[int]
    finish_reason: FinishReason | None  # set on the last piece only
    stop_reason: StopReason

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        finish_reason: FinishReason | None = None,
        stop_reason: StopReason = None,
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.token_ids = list(token_ids)
        piece.finish_reason = finish_reason
        piece.stop_reason = stop_reason
        return piece


@dataclass
class CompletionOutput:
    """One reply. `token_ids` includes the tokens that stopped it, and `text` leaves them out."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: StopReason


@dataclass
class RequestOutput:
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


def join_pieces(pieces: Sequence[TextPiece]) -> CompletionOutput:
    token_ids = [token for piece in pieces for token in piece.token_ids]
    return CompletionOutput(0, "".join(pieces), token_ids, pieces[-1].finish_reason, pieces[-1].stop_reason)
