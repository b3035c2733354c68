"""The block in which a model thinks before it answers."""

from dataclasses import dataclass

OPENER, CLOSER = "<think>", "</think>"


@dataclass(frozen=True)
class Thinking:
    """While a reply thinks, its stop strings and its grammar wait."""

    opener: str = OPENER
    closer: str = CLOSER
    begun: bool = False  # by the prompt; otherwise the reply may open the block at its start
    budget: int | None = None  # the tokens of thinking after which the closer is forced
    shown: bool = True  # whether the block is part of the reply's text
