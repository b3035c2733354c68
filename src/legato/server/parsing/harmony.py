"""gpt-oss's Harmony. A reply is a series of messages, whose headers tell thinking, text and calls apart.

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from legato.engine.prompts.messages import ToolCall
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.json_calls import expect_no_more_keys
from legato.server.parsing.parts import Calls
from legato.server.parsing.values import JsonReader, dump

ENDS = ("<|end|>", "<|call|>", "<|return|>")
OPENERS = ("<|start|>", "<|channel|>")  # of a header, before which a model may forget to end its message
NEXT = "<|end|><|start|>assistant"

_MESSAGE = "<|message|>"
_HEADER_CHARACTERS = 512
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^<]*)")


class Header(NamedTuple):
    channel: str = "final"
    recipient: str | None = None  # and the type of the content, if no token stands between them


def read_header(cursor: Cursor) -> Reading[Header]:
    """Where there is none, the cursor stays and the text is the answer."""
    start = cursor.at
    if (yield from cursor.next_is(*OPENERS, "to=", _MESSAGE)):
        found = yield from cursor.find((_MESSAGE, *ENDS), limit=start + _HEADER_CHARACTERS)
        if found == _MESSAGE or cursor.truncated:
            text = cursor.between(start, cursor.at)
            cursor.at += len(found)
            channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text) if found else None
            return Header(channel[1] if channel else "final", recipient[1].strip() if recipient else None)
        cursor.back_to(start)
    return Header()


def read_harmony(cursor: Cursor, calls: Calls) -> Reading[None]:
    """A message for a tool. The model sends some on the channel of its thinking."""
    start = cursor.at
    if not (recipient := (yield from read_header(cursor)).recipient):
        cursor.back_to(start)
        yield from cursor.accept(*OPENERS)  # the rest is searched anew
        raise MalformedError
    name = recipient if recipient in calls.tools else recipient.removesuffix(" json")
    calls.name(name if name in calls.tools else recipient.split()[0])
    if not (yield from cursor.next_is("", *ENDS)) or cursor.truncated:  # no text is no arguments
        yield from JsonReader(cursor, calls.add).members()
        yield from expect_no_more_keys(cursor)
    calls.end()


def write_harmony(calls: Sequence[ToolCall]) -> str:
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return NEXT.join(header.format(name) + dump(arguments) for name, arguments in calls)
