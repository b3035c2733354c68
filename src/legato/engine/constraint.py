"""Which tokens a sequence may sample next: by its grammar, its thinking budget, and the model's own rules."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from legato.backends.sampling.masks import WORD_BITS, allows
from legato.engine.prompts.tokenizer import Tokenizer
from legato.engine.request import Request
from legato.engine.structured.cursor import Cursor, few_tokens, forced_token
from legato.engine.thinking import BREAK, Block, Phase
from legato.errors import InputError
from legato.plan.abi import MAX_DEPTH

_LETTER_OF_BYTE = bytes_to_unicode()  # type: ignore[no-untyped-call]
_BEFORE_GRAMMAR = (Phase.THINKING, Phase.CLOSED)

# A batch waits for each of its masks. A reply may spend so much of the processor's time on them, and earns
# more with each token, though never more than it began with. Beyond that it is `slow`.
_SPARE_SECONDS, _SECONDS_PER_TOKEN = 0.02, 0.002


class _Mask(NamedTuple):
    words: Tensor
    error: InputError | None = None  # the grammar has failed, and so nothing is allowed


class Constraint:
    """Masks are asked for ahead of the reply: before a token has reached it, and after drafts.

    Thinking needs none, even if a grammar follows, so the kernel does not wait for the host meanwhile.
    Instead a token that would end the thinking badly is refused, and the closer is forced in its place.
    """

    def __init__(self, request: Request, block: Block | None) -> None:
        self._request = request
        self._block = block
        self._cursor = Cursor(request.grammar) if request.grammar else None
        self._reply: list[int] = []
        self._answer_start = 0  # where in it the grammar begins
        self._refused = False
        self._masks: dict[tuple[int, ...], _Mask] = {}  # by the tokens between the reply and them
        self._forced_among: dict[tuple[int, ...], int | None] = {}
        self._latest: deque[_Mask | None] = deque(maxlen=2 * MAX_DEPTH)  # those of the reply's last tokens
        self._seconds_left = _SPARE_SECONDS
        self._pending: Future[_Mask] | None = None

    @property
    def masked(self) -> bool:
        """Whether the next launch needs `mask`."""
        if (words := self._request.bad_words) and (words.throughout or not self._reply):
            return True
        thinking = _phase(self._block) is Phase.THINKING
        return self._closes(self._block) or (self._cursor is not None and not thinking)

    @property
    def may_stop_masking(self) -> bool:
        """Whether the next token may end the need for masks."""
        words, in_answer = self._request.bad_words, _phase(self._block) is Phase.ANSWER
        return self.masked and not ((words and words.throughout) or (self._cursor and in_answer))

    @property
    def may_drop_tokens(self) -> bool:
        """Whether the next launch may run past a token that is refused, or that needed a mask."""
        request, block = self._request, self._block
        budgeted = request.thinking is not None and request.thinking.budget is not None
        return block is not None and not block.over and (budgeted or request.grammar is not None)

    @property
    def error(self) -> InputError | None:
        """Why no token can come next."""
        return mask.error if (mask := self._masks.get(())) else None

    @property
    def slow(self) -> bool:
        return self._seconds_left < 0

    @property
    def takes_drafts(self) -> bool:
        return not self.slow and (self._cursor is None or self._cursor.rewinds)

    def mask(self, start: int, tokens: Sequence[int]) -> Tensor:
        """What may follow `tokens`, which follow the first `start` of the reply. Do not write to it."""
        if len(self._reply) < start:  # the token that its launch awaited has ended the reply, or was refused
            return self._filled(0)
        self._finish_pending()
        return self._mask(tuple(tokens[len(self._reply) - start :])).words

    def fast_forward(self, start: int, tokens: Sequence[int], most: int) -> list[int]:
        """Up to `most` tokens that spell the text which is forced after those."""
        forced: list[int] = []
        while (
            len(forced) < most and (token := self._forced(self.mask(start, [*tokens, *forced]))) is not None
        ):
            forced.append(token)
        return forced

    def was_fast_forwarded(self, index: int) -> bool:
        """Whether that token of the reply could have been drafted, for which the one before is forced too."""
        if not len(self._reply) - len(self._latest) < index < len(self._reply):
            return False
        masks = ((at, self._latest[at - len(self._reply)]) for at in (index, index - 1))
        return all(mask and self._forced(mask.words) == self._reply[at] for at, mask in masks)

    def pending_mask(self, pool: Executor | None) -> "Future[_Mask] | None":
        """The next mask, if it is being made on another thread. A slow one starts now, given a `pool`."""
        if self._pending and self._pending.done():
            self._finish_pending()
        if pool and not self._pending and self.slow and self.masked and () not in self._masks:
            self._pending = pool.submit(self._mask, ())
        return self._pending

    def refuses(self, token: int) -> bool:
        """Whether the position must be sampled again, which is then with a mask."""
        request, block = self._request, self._block
        if not (block and block.phase is Phase.THINKING and request.grammar) or self._closes(block):
            return False
        if token in request.end_tokens:  # fine if the answer may be empty
            self._refused = not allows(request.grammar.copy().mask(), token)
        else:
            self._refused = block.runs_into_answer(request.token_bytes(token))
        if self._refused:
            self._masks.clear()
        return self._refused

    def advance(self, token: int) -> None:
        """After the block has read `token`."""
        self._latest.append(self._masks.get(()))
        self._reply.append(token)
        if _phase(self._block) in _BEFORE_GRAMMAR:
            self._answer_start = len(self._reply)
        self._masks = {ahead[1:]: mask for ahead, mask in self._masks.items() if ahead[:1] == (token,)}
        self._seconds_left = min(self._seconds_left + _SECONDS_PER_TOKEN, _SPARE_SECONDS)

    def _finish_pending(self) -> None:
        if pending := self._pending:
            self._pending = None
            pending.result()

    def _mask(self, ahead: tuple[int, ...]) -> _Mask:
        if ahead not in self._masks:
            settled, start = len(self._reply), time.thread_time()
            self._reply += ahead  # for a moment, as a copy would cost more with every token
            try:
                self._masks[ahead] = self._make_mask(settled)
            finally:
                del self._reply[settled:]
            self._seconds_left -= time.thread_time() - start
        return self._masks[ahead]

    def _make_mask(self, settled: int) -> _Mask:
        """After the whole of `_reply`, of which the block has read only the `settled` tokens."""
        request, block, answer_start = self._request, self._block, self._answer_start
        for index in range(settled, len(self._reply)):
            if block and not block.over:
                block = deepcopy(block) if index == settled else block
                block.read(request.token_bytes(self._reply[index]), last=False)
                answer_start = index + 1 if block.phase in _BEFORE_GRAMMAR else answer_start
        if (bans := request.bad_words) and bans.forced is not None and not self._reply:
            return _Mask(_set(self._filled(0), [bans.forced], True))
        if block and self._closes(block):
            return _Mask(_set(self._filled(0), self._closer(block)[-1:], True))
        if self._cursor and _phase(block) is not Phase.THINKING:
            grammar = self._cursor.seek(self._reply, answer_start, settled)
            words = grammar.mask()
            if grammar.error:
                words = self._filled(0)
                if _phase(block) is not Phase.UNDECIDED:  # or else the reply is only spelling the opener
                    return _Mask(words, grammar.error)
            _set(words, self._before_answer(block), True)
        else:
            words = self._filled(-1)
        return _Mask(_set(words, bans.after(self._reply) if bans else (), False))

    def _filled(self, word: int) -> Tensor:
        return torch.from_numpy(np.full(-(-self._request.sampling.vocab_limit // WORD_BITS), word, np.int32))

    def _forced(self, mask: Tensor) -> int | None:
        if not (allowed := few_tokens(mask)):
            return None
        if allowed not in self._forced_among:
            sampling = self._request.sampling
            unfit = any(token in sampling.stop_tokens or token >= sampling.vocab_limit for token in allowed)
            self._forced_among[allowed] = None if unfit else forced_token(allowed, self._request.token_bytes)
        return self._forced_among[allowed]

    def _closes(self, block: Block | None) -> bool:
        return block is not None and block.phase is Phase.THINKING and (self._refused or block.spent)

    def _before_answer(self, block: Block | None) -> list[int]:
        """The tokens that may come although the grammar has not begun."""
        if not block or block.over:
            return []
        expected = block.opener + BREAK if block.phase is Phase.UNDECIDED else BREAK
        return self._beginnings(expected.removeprefix(block.seen))

    def _closer(self, block: Block) -> list[int]:
        """The tokens that go on with the closer. A model that has one for all of it knows no other."""
        closer, seen = block.closer, block.seen
        tokens = self._beginnings(closer)
        if tokens and self._request.token_bytes(tokens[-1]) == closer:
            return tokens
        written = max(count for count in range(len(closer)) if seen.endswith(closer[:count]))
        return self._beginnings(closer[written:])

    def _beginnings(self, data: bytes) -> list[int]:
        """The tokens that `data` begins with, the longest last."""
        assert self._request.tokenizer
        tokens = (_token_for(data[:end], self._request.tokenizer) for end in range(1, len(data) + 1))
        return [token for token in tokens if token is not None]


def _phase(block: Block | None) -> Phase:
    return block.phase if block else Phase.ANSWER


def _token_for(data: bytes, tokenizer: Tokenizer) -> int | None:
    """It tries the names that an added token, byte-level BPE and SentencePiece would give these bytes."""
    names = [data.decode(errors="replace"), "".join(map(_LETTER_OF_BYTE.get, data)), f"<0x{data[0]:02X}>"]
    tokens = (token for token in map(tokenizer.inner.convert_tokens_to_ids, names) if isinstance(token, int))
    return next((token for token in tokens if tokenizer.token_bytes(token, skip_special=False) == data), None)


def _set(mask: Tensor, tokens: Iterable[int], allowed: bool) -> Tensor:
    for word, bit in (divmod(token, WORD_BITS) for token in tokens):
        if word < len(words := mask.numpy().view(np.uint32)):
            words[word] = int(words[word]) & ~(1 << bit) | allowed << bit
    return mask
