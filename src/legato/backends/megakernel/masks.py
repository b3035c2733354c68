"""Hands masks to the running kernel. kernels/decode/sampling/masks.cuh is the other end."""

import math
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.protocol import Lookup, SequenceInput
from legato.backends.sampling.masks import next_inputs, row_masks
from legato.plan import abi
from legato.plan.layout import round_up

_ABANDONED = 2**32 - 1
_LINE_WORDS = 32


def mask_words(tokens: int) -> int:
    """What the masks of all rows take, for a padded vocabulary."""
    pitch = abi.FAST_FORWARD_WORDS + round_up(-(-tokens // abi.MASK_WORD_TOKENS), _LINE_WORDS)
    return abi.MAX_ROWS * pitch


class MaskWriter:
    """For one launch. Each word carries its step's tag, so the order in which they land does not matter.

    A step's masks replace those of the step before, so post them only once all its tokens have come.
    """

    def __init__(
        self, words: Tensor, seqs: Sequence[SequenceInput], depth: int, lookup: Lookup | None
    ) -> None:
        rows = words.numpy().view(np.uint32).reshape(abi.MAX_ROWS, -1)
        self._depth, self._lookup = depth, lookup
        self._masked = [
            (index, seq, rows[index * depth : (index + 1) * depth])
            for index, seq in enumerate(seqs)
            if seq.mask
        ]
        self._fill(0)

    def post(self, step: int, gained: Sequence[Sequence[int]]) -> None:
        """The mask of each sequence's first row, after the tokens that it has gained in this launch."""
        for index, seq, rows in self._masked:
            assert seq.mask
            _write(rows[0], seq.mask(gained[index]), _tag(step))

    def post_drafts(self, step: int, gained: Sequence[Sequence[int]], inputs: Sequence[int]) -> None:
        """Those of the other rows, whose `inputs` the kernel has chosen. An empty mask rejects a draft."""
        tag, lookup, start = _tag(step), self._lookup, time.perf_counter()
        share = lookup.mask_seconds / len(self._masked) if lookup else math.inf
        for turn, (index, seq, rows) in enumerate(self._masked, 1):
            deadline, own = start + turn * share, inputs[index * self._depth + 1 : (index + 1) * self._depth]
            drafts = [token for token in own if token != abi.TOKEN_UNUSED]
            masks, allowed = row_masks(seq, gained[index], drafts), 0
            next(masks)  # it is posted already
            while (in_time := time.perf_counter() < deadline) and (mask := next(masks, None)) is not None:
                allowed += 1
                _write(rows[allowed], mask, tag)
            rows[1 + allowed : 1 + len(drafts), abi.FAST_FORWARD_WORDS :] = tag
            if lookup:
                tokens = next_inputs(seq, lookup, gained[index], drafts[:allowed]) if in_time else ()
                _write_fast_forward(rows[0], tokens, tag)

    def abandon(self) -> None:
        """A kernel that waits for a mask then leaves at once."""
        self._fill(_ABANDONED)

    def _fill(self, word: int) -> None:
        for _, _, rows in self._masked:
            rows.fill(word)


def _tag(step: int) -> np.uint32:
    return np.uint32(step + 1 << abi.MASK_TAG_SHIFT)


def _write(row: NDArray[np.uint32], mask: Tensor, tag: np.uint32) -> None:
    words = row[abi.FAST_FORWARD_WORDS :]
    halves = mask.numpy().view(np.uint16)[: len(words)]
    np.bitwise_or(halves, tag, out=words[: len(halves)], dtype=np.uint32)  # each word is stored once
    words[len(halves) :] = tag


def _write_fast_forward(row: NDArray[np.uint32], tokens: Sequence[int], tag: np.uint32) -> None:
    """Workers have copies of their own, so that their reads of host memory need not take turns."""
    copies = row[: abi.FAST_FORWARD_WORDS].reshape(-1, abi.MAX_DEPTH)
    words = [(token + 1) % (1 << abi.MASK_TAG_SHIFT) | int(tag) for token in tokens]
    copies[:] = words + [tag] * (abi.MAX_DEPTH - len(words)) if words else tag
