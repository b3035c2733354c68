"""Brings a chunk's tokens and segments to fixed addresses on the device, in one copy."""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from legato.distributed.group import host_words
from legato.executor.chunk import Segment
from legato.executor.kernels import LENGTHS, MAX_SEGMENTS, most_pages
from legato.ops.kv_cache import covering_pages
from legato.plan.abi import NONE, PAGE_POSITIONS

_HEADER_WORDS = 2
SEGMENT_WORDS = 9
_WORD_BYTES = 4


class Staging:
    """`words` is the `Chunk` of kernels/common/chunk.cuh. The tokens end where it starts.

    With `keeps_next`, the token after each lies before those, for a draft's context.
    The GPU idles until the copy is queued, so that is the only torch op on the way.
    """

    def __init__(self, max_positions: int, device: torch.device, keeps_next: bool = False) -> None:
        self._lists = 1 + keeps_next  # of tokens
        self._start = self._lists * LENGTHS[-1]
        words = _HEADER_WORDS + MAX_SEGMENTS * (SEGMENT_WORDS + 2 * -(-max_positions // PAGE_POSITIONS))
        words += most_pages(LENGTHS[-1])
        self._buffer = torch.zeros(self._start + words, dtype=torch.int32, device=device)
        self.words = self._buffer[self._start :]
        self._source = host_words(device, len(self._buffer))
        self._source_bytes = self._source.numpy().data.cast("B")
        self._views: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        self._copied = torch.cuda.Event() if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def write(self, segments: Sequence[Segment], length: int, partials: Sequence[int]) -> Tensor:
        """Gives the tokens, padded to `length`. It waits only for the last chunk's copy."""
        if len(segments) > MAX_SEGMENTS:
            raise ValueError(f"a chunk has at most {MAX_SEGMENTS} segments, not {len(segments)}")
        tokens = array("I")
        records: list[int] = []
        tables: list[int] = []
        first_table = _HEADER_WORDS + len(segments) * SEGMENT_WORDS
        first_page = 0
        for segment, place in zip(segments, partials, strict=True):
            count, table = len(segment.token_ids), first_table + len(tables)
            records.extend((len(tokens), count, segment.start, table, place))
            tokens += array("I", segment.token_ids)
            tables.extend(covering_pages(segment.row.pages, segment.stop))
            ends, snapshots = _page_ends(segment), dict(segment.row.snapshots)
            records.extend((segment.row.slot, first_page, first_table + len(tables) if snapshots else 0))
            if snapshots:
                tables.extend(snapshots.get(end, NONE) if end <= segment.stop else NONE for end in ends)
            first_page += len(ends)
            window_pages = segment.row.window_pages
            records.append(table if window_pages is None else first_table + len(tables))
            if window_pages is not None:
                tables.extend(covering_pages(window_pages, segment.stop))
        padding, rest = bytes(_WORD_BYTES * (length - len(tokens))), (*records, *tables)
        parts = [tokens.tobytes(), padding, struct.pack(f"2I{len(rest)}i", len(tokens), len(segments), *rest)]
        if self._lists > 1:
            parts[:0] = *(array("I", segment.next_token_ids).tobytes() for segment in segments), padding
        return self._send(b"".join(parts), length)

    def next_tokens(self, length: int) -> Tensor | None:
        return self._buffer[self._start - 2 * length :][:length] if self._lists > 1 else None

    def last_rows(self, length: int) -> Tensor:
        """Of each segment, worked out on the device. The last is repeated, up to `MAX_SEGMENTS`."""
        records = self.words[_HEADER_WORDS:][: MAX_SEGMENTS * SEGMENT_WORDS].view(MAX_SEGMENTS, SEGMENT_WORDS)
        own = torch.arange(MAX_SEGMENTS, device=records.device).minimum(self.words[1] - 1)
        return (records[:, 0] + records[:, 1] - 1)[own].clamp(0, length - 1)  # a chunk may be all padding

    def _send(self, data: bytes, length: int) -> Tensor:
        size = 1 << (len(data) // _WORD_BYTES).bit_length()  # so that few views serve all chunks
        if (length, size) not in self._views:
            target = self._buffer[self._start - self._lists * length :][:size]
            tokens = self._buffer[self._start - length : self._start]
            self._views[length, size] = self._source[: len(target)], target, tokens
        source, target, tokens = self._views[length, size]
        if self._copied:
            self._copied.synchronize()
        self._source_bytes[: len(data)] = data
        target.copy_(source, non_blocking=True)
        if self._copied:
            self._copied.record(torch.cuda.current_stream(target.device))
        return tokens


def _page_ends(segment: Segment) -> range:
    """Of each page that it reaches into."""
    first = segment.start - segment.start % PAGE_POSITIONS
    return range(first + PAGE_POSITIONS, segment.stop + PAGE_POSITIONS, PAGE_POSITIONS)
