"""A batch's members as the kernel reads them, and its picks as the host reads them."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.protocol import Lookup, Member, Pick, Run, none_allowed, not_finite
from legato.model.spec import ModelSpec
from legato.plan import abi
from legato.plan.layout import round_up

_Words = NDArray[np.int32]


def host_words(device: torch.device, count: int) -> Tensor:
    """Integers that both the host and a running kernel can see."""
    return torch.zeros(count, dtype=torch.int32, pin_memory=device.type == "cuda")


class KernelRows:
    """The buffers that hold something for each row of a launch."""

    LOGPROB_STEPS = abi.SPECULATED_TOKENS  # the longest launch that reports logprobs

    def __init__(self, spec: ModelSpec, max_steps: int, device: torch.device) -> None:
        self._vocab = spec.vocab
        self._device = device
        tokens = round_up(spec.split.ranks * spec.vocab_shard, abi.BLOCK_ROWS)
        mask_words = -(-tokens // abi.MASK_WORD_TOKENS)
        self.buffers = {
            "candidates": torch.empty(abi.MAX_ROWS, tokens, 2, dtype=torch.int32, device=device),
            "adjustments": torch.empty(abi.MAX_ROWS, tokens, 2, dtype=torch.int32, device=device),
            "masks": host_words(device, abi.MAX_ROWS * mask_words).view(abi.MAX_ROWS, -1),
            "tokens_out": host_words(device, abi.MAX_ROWS * max_steps),
            "logprobs_out": host_words(device, abi.MAX_ROWS * self.LOGPROB_STEPS * abi.LOGPROB_WORDS),
        }
        self._masks = self.buffers["masks"].numpy().view(np.uint32)
        self._all_tokens: _Words = self.buffers["tokens_out"].numpy()
        self._all_logprobs: _Words = self.buffers["logprobs_out"].numpy()
        self._members: Sequence[Member] = ()

    def load(
        self,
        members: Sequence[Member],
        forced: Sequence[Sequence[int]],
        lookup: Lookup | None,
        arguments: abi.Arguments,
    ) -> None:
        """Get ready for a launch whose first steps take the `forced` tokens, given as [step][row]."""
        steps, depth = arguments.steps, arguments.depth
        self._members, self._depth = members, depth
        self._gained = [0] * len(members)  # the picks that `runs` has given each
        if lookup:
            if lookup.drafts < 1 or not 1 <= lookup.shortest <= lookup.longest <= abi.MAX_LOOKUP:
                raise ValueError(f"{lookup} must draft something, and seek from 1 to {abi.MAX_LOOKUP} tokens")
            arguments.lookup_shortest, arguments.lookup_longest = lookup.shortest, lookup.longest
        inputs = array("i", [token for tokens in forced for token in tokens])
        for index, member in enumerate(members):
            own = self._describe(index * depth, member, steps, inputs)
            if lookup:
                own.text, own.text_length = len(inputs), len(member.token_ids)
                inputs += array("i", member.token_ids)
            arguments.rows[index * depth : (index + 1) * depth] = [own] * depth
        words = torch.frombuffer(inputs, dtype=torch.int32)
        self.buffers["inputs"] = words.to(self._device, non_blocking=True, copy=True)
        self._tokens = self._all_tokens[: steps * arguments.row_count].reshape(steps, -1)
        self._tokens.fill(abi.TOKEN_PENDING)
        self._reporting = [index for index, member in enumerate(members) if member.draw.logprobs is not None]
        if self._reporting:
            words_out = self._all_logprobs[: self._tokens.size * abi.LOGPROB_WORDS]
            self._logprobs = words_out.reshape(steps, arguments.row_count, -1)
            self._logprobs.fill(abi.TOKEN_PENDING)  # as a float, a NaN that the kernel never makes

    def post_masks(self) -> None:
        """The running kernel waits for these, so each is posted even if making one raises."""
        pending = [index for index, member in enumerate(self._members) if member.mask]
        try:
            for index, member in enumerate(self._members):
                if member.mask:
                    halves = member.mask().numpy().view(np.uint16)[: self._masks.shape[1]]
                    words = np.ones(self._masks.shape[1], dtype=np.uint32)
                    words[: len(halves)] |= halves.astype(np.uint32) << abi.MASK_WORD_TOKENS
                    self._masks[index] = words
                    pending.remove(index)
        finally:
            for index in pending:
                self._masks[index] = 1

    def picks(self, step: int) -> list[Pick] | None:
        """The step's picks, or None if they have not all arrived."""
        tokens = self._tokens[step].tolist()
        if abi.TOKEN_PENDING in tokens:
            return None
        if not self._reporting and min(tokens) >= 0:
            return [*map(Pick, tokens)]
        picks = [self._pick(step, row, token, step) for row, token in enumerate(tokens)]
        return _complete(picks)

    def runs(self, step: int) -> list[Run] | None:
        """The same for a speculative launch, whose steps must be read in order, and once."""
        tokens = self._tokens[step].tolist()
        if abi.TOKEN_PENDING in tokens:
            return None
        runs = []
        for first, gained in zip(range(0, len(tokens), self._depth), self._gained, strict=True):
            live = [token for token in tokens[first : first + self._depth] if token != abi.TOKEN_UNUSED]
            accepted = enumerate(token for token in live if token != abi.TOKEN_REJECTED)
            picks = _complete([self._pick(step, first + i, token, gained + i) for i, token in accepted])
            if picks is None:
                return None
            runs.append(Run(picks, len(live) - 1))
        self._gained = [gained + len(run.picks) for gained, run in zip(self._gained, runs, strict=True)]
        return runs

    def _pick(self, step: int, row: int, token: int, earlier_picks: int) -> Pick | None:
        """None while its logprobs are on their way."""
        member = self._members[row // self._depth]
        if token < 0:
            explain = not_finite if token == abi.TOKEN_NOT_FINITE else none_allowed
            return explain(member.row.position + earlier_picks)
        if member.draw.logprobs is None:
            return Pick(token)
        named, ranked = member.draw.logprob_token_ids, 1 + 2 * _ranks(member)
        words = self._logprobs[step, row, : ranked + len(named)].copy()
        if (words == abi.TOKEN_PENDING).any():
            return None
        logprobs = words.view(np.float32).tolist()
        likeliest = zip(words[1:ranked:2].tolist(), logprobs[2:ranked:2], strict=True)
        return Pick(
            token, logprobs[0], tuple(likeliest), named=tuple(zip(named, logprobs[ranked:], strict=True))
        )

    def _describe(self, index: int, member: Member, steps: int, inputs: "array[int]") -> abi.RowArguments:
        row, draw = member.row, member.draw
        page_count = -(-(row.position + steps) // abi.PAGE_POSITIONS)
        if len(row.pages) < page_count:
            raise ValueError(f"position {row.position + steps - 1} lies beyond the row's pages")
        if len(draw.logprob_token_ids) > abi.MAX_LOGPROB_TOKEN_IDS:
            raise ValueError(f"a row reports at most {abi.MAX_LOGPROB_TOKEN_IDS} named tokens")
        pages_at = len(inputs)
        inputs.extend([*row.pages[:page_count], *draw.stop_tokens, *draw.logprob_token_ids])
        adjusted = draw.penalized or bool(draw.logit_bias) or draw.min_position > row.position
        if adjusted:
            self._write_adjustments(self.buffers["adjustments"][index], member)
        if member.mask:
            self._masks[index] = 0
        return abi.RowArguments(
            seed=draw.seed,
            position=row.position,
            pages=pages_at,
            stop_tokens=pages_at + page_count,
            stop_token_count=len(draw.stop_tokens),
            vocab_limit=min(draw.vocab_limit, self._vocab),
            inverse_temperature=1 / draw.temperature if draw.temperature else 0.0,
            filtered=draw.filtered,
            top_k=draw.top_k if 0 < draw.top_k < draw.vocab_limit else 0,
            top_p=draw.top_p,
            log_min_p=math.log(draw.min_p) if draw.min_p > 0 else -math.inf,
            adjusted=adjusted,
            repetition_penalty=draw.repetition_penalty,
            inverse_repetition_penalty=1 / draw.repetition_penalty,
            presence_penalty=draw.presence_penalty,
            frequency_penalty=draw.frequency_penalty,
            min_position=draw.min_position,
            masked=member.mask is not None,
            logprobs=abi.NONE if draw.logprobs is None else _ranks(member),
            named_tokens=pages_at + page_count + len(draw.stop_tokens),
            named_token_count=len(draw.logprob_token_ids),
        )

    def _write_adjustments(self, table: Tensor, member: Member) -> None:
        """Only the tokens that have any cross to the device."""
        draw = member.draw
        history = np.array(member.token_ids if draw.penalized else (), dtype=np.int64)
        prompt, reply = history[: member.prompt_length], history[member.prompt_length :]
        stops, biased = (np.fromiter(ids, dtype=np.int64) for ids in (draw.stop_tokens, draw.logit_bias))
        stops = stops[stops < self._vocab]
        tokens = np.unique(np.concatenate([history, stops, biased]))
        words = np.zeros((len(tokens), 2), dtype=np.int32)
        words[:, 0] = np.bincount(np.searchsorted(tokens, reply), minlength=len(tokens))
        words[np.searchsorted(tokens, prompt), 0] |= abi.IN_PROMPT
        words[np.searchsorted(tokens, stops), 0] |= abi.IS_STOP_TOKEN
        words.view(np.float32)[np.searchsorted(tokens, biased), 1] = [*draw.logit_bias.values()]
        places, values = (torch.from_numpy(a).to(self._device, non_blocking=True) for a in (tokens, words))
        table.zero_().index_copy_(0, places, values)


def _complete(picks: list[Pick | None]) -> list[Pick] | None:
    arrived = [pick for pick in picks if pick]
    return arrived if len(arrived) == len(picks) else None


def _ranks(member: Member) -> int:
    return min(member.draw.logprobs or 0, member.draw.vocab_limit, abi.MAX_LOGPROBS)
