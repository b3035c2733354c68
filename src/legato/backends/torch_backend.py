"""Decodes with the executor's torch ops: the CPU's backend, and that of GPUs that lack the kernel."""

import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from legato.backends.prefill import ExecutorBackend
from legato.backends.protocol import (
    Drafting,
    Lookup,
    Row,
    SampledToken,
    SequenceInput,
    StepOutput,
    Trained,
)
from legato.backends.sampling.lookup import LookupDrafts
from legato.backends.sampling.sampler import sample
from legato.backends.sampling.trained import TrainedDrafts
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import Group, mirrored
from legato.executor.kv_cache import PlainKvCache
from legato.executor.pools import PoolSizes
from legato.executor.rope import rope_table
from legato.executor.torch import Executor, Walk
from legato.ops.kv_cache import covering_pages
from legato.plan.abi import MAX_DEPTH
from legato.plan.layout import WeightLayout
from legato.weights.plain import PlainWeights

# A sequence's drafts: from its index, the tokens that it has gained, the most that fit, and its last step.
_DraftsOf = Callable[[int, list[int], int, Walk | None], Sequence[int]]


class TorchBackend(ExecutorBackend):
    """A batch runs row by row, so a step of n rows takes n times as long as a step of one.

    Torch's GEMMs order their sums by shape, so sharing the pass over the weights would make a
    sequence's logits depend on its batch. For the same reason a draft takes a step of its own, unless one
    before it was rejected: speculation gives the kernel's outputs, in the time of plain decoding.

    The ranks of a split model step together, and only rank 0 samples.
    """

    name = "torch"
    max_rows = MAX_DEPTH  # it computes them one by one, so more would only delay each token
    _walk: Walk | None = None  # of the last step, if a trained draft goes on from it

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | str,
        pool_pages: int | PoolSizes,
        max_positions: int,
        group: Group | None = None,
    ) -> None:
        self.group = group or Group()
        self.graph = graph = checkpoint.graph
        self.device = torch.device(device)
        self.weights = PlainWeights(checkpoint, WeightLayout(graph), self.device)
        self.kv = PlainKvCache(graph, pool_pages, self.device)
        ropes = [rope_table(rope, max_positions, self.device) for rope in graph.ropes]
        self.executor = Executor(self.weights, self.kv, ropes, self.group)
        self._trained = TrainedDrafts(self.executor) if graph.spec.draft else None

    def prepare(self, rows: int, speculative: bool = False) -> None:
        """Nothing is compiled or allocated on first use."""

    @mirrored
    def update_weights(self, update: Mapping[str, Tensor]) -> None:
        self.weights.update(update)

    @mirrored
    def resize_slots(self, slots: int) -> None:
        self.executor.recurrent.resize(slots)
        self.executor.forget_addresses()

    @mirrored
    def copy_slot(self, source: int, target: int) -> None:
        self.executor.recurrent.copy(source, target)

    @mirrored
    @torch.inference_mode()
    def replay(self, row: Row, token_ids: Sequence[int], next_token: int = 0) -> None:
        self._check([row], len(token_ids))
        for done, (token, following) in enumerate(pairwise([*token_ids, next_token])):
            self.executor.step(row.after(done), token, walk := Walk())
            self.executor.follow(row.after(done), following, walk)

    def decode_batch(
        self,
        seqs: Sequence[SequenceInput],
        steps: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[SampledToken], None, None]:
        for outputs in self._passes(seqs, lambda *_: (), steps, should_stop, seconds):
            yield [output.samples[0] for output in outputs]

    def speculate(
        self,
        seqs: Sequence[SequenceInput],
        drafting: Drafting,
        tokens: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[StepOutput], None, None]:
        depth = 1 + (drafting.drafts if isinstance(drafting, Lookup | Trained) else max(map(len, drafting)))
        if len(seqs) * depth > self.max_rows:
            raise ValueError(f"{len(seqs)} sequences of {depth} rows each do not fit {self.max_rows} rows")
        if isinstance(drafting, Lookup | Trained):
            yield from self._passes(seqs, self._drafts_of(seqs, drafting), tokens, should_stop, seconds)
        else:
            given = self._passes(
                seqs, lambda index, _, most, walk: drafting[index][:most], tokens, None, None
            )
            yield next(given)

    def batch_logits(self, rows: Sequence[Row], token_ids: Sequence[Sequence[int]]) -> Tensor:
        by_step = [*zip(*token_ids, strict=True)]
        self._check(rows, len(by_step))
        logits = torch.empty(
            len(rows), len(by_step), self.graph.spec.vocab, dtype=torch.float32, device=self.device
        )
        for step, tokens in enumerate(by_step):
            for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                logits[index, step] = self._step(row.after(step), token)
                self._follow(row.after(step), [*token_ids[index][step + 1 : step + 2], 0][0])
        return logits

    def _sample_residuals(self, seqs: Sequence[SequenceInput]) -> list[SampledToken]:
        return [sample(self.first_logits(index), seq, seq.row.position) for index, seq in enumerate(seqs)]

    @mirrored
    @torch.inference_mode()
    def first_logits(self, index: int) -> Tensor:
        """Of that one among the inputs that the last prefill sampled after."""
        return self.executor.logits(self._residuals[index : index + 1])[0]

    def _drafts_of(self, seqs: Sequence[SequenceInput], drafting: Lookup | Trained) -> _DraftsOf:
        lookup = drafting if isinstance(drafting, Lookup) else drafting.lookup
        sources = [LookupDrafts(seq, lookup) for seq in seqs] if lookup else None
        if isinstance(drafting, Trained) and drafting.drafts > (most := self._most_trained_drafts):
            raise ValueError(f"the model's trained draft gives {most} drafts, not {drafting.drafts}")

        def drafts_of(index: int, gained: list[int], most: int, walk: Walk | None) -> Sequence[int]:
            found = sources[index].draft(gained, most) if sources else []
            if found or not (isinstance(drafting, Trained) and self._trained and walk and most):
                return found
            now = seqs[index].after(gained)
            drafts, logits = self._trained.draft(now, walk, min(most, drafting.drafts))
            if drafting.observer:
                drafting.observer(index, now.row.position, logits)
            return drafts

        return drafts_of

    @property
    def _most_trained_drafts(self) -> int:
        return self.graph.spec.draft.drafts if self.graph.spec.draft else 0

    def _passes(
        self,
        seqs: Sequence[SequenceInput],
        drafts_of: _DraftsOf,
        tokens: int,
        should_stop: Callable[[], bool] | None,
        seconds: float | None,
    ) -> Generator[list[StepOutput], None, None]:
        deadline = math.inf if seconds is None else time.perf_counter() + seconds
        tokens = self.executor.recurrent.most_tokens([seq.row for seq in seqs], tokens)
        self._check([seq.row for seq in seqs], tokens)
        all_gained: list[list[int]] = [[] for _ in seqs]
        walks: dict[int, Walk | None] = {}
        while True:
            outputs, ended = [], False
            for index, (seq, gained) in enumerate(zip(seqs, all_gained, strict=True)):
                left = tokens - len(gained)
                output = self._pass(seq, gained, drafts_of(index, gained, left - 1, walks.get(index)))
                walks[index] = self._walk
                outputs.append(output)
                last = output.samples[-1]
                ended |= (
                    len(output.samples) == left or bool(last.fault) or last.token in seq.sampling.stop_tokens
                )
            yield outputs
            if ended or time.perf_counter() >= deadline or (should_stop and should_stop()):
                return

    def _pass(self, seq: SequenceInput, gained: list[int], drafts: Sequence[int]) -> StepOutput:
        """Step for as long as the tokens are the drafts, and add them to `gained`."""
        samples = []
        for draft in (*drafts, None):
            now = seq.after(gained)
            samples.append(sampled := sample(self._step(now.row, now.token_ids[-1]), now, now.row.position))
            gained.append(sampled.token)
            self._follow(now.row, max(0, sampled.token))
            if sampled.token != draft or sampled.token in seq.sampling.stop_tokens:
                break
        return StepOutput(samples, len(drafts))

    def _check(self, rows: Sequence[Row], steps: int) -> None:
        if not 1 <= len(rows) <= self.max_rows:
            raise ValueError(f"a batch has 1 to {self.max_rows} sequences, not {len(rows)}")
        if max(row.position for row in rows) + steps > self.executor.max_positions:
            raise ValueError(
                f"a row would pass the {self.executor.max_positions} positions of the RoPE table"
            )
        self.executor.recurrent.check(rows)
        for row in rows:
            covering_pages(row.pages, row.position + steps)

    @mirrored
    @torch.inference_mode()
    def _step(self, row: Row, token: int) -> Tensor:
        self._walk = Walk() if self._trained else None
        return self.executor.logits(self.executor.step(row, token, self._walk))[0]

    @torch.inference_mode()
    def _follow(self, row: Row, next_token: int) -> None:
        if self._walk:
            self.executor.follow(row, next_token, self._walk)
