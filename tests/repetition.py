"""Generates over and over on a kernel backend, to see whether any bit ever changes."""

import random
import time
from collections import Counter

from legato.backends.protocol import Row, SamplingMetadata
from legato.oracle.under_test import poison_kv
from legato.plan.abi import SPAN_POSITIONS

GENERATIONS = 1000


def generate(backend, row, steps):
    """The tokens, and the bits of the last logits. Sampling keeps random weights out of a short loop."""
    tokens = tuple(
        backend.decode(row, 1, steps, SamplingMetadata(backend.spec.vocab, temperature=1.0, seed=7))
    )
    assert len(tokens) == steps
    return tokens, backend.last_logits().cpu().numpy().tobytes()


def assert_generations_repeat(open_cuda, name, steps):
    row_start = SPAN_POSITIONS - steps // 2  # so that half the steps split their attention
    backend, pages = open_cuda(name, row_start + steps)
    backend.prefill(Row(0, pages), random.Random(0).choices(range(backend.spec.vocab), k=row_start))
    row = Row(row_start, pages)
    poison_kv(backend, row)
    poisoned = backend.kv.data.clone()
    endings, start = Counter(), time.perf_counter()
    for _ in range(GENERATIONS):
        # Otherwise a read that came too early would find the last generation's correct KV.
        backend.kv.data.copy_(poisoned)
        endings[generate(backend, row, steps)] += 1
    seconds = time.perf_counter() - start
    print(f"\n{name}: {len(endings)} distinct endings in {GENERATIONS:,} generations, in {seconds:.1f} s")
    assert list(endings.values()) == [GENERATIONS]
