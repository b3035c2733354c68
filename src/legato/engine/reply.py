"""A sequence's tokens become text, until something ends the reply."""

from array import array

from legato.backends.protocol import SampledToken
from legato.engine.outputs import FinishReason, PackedLogprobs, StopReason
from legato.engine.request import Request
from legato.engine.text import Text
from legato.engine.thinking import Block, Phase

_MAX_UNFINISHED_BYTES = 3  # of one UTF-8 character


class Reply:
    def __init__(self, request: Request) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_reason: StopReason = None
        self.answer: list[str] = []  # in pieces, and only if there is a grammar to check it
        self._request = request
        self._length = 0
        stops, thinking = request.params.stop or (), request.thinking
        before = b"".join(map(request.token_bytes, request.packed_prompt[-_MAX_UNFINISHED_BYTES:]))
        self._answer = Text(stops, b"" if request.grammar else before)  # a grammar starts a new character
        self.block = Block(thinking, request.grammar is not None) if thinking else None
        if thinking:
            # A stop string that holds the closer can be meant for nothing but the end of the thinking.
            self._thought = Text(stop for stop in stops if thinking.closer in stop)

    @property
    def thinking(self) -> bool:
        return self.block is not None and self.block.phase in (Phase.THINKING, Phase.CLOSED)

    def add(self, token: int) -> str:
        """The text that `token` releases."""
        request, block = self._request, self.block
        self._length += 1
        if stopped := token in request.sampling.stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (request.params.stop_token_ids or ()) else None
        elif self._length == request.max_tokens:
            self.finish_reason = "length"
        data = hidden = b""
        if request.tokenizer and (not stopped or request.params.include_stop_str_in_output):
            data = request.tokenizer.token_bytes(token, request.params.skip_special_tokens)
            if not data:
                data = request.token_bytes(token)
                hidden = b"" if data.decode() in request.markers else data
        thought = ""
        if request.thinking and block and not block.over:
            inside, data = block.read(data, last=bool(self.finish_reason))
            thought = self._write(self._thought, inside, hidden, whole=block.over)
            thought = thought if request.thinking.shown else ""
            if self._thought.stops.found:
                return thought
        answer = self._write(self._answer, data, hidden, whole=False)
        if request.grammar:
            self.answer.append("" if stopped else answer)
        return thought + answer

    def _write(self, text: Text, data: bytes, hidden: bytes, whole: bool) -> str:
        """Nothing is held back of a text that is now `whole`, or of a reply that is."""
        released = text.add(data, hidden, may_stop=self._length > self._request.params.min_tokens)
        if text.stops.found:
            self.finish_reason, self.stop_reason = "stop", text.stops.found
            released += text.stops.found if self._request.params.include_stop_str_in_output else ""
        return released + text.stops.held if whole or self.finish_reason else released


def pack_logprobs(sampled: SampledToken, request: Request) -> PackedLogprobs:
    token_ids, values = zip(
        (sampled.token, sampled.logprob), *sampled.top_logprobs, *sampled.named, strict=True
    )
    return PackedLogprobs(array("i", token_ids), array("d", values), sampled.ranks, request.token_text)
