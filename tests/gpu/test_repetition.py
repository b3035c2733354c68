"""Generations repeat bit for bit: a thousand times over, and across the end of the tags."""

from dataclasses import replace

import pytest
import torch
from repetition import assert_generations_repeat, generate

from legato.backends.protocol import Row

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["SmolLM2-135M", "Llama-3.2-1B"])
def test_a_thousand_generations_end_in_the_same_logits(name, open_cuda):
    assert_generations_repeat(open_cuda, name, steps=32)


def test_a_generation_beyond_the_tags_equals_one_of_short_launches(open_cuda):
    backend, pages = open_cuda("llama-long", 40_000)
    steps = backend.program.max_steps + 100
    endings = []
    for launch_steps in (None, 997):
        backend.configure(replace(backend.options, max_launch_steps=launch_steps))
        backend.kv.data.fill_(torch.nan)
        endings.append(generate(backend, Row(0, pages), steps))
    print(f"\n{steps:,} steps, of which one launch can run {backend.program.max_steps:,}")
    assert len(set(endings)) == 1
