"""An idle engine prefills the replies that have ended, so that a chat's next turn finds them cached."""

from array import array
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from legato.backends.protocol import PrefillInput
from legato.engine.cache.manager import Allocation, CacheManager
from legato.engine.decoder import Decoder
from legato.engine.prefill_budget import PrefillBudget
from legato.plan.abi import PAGE_POSITIONS

_MOST_REPLIES = 256  # an engine that is never idle forgets the oldest


class _Text(NamedTuple):
    token_ids: "array[int]"  # of the prompt and the reply, in whole pages
    salt: str
    prompt_length: int


class ReplyPrefill:
    """What decoding wrote has other bits than prefill gives, so the prefix cache cannot take it as it is."""

    def __init__(self, cache: CacheManager, budget: PrefillBudget) -> None:
        self.pending: deque[_Text] = deque(maxlen=_MOST_REPLIES)
        self._cache = cache
        self._budget = budget

    def add(self, token_ids: "array[int]", prompt_length: int, salt: str) -> None:
        if (length := len(token_ids) // PAGE_POSITIONS * PAGE_POSITIONS) > prompt_length:
            self.pending.append(_Text(token_ids[:length], salt, prompt_length))

    def run(self, decoder: Decoder, interrupted: Callable[[], bool]) -> None:
        """Oldest first, in short passes, until none is left or `interrupted()`. No sequence may run."""
        while self.pending and not interrupted():
            token_ids, salt, prompt_length = self.pending[0]
            # If its prompt has been evicted, computing that again would evict those of later replies.
            evicted = (
                prompt_length - self._cache.match(token_ids, salt)[self._cache.kv].computed >= PAGE_POSITIONS
            )
            if not evicted and (allocation := self._cache.admit(len(token_ids), token_ids, salt)):
                try:
                    if not self._prefill(decoder, allocation, token_ids, interrupted):
                        return
                finally:
                    self._cache.free(allocation)
            self.pending.popleft()

    def _prefill(
        self,
        decoder: Decoder,
        allocation: Allocation,
        token_ids: "array[int]",
        interrupted: Callable[[], bool],
    ) -> bool:
        """False if it was interrupted. The pages that it has finished stay cached."""
        start, budget = allocation.cached_tokens, self._budget
        while left := len(token_ids) - start:
            count = self._cache.reserve([allocation], min(left, budget.chunk(budget.unasked, start)))
            after = token_ids[start + count : start + count + 1]
            piece = PrefillInput(allocation.row(start), token_ids[start : start + count], None, None, *after)
            if interrupted() or not decoder.backend.prefill_batch([piece], interrupted):
                return False
            start += count
            self._cache.commit(allocation, token_ids, start)
        while not interrupted():
            if not decoder.prefill_drafter(allocation, token_ids, budget.unasked):
                return True
        return False
