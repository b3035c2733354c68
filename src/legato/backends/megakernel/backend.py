"""Each call of the backend protocol as launches of the decode kernel."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from torch import Tensor

from legato.backends.megakernel.draft import Round
from legato.backends.megakernel.host import KernelHost, awaits_mask
from legato.backends.megakernel.masks import MaskWriter
from legato.backends.megakernel.rows import KernelRows
from legato.backends.protocol import (
    Drafting,
    Lookup,
    PrefillInput,
    QueuedPrefill,
    Row,
    SampledToken,
    SamplingMetadata,
    SequenceInput,
    StepOutput,
    Trained,
)
from legato.backends.sampling.masks import first_inputs
from legato.errors import KernelError
from legato.plan import abi
from legato.plan.drafts import draft_passes


class KernelBackend(KernelHost):
    """Decodes and checks drafts in the kernel, and reads the tokens as they appear."""

    def queue_prefill(self, inputs: Sequence[PrefillInput]) -> QueuedPrefill:
        seqs = [each.sample for each in inputs if each.sample]
        # More must then be done once the tokens are known: by other ranks, or by the head.
        if self.group.size > 1 or len(seqs) > self._head_width:
            return super().queue_prefill(inputs)
        scores = self._queue_chunks(inputs)
        samples = self._queue_head(seqs) if seqs else self._await_chunks
        if self._taps:
            self._launched(head=True).launcher.precede()
            self._rewrite_context(seqs, self._head_rows.tokens_on_device()[: len(seqs)])
        return QueuedPrefill(scores, samples, True)

    def _sample_residuals(self, seqs: Sequence[SequenceInput]) -> list[SampledToken]:
        samples: list[SampledToken] = []
        while len(samples) < len(seqs):
            samples += self._queue_head(seqs, len(samples))()
        return samples

    def _queue_head(self, seqs: Sequence[SequenceInput], first: int = 0) -> Callable[[], list[SampledToken]]:
        """Behind prefill, for as many from the `first` on as it takes. The result waits for their tokens."""
        batch, launch = seqs[first : first + self._load_head(first)], ExitStack()
        launch.enter_context(self._launch(batch, [range(len(batch))], 1, head=True))

        def samples() -> list[SampledToken]:
            with launch:
                return self._await(self._head_rows.samples, 0, head=True) or []

        return samples

    def replay(self, row: Row, token_ids: Sequence[int], next_token: int = 0) -> None:
        """A pass that checks drafts writes the state of them all, as plain steps would."""
        if (depth := min(self.max_rows, abi.MAX_DEPTH)) == 1:
            self.logits(row, token_ids)
            return
        for done in range(0, len(token_ids), depth):
            tokens = token_ids[done : done + depth]
            seq = SequenceInput(row.after(done), tokens[:1], SamplingMetadata(vocab_limit=1))
            # A draft's context needs the token after each too, which is not what the pass samples.
            forced = [tokens, [*token_ids[done + 1 : done + depth + 1], next_token][: len(tokens)]]
            padded = [[*own, *[abi.NONE] * (depth - len(own))] for own in forced]
            with self._launch([seq], padded, len(tokens)):
                self._await(self._rows.outputs, 0)

    def decode_batch(
        self,
        seqs: Sequence[SequenceInput],
        steps: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[SampledToken], None, None]:
        steps = min(steps, self._launch_steps)
        if any(seq.mask for seq in seqs):
            steps = min(steps, abi.MASKED_STEPS)
        if any(seq.sampling.logprobs is not None for seq in seqs):
            steps = min(steps, KernelRows.LOGPROB_STEPS)
        steps = self.executor.recurrent.most_tokens([seq.row for seq in seqs], steps)
        forced = [[seq.token_ids[-1] for seq in seqs]]
        gained: list[list[int]] = [[] for _ in seqs]
        masks_follow = any(map(awaits_mask, seqs))
        with self._launch(seqs, forced, steps, seconds) as masks:
            for step in range(steps):
                samples = self._await(self._rows.samples, step, should_stop, masks_follow=masks_follow)
                if samples is None:
                    return
                ended = any(map(_ends, seqs, samples))
                if masks and not ended and step + 1 < steps:  # before the caller wakes other threads
                    for own, sampled in zip(gained, samples, strict=True):
                        own.append(sampled.token)
                    masks.post(step + 1, gained)
                yield samples
                if ended:
                    return

    def speculate(
        self,
        seqs: Sequence[SequenceInput],
        drafting: Drafting,
        tokens: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[StepOutput], None, None]:
        trained = drafting if isinstance(drafting, Trained) else None
        passes = self._passes_for(trained) if trained else 0
        if isinstance(drafting, Lookup | Trained):
            lookup = drafting.lookup if isinstance(drafting, Trained) else drafting
            depth = 1 + max(1, drafting.drafts)
            # A grammar's first drafts depend on the token, and save a whole pass.
            if any(map(awaits_mask, seqs)) or not self._is_built(len(seqs) * depth, speculative=True):
                seqs = self._collected(seqs)
            drafts: Sequence[Sequence[int]] = [
                first_inputs(seq, lookup)[1:] if lookup else () for seq in seqs
            ]
        else:
            seqs = self._collected(seqs) if any(map(awaits_mask, seqs)) else seqs
            lookup, depth, drafts = None, 1 + max(1, *map(len, drafting)), drafting
        inputs = [
            token
            for seq, own in zip(seqs, drafts, strict=True)
            for token in (seq.token_ids[-1], *own, *[abi.NONE] * (depth - 1 - len(own)))
        ]
        tokens = min(tokens, abi.SPECULATED_TOKENS, abi.MASKED_STEPS, self._launch_steps)
        tokens = self.executor.recurrent.most_tokens([seq.row for seq in seqs], tokens)
        gained: list[list[int]] = [[] for _ in seqs]
        goes_on = bool(lookup or trained)
        if self._draft and len(inputs) <= self.max_rows:  # a draft's passes take tags too
            tokens = min(tokens, self._executable_for(len(inputs), speculative=True).program.max_steps)
        observed: AbstractContextManager[list[Round]] = (
            self._draft.observed(trained, len(inputs), tokens) if self._draft else nullcontext([])
        )
        with (
            observed as rounds,
            self._launch(seqs, [inputs], tokens, seconds, lookup, passes=passes) as masks,
        ):
            self._post_draft_masks(masks, 0, gained, should_stop)
            for step in range(tokens if goes_on else 1):
                outputs = self._await(self._rows.outputs, step, should_stop)
                if outputs is None:
                    return
                rounds.append([(seq.row.position, len(own)) for seq, own in zip(seqs, gained, strict=True)])
                for own, output in zip(gained, outputs, strict=True):
                    own += (sampled.token for sampled in output.samples if not sampled.fault)
                last_samples = [output.samples[-1] for output in outputs]
                if not goes_on or tokens in map(len, gained) or any(map(_ends, seqs, last_samples)):
                    break
                if masks:
                    masks.post(step + 1, gained)
                self._post_draft_masks(masks, step + 1, gained, should_stop)
                yield outputs
        assert outputs
        yield [*map(self._confirm_fault, seqs, gained, outputs)]

    def _passes_for(self, trained: Trained) -> int:
        if not (draft := self.spec.draft) or not 1 <= trained.drafts <= draft.drafts:
            most = draft.drafts if draft else 0
            raise ValueError(f"the model's trained draft gives {most} drafts, not {trained.drafts}")
        if trained.lookup and trained.lookup.drafts != trained.drafts:
            raise ValueError(f"{trained.lookup} must draft as many as the trained draft, {trained.drafts}")
        return draft_passes(draft, trained.drafts)

    def _post_draft_masks(
        self,
        masks: MaskWriter | None,
        step: int,
        gained: list[list[int]],
        should_stop: Callable[[], bool] | None,
    ) -> None:
        if masks and (inputs := self._await(self._rows.drafts, step, should_stop)):
            masks.post_drafts(step, gained, inputs)

    def _confirm_fault(self, seq: SequenceInput, gained: Sequence[int], output: StepOutput) -> StepOutput:
        """A later draft's NaN spoils its whole query tile, so a plain step has the last word."""
        if not (output.samples[-1].fault and output.drafted):
            return output
        ((sampled,),) = self.decode_batch([self._with_first_token(seq).after(gained)], 1)
        return StepOutput([*output.samples[:-1], sampled], output.drafted)

    def _collected(self, seqs: Sequence[SequenceInput]) -> list[SequenceInput]:
        """Wait for any awaited tokens, and hand them on."""
        if awaited := next((seq.awaited for seq in seqs if seq.awaited), None):
            awaited.collect()
            time.sleep(0)  # lets readers take them now, and not once the launch is made
        return [*map(self._with_first_token, seqs)]

    def _with_first_token(self, seq: SequenceInput) -> SequenceInput:
        if not (seq.awaited and (first := self._head_rows.samples(0))):
            return seq
        token_ids = [*seq.token_ids[:-1], max(0, first[seq.awaited.sample].token)]
        return replace(seq, token_ids=token_ids, awaited=None)

    def batch_logits(self, rows: Sequence[Row], token_ids: Sequence[Sequence[int]]) -> Tensor:
        by_step = [*zip(*token_ids, strict=True)]
        logits = self._last_logits.new_empty(len(by_step), len(rows), self.spec.vocab)
        for done in range(0, len(by_step), self._launch_steps):
            forced = by_step[done : done + self._launch_steps]
            seqs = [SequenceInput(row.after(done), (), SamplingMetadata(self.spec.vocab)) for row in rows]
            with self._launch(seqs, forced, len(forced), keep_logits=True):
                if self._await(self._rows.samples, len(forced) - 1) is None:
                    raise KernelError("the kernel ended before it had run all its steps")
            logits[done : done + len(forced)] = self._take_kept_logits()
        return logits.transpose(0, 1)


def _ends(seq: SequenceInput, sampled: SampledToken) -> bool:
    return sampled.fault is not None or sampled.token in seq.sampling.stop_tokens
