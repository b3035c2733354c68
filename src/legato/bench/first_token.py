"""The wait for a first token: by the prompt's length, from the cache, in a crowd, and behind other work."""

import random
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from legato.bench.progress import progress
from legato.bench.report import Seconds, Wait
from legato.bench.runners import greedy
from legato.bench.workload import FEWEST_TOKENS, SHORT_PROMPT, Prompts
from legato.engine.llm import LLM
from legato.engine.loop import IDLE_SECONDS
from legato.errors import InputError
from legato.plan.abi import PAGE_POSITIONS

# Both sides of each length at which prefill changes its way, so that a cliff would show.
_LENGTHS = (
    1,
    32,
    33,
    64,
    65,
    96,
    128,
    129,
    192,
    256,
    257,
    384,
    512,
    513,
    768,
    1024,
    1536,
    2048,
    2049,
    3072,
    4096,
)
_NEW_TOKENS = 20, 64, 128, 200, 512
_NEXT_MESSAGE = 20
_YIELDS = 8


class Sizes(NamedTuple):
    long_prompt: int
    reply: int
    crowd: int

    @classmethod
    def of(cls, max_positions: int, on_gpu: bool) -> "Sizes":
        """A CPU would take minutes for the GPU's. A model with a short context gets what it has room for."""
        sizes = cls(32_000, 500, 64) if on_gpu else cls(512, 100, 4)
        while sizes.context > max_positions:
            if sizes.long_prompt <= 4 * PAGE_POSITIONS:
                raise InputError(f"timing first tokens needs {sizes.context} positions, not {max_positions}")
            pages = sizes.long_prompt // PAGE_POSITIONS // 2
            sizes = sizes._replace(long_prompt=pages * PAGE_POSITIONS, reply=min(sizes.reply, pages * 32))
        return sizes

    @property
    def added(self) -> int:
        """The most tokens that follow the long prompt."""
        return min(self.long_prompt // 2, 2048)

    @property
    def context(self) -> int:
        return self.long_prompt + self.added + FEWEST_TOKENS


class FirstTokenCases:
    """Each wait is from the call to the token, so it includes making and checking the request."""

    def __init__(self, llm: LLM, prompts: Prompts, sizes: Sizes, repeats: int) -> None:
        self._llm, self._fresh, self._sizes, self._repeats = llm, prompts.fresh, sizes, repeats
        self._random = random.Random(0)

    def __iter__(self) -> Iterator[Wait]:
        sizes = self._sizes
        progress("Timing first tokens by the length of the prompt")
        for length in (length for length in _LENGTHS if length < sizes.long_prompt):
            yield self._repeated("prompt", [], length)
        yield self._second_token()
        yield self._crowd()
        yield self._next_turn()
        yield from self._yielding([])
        progress(f"Timing first tokens during and after a prompt of {sizes.long_prompt:,} tokens")
        yield from self._behind_long_prompt()
        prefix = self._fresh(sizes.long_prompt)
        yield Wait("prompt", 0, len(prefix), Seconds.of(self._arrivals(prefix)[:1]))
        for count in (count for count in _NEW_TOKENS if count <= sizes.added):
            yield self._repeated("prompt", prefix, count)
        yield from self._yielding(prefix)

    def _arrivals(self, prompt: list[int]) -> list[float]:
        params, sent = greedy(FEWEST_TOKENS), time.perf_counter()
        return [time.perf_counter() - sent for _ in self._llm.stream({"prompt_token_ids": prompt}, params)]

    def _timed(self, run: Callable[[], float]) -> Seconds:
        """The first run meets its shapes for the first time."""
        return Seconds.of([run() for _ in range(1 + self._repeats)][1:])

    def _repeated(self, case: str, prefix: list[int], count: int) -> Wait:
        """The cached tokens are the engine's count, and not what it was hoped to find."""
        before = self._llm.stats().cached_tokens_total
        wait = self._timed(lambda: self._arrivals(prefix + self._fresh(count))[0])
        cached = (self._llm.stats().cached_tokens_total - before) // (1 + self._repeats)
        return Wait(case, cached, len(prefix) + count - cached, wait)

    def _second_token(self) -> Wait:
        """What this exceeds a decode step by is the host's gap before the first."""

        def run() -> float:
            first, second = self._arrivals(self._fresh(SHORT_PROMPT))
            return second - first

        return Wait("from the first token to the second", 0, SHORT_PROMPT, self._timed(run))

    def _crowd(self) -> Wait:
        def run() -> float:
            prompts = [{"prompt_token_ids": self._fresh(SHORT_PROMPT)} for _ in range(self._sizes.crowd)]
            params, sent = greedy(1), time.perf_counter()
            self._llm.generate(prompts, params, use_tqdm=False)
            return time.perf_counter() - sent

        return Wait(f"the last of {self._sizes.crowd} prompts at once", 0, SHORT_PROMPT, self._timed(run))

    def _next_turn(self) -> Wait:
        prompt, tokens = self._fresh(SHORT_PROMPT), self._sizes.reply
        (result,) = self._llm.generate({"prompt_token_ids": prompt}, greedy(tokens))
        while self._llm._engine.scheduler.replies.pending:
            time.sleep(IDLE_SECONDS)
        history = prompt + result.outputs[0].token_ids
        return self._repeated(f"next turn, after a reply of {tokens} and a pause", history, _NEXT_MESSAGE)

    def _behind_long_prompt(self) -> Iterator[Wait]:
        """Short prompts come one after another, each at a random moment of a chunk."""
        length, waits = self._sizes.long_prompt, []
        with ThreadPoolExecutor(1) as neighbour:
            long = neighbour.submit(self._llm.generate, {"prompt_token_ids": self._fresh(length)}, greedy(1))
            while not long.done():
                time.sleep(self._random.uniform(0.01, 0.05))
                if self._llm.stats().running:
                    waits.append(self._arrivals(self._fresh(SHORT_PROMPT))[0])
            long.result()
        if waits:
            yield Wait(f"during the prefill of {length:,}", 0, SHORT_PROMPT, Seconds.of(waits))

    def _yielding(self, prefix: list[int]) -> Iterator[Wait]:
        """How long the engine takes to answer while it prefills a reply, for which random tokens stand in."""
        engine, text, waits = self._llm._engine, prefix + self._fresh(self._sizes.added), []
        replies = engine.scheduler.replies
        engine.call(partial(replies.add, array("I", text), len(prefix), "")).result()
        for _ in range(_YIELDS):
            time.sleep(IDLE_SECONDS + self._random.uniform(0.002, 0.012))
            if replies.pending:
                sent = time.perf_counter()
                waits.append(engine.call(time.perf_counter).result() - sent)
        engine.call(replies.pending.clear).result()
        if waits:
            yield Wait("until idle prefill yields", len(prefix), 0, Seconds.of(waits))
