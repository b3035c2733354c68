"""A scheduler for a test to step, on a backend that checks its KV."""

import math
from collections import defaultdict
from concurrent.futures import wait
from dataclasses import replace

from toy_text import ScriptedBackend, scripted_reply

from legato import SamplingParams, TokenEvent
from legato.config import EngineConfig
from legato.engine.cache.manager import CacheManager
from legato.engine.decoder import Decoder
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.scheduler import Scheduler
from legato.engine.sequence_group import SequenceGroup
from legato.model.graph import KvState

CONTEXT = 1024
KV = KvState(index=0, kv_heads=1, head_dim=64, window=None)
BUDGET = PrefillBudget(while_decoding=128, while_idle=1024, per_call=16, doubling_position=math.inf)


class Rig:
    def __init__(self, requests, pages=256, max_rows=4, decoder=None, states=(KV,), **options):
        """`decoder(backend, cache)` makes one that speculates. The options are those of EngineConfig."""
        config = EngineConfig("scripted", **options)
        self.backend, cache = ScriptedBackend(max_rows), CacheManager(states, pages, config)
        decoder = decoder(self.backend, cache) if decoder else Decoder(self.backend)
        self.scheduler = Scheduler(decoder, cache, BUDGET, config)
        self.events = defaultdict(list)
        self._requests = requests

    def add(self, token_ids, max_tokens, priority=0, caller="", **params):
        params = SamplingParams(max_tokens=max_tokens, **params)
        request = self._requests.from_prompt({"prompt_token_ids": token_ids}, params)
        return self.submit(replace(request, priority=priority, caller=caller))

    def submit(self, request):
        group = SequenceGroup(request, self._receive)
        group.key = group
        self.scheduler.add([group])
        return group

    def cancel(self, group):
        group.done = True
        self.scheduler.sweep()

    def step(self, hurry=True):
        self.scheduler.step(lambda: hurry)

    def idle(self, interrupted=lambda: False):
        self.scheduler.replies.run(self.scheduler.decoder, interrupted)
        assert self.pages_used == 0

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.busy:
                break
            self.step(hurry=False)
        assert not self.scheduler.busy
        assert not wait([*self.scheduler.events.checks], 30).not_done
        assert self.pages_used == 0

    @property
    def pages_used(self):
        pages = self.scheduler.cache.kv.pages
        return pages.size - pages.available

    def of(self, group, kind):
        return [event for event in self.events[group] if isinstance(event, kind)]

    def tokens(self, group, choice=0):
        return [event.token_id for event in self.of(group, TokenEvent) if event.choice == choice]

    def is_whole(self, group, choice=0):
        return self.tokens(group, choice) == scripted_reply(
            group.request.prompt_token_ids, group.request.max_tokens
        )

    def _receive(self, events):
        for group, event in events:
            self.events[group].append(event)
