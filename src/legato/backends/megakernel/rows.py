"""A batch's sequences as the kernel reads them, and its tokens as the host reads them."""

import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.protocol import (
    Lookup,
    SampledToken,
    SamplingMetadata,
    SequenceInput,
    StepOutput,
    none_allowed,
    not_finite,
)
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
        # What the last launch's rows say of their sampling, by its id. `_seqs` keeps those ids in use.
        self._samplings: dict[int, abi.RowArguments] = {}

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
        self._samplings = {
            id(seq.sampling): self._samplings.get(id(seq.sampling)) or self._describe(seq.sampling)
            for seq in seqs
        }
        self._seqs, self._depth = seqs, depth
        self._gained = [0] * len(seqs)  # the tokens that `outputs` has given each
        if lookup:
            if lookup.drafts < 1 or not 1 <= lookup.shortest <= lookup.longest <= abi.MAX_LOOKUP:
                raise ValueError(f"{lookup} must draft something, and seek from 1 to {abi.MAX_LOOKUP} tokens")
            arguments.lookup_shortest, arguments.lookup_longest = lookup.shortest, lookup.longest
        # Unsigned, which packs several times as fast. Only a forced token can be NONE.
        inputs = array("I", array("i", [token for tokens in forced for token in tokens]).tobytes())
        rows, adjusted = arguments.rows, {}
        for first, seq, has_mask in zip(range(0, len(seqs) * depth, depth), seqs, masked, strict=True):
            rows[first] = self._samplings[id(seq.sampling)]
            own = rows[first]
            own.masked = has_mask
            _place(own, seq, steps, inputs)
            if own.adjusted or seq.sampling.min_position > seq.row.position:
                own.adjusted, adjusted[first] = True, seq
            if lookup:
                own.text, own.text_length = len(inputs), len(seq.token_ids)
                inputs += array("I", seq.token_ids)
            for later in range(first + 1, first + depth):
                rows[later] = own
        if adjusted:
            self._write_adjustments(adjusted)
        self.buffers["inputs"] = self._upload(torch.frombuffer(inputs, dtype=torch.int32))
        self._tokens = self._all_tokens[: steps * arguments.row_count].reshape(steps, -1)
        self._tokens.fill(abi.TOKEN_PENDING)
        if depth > 1 and any(masked):
            self._drafts = self._all_drafts[: self._tokens.size].reshape(steps, -1)
            self._drafts[:] = [
                abi.TOKEN_PENDING if own else abi.TOKEN_UNUSED for own in masked for _ in range(depth)
            ]
        self._reporting = [seq.sampling for seq in seqs if seq.sampling.logprobs is not None]
        if self._reporting:
            words_out = self._all_logprobs[: self._tokens.size * abi.LOGPROB_WORDS]
            self._logprobs = words_out.reshape(steps, arguments.row_count, -1)
            used = max(map(_logprob_words, self._reporting))  # all words would be megabytes
            self._logprobs[..., :used] = abi.TOKEN_PENDING  # as a float, a NaN that the kernel never makes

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
        tokens = head.tokens_on_device()
        self.buffers["inputs"].index_copy_(0, targets, tokens.index_select(0, sources))
        if counted := [
            pair for pair in awaited.items() if self._seqs[pair[0] // self._depth].sampling.penalized
        ]:
            rows, sources = self._upload(torch.tensor([*zip(*counted, strict=True)]))
            own = tokens.index_select(0, sources)
            counts = self.buffers["adjustments"].view(-1, 2)[:, 0]
            counts.index_add_(0, own.add(rows, alpha=self.padded_vocab), torch.ones_like(own))

    def tokens_on_device(self) -> Tensor:
        """Once the launch precedes torch's work. A fault has ended its sequence, so any token will do."""
        return self.buffers["tokens_out"].to(self._device, non_blocking=True, copy=True).clamp_(min=0)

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
        named, tops_end = seq.sampling.logprob_token_ids, 1 + _top_n(seq.sampling)
        words = self._logprobs[step, row, : _logprob_words(seq.sampling)].copy()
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

    def _describe(self, sampling: SamplingMetadata) -> abi.RowArguments:
        """All that is the same in each launch of a sequence."""
        if len(sampling.logprob_token_ids) > abi.MAX_LOGPROB_TOKEN_IDS:
            raise ValueError(f"a row reports at most {abi.MAX_LOGPROB_TOKEN_IDS} named tokens")
        processed = sampling.processed_logprobs and sampling.logprobs is not None
        return abi.RowArguments(
            seed=sampling.seed,
            stop_token_count=len(sampling.stop_tokens),
            vocab_limit=min(sampling.vocab_limit, self._vocab),
            inverse_temperature=1 / sampling.temperature if sampling.temperature else 0.0,
            filtered=sampling.filtered or processed,
            top_k=sampling.top_k if sampling.filtered and 0 < sampling.top_k < sampling.vocab_limit else 0,
            top_p=sampling.top_p if sampling.filtered else 1.0,
            log_min_p=math.log(sampling.min_p) if sampling.filtered and sampling.min_p > 0 else -math.inf,
            adjusted=sampling.penalized or bool(sampling.logit_bias),
            repetition_penalty=sampling.repetition_penalty,
            inverse_repetition_penalty=1 / sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            min_position=sampling.min_position,
            logprobs=abi.NONE if sampling.logprobs is None else _top_n(sampling),
            processed_logprobs=processed,
            named_token_count=len(sampling.logprob_token_ids),
        )

    def _write_adjustments(self, seqs: Mapping[int, SequenceInput]) -> None:
        """By their rows. The device counts the tokens, in the same few ops for any number of sequences."""
        kinds = [*zip(*map(self._adjusted_tokens, seqs.values()), strict=True)]
        in_prompts, in_replies, stops, biased = (sum(map(len, kind)) for kind in kinds)
        runs = [array("I", tokens) for kind in kinds for tokens in kind]
        starts = np.repeat([row * self.padded_vocab for row in seqs] * len(kinds), [*map(len, runs)])
        places = 2 * (starts + np.frombuffer(b"".join(runs), np.int32))
        places[len(places) - biased :] += 1
        biases = array("f", [bias for seq in seqs.values() for bias in seq.sampling.logit_bias.values()])
        added = np.repeat([1, abi.IS_STOP_TOKEN], [in_replies, stops]), np.frombuffer(biases, np.int32)
        words = self._upload(torch.from_numpy(np.concatenate([places, *added], dtype=np.int32)))
        self.buffers["adjustments"][min(seqs) : max(seqs) + 1].zero_()
        table = self.buffers["adjustments"].view(-1).index_fill_(0, words[:in_prompts].long(), abi.IN_PROMPT)
        table.index_add_(0, words[in_prompts : len(places)], words[len(places) :])

    def _adjusted_tokens(self, seq: SequenceInput) -> tuple[Collection[int], ...]:
        """Those of its prompt, those of its reply, its stop tokens, and those with a bias."""
        sampling = seq.sampling
        history = seq.token_ids if sampling.penalized else ()
        prompt, reply = history[: seq.prompt_length], history[seq.prompt_length : -1 if seq.awaited else None]
        return (
            prompt,
            reply,
            {token for token in sampling.stop_tokens if token < self._vocab},
            sampling.logit_bias,
        )

    def _upload(self, words: Tensor) -> Tensor:
        if self._device.type == "cuda":  # or the copy might wait for a prefill that is still running
            words = words.pin_memory()
        return words.to(self._device, non_blocking=True, copy=True)


def _place(own: abi.RowArguments, seq: SequenceInput, steps: int, inputs: "array[int]") -> None:
    """Say where the sequence stands, and add its lists to `inputs`."""
    row, sampling = seq.row, seq.sampling
    page_count = -(-(row.position + steps) // abi.PAGE_POSITIONS)
    if len(row.pages) < page_count or len(row.pages_of(windowed=True)) < page_count:
        raise ValueError(f"position {row.position + steps - 1} lies beyond the row's pages")
    own.position, own.slot, own.anchor = (
        row.position,
        row.slot,
        abi.NONE if row.anchor is None else row.anchor,
    )
    own.pages = own.window_pages = start = len(inputs)
    own.stop_tokens, own.named_tokens = start + page_count, start + page_count + len(sampling.stop_tokens)
    inputs.fromlist([*row.pages[:page_count], *sampling.stop_tokens, *sampling.logprob_token_ids])
    if row.window_pages is not None:
        own.window_pages = len(inputs)
        inputs.fromlist([*row.window_pages[:page_count]])


def _complete(samples: list[SampledToken | None]) -> list[SampledToken] | None:
    arrived = [sampled for sampled in samples if sampled]
    return arrived if len(arrived) == len(samples) else None


def _logprob_words(sampling: SamplingMetadata) -> int:
    return 2 * (1 + _top_n(sampling) + len(sampling.logprob_token_ids))


def _top_n(sampling: SamplingMetadata) -> int:
    return min(sampling.logprobs or 0, sampling.vocab_limit, abi.MAX_LOGPROBS)
