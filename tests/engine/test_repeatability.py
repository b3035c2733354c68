"""A reply depends only on its request: in any traffic it has the bits of its run alone on a cold engine."""

import random
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from threading import Event

import pytest
import torch
from toy_text import write_tokenizer

from legato import LLM, PromptEvent, SamplingParams, StructuredOutputsParams, TokenEvent
from legato.engine.decoder import Decoder
from legato.engine.prefill_policy import PrefillPolicy
from legato.engine.sequence_group import SequenceGroup

ENDLESS = StructuredOutputsParams(regex="([a-z]{1,3}[0-9]){200}")  # each mask depends on the tokens before


class Guessing(Decoder):
    """Every other launch checks drafts, which are mostly the reply that is known to come."""

    def __init__(self, backend, rng, replies):
        super().__init__(backend)
        self._rng, self._replies = rng, replies

    def _launch(self, batch, limits):
        most = min(self.max_drafts(batch, limits), limits.tokens - 1)
        if most < 1 or self._rng.random() < 0.5:
            yield from super()._launch(batch, limits._replace(tokens=self._rng.randint(1, limits.tokens)))
            return
        known = (self._replies[seq.group.key[0]][seq.generated :][:most] for seq in batch)
        drafts = [[token if self._rng.random() < 0.8 else 5 for token, _ in own] for own in known]
        with closing(self.backend.speculate([seq.to_input() for seq in batch], drafts, most + 1)) as passes:
            outputs = next(passes)
        yield outputs


class Traffic:
    """It steps the scheduler itself, on the engine's thread, so that a seed fixes all that happens."""

    def __init__(self, llm, seed, prompt_lengths, reply_lengths):
        self.llm, self.scheduler, self.rng = llm, llm._engine.scheduler, random.Random(seed)
        self.requests, self.alone, self.events = [], [], defaultdict(list)
        text = self._tokens(max(prompt_lengths))
        for length in prompt_lengths:
            self._run_alone(text[:length], reply_lengths)
            reply = [token for token, _ in self.alone[-1]]
            self._run_alone(text[:length] + reply + self._tokens(3), reply_lengths)  # the chat's next turn

    def run(self, moves):
        """Returns each group that was sent, and whether it was cancelled."""
        scheduler, rng, groups = self.scheduler, self.rng, {}
        self._chill()
        scheduler.decoder = Guessing(scheduler.backend, rng, self.alone)
        for move in rng.choices(
            ("send", "step", "pause", "cancel", "cut", "rest"), (5, 8, 2, 1, 2, 1), k=moves
        ):
            if move == "send":
                index = rng.randrange(len(self.requests))
                params = replace(self.requests[index].params, prompt_logprobs=rng.choice((None, None, 1)))
                request = replace(self.requests[index], params=params, priority=rng.choice((0, 0, -1)))
                groups[self._send(index, request)] = False
            elif move == "step":
                scheduler.step(lambda: rng.random() < 0.3)
            elif move == "pause" and scheduler.running:
                scheduler._preempt_last()
            elif move == "cancel" and scheduler.running:
                group = rng.choice(scheduler.running).group
                group.done = groups[group] = True
                scheduler.sweep()
            elif move == "cut":
                tokens, replayed = rng.choice((64, 100, 128, 512, 2048)), rng.choice((3, 128))
                budget = replace(
                    scheduler._budget, while_decoding=tokens, while_idle=tokens, replayed=replayed
                )
                scheduler._budget, scheduler._policy = budget, PrefillPolicy(budget)
            elif move == "rest":
                self._finish()
                scheduler.replies.run(scheduler.decoder, lambda: rng.random() < 0.02)
        self._finish()
        return groups

    def reply(self, group):
        events = (event for event in self.events[group.key] if isinstance(event, TokenEvent))
        return [(event.token_id, dict(event.logprobs)) for event in events]

    def _run_alone(self, prompt, reply_lengths):
        rng = self.rng
        sampling = rng.choice(({"temperature": 0}, {"top_p": 0.9}, {"repetition_penalty": 1.2}))
        params = SamplingParams(
            structured_outputs=ENDLESS if len(self.requests) % 3 == 1 else None,
            max_tokens=rng.choice(reply_lengths),
            seed=rng.randrange(99),
            logprobs=2,
            ignore_eos=True,
            **sampling,
        )
        self.requests.append(request := self.llm._requests.from_prompt({"prompt_token_ids": prompt}, params))
        self._chill()
        group = self._send(len(self.alone), request)
        self._finish()
        self.alone.append(self.reply(group))
        assert len(self.alone[-1]) == params.max_tokens

    def _chill(self):
        self.scheduler.reset_cache()
        for part in self.scheduler.backend.kv.parts:
            part.fill_(torch.nan)
        self.scheduler.backend.executor.recurrent.data.fill_(0xFF)

    def _send(self, index, request):
        group = SequenceGroup(request, self._receive, key=(index, object()))
        self.scheduler.add([group])
        return group

    def _finish(self):
        while self.scheduler.busy:
            self.scheduler.step(lambda: False)

    def _receive(self, events):
        for key, event in events:
            self.events[key].append(event)

    def _tokens(self, count):
        return self.rng.choices(range(self.llm._tokenizer.id_limit), k=count)


def on_gpu(name, quantization, widths, traffic=((1, 40, 63, 128, 300, 700, 2500), (2, 30, 150), 400)):
    marks = [pytest.mark.gpu, pytest.mark.apart]
    return pytest.param("cuda", name, quantization, widths, traffic, marks=marks)


def keep_to(widths, backend, monkeypatch):
    """Compiling is most of a case's time, so each has only some of the kernel's builds."""
    backend.max_rows = min(backend.max_rows, widths[-1])
    monkeypatch.setattr(
        "legato.backends.megakernel.builds.kind_of",
        lambda rows, speculative: (next(width for width in widths if width >= rows), speculative),
    )


@pytest.mark.parametrize(
    ("device", "name", "quantization", "widths", "sizes"),
    [
        ("cpu", "mistral", "none", None, ((1, 60, 128, 250), (2, 9), 80)),
        ("cpu", "granite-moe", "fp8", None, ((1, 60, 128, 250), (2, 9), 80)),
        ("cpu", "qwen3.5", "none", None, ((1, 60, 128, 250), (2, 9), 80)),
        ("cpu", "gemma4", "none", None, ((61, 192), (2, 9), 60)),
        ("cpu", "qwen3-moe", "int4", None, ((61, 130), (2, 9), 60)),
        ("emulator", "llama", "int4", (1, 8), ((125,), (6,), 30)),
        on_gpu("mistral", "fp8", (1, 8, 16)),
        on_gpu("mistral", "int4", (1, 8), ((1, 63, 128, 250), (2, 30), 200)),
        on_gpu("qwen3.5", "lossless", (1, 16, 64)),
        on_gpu("gemma4-moe", "none", (1, 16, 64)),
        on_gpu("gpt-oss", "mxfp4", (1, 16, 64)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("every_graph")
def test_a_reply_has_the_bits_of_its_run_alone(
    tiny_model, tmp_path, monkeypatch, device, name, quantization, widths, sizes
):
    monkeypatch.setattr("legato.engine.constraint._SPARE_SECONDS", 1e9)  # or the clock would choose batches
    write_tokenizer(folder := shutil.copytree(tiny_model(name), tmp_path / name))
    prompt_lengths, reply_lengths, moves = sizes
    options = {"max_model_len": max(prompt_lengths) + 400, "max_num_seqs": 20 if device == "cuda" else 4}
    with closing(LLM(folder, device=device, quantization=quantization, **options)) as llm:
        if widths:
            keep_to(widths, llm._backend, monkeypatch)
        traffic = llm._engine.call(partial(Traffic, llm, 0, prompt_lengths, reply_lengths)).result()
        groups = llm._engine.call(partial(traffic.run, moves)).result()
    assert any(group.request.grammar and not cancelled for group, cancelled in groups.items())
    scores = {}
    for group, cancelled in groups.items():
        reply, alone = traffic.reply(group), traffic.alone[index := group.key[0]]
        assert reply == (alone[: len(reply)] if cancelled else alone)
        for event in traffic.events[group.key]:
            if isinstance(event, PromptEvent):
                logprobs = [dict(entry) for entry in event.logprobs[1:]]
                assert scores.setdefault(index, logprobs) == logprobs
    totals = traffic.scheduler.totals
    assert min(totals.cached_tokens, totals.preemptions, totals.accepted_tokens, len(scores)) > 0


@pytest.mark.gpu
@pytest.mark.usefixtures("every_graph")
def test_a_trained_model_repeats_itself_twenty_times_alone_and_under_load(smollm2):
    story = [{"role": "user", "content": "Tell me a long story about a lighthouse and the sea. " * 12}]
    reply = partial(SamplingParams, max_tokens=300, logprobs=3, ignore_eos=True)
    quiet, rng = Event(), random.Random(0)

    def repeats(count):
        for params in reply(temperature=0), reply(temperature=1.0, seed=7):
            for _ in range(count):
                (output,) = llm.chat(story, params)[0].outputs
                yield params.temperature, output.token_ids, [*map(dict, output.logprobs)]

    def load():
        while not quiet.is_set():
            prompts = [
                {"prompt_token_ids": rng.choices(range(9, 999), k=rng.randint(1, 900))} for _ in range(9)
            ]
            params = [SamplingParams(max_tokens=rng.randint(1, 150)) for _ in prompts]
            llm.generate(prompts, params, priority=-1, use_tqdm=False)

    # The pool is so small that the load evicts the story's pages, and pauses its reply.
    options = {"device": "cuda", "max_model_len": 1100, "kv_cache_memory_bytes": 60 * 10**6}
    with closing(LLM(smollm2, **options)) as llm, ThreadPoolExecutor(1) as neighbour:
        runs = [*repeats(20)]
        loading = neighbour.submit(load)
        try:
            runs += repeats(20)
        finally:
            quiet.set()
        loading.result()
        print(f"\n{llm.stats()}")
    first = {}
    same = [first.setdefault(temperature, rest) == rest for temperature, *rest in runs]
    assert (sum(same), len(same)) == (80, 80)
