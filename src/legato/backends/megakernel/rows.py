"""A batch's sequences as the kernel reads them, and its tokens as the host reads them."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.protocol import Lookup, SampledToken, SequenceInput, StepOutput, none_allowed, not_finite
from legato.distributed.group import host_words
from legato.model.spec import ModelSpec
from legato.plan import abi
from legato.plan.layout import round_up

_Words = NDArray[np.int32]


class KernelRows:
    """The buffers that hold something for each row of a launch."""

    LOGPROB_STEPS = abi.SPECULATED_TOKENS  # the longest launch that reports logprobs

    def __init__(
        self, spec: ModelSpec, max_steps: int, device: torch.device, other: "KernelRows | None" = None
    ) -> None:
        """It shares the memory on the device of any `other`."""
        self._vocab = spec.vocab
        self._device = device
        self.padded_vocab = tokens = round_up(spec.split.ranks * spec.vocab_shard, abi.BLOCK_ROWS)
        vocabularies = 1 + bool(spec.draft and (spec.draft.tokens or spec.draft.model.vocab != spec.vocab))
        tables = {"candidates": vocabularies * abi.MAX_ROWS, "adjustments": abi.MAX_ROWS}
        self.buffers: dict[str, Tensor] = {
            name: other.buffers[name]
            if other
            else torch.empty(rows, tokens, 2, dtype=torch.int32, device=device)
            for name, rows in tables.items()
        }
        logprob_steps = min(max_steps, self.LOGPROB_STEPS)
        self.buffers |= {
            "drafts_out": host_words(device, abi.MAX_ROWS * abi.MASKED_STEPS),
            "tokens_out": host_words(device, abi.MAX_ROWS * max_steps),
            "logprobs_out": host_words(device, abi.MAX_ROWS * logprob_steps * abi.LOGPROB_WORDS),
        }
        self._all_drafts: _Words = self.buffers["drafts_out"].numpy()
        self._all_tokens: _Words = self.buffers["tokens_out"].numpy()
        self._all_logprobs: _Words = self.buffers["logprobs_out"].numpy()
        self._seqs: Sequence[SequenceInput] = ()

    def load(
        self,
        seqs: Sequence[SequenceInput],
        forced: Sequence[Sequence[int]],
        lookup: Lookup | None,
        masked: Sequence[bool],
        arguments: abi.Arguments,
    ) -> None:
        """Get ready for a launch whose first steps take the `forced` tokens, given as [step][row]."""
        steps, depth = arguments.steps, arguments.depth
        self._seqs, self._depth = seqs, depth
        self._gained = [0] * len(seqs)  # the tokens that `outputs` has given each
        if lookup:
            if lookup.drafts < 1 or not 1 <= lookup.shortest <= lookup.longest <= abi.MAX_LOOKUP:
                raise ValueError(f"{lookup} must draft something, and seek from 1 to {abi.MAX_LOOKUP} tokens")
            arguments.lookup_shortest, arguments.lookup_longest = lookup.shortest, lookup.longest
        inputs = array("i", [token for tokens in forced for token in tokens])
        for index, seq in enumerate(seqs):
            own = self._describe(index * depth, seq, steps, inputs)
            own.masked = masked[index]
            if lookup:
                own.text, own.text_length = len(inputs), len(seq.token_ids)
                inputs.frombytes(array("I", seq.token_ids).tobytes())  # the engine's are packed so
            arguments.rows[index * depth : (index + 1) * depth] = [own] * depth
        self.buffers["inputs"] = self._upload(torch.frombuffer(inputs, dtype=torch.int32))
        self._tokens = self._all_tokens[: steps * arguments.row_count].reshape(steps, -1)
        self._tokens.fill(abi.TOKEN_PENDING)
        if depth > 1 and any(masked):
            self._drafts = self._all_drafts[: self._tokens.size].reshape(steps, -1)
            self._drafts[:] = [
                abi.TOKEN_PENDING if own else abi.TOKEN_UNUSED for own in masked for _ in range(depth)
            ]
        self._reporting = [index for index, seq in enumerate(seqs) if seq.sampling.logprobs is not None]
        if self._reporting:
            words_out = self._all_logprobs[: self._tokens.size * abi.LOGPROB_WORDS]
            self._logprobs = words_out.reshape(steps, arguments.row_count, -1)
            self._logprobs.fill(abi.TOKEN_PENDING)  # as a float, a NaN that the kernel never makes

    def take_awaited(self, head: "KernelRows", arguments: abi.Arguments) -> None:
        """After `load`, put the head's tokens in the places of the awaited ones. The host reads none."""
        awaited = {
            index * self._depth: seq.awaited.sample for index, seq in enumerate(self._seqs) if seq.awaited
        }
        # They outlast the launch, and through `collect` would keep the whole engine alive in a cycle.
        self._seqs = [replace(seq, awaited=None) if seq.awaited else seq for seq in self._seqs]
        places = [*awaited.items()]
        if arguments.lookup_longest:
            places += [(arguments.rows[r].text + arguments.rows[r].text_length - 1, s) for r, s in places]
        targets, sources = self._upload(torch.tensor([*zip(*places, strict=True)]))
        tokens = head.buffers["tokens_out"].to(self._device, non_blocking=True, copy=True)
        tokens.clamp_(min=0)  # a fault has ended its sequence, so any token will do
        self.buffers["inputs"].index_copy_(0, targets, tokens.index_select(0, sources))
        for row, sample in awaited.items():
            if self._seqs[row // self._depth].sampling.penalized:
                token = tokens[sample : sample + 1]
                self.buffers["adjustments"][row, :, 0].index_add_(0, token, torch.ones_like(token))

    def drafts(self, step: int) -> list[int] | None:
        """The inputs of a speculative step's masked rows, or None if they have not all arrived."""
        inputs: list[int] = self._drafts[step].tolist()
        return None if abi.TOKEN_PENDING in inputs else inputs

    def samples(self, step: int) -> list[SampledToken] | None:
        """The step's tokens, or None if they have not all arrived."""
        tokens = self._tokens[step].tolist()
        if abi.TOKEN_PENDING in tokens:
            return None
        if not self._reporting and min(tokens) >= 0:
            return [*map(SampledToken, tokens)]
        samples = [self._sampled(step, row, token, step) for row, token in enumerate(tokens)]
        return _complete(samples)

    def outputs(self, step: int) -> list[StepOutput] | None:
        """The same for a speculative launch, whose steps must be read in order, and once."""
        tokens = self._tokens[step].tolist()
        if abi.TOKEN_PENDING in tokens:
            return None
        outputs = []
        for first, gained in zip(range(0, len(tokens), self._depth), self._gained, strict=True):
            live = [token for token in tokens[first : first + self._depth] if token != abi.TOKEN_UNUSED]
            accepted = enumerate(token for token in live if token != abi.TOKEN_REJECTED)
            samples = _complete([self._sampled(step, first + i, token, gained + i) for i, token in accepted])
            if samples is None:
                return None
            outputs.append(StepOutput(samples, len(live) - 1))
        self._gained = [
            gained + len(output.samples) for gained, output in zip(self._gained, outputs, strict=True)
        ]
        return outputs

    def _sampled(self, step: int, row: int, token: int, earlier: int) -> SampledToken | None:
        """None while its logprobs are on their way."""
        seq = self._seqs[row // self._depth]
        if token < 0:
            explain = not_finite if token == abi.TOKEN_NOT_FINITE else none_allowed
            return explain(seq.row.position + earlier)
        if seq.sampling.logprobs is None:
            return SampledToken(token)
        named, tops_end = seq.sampling.logprob_token_ids, 1 + _top_n(seq)
        words = self._logprobs[step, row, : 2 * (tops_end + len(named))].copy()
        if (words == abi.TOKEN_PENDING).any():
            return None
        integers, logprobs = words[::2].tolist(), words.view(np.float32)[1::2].tolist()
        tops = zip(integers[1:tops_end], logprobs[1:tops_end], strict=True)
        return SampledToken(
            token,
            logprobs[0],
            tuple(top for top in tops if top[1] > -math.inf),
            named=tuple(zip(named, logprobs[tops_end:], strict=True)),
            ranks=(integers[0], *integers[tops_end:]),
        )

    def _describe(self, index: int, seq: SequenceInput, steps: int, inputs: "array[int]") -> abi.RowArguments:
        row, sampling = seq.row, seq.sampling
        page_count = -(-(row.position + steps) // abi.PAGE_POSITIONS)
        if min(len(row.pages), len(row.pages_of(windowed=True))) < page_count:
            raise ValueError(f"position {row.position + steps - 1} lies beyond the row's pages")
        if len(sampling.logprob_token_ids) > abi.MAX_LOGPROB_TOKEN_IDS:
            raise ValueError(f"a row reports at most {abi.MAX_LOGPROB_TOKEN_IDS} named tokens")
        pages_at = len(inputs)
        inputs.extend([*row.pages[:page_count], *sampling.stop_tokens, *sampling.logprob_token_ids])
        window_pages_at = pages_at if row.window_pages is None else len(inputs)
        inputs.extend((row.window_pages or ())[:page_count])
        adjusted = sampling.penalized or bool(sampling.logit_bias) or sampling.min_position > row.position
        if adjusted:
            self._write_adjustments(self.buffers["adjustments"][index], seq)
        processed = sampling.processed_logprobs and sampling.logprobs is not None
        return abi.RowArguments(
            seed=sampling.seed,
            position=row.position,
            pages=pages_at,
            window_pages=window_pages_at,
            slot=row.slot,
            anchor=abi.NONE if row.anchor is None else row.anchor,
            stop_tokens=pages_at + page_count,
            stop_token_count=len(sampling.stop_tokens),
            vocab_limit=min(sampling.vocab_limit, self._vocab),
            inverse_temperature=1 / sampling.temperature if sampling.temperature else 0.0,
            filtered=sampling.filtered or processed,
            top_k=sampling.top_k if sampling.filtered and 0 < sampling.top_k < sampling.vocab_limit else 0,
            top_p=sampling.top_p if sampling.filtered else 1.0,
            log_min_p=math.log(sampling.min_p) if sampling.filtered and sampling.min_p > 0 else -math.inf,
            adjusted=adjusted,
            repetition_penalty=sampling.repetition_penalty,
            inverse_repetition_penalty=1 / sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            min_position=sampling.min_position,
            logprobs=abi.NONE if sampling.logprobs is None else _top_n(seq),
            processed_logprobs=processed,
            named_tokens=pages_at + page_count + len(sampling.stop_tokens),
            named_token_count=len(sampling.logprob_token_ids),
        )

    def _write_adjustments(self, table: Tensor, seq: SequenceInput) -> None:
        """Only the tokens that have any cross to the device."""
        sampling = seq.sampling
        history = np.array(seq.token_ids if sampling.penalized else (), dtype=np.int64)
        prompt, reply = history[: seq.prompt_length], history[seq.prompt_length : -1 if seq.awaited else None]
        stops, biased = (
            np.fromiter(ids, dtype=np.int64) for ids in (sampling.stop_tokens, sampling.logit_bias)
        )
        stops = stops[stops < self._vocab]
        tokens = np.unique(np.concatenate([history, stops, biased]))
        words = np.zeros((len(tokens), 2), dtype=np.int32)
        words[:, 0] = np.bincount(np.searchsorted(tokens, reply), minlength=len(tokens))
        words[np.searchsorted(tokens, prompt), 0] |= abi.IN_PROMPT
        words[np.searchsorted(tokens, stops), 0] |= abi.IS_STOP_TOKEN
        words.view(np.float32)[np.searchsorted(tokens, biased), 1] = [*sampling.logit_bias.values()]
        places, values = (self._upload(torch.from_numpy(each)) for each in (tokens, words))
        table.zero_().index_copy_(0, places, values)

    def _upload(self, words: Tensor) -> Tensor:
        if self._device.type == "cuda":  # or the copy might wait for a prefill that is still running
            words = words.pin_memory()
        return words.to(self._device, non_blocking=True, copy=True)


def _complete(samples: list[SampledToken | None]) -> list[SampledToken] | None:
    arrived = [sampled for sampled in samples if sampled]
    return arrived if len(arrived) == len(samples) else None


def _top_n(seq: SequenceInput) -> int:
    return min(seq.sampling.logprobs or 0, seq.sampling.vocab_limit, abi.MAX_LOGPROBS)
