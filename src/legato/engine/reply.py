"""A request's tokens become text pieces, until something ends the reply."""

from collections.abc import Generator

from legato.engine.outputs import TextPiece
from legato.engine.request import Request
from legato.engine.scheduler import Scheduler
from legato.engine.text import Detokenizer, StopStrings
from legato.engine.tokenizer import Tokenizer


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self._request = request
        self._detokenizer = Detokenizer(tokenizer, request.prompt_token_ids) if tokenizer else None
        self._stops = StopStrings(request.stop)

    def stream(self, scheduler: Scheduler) -> Generator[TextPiece, None, None]:
        try:
            while not (piece := self._piece(scheduler.next_token(self._request))).finish_reason:
                yield piece
        finally:
            scheduler.release(self._request)
        # The backend is free by now, so a caller need not read past the last piece.
        yield piece

    def _piece(self, token: int) -> TextPiece:
        request, stops = self._request, self._stops
        if token in request.draw.stop_tokens:
            return TextPiece(stops.held, [token], "stop", token if token in request.stop_token_ids else None)
        text = stops.add(self._detokenizer.add(token)) if self._detokenizer else ""
        if stops.found is not None:
            return TextPiece(text, [token], "stop", stops.found)
        if not request.tokens_left:
            return TextPiece(text + stops.held, [token], "length")
        return TextPiece(text, [token])
