"""For dialects whose reply is a row of items, each of which opens, grows and closes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from io import StringIO
from typing import Literal, assert_never

from legato.engine.events import PromptEvent, TokenEvent
from legato.engine.request import Request
from legato.server.chat.events import (
    ArgumentsEvent,
    CallEndEvent,
    CallStartEvent,
    EndEvent,
    ReasoningEvent,
    TextEvent,
)
from legato.server.chat.prepared import PreparedChat
from legato.server.dialects.encoding import encode
from legato.server.dialects.fields import Body
from legato.server.http.body import Json
from legato.server.http.errors import HttpError
from legato.server.http.generation import Batch

Kind = Literal["reasoning", "text"] | CallStartEvent


class ItemTranslation(ABC):
    """It keeps each item's text, and the events that a stream has yet to send."""

    def __init__(self, body: Body, chat: PreparedChat) -> None:
        self.requests: Sequence[Request] = [chat.request.with_priority(body.priority)]
        self.streamed = body.stream
        self.blocks = chat.blocks
        self.held = 0
        self.ignored: Collection[str] = ()
        self._read = chat.read
        self._unsent: list[bytes] = []
        self._kind: Kind | None = None  # of the open item
        self._text = StringIO()
        self._reasoning_tokens = 0

    @abstractmethod
    def _open(self, kind: Kind) -> None: ...

    @abstractmethod
    def _delta(self, text: str) -> None:
        """Only in a stream. It runs for every token, so `_open` encodes all that it can beforehand."""

    @abstractmethod
    def _close(self, kind: Kind, text: str, whole: bool) -> None: ...

    @abstractmethod
    def _end(self, end: EndEvent) -> None: ...

    @abstractmethod
    def _fail(self, error: HttpError) -> None: ...

    def _note_logprobs(self, token: TokenEvent) -> None:  # noqa: B027 (only some dialects have them)
        """Before the text that the token completes."""

    def take(self, events: Batch) -> Iterable[bytes]:
        for _, event in events:
            assert not isinstance(event, PromptEvent)
            if isinstance(event, TokenEvent):
                self._reasoning_tokens += event.thinking
                if event.packed:
                    self._note_logprobs(event)
            for each in self._read(event):
                match each:
                    case TextEvent():
                        self._add("text", each.text)
                    case TokenEvent():
                        pass
                    case ReasoningEvent():
                        self._add("reasoning", each.text)
                    case ArgumentsEvent():
                        self._add(self._kind, each.text)
                    case CallStartEvent():
                        self._switch(each)
                    case CallEndEvent():
                        self._switch(None, each.whole)
                    case EndEvent():
                        self._switch(None, whole=each.reason != "length")
                        self._end(each)
                    case _:
                        assert_never(each)
        unsent, self._unsent = self._unsent, []
        return unsent

    def closing(self, error: HttpError | None) -> bytes:
        if error:
            self._fail(error)
        return b"".join(self._unsent)

    def _send(self, name: str, fields: Json) -> None:
        if self.streamed:
            self._unsent += encode({"type": name, **fields}, b"event: %b\ndata: " % name.encode(), b"\n\n")

    def _add(self, kind: Kind | None, text: str) -> None:
        if kind != self._kind:
            self._switch(kind)
        self.held += self._text.write(text)
        if self.streamed:
            self._delta(text)

    def _switch(self, kind: Kind | None, whole: bool = True) -> None:
        if self._kind:
            self._close(self._kind, self._text.getvalue(), whole)
        self._kind, self._text = kind, StringIO()
        if kind:
            self._open(kind)


def event_start(name: str, fields: Json) -> bytes:
    """An event up to the place for one more field."""
    whole = b"".join(encode({"type": name, **fields}, b"event: %b\ndata: " % name.encode()))
    return whole.removesuffix(b"}") + b","
