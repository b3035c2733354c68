"""Splits one choice's text into reasoning, content and tool calls."""

import re
from dataclasses import dataclass, field

from legato.engine.prompts.messages import ToolCall
from legato.engine.thinking import Thinking
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.fences import Fences
from legato.server.parsing.parameters import Tools
from legato.server.parsing.tool_formats import ToolFormat

_BLANK_LINES = re.compile(r"\A\s*\n")
_FIRST_KEY = re.compile(r'\{\s*"\w*\s*\Z')
_OPENING_CHARACTERS = 128  # from an opener to the first key of its call
_SPAN_CHARACTERS = 128  # from the end of a call to that of the inline code that shows it


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Text passes as soon as it cannot be a marker. A call comes whole, or as content if it is malformed.

    With `leading_only`, an answer that does not begin with a call is all content.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        tool_format: ToolFormat | None,
        tools: Tools,
        leading_only: bool = False,
    ) -> None:
        self._cursor = Cursor()
        self._thought = _Thought(tool_format, tools)
        self._answer = _Answer(tool_format, tools, leading_only)
        self._thinking = self._read_thinking(thinking) if thinking else None  # until the answer starts

    def feed(self, text: str, last: bool = False, cut_off: bool = False) -> Parsed:
        """What `text` adds to the reply. A reply is `cut_off` if the model has not chosen to end it."""
        answer, reasoning = self._answer, ""
        if self._thinking:
            self._thought.cut_off = cut_off
            self._cursor.add(text, last)
            if next(self._thinking, "done"):
                self._thinking, text = None, self._cursor.rest()
            reasoning = self._thought.take()
        if not self._thinking:
            answer.feed(text, last)
            if last:
                answer.finish()
        calls, answer.calls = answer.calls, []
        return Parsed(reasoning, answer.take(), calls)

    def _read_thinking(self, thinking: Thinking) -> Reading[None]:
        cursor, thought = self._cursor, self._thought
        if (yield from cursor.accept(thinking.opener)) or thinking.begun:
            # As in the engine, the first closer ends the thinking, wherever it stands.
            closer = yield from cursor.find((thinking.closer,), thought.feed)
            cursor.at += len(closer)
            thought.feed("", last=True)
            self._answer.calls = thought.finish(closed=bool(closer))
            self._answer.after_markup = True


class _Section:
    """The thinking or the answer, as text and calls."""

    def __init__(self, tool_format: ToolFormat | None, tools: Tools) -> None:
        self.calls: list[ToolCall] = []
        self._format, self._tools = tool_format, tools
        self._cursor, self._fences = Cursor(), Fences()
        self._ready: list[str] = []
        self._held: list[str] = []  # the space since the last word, which may turn out to lead to markup
        self._has_words = False
        self._reading = self._read()

    def feed(self, text: str, last: bool = False) -> None:
        if self._format is None:
            self._add_text(text)
        else:
            self._cursor.add(text, last)
            next(self._reading, None)

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text

    def _read(self) -> Reading[None]:
        cursor, tool_format = self._cursor, self._format
        if tool_format and tool_format.openers:
            while opener := (yield from cursor.find(tool_format.openers, self._add_prose)):
                if self._fences.in_code():
                    self._add_prose((yield from cursor.take(len(opener))))
                else:
                    yield from self._read_calls(tool_format)
        self._format = None  # all that is left, or still to come, is text
        self._add_text(cursor.rest())

    def _read_calls(self, tool_format: ToolFormat) -> Reading[bool]:
        """What fails to be a call is text, and is not searched for calls again."""
        cursor, start = self._cursor, self._cursor.at
        try:
            calls = yield from tool_format.read(cursor, self._tools)
        except MalformedError:
            calls = []
            _back_to_swallowed_opener(cursor, start, tool_format.openers)
        text = cursor.between(start, cursor.at)
        valid = calls and all(call.name in self._tools for call in calls)
        if valid and not (yield from self._span_closes()):
            self._add_calls(calls, text)
            return True
        self._add_text(text)
        self._fences.add(text[:1] + text[len(text.rstrip()) :])  # a fence in its values opens nothing
        return False

    def _span_closes(self) -> Reading[bool]:
        """Whether inline code that began before a call ends soon after it. A lone backtick opens none."""
        cursor, start, span = self._cursor, self._cursor.at, self._fences.span
        if not span:
            return False
        found = yield from cursor.find((span, "\n"), limit=start + _SPAN_CHARACTERS)
        cursor.back_to(start)
        return found == span

    def _add_prose(self, text: str) -> None:
        self._fences.add(text)
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        if words := text.strip():
            start = text.index(words[0])
            self._ready += self._space("".join(self._held) + text[:start]), words
            self._held, self._has_words = [text[start + len(words) :]], True
        else:
            self._held.append(text)

    def _space(self, held: str) -> str:
        """What to send of the text that was held before a word."""
        raise NotImplementedError

    def _add_calls(self, calls: list[ToolCall], text: str) -> None:
        raise NotImplementedError


class _Thought(_Section):
    """A call is only thought about, unless the model forgets to close the block and ends with it."""

    cut_off = False

    def finish(self, closed: bool) -> list[ToolCall]:
        if closed or self.cut_off or not self.calls:
            held = self._space("".join(self._held))
            self._ready.append(held.rstrip() if closed else held)
        return self.calls

    def _space(self, held: str) -> str:
        self.calls = []
        return held if self._has_words else _BLANK_LINES.sub("", held)

    def _add_calls(self, calls: list[ToolCall], text: str) -> None:
        self.calls += calls
        self._held.append(text)


class _Answer(_Section):
    def __init__(self, tool_format: ToolFormat | None, tools: Tools, leading_only: bool) -> None:
        super().__init__(tool_format, tools)
        self.after_markup = False
        self._leading_only = leading_only
        self._space_before_calls = ""

    def finish(self) -> None:
        if not self.after_markup:
            self._ready += self._held
            self._held = []

    def _read(self) -> Reading[None]:
        if tool_format := self._format:
            leads = self._leading_only and (yield from self._cursor.next_is(*tool_format.openers))
            called = (leads or tool_format.may_open_bare) and (yield from self._read_calls(tool_format))
            if self._leading_only and not called:
                self._format = None
        yield from super()._read()

    def _add_text(self, text: str) -> None:
        if self._format or self.after_markup or self._held:
            super()._add_text(text)
            if self._format is None:
                self.finish()  # no call can follow, so no space need wait
        else:
            self._ready.append(text)

    def _space(self, held: str) -> str:
        """Markup takes the space around it along, but words stay apart and an indent stays."""
        if not self.after_markup:
            return held
        self.after_markup = False
        if self._has_words:
            return held or self._space_before_calls or "\n"
        return "" if held == " " else _BLANK_LINES.sub("", held)

    def _add_calls(self, calls: list[ToolCall], text: str) -> None:
        self.calls += calls
        self._space_before_calls, self._held = "".join(self._held), []
        self.after_markup = True


def _back_to_swallowed_opener(cursor: Cursor, start: int, openers: tuple[str, ...]) -> None:
    """A string that lacks its closing quote runs on to the first key of the next call."""
    start = max(start + 1, cursor.at - _OPENING_CHARACTERS)
    tail = cursor.between(start, max(start, cursor.at))
    if _FIRST_KEY.search(tail) and (at := max(map(tail.rfind, openers), default=-1)) >= 0:
        cursor.back_to(start + at)
