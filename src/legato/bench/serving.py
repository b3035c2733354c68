"""What a server's users would notice: sampling, a cached prefix, a neighbour's prompt, and a cancel."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice, pairwise

from legato.bench.progress import progress
from legato.bench.report import CachedPrefix, Pause, Runs, Seconds
from legato.bench.runners import greedy, legato_runner
from legato.bench.timing import time_runners
from legato.bench.workload import FEWEST_TOKENS, LONG_PROMPT, SHORT_PROMPT, Prompts
from legato.engine.llm import LLM
from legato.errors import LegatoError
from legato.plan.abi import PAGE_POSITIONS

ARRIVING_PROMPT = 16_000
PAUSED_CONTEXT = 1024  # of the running stream: enough to outlast the other's prefill in its smallest chunks
PREFIX_CONTEXT = LONG_PROMPT + SHORT_PROMPT + FEWEST_TOKENS

_NUCLEUS = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.0, "seed": 0}
_SAMPLING = {"greedy": {}, "top_k": _NUCLEUS | {"top_k": 50}, "no_top_k": _NUCLEUS | {"top_k": 0}}
_CALM_TOKENS = 8  # read before the prompt arrives, and after its answer


def time_sampling(llm: LLM, prompts: Prompts, runs: Runs) -> dict[str, Seconds]:
    progress("Timing sampling against greedy")
    runners = {name: legato_runner(llm, **sampling) for name, sampling in _SAMPLING.items()}
    return time_runners(runners, partial(prompts.fresh, SHORT_PROMPT), runs).per_token


def time_cached_prefix(llm: LLM, prompts: Prompts, repeats: int) -> CachedPrefix:
    """Like a chat's next turn: each prompt is the same long prefix, and a short ending of its own."""
    room = min(llm.max_model_len, PREFIX_CONTEXT) - SHORT_PROMPT - FEWEST_TOKENS
    prefix = prompts.fresh(room - room % PAGE_POSITIONS)
    progress(f"Timing the first token after {len(prefix):,} cached tokens")
    run = legato_runner(llm)
    run(prefix + prompts.fresh(1), FEWEST_TOKENS)
    before = llm.stats().cached_tokens_total
    timings = time_runners(
        {"legato": run}, lambda: prefix + prompts.fresh(SHORT_PROMPT), Runs(FEWEST_TOKENS, repeats)
    )
    found = (llm.stats().cached_tokens_total - before) // (1 + repeats)  # the engine's count, not our hope
    return CachedPrefix(found, len(prefix) + SHORT_PROMPT - found, timings.first_token["legato"])


def time_pause(llm: LLM, prompts: Prompts, repeats: int) -> Pause:
    length = min(ARRIVING_PROMPT, llm.max_model_len - 1)
    progress(f"Timing a stream's pause while {length:,} prompt tokens arrive")
    pauses = [
        _longest_pause(llm, prompts.fresh(SHORT_PROMPT), prompts.fresh(length)) for _ in range(1 + repeats)
    ]
    return Pause(length, Seconds.of(pauses[1:]))  # the first meets each length of chunk for the first time


def time_cancel(llm: LLM, prompts: Prompts, repeats: int) -> Seconds:
    progress("Timing the stop of a closed stream")
    params, waits = greedy(min(PAUSED_CONTEXT, llm.max_model_len) - SHORT_PROMPT), []
    for _ in range(repeats):
        with closing(llm.stream({"prompt_token_ids": prompts.fresh(SHORT_PROMPT)}, params)) as stream:
            *_, closed = (time.perf_counter() for _ in islice(stream, _CALM_TOKENS))
        waits.append(llm._engine.call(time.perf_counter).result() - closed)  # it runs once the launch is over
    return Seconds.of(waits)


def _longest_pause(llm: LLM, running: list[int], arriving: list[int]) -> float:
    params = greedy(min(PAUSED_CONTEXT, llm.max_model_len) - len(running))
    with (
        ThreadPoolExecutor(1) as neighbour,
        closing(llm.stream({"prompt_token_ids": running}, params)) as stream,
    ):
        clock = (time.perf_counter() for _ in stream)
        arrivals = list(islice(clock, _CALM_TOKENS))
        answer = neighbour.submit(llm.generate, {"prompt_token_ids": arriving}, greedy(1))
        while not answer.done():
            if (arrival := next(clock, None)) is None:
                raise LegatoError("the running stream ended before the long prompt was answered")
            arrivals.append(arrival)
        answer.result()
        arrivals += islice(clock, _CALM_TOKENS)
    return max(later - earlier for earlier, later in pairwise(arrivals))
