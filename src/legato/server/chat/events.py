"""What the reply to a chat is made of.

Each choice has reasoning, then text and calls, then one `EndEvent`. No text or reasoning is empty.
The engine's `TokenEvent`, with the id and the logprobs, follows the events that its token completes.
"""

from typing import Literal, NamedTuple

from legato.engine.events import TokenEvent, Usage
from legato.engine.outputs import FinishReason, StopReason


class ReasoningEvent(NamedTuple):
    choice: int
    text: str


class TextEvent(NamedTuple):
    choice: int
    text: str


class CallEvent(NamedTuple):
    choice: int
    number: int  # among the calls of its choice, from 0
    id: str
    name: str
    arguments: str  # a JSON object


class EndEvent(NamedTuple):
    choice: int
    reason: FinishReason | Literal["calls"]  # the last is a "stop" after one call or more
    stop_reason: StopReason
    usage: Usage


ChatEvent = ReasoningEvent | TextEvent | CallEvent | TokenEvent | EndEvent
