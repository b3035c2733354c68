"""Lets a parser be written as if it had the whole text.

A method that may need more text is a generator, which pauses until that text has come. It decides nothing
before then, so the result cannot depend on how the text was split.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]

_JSON_STRUCTURE = re.compile(r'[][{}"]')
_STRING_STRUCTURE = re.compile(r'["\\]')


class MalformedError(Exception):
    """The text is not what its opening promised."""


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def skip_space(self) -> Reading[None]:
        while (yield from self._has(1)) and self.text[self.at].isspace():
            self.at += 1

    def sees(self, marker: str) -> Reading[bool]:
        while not self.ended and len(self.text) - self.at < len(marker):
            if not marker.startswith(self.text[self.at :]):
                return False
            yield
        return self.text.startswith(marker, self.at)

    def accept(self, marker: str) -> Reading[bool]:
        """Step over any space and `marker`, or else stay."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.sees(marker)
        self.at = self.at + len(marker) if found else start
        return found

    def expect(self, marker: str) -> Reading[None]:
        if not (yield from self.accept(marker)):
            raise MalformedError

    def read_until(self, marker: str) -> Reading[str]:
        """The text before `marker`, which is stepped over too."""
        start = self.at
        while (end := self.text.find(marker, self.at)) < 0:
            if self.ended:
                raise MalformedError
            self.at = max(start, len(self.text) - len(marker))
            yield
        self.at = end + len(marker)
        return self.text[start:end]

    def read_object(self) -> Reading[dict[str, Any]]:
        """A JSON object. It is read by its brackets, since its strings may hold any marker."""
        yield from self.expect("{")
        start, depth = self.at - 1, 1
        while depth:
            found = yield from self._next(_JSON_STRUCTURE)
            if found == '"':
                yield from self._skip_string()
            else:
                depth += 1 if found in "[{" else -1
        return dict(load_json(self.text[start : self.at]))

    def pass_on(self, emit: Callable[[str], None], markers: Sequence[str]) -> Reading[str | None]:
        """Emit text as it comes, up to the first marker; return that marker, or None at the end.

        The cursor stays before the marker and any space that leads up to it.
        """
        while True:
            text = self.text[self.at :]
            found = [(text.find(marker), marker) for marker in markers if marker in text]
            end, marker = min(found) if found else (len(text), None)
            if marker is None and not self.ended:
                end = _start_of_unfinished(text, markers)
            if marker or (markers and not self.ended):
                end = len(text[:end].rstrip())
            emit(text[:end])
            self.text, self.at = text[end:], 0
            if marker or self.ended:
                return marker
            yield

    def _has(self, count: int) -> Reading[bool]:
        while len(self.text) - self.at < count and not self.ended:
            yield
        return len(self.text) - self.at >= count

    def _next(self, pattern: re.Pattern[str]) -> Reading[str]:
        while not (found := pattern.search(self.text, self.at)):
            self.at = len(self.text)
            if not (yield from self._has(1)):
                raise MalformedError
        self.at = found.end()
        return found[0]

    def _skip_string(self) -> Reading[None]:
        while (yield from self._next(_STRING_STRUCTURE)) == "\\":
            if not (yield from self._has(1)):
                raise MalformedError
            self.at += 1


def load_json(text: str) -> Any:
    """The value of `text`, if it can be written as JSON in UTF-8 again. Line breaks in strings are let by."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


def _start_of_unfinished(text: str, markers: Sequence[str]) -> int:
    """Where the tail begins that may yet grow into a marker."""
    start = len(text)
    for marker in markers:
        at = text.rfind(marker[0])  # no marker repeats its first character
        if at >= 0 and marker.startswith(text[at:]):
            start = min(start, at)
    return start
