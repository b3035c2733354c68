"""Generations repeat bit for bit: a thousand times over, and across the end of the tags."""

import random
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch

from legato.backends.protocol import Draw, Row
from legato.oracle.subject import poison_kv

pytestmark = pytest.mark.gpu

GENERATIONS = 1000
TOKENS = 32
PROMPT_TOKENS = 240  # so that half the steps split their attention


def _generate(backend, row, steps):
    """The tokens, and the bits of the last logits. Sampling keeps random weights out of a short loop."""
    tokens = tuple(backend.decode(row, 1, steps, Draw(backend.spec.vocab, temperature=1.0, seed=7)))
    assert len(tokens) == steps
    return tokens, backend.last_logits().cpu().numpy().tobytes()


@pytest.mark.parametrize("name", ["SmolLM2-135M", "Llama-3.2-1B"])
def test_a_thousand_generations_end_in_the_same_logits(name, open_cuda):
    backend, pages = open_cuda(name, PROMPT_TOKENS + TOKENS)
    backend.prefill(Row(0, pages), random.Random(0).choices(range(backend.spec.vocab), k=PROMPT_TOKENS))
    row = Row(PROMPT_TOKENS, pages)
    poison_kv(backend, row)
    poisoned = backend.kv.data.clone()
    endings, start = Counter(), time.perf_counter()
    for _ in range(GENERATIONS):
        # Otherwise a read that came too early would find the last generation's correct KV.
        backend.kv.data.copy_(poisoned)
        endings[_generate(backend, row, TOKENS)] += 1
    seconds = time.perf_counter() - start
    print(f"\n{name}: {len(endings)} distinct endings in {GENERATIONS:,} generations, in {seconds:.1f} s")
    assert list(endings.values()) == [GENERATIONS]


@pytest.mark.parametrize("name", ["llama-long"])
def test_a_generation_beyond_the_tags_equals_one_of_short_launches(name, open_cuda):
    backend, pages = open_cuda(name, 40_000)
    steps = backend.program.max_steps + 100
    endings = []
    for launch_steps in (None, 997):
        backend.configure(replace(backend.options, max_launch_steps=launch_steps))
        backend.kv.data.fill_(torch.nan)
        endings.append(_generate(backend, Row(0, pages), steps))
    print(f"\n{steps:,} steps, of which one launch can run {backend.program.max_steps:,}")
    assert len(set(endings)) == 1
