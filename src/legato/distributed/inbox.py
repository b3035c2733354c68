"""The memory in which a rank's kernel hears from the other ranks'."""

import torch
from torch import Tensor

from legato.distributed.group import Group
from legato.plan import abi
from legato.plan.program import Program

_WORD_BYTES = 4


class Inbox:
    """Launches take its two halves in turn, and each clears the half of the next.

    A rank may launch before a slower one has, so it is too late to clear a half just before its use. But no
    launch ends before every rank has begun it, and so cleared the other half: no barrier is needed.
    """

    def __init__(self, program: Program, group: Group, device: torch.device) -> None:
        self._rank, self._section_words = group.rank, program.inbox_words
        own, self._addresses = group.shared_words(2 * group.size * self._section_words, device)
        self._halves = own.view(2, -1)
        self._launches = 0

    def turn(self, arguments: abi.Arguments) -> Tensor:
        """Address the next launch's posts, and return its half."""
        half = self._launches % 2
        self._launches += 1
        self._halves[1 - half].zero_()
        offset = _WORD_BYTES * (half * self._halves.shape[1] + self._rank * self._section_words)
        arguments.rank = self._rank
        arguments.outboxes[: len(self._addresses)] = [address + offset for address in self._addresses]
        return self._halves[half]
