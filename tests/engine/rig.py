"""A scheduler for a test to step, on a backend that checks its KV."""

import math
from collections import defaultdict
from concurrent.futures import wait

from toy_text import ScriptedBackend, scripted_reply

from legato import SamplingParams, TokenEvent
from legato.engine.cache.pages import PagePool
from legato.engine.decoder import Decoder
from legato.engine.pacing import Pacing
from legato.engine.scheduler import Scheduler
from legato.engine.sequence_group import SequenceGroup

CONTEXT = 1024
PACING = Pacing(among_streams=128, alone=1024, per_call=16, doubling_position=math.inf)


class Rig:
    def __init__(
        self, requests, pages=256, max_rows=4, max_num_seqs=64, caching=True, seconds=None, decoder=None
    ):
        """`decoder(backend, pool)` makes one that speculates."""
        self.backend, pool = ScriptedBackend(max_rows), PagePool(pages, caching)
        decoder = decoder(self.backend, pool) if decoder else Decoder(self.backend)
        self.scheduler = Scheduler(decoder, pool, PACING, max_num_seqs, seconds)
        self.events = defaultdict(list)
        self._requests = requests

    def add(self, token_ids, max_tokens, **params):
        params = SamplingParams(max_tokens=max_tokens, **params)
        return self.submit(self._requests.from_prompt({"prompt_token_ids": token_ids}, params))

    def submit(self, request):
        job = SequenceGroup(request, self._receive)
        job.address = job
        self.scheduler.add([job])
        return job

    def cancel(self, job):
        job.over = True
        self.scheduler.sweep()

    def step(self, hurry=True):
        self.scheduler.step(lambda: hurry)

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.busy:
                break
            self.step(hurry=False)
        assert not self.scheduler.busy
        assert not wait([*self.scheduler.events.checks], 30).not_done
        assert self.scheduler.pool.available == self.scheduler.pool.size

    def of(self, job, kind):
        return [event for event in self.events[job] if isinstance(event, kind)]

    def tokens(self, job, choice=0):
        return [event.token_id for event in self.of(job, TokenEvent) if event.choice == choice]

    def is_whole(self, job, choice=0):
        return self.tokens(job, choice) == scripted_reply(
            job.request.prompt_token_ids, job.request.max_tokens
        )

    def _receive(self, letters):
        for job, event in letters:
            self.events[job].append(event)
