"""A choice's tokens become text, until something ends the reply."""

from array import array

from legato.backends.protocol import Pick
from legato.engine.outputs import FinishReason, PackedLogprobs, StopReason
from legato.engine.request import Request
from legato.engine.text import Detokenizer, StopStrings
from legato.engine.tokenizer import Tokenizer


class Reply:
    def __init__(self, request: Request) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_reason: StopReason = None
        self._request = request
        self._length = 0
        self._stops = StopStrings(request.params.stop or ())
        tokenizer, skip = request.tokenizer, request.params.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt_token_ids, skip) if tokenizer else None

    def add(self, token: int) -> str:
        """The text that `token` releases."""
        request, stops = self._request, self._stops
        self._length += 1
        if token in request.draw.stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (request.params.stop_token_ids or ()) else None
            return stops.held
        text = self._detokenizer.add(token) if self._detokenizer else ""
        text = stops.add(text, may_stop=self._length > request.params.min_tokens)
        if stops.found is not None:
            self.finish_reason, self.stop_reason = "stop", stops.found
        elif self._length == request.max_tokens:
            self.finish_reason = "length"
            return text + stops.held
        return text


def pack_logprobs(pick: Pick, tokenizer: Tokenizer | None) -> PackedLogprobs:
    token_ids, values = zip((pick.token, pick.logprob), *pick.likeliest, strict=True)
    spell = tokenizer.token_text if tokenizer else None
    return PackedLogprobs(array("i", token_ids), array("d", values), len(pick.likeliest), spell)
