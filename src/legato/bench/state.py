"""The memory of one sequence's KV and recurrent state: what is predicted, and what the cache gives it."""

from queue import SimpleQueue

from legato.bench.report import StateBytes
from legato.bench.runners import greedy
from legato.bench.workload import FEWEST_TOKENS
from legato.engine.cache.sizing import PoolCosts
from legato.engine.events import ErrorEvent, Event, FinishEvent, Stats
from legato.engine.llm import LLM
from legato.engine.sequence_group import KeyedEvent, SequenceGroup
from legato.executor.pools import PoolSizes
from legato.model.cost import state_bytes_read
from legato.plan.recurrent import slot_bytes


def state_bytes(llm: LLM, prompt: list[int], ranks: int = 1) -> StateBytes:
    """Of so many `ranks`, at the first token after `prompt`. It is quick if that is cached."""
    graph, stats = llm._backend.graph, _stats_at_first_token(llm, prompt)
    kv_bytes = sum(state_bytes_read(state, len(prompt) - 1) for state in graph.kv_states)
    costs = PoolCosts.of(graph.kv_states)._replace(slot_bytes=slot_bytes(graph))
    used = PoolSizes(stats.kv_pages_used, stats.window_pages_used, stats.recurrent_slots_used)
    return StateBytes(ranks * (kv_bytes + costs.slot_bytes), ranks * costs.nbytes(used))


def _stats_at_first_token(llm: LLM, prompt: list[int]) -> Stats:
    """They are read on the engine's thread, since the sequence may have ended before another one wakes."""
    readings: SimpleQueue[tuple[Event, Stats]] = SimpleQueue()

    def read(events: list[KeyedEvent]) -> None:
        for _, event in events:
            readings.put((event, llm.stats()))

    request = llm._requests.from_prompt({"prompt_token_ids": prompt}, greedy(FEWEST_TOKENS))
    llm._engine.submit([SequenceGroup(request, read)])
    event, stats = readings.get()
    while not isinstance(event, FinishEvent):
        if isinstance(event, ErrorEvent):
            raise event.error
        event, _ = readings.get()
    return stats
