"""What the engine asks of a backend."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from legato.plan.program import Program


@dataclass(frozen=True)
class Row:
    """A place in a sequence. Position p of the sequence lies in page `pages[p // PAGE_POSITIONS]`."""

    position: int  # of the next input token; the KV of all earlier positions is written
    pages: Sequence[int]  # they cover every position that the call may write


@dataclass(frozen=True)
class Draw:
    """How the decode loop picks tokens. The noise depends on the seed, position and token alone."""

    vocab_limit: int  # ids from here on are never picked
    temperature: float = 0.0  # 0 is greedy, with ties going to the lowest id
    seed: int = 0  # 0 <= seed < 2**64
    stop_tokens: Sequence[int] = ()


class Backend(Protocol):
    """Runs one call at a time: close a `decode` before the next call. Callers validate token ids."""

    name: str
    device: torch.device
    program: Program

    def prefill(self, row: Row, token_ids: Sequence[int]) -> None:
        """Write the KV of `token_ids`, all at once."""

    def decode(self, row: Row, token: int, steps: int, draw: Draw) -> Generator[int, None, None]:
        """Feed `token` and yield up to `steps` tokens, ending after a stop token. Closing it stops the work.

        Raises KernelError if logits are not finite.
        """

    def logits(self, row: Row, token_ids: Sequence[int]) -> torch.Tensor:
        """Feed `token_ids` through the decode path one by one: float32 [len, vocab] on `device`."""
