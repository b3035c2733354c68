"""A row's logits are bitwise the same alone and in any slot of any batch."""

import math
import random
from functools import cache

import pytest
import torch
from kernel.rig import BATCH_SIZES, OTHER_SMS, POOL_PAGES, some_tokens

from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row
from legato.plan.abi import PAGE_POSITIONS

POSITIONS = [300, 0, 64, 256, 17, 1, 63, 255, 2, 3, 15, 16, 31, 40, 5, 9]


class Sequences:
    """The first `count` of POSITIONS, prefilled, and the logits that each then has alone."""

    def __init__(self, backend, count):
        self.backend = backend
        self.rows, self.inputs = [], []
        free_pages = random.Random(0).sample(range(POOL_PAGES), POOL_PAGES)
        for position in POSITIONS[:count]:
            pages = [free_pages.pop() for _ in range(position // PAGE_POSITIONS + 1)]
            *prompt, token = some_tokens(backend, position + 1, seed=position)
            if prompt:
                backend.prefill(Row(0, pages), prompt)
            self.rows.append(Row(position, pages))
            self.inputs.append([token])
        self.alone = torch.cat([self.together([index]) for index in range(count)])

    def together(self, indices):
        rows, inputs = [self.rows[i] for i in indices], [self.inputs[i] for i in indices]
        return self.backend.batch_logits(rows, inputs)


@pytest.fixture(scope="module")
def sequences(load, tiny_model):
    return cache(lambda name: Sequences(load(tiny_model(name)), max(BATCH_SIZES[name])))


@pytest.mark.parametrize(("name", "size"), [(name, n) for name, sizes in BATCH_SIZES.items() for n in sizes])
@pytest.mark.apart("name")
def test_neighbours_and_slots_change_no_bit(sequences, name, size):
    batch = sequences(name)
    order = random.Random(size).sample(range(size), size)
    assert torch.equal(batch.together(order), batch.alone[order])


def test_a_batch_may_use_every_expert(sequences):
    batch = sequences("olmoe")
    assert torch.equal(batch.together(range(16)), batch.alone)
    (routes,) = batch.backend.routes
    assert max(len(layer.unique()) for layer in routes) == batch.backend.spec.experts.count


def test_another_machine_changes_no_bit_of_a_batch(load, tiny_model):
    batch = Sequences(load(tiny_model("olmoe")), 3)
    batch.backend.configure(KernelOptions(num_sms=OTHER_SMS["olmoe"], schedule_seed=1))
    assert torch.equal(batch.together(range(3)), batch.alone)


def test_one_rows_nan_reaches_no_other_through_the_experts(load, tiny_model):
    batch = Sequences(load(tiny_model("olmoe")), 3)
    for part in batch.backend.kv.parts:
        part[batch.rows[0].pages[0]] = math.nan
    logits = batch.together(range(3))
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], batch.alone[1:])
