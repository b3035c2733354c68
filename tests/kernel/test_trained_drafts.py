"""A trained draft inside the kernel: its logits are the torch backend's, and it changes no bit of a reply."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from draft_models import DRAFTED, WHOLE_TILES, WIDE_BLOCK
from mixed_layers import checkpoint_of
from recurrent_models import error
from tiny_models import TINY

from legato.backends.protocol import (
    Awaited,
    Lookup,
    PrefillInput,
    Row,
    SamplingMetadata,
    SequenceInput,
    Trained,
)
from legato.backends.torch_backend import TorchBackend
from legato.ops.kv_cache import page_slots
from legato.oracle.masks import random_masks
from legato.plan.abi import SPAN_POSITIONS

VOCAB = 131
PAGES = [[3, 1, 4, 0, 2], [9, 5, 6, 8, 7]]
LONG, SHORT = SPAN_POSITIONS - 5, 9  # the first soon passes into a second split of its KV
TOLERANCE = 0.03
# So hot that the noise decides most tokens, and a draft that has the same noise is often right.
HOT = SamplingMetadata(VOCAB, temperature=8.0, seed=3)

EVERY_KIND = pytest.mark.parametrize("name", DRAFTED)
WITH_A_CONTEXT = pytest.mark.parametrize("name", [name for name in DRAFTED if name != "assistant"])

# The others reach a GPU in test_kernel_logits.py.
pytestmark = [
    pytest.mark.apart("name"),
    pytest.mark.gpu_sample("name", ["mtp-dense", "eagle3-normed", "dspark", "dflash"]),
]


@pytest.fixture(scope="module")
def backends(open_kernel, dummy, device):
    @cache
    def backends(name):
        specs = DRAFTED | {"wide block": WIDE_BLOCK, "whole tiles": WHOLE_TILES}
        checkpoint = checkpoint_of(specs[name], dummy(TINY["llama"]))
        checkpoint = checkpoint.with_quantization("lossless" if name in ("mtp-dense", "dflash") else "none")
        kernel = open_kernel(checkpoint, check_effects=device == "emulator", num_sms=3)
        twin = TorchBackend(checkpoint, kernel.device, kernel.kv.pool_pages, kernel.executor.max_positions)
        for backend in kernel, twin:
            backend.resize_slots(len(PAGES))
        return kernel, twin

    return backends


def prompted(backend, length, sampling, index=0, **fields):
    """A sequence whose prompt has just been prefilled, but for its last token."""
    text = [(7 * at * at + index) % VOCAB for at in range(length + 1)]
    row = Row(0, PAGES[index], slot=index)
    backend.prefill_batch([PrefillInput(row, text[:-1], next_token=text[-1])])
    return SequenceInput(row.after(length), text, sampling, len(text), **fields)


def speculated(backend, seqs, drafts, tokens, lookup=None):
    """Each sequence's outputs, and the drafts' logits by sequence and position."""
    logits = {}
    trained = Trained(drafts, lookup, lambda index, position, own: logits.update({(index, position): own}))
    return [*zip(*backend.speculate(seqs, trained, tokens), strict=True)], logits


def samples_of(outputs):
    return [sampled for output in outputs for sampled in output.samples]


def passes_of(outputs):
    return [([sampled.token for sampled in output.samples], output.drafted) for output in outputs]


def context_of(backend, stop):
    """The draft's keys and values of the first sequence."""
    slots = page_slots(PAGES[0], stop).to(backend.device)
    states = (node.state for node in backend.graph.context.values() if node.state)
    return torch.stack([half for state in states for half in backend.kv.read(state.index, slots)])


@EVERY_KIND
def test_the_drafts_logits_and_so_the_rounds_are_those_of_torch(backends, name):
    runs = []
    for backend in backends(name):
        seqs = [prompted(backend, LONG, HOT), prompted(backend, SHORT, replace(HOT, top_k=60, seed=4), 1)]
        runs.append(speculated(backend, seqs, 3, 9))
    (outputs, logits), (expected_outputs, expected) = runs
    assert [*map(passes_of, outputs)] == [*map(passes_of, expected_outputs)]
    assert logits.keys() == expected.keys()
    assert max(error(logits[key], expected[key]) for key in expected) < TOLERANCE
    gains = {len(output.samples) for own in outputs for output in own[1:]}
    assert max(gains) > 2
    assert len(gains) > 1  # rounds begin in several rows


@EVERY_KIND
def test_no_token_or_logprob_changes_under_masks_penalties_and_a_lookup(backends, name):
    backend, _ = backends(name)
    sampling = replace(HOT, vocab_limit=4, top_p=0.9, logprobs=2, presence_penalty=2.0, frequency_penalty=1.0)

    def seqs():
        masked = prompted(backend, SHORT, replace(HOT, logprobs=1), 1, mask=random_masks(VOCAB))
        return [prompted(backend, SHORT, sampling), masked]

    expected = [[sampled for (sampled,) in backend.decode_batch([seq], 6)] for seq in seqs()]
    outputs, _ = speculated(backend, seqs(), 2, 6, Lookup(2, 2, 3))
    for own, samples in zip(outputs, expected, strict=True):
        assert samples_of(own) == samples[: len(samples_of(own))]
    assert max(len(samples_of(own)) for own in outputs) == 6 > len(outputs[0])


@WITH_A_CONTEXT
def test_plain_steps_rounds_and_a_replay_write_the_same_context(backends, name):
    backend, twin = backends(name)
    tokens = [sampled.token for (sampled,) in backend.decode_batch([prompted(backend, SHORT, HOT)], 4)]
    expected = context_of(backend, SHORT + 4)

    def spoiled():
        backend.prefill(Row(0, PAGES[0]), [1] * 2 * SHORT)
        return prompted(backend, SHORT, HOT)

    speculated(backend, [spoiled()], 2, 4)
    assert torch.equal(context_of(backend, SHORT + 4), expected)
    backend.max_rows, rows = 8, backend.max_rows  # which saves a build
    seq = spoiled()
    backend.replay(seq.row, [seq.token_ids[-1], *tokens[:-1]], tokens[-1])
    backend.max_rows = rows
    assert torch.equal(context_of(backend, SHORT + 4), expected)
    twin.prefill_batch(
        [PrefillInput(Row(0, PAGES[0]), [*seq.token_ids, *tokens[:-1]], next_token=tokens[-1])]
    )
    assert error(expected, context_of(twin, SHORT + 4)) < TOLERANCE


@WITH_A_CONTEXT
@pytest.mark.gpu_sample("name", ["mtp-dense", "dflash"])
def test_a_plain_batch_writes_that_context_too(backends, name):
    backend, _ = backends(name)
    assert len([*backend.decode_batch([prompted(backend, SHORT, HOT)], 3)]) == 3
    expected = context_of(backend, SHORT + 3)
    backend.prefill(Row(0, PAGES[0]), [1] * 2 * SHORT)
    seqs = [prompted(backend, LONG, HOT, 1), prompted(backend, SHORT, HOT)]
    assert len([*backend.decode_batch(seqs, 3)]) == 3
    assert torch.equal(context_of(backend, SHORT + 3), expected)


@pytest.mark.parametrize("name", ["mtp-experts", "mtp-dense", "eagle3-normed"])
def test_a_context_takes_the_first_token_from_the_head_and_rounds_are_queued_behind_it(backends, name):
    backend, _ = backends(name)
    texts = [3, 4], [*range(SHORT)]  # the second sequence goes first
    rows = Row(0, PAGES[1], slot=1), Row(0, PAGES[0])
    lasts = [
        SequenceInput(row.after(len(text) - 1), text, HOT) for row, text in zip(rows, texts, strict=True)
    ]
    inputs = [*map(PrefillInput, rows, texts, lasts)]

    def rounds(token, awaited=None):
        seq = SequenceInput(rows[1].after(SHORT), [token], HOT, awaited=awaited)
        return [*backend.speculate([seq], Trained(2), 2)], context_of(backend, SHORT)

    token = backend.prefill_batch(inputs)[1].sampled.token
    expected, context = rounds(token)
    assert token  # or it would be the placeholder
    if backend.device.type == "cuda":  # or so short a prefill would end before the launch is queued
        torch.cuda._sleep(10**8)
    queued = backend.queue_prefill(inputs)
    assert queued.can_be_followed
    outputs, own = rounds(0, Awaited(1, queued.samples))
    assert (outputs, torch.equal(own, context)) == (expected, True)
    backend.prefill_batch([PrefillInput(rows[1], texts[1], next_token=token)])
    assert torch.equal(context_of(backend, SHORT), context)


def test_a_short_markov_head_leaves_the_other_tiles_whole(backends):
    kernel, twin = backends("whole tiles")
    found, expected = (
        speculated(backend, [prompted(backend, SHORT, HOT)], 3, 5)[1][0, SHORT + 1]
        for backend in (kernel, twin)
    )
    assert error(found, expected) < TOLERANCE
    plain, rounds = kernel.build.constants(), kernel.executable.build.constants()
    assert plain["WHOLE_TILES"] is rounds["WHOLE_TILES"] is rounds["SHORT_MARKOV_HEAD"] is True
    assert not plain["SHORT_MARKOV_HEAD"]


def test_a_block_of_sixteen_is_several_query_tiles_that_see_one_another(backends):
    """It lies across two splits of the KV."""
    found, expected = (
        speculated(backend, [prompted(backend, LONG, HOT)], 15, 17)[1][0, LONG + 1]
        for backend in backends("wide block")
    )
    assert len(found) == 15
    assert error(found, expected) < TOLERANCE
