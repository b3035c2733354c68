"""Wide heads, gates, shared KV and sinks. The reference is torch, which is held to transformers."""

import random
from functools import cache
from itertools import product

import pytest
import torch
from head_models import MODELS, tolerance
from kernel.rig import MAX_POSITIONS, POOL_PAGES, SAMPLER
from mixed_layers import checkpoint_of

from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.backends.torch_backend import TorchBackend

PAGES = random.Random(0).sample(range(POOL_PAGES), POOL_PAGES)
# The first rows cross into a new span of a wide head. The past needs query tiles, and over 16 splits.
LONG, SHORT = 1150, 2

pytestmark = [pytest.mark.parametrize("name", MODELS), pytest.mark.apart("name")]


@pytest.fixture(scope="module")
def prefilled(open_kernel, dummy, device):
    @cache
    def prefilled(name, on_torch=False):
        checkpoint = checkpoint_of(MODELS[name], dummy(SAMPLER))
        if on_torch:
            place = "cuda:0" if device == "cuda" else "cpu"  # dummy weights depend on it
            backend = TorchBackend(checkpoint, place, POOL_PAGES, MAX_POSITIONS)
        else:
            backend = open_kernel(checkpoint, check_effects=True)
        tokens = random.Random(0).choices(range(checkpoint.spec.vocab), k=LONG + 16)
        backend.prefill(Row(0, PAGES), tokens[:LONG])
        return backend, tokens

    return prefilled


def decoded(prefilled, position, count):
    """It leaves the prefilled KV as it was."""
    backend, tokens = prefilled
    pages = PAGES if position == LONG else PAGES[-1:]
    if position == SHORT:
        backend.prefill(Row(0, pages), tokens[:SHORT])
    row, inputs = Row(position, pages), tokens[position:][:count]
    return row, inputs, backend.logits(row, inputs)


@pytest.mark.parametrize("position", [SHORT, LONG])
def test_the_kernel_matches_the_torch_backend(prefilled, name, position):
    actual, expected = (
        decoded(prefilled(name, on_torch), position, 3)[2].cpu() for on_torch in (False, True)
    )
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance(MODELS[name], prefilled(name, False)[0].device)


@pytest.mark.parametrize(("position", "rows"), [(SHORT, 3), (LONG, 4), (LONG, 16)])
@pytest.mark.gpu_sample(
    ("name", "rows"),
    [*product(["shared", "fp8 gated"], [3, 4]), *product(["large groups", "sinks", "fp8 shared"], [16])],
)
def test_drafts_have_the_logits_and_leave_the_kv_of_plain_steps(prefilled, name, position, rows):
    backend, _ = prefilled(name)
    row, inputs, expected = decoded(prefilled(name), position, rows)
    kv = backend.kv.data.clone()
    backend.prefill(row, inputs[::-1])
    [
        *backend.speculate(
            [SequenceInput(row, inputs[:1], SamplingMetadata(backend.spec.vocab))], [inputs[1:]], 16
        )
    ]
    assert torch.equal(torch.stack([backend.last_logits(i) for i in range(rows)]), expected)
    assert torch.equal(backend.kv.data.view(torch.int16), kv.view(torch.int16))


@pytest.mark.parametrize("neighbours", [1, 9])
@pytest.mark.gpu_sample(
    ("name", "neighbours"), [("gated", 1), ("fp8 narrow", 1), ("shared", 9), ("fp8 large groups", 9)]
)
def test_neighbours_change_no_bit(prefilled, name, neighbours):
    backend, _ = prefilled(name)
    row, inputs, expected = decoded(prefilled(name), LONG, 2)
    rows = [*(Row(0, [page]) for page in PAGES[-neighbours:]), row]
    assert torch.equal(backend.batch_logits(rows, [inputs] * len(rows))[-1], expected)
