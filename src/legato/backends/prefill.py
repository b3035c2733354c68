"""Prefill for any backend: prompts are packed into chunks for the executor, scored and sampled from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.backends.protocol import (
    Backend,
    PrefillInput,
    PrefillOutput,
    SampledToken,
    Scoring,
    SequenceInput,
)
from legato.backends.sampling.logprobs import score_tokens
from legato.distributed.group import mirrored
from legato.executor.chunk import Chunk, Segment
from legato.executor.kernels import MAX_SEGMENTS
from legato.executor.torch import Executor, Interrupted
from legato.ops.kv_cache import covering_pages
from legato.plan.abi import PAGE_POSITIONS

# The head scores exactly so many positions at a time, so that none's logits depend on how many there are.
_SCORED_ROWS = {"cpu": 32, "cuda": 128}


class ExecutorBackend(Backend):
    """A backend whose prompts go through an executor."""

    executor: Executor
    _residuals: Tensor  # on every rank: the final ones of the last prefill's sampled inputs
    _taps: dict[str, Tensor]  # their rows of the executor's `taps`

    def prefill_batch(
        self, inputs: Sequence[PrefillInput], should_stop: Callable[[], bool] | None = None
    ) -> list[PrefillOutput]:
        if self.group.size == 1:  # ranks must stay in step
            self.executor.should_stop = should_stop
        try:
            scores = self._queue_chunks(inputs)
        except Interrupted:
            return []
        finally:
            self.executor.should_stop = None
        seqs = [each.sample for each in inputs if each.sample]
        sampled = self._sample_residuals(seqs) if seqs else self._await_chunks()
        if self._taps:
            self._rewrite_context(seqs, torch.tensor([max(0, own.token) for own in sampled]))
            self.executor.wait()
        samples = iter(sampled)
        pairs = zip(inputs, scores, strict=True)
        return [PrefillOutput(next(samples) if each.sample else None, own) for each, own in pairs]

    def capture_graphs(self) -> None:
        self.executor.capture_graphs()

    def reload_weights(self) -> None:
        self.executor.weights.reload()

    def relink(self) -> None:
        self.executor.forget_addresses()

    def _queue_chunks(self, inputs: Sequence[PrefillInput]) -> list[list[SampledToken]]:
        """Gives each input's scores."""
        segments = [Segment(i.row, i.token_ids, int(i.sample is not None), i.next_token) for i in inputs]
        return self._prefill(segments, [each.scoring for each in inputs])

    def _await_chunks(self) -> list[SampledToken]:
        """Of a prefill that has nothing to sample."""
        self.executor.wait()
        return []

    def _sample_residuals(self, seqs: Sequence[SequenceInput]) -> list[SampledToken]:
        """Each one's next token, from its row of `_residuals`."""
        raise NotImplementedError

    @torch.no_grad()
    def _rewrite_context(self, seqs: Sequence[SequenceInput], tokens: Tensor) -> None:
        """A draft's context of a prompt's last position needs the token that has only now been sampled."""
        segments = [Segment(seq.row, seq.token_ids[-1:]) for seq in seqs]
        for first in range(0, len(segments), MAX_SEGMENTS):
            part = slice(first, first + MAX_SEGMENTS)
            taps = {name: rows[part] for name, rows in self._taps.items()}
            self.executor.rewrite_context(segments[part], taps, tokens[part])

    @mirrored
    def _prefill(
        self, segments: Sequence[Segment], scorings: Sequence[Scoring | None]
    ) -> list[list[SampledToken]]:
        taps = defaultdict[str, list[Tensor]](list)
        self._residuals, scores = prefill(self.executor, segments, scorings, taps)
        self._taps = {name: torch.cat(rows) for name, rows in taps.items()}
        return scores


def prefill(
    executor: Executor,
    segments: Sequence[Segment],
    scorings: Sequence[Scoring | None],
    taps: defaultdict[str, list[Tensor]] | None = None,
) -> tuple[Tensor, list[list[SampledToken]]]:
    """Segments of any length, of 0 or 1 output. Gives those outputs, and each segment's scores.

    `taps` gains the outputs' rows of the executor's.
    """
    for segment, scoring in zip(segments, scorings, strict=True):
        if segment.stop > executor.max_positions:
            raise ValueError(
                f"{segment.stop} positions exceed the {executor.max_positions} of the RoPE table"
            )
        if scoring and (scored := len(scoring.next_token_ids)) > len(segment.token_ids):
            raise ValueError(f"{len(segment.token_ids)} inputs cannot score {scored} next tokens")
        covering_pages(segment.row.pages, segment.stop)
    executor.recurrent.check([segment.row for segment in segments])
    outputs: list[Tensor] = []
    scores: list[list[SampledToken]] = [[] for _ in segments]
    for pieces in _chunks(segments, executor.chunk_positions):
        asked = [
            own._replace(outputs=len(own.token_ids)) if scorings[i] else own for i, own in pieces.items()
        ]
        found = executor.prefill(asked)
        if taps is not None and executor.taps and (rows := Chunk(found, [*pieces.values()]).output_rows):
            # Indexing by a list would wait for the chunk.
            places = torch.tensor(rows, pin_memory=found.is_cuda).to(found.device, non_blocking=True)
            for name, kept in executor.taps.items():
                taps[name].append(kept.index_select(0, places))
        if not any(scorings[index] for index in pieces):
            outputs.append(found)
            continue
        by_piece = torch.split(found, [piece.outputs for piece in asked])
        for (index, piece), residuals in zip(pieces.items(), by_piece, strict=True):
            outputs.append(residuals[len(residuals) - piece.outputs :])
            if scoring := scorings[index]:
                following = scoring.next_token_ids[len(scores[index]) :][: len(residuals)]
                scores[index] += _score(
                    executor, residuals, scoring._replace(next_token_ids=following), piece.start
                )
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs or [torch.empty(0)]), scores


def _chunks(segments: Sequence[Segment], size: int) -> Iterator[dict[int, Segment]]:
    """Pieces, by the index of their segment. A cut falls at a page's end, as some kinds of state need."""
    pieces: dict[int, Segment] = {}
    room = size
    for index, rest in enumerate(segments):
        if len(pieces) == MAX_SEGMENTS:
            yield pieces
            pieces, room = {}, size
        while len(rest.token_ids) > room:
            if (count := room - (rest.start + room) % PAGE_POSITIONS) > 0:
                pieces[index] = Segment(rest.row, rest.token_ids[:count], 0, rest.token_ids[count])
                rest = rest._replace(row=rest.row.after(count), token_ids=rest.token_ids[count:])
            yield pieces
            pieces, room = {}, size
        if rest.token_ids:
            pieces[index], room = rest, room - len(rest.token_ids)
    if pieces:
        yield pieces


def _score(executor: Executor, residuals: Tensor, scoring: Scoring, start: int) -> Iterator[SampledToken]:
    tokens, rows = scoring.next_token_ids, _SCORED_ROWS[residuals.device.type]
    for first in range(0, len(tokens), rows):
        slab, following = residuals[first : first + rows], tokens[first : first + rows]
        logits = executor.logits(F.pad(slab, (0, 0, 0, rows - len(slab))))[:, : scoring.vocab_limit]
        yield from score_tokens(logits[: len(following)], following, scoring.top_n, start + first)
