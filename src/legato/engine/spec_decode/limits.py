"""How many drafts a launch has room for."""

from collections.abc import Sequence

from legato.engine.decoder import Limits
from legato.engine.sequence_group import Choice

_FEWEST_TOKENS = 3  # a shorter launch, as between the chunks of a prompt, cannot repay its setup


def room_for_drafts(batch: Sequence[Choice], limits: Limits, max_rows: int) -> int:
    """For each member. A mask needs the host between any two tokens, so it leaves none."""
    if limits.tokens < _FEWEST_TOKENS or any(choice.masked for choice in batch):
        return 0
    return max_rows // len(batch) - 1
