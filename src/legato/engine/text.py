"""Tokens become text as they arrive. Text is held back while a later token could still change it."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable


class Text:
    """Gives whole characters, up to the first stop string. A character that is cut short is dropped."""

    def __init__(self, stops: Iterable[str], before: bytes = b"") -> None:
        """A character that `before` began is completed."""
        self.stops = StopStrings(stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(before)

    def add(self, data: bytes, hidden: bytes, may_stop: bool) -> str:
        """`data` may end with `hidden`, a special token that the text leaves out."""
        if hidden and data.endswith(hidden):
            return self.stops.add(self._utf8.decode(data.removesuffix(hidden)), hidden.decode(), may_stop)
        return self.stops.add(self._utf8.decode(data), "", may_stop)


class StopStrings:
    """Passes text on, up to the first stop string. One that spells a hidden token matches that token too."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.held = ""  # text that may turn out to begin a stop string
        self.found: str | None = None
        self._stops = tuple(sorted(stops))
        self._shown = _Search(self._stops, "")
        # Once a hidden token is part of a stop string, a second search reads the text with such tokens in it.
        self._spelling: set[str] = set()  # the stop strings that it is for
        self._spelled: _Search | None = None
        self._visible = ""  # "1" for each character of its tail that is shown, and "0" for the others

    def add(self, text: str, hidden: str, may_stop: bool) -> str:
        if not self._stops:
            return text
        if hidden:
            self._spelling.update(stop for stop in self._stops if hidden in stop)
        if self._spelling and not self._spelled:
            self._spelled, self._visible = _Search(self._stops, self.held), "1" * len(self.held)
        matches, hold = self._shown.add(text), len(self._shown.tail)
        if self._spelled:
            visible = self._visible + "1" * len(text) + "0" * len(hidden)
            spelled = [match for match in self._spelled.add(text + hidden) if match[1] in self._spelling]
            matches += [(-visible[start:].count("1"), stop) for start, stop in spelled]
            self._visible = visible[len(visible) - len(self._spelled.tail) :]
            hold = max(hold, self._visible.count("1"))
        text = self.held + text
        if matches and may_stop:
            start, self.found = min(matches)
            self.held = ""
            return text[: len(text) + start]
        self.held = text[len(text) - hold :]
        return text[: len(text) - hold]


class _Search:
    """Keeps the longest end of its text that begins a stop string. Each character leaves that tail once."""

    def __init__(self, sorted_stops: tuple[str, ...], tail: str) -> None:
        self.tail = tail
        self._stops = sorted_stops

    def add(self, text: str) -> list[tuple[int, str]]:
        """The stop strings that end in `text`, each after its start as a negative index."""
        old, text = len(self.tail), self.tail + text
        self.tail = text
        while not self._begins_a_stop(self.tail):
            self.tail = self.tail[1:]
        ends = [end for end in range(old + 1, len(text) + 1) if text.endswith(self._stops, 0, end)]
        pairs = ((end, stop) for end in ends for stop in self._stops)
        return [(end - len(stop) - len(text), stop) for end, stop in pairs if text.endswith(stop, 0, end)]

    def _begins_a_stop(self, text: str) -> bool:
        following = bisect_right(self._stops, text)
        return following < len(self._stops) and self._stops[following].startswith(text)
