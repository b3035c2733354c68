"""A wide build gives a row the bits that it has alone, whatever the model, the codec and the other rows."""

import math
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest
import torch
from draft_models import DRAFTED
from four_bit_tiles import SAMPLE
from kernel.rig import MAX_POSITIONS, some_tokens
from kernel.test_four_bit import CONFIG as FOUR_BIT_CONFIG
from kernel.test_four_bit import mixed
from kernel.test_masks import outlasting
from mixed_layers import checkpoint_of
from tiny_models import NEWER, TINY

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Lookup, PrefillInput, Row, SamplingMetadata, SequenceInput, Trained
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.spec import Split
from legato.oracle.masks import random_masks
from legato.plan.abi import MAX_ROWS, NARROW_ROWS, PAGE_POSITIONS, WIDTHS

pytestmark = [
    pytest.mark.skipif(MAX_ROWS == NARROW_ROWS, reason="no width is wide"),
    pytest.mark.gpu_sample("name", ["qwen3-moe/lossless", "qwen3-wide/fp8", "four-bit", "eagle3-normed"]),
    pytest.mark.apart("name"),
]

# The first two have two splits of KV. So have the last, in which a second set of lanes takes over.
LENGTHS = [300, 255, *(index * index % 19 for index in range(MAX_ROWS - 3)), 257]
PAGES_EACH = 5
WATCHED = [0, 1, 15, 16, 31, 32, 47, MAX_ROWS - 1]
SPLITS = {"llama-biases": Split(2), "olmoe": Split(4, by_experts=True)}


@pytest.fixture(scope="module")
def opened(device, tiny_model, dummy):
    """`opened(name)` is the backend of a model, perhaps with /quantization or /ranks after its name."""

    def checkpoint_named(model):
        if model == "four-bit":
            return mixed(dummy(FOUR_BIT_CONFIG), SAMPLE)
        if model in DRAFTED:
            return checkpoint_of(DRAFTED[model], dummy(TINY["llama"]))
        return open_checkpoint(tiny_model(model))

    @cache
    def opened(name):
        model, _, form = name.partition("/")
        checkpoint, split = checkpoint_named(model), SPLITS[model] if form == "ranks" else Split()
        if form not in ("", "ranks"):
            checkpoint = checkpoint.with_quantization(form)
        sms = 3 if device == "emulator" and (form == "ranks" or model in DRAFTED) else None
        options = KernelOptions(sms, check_effects=device == "emulator")
        choice = BackendChoice(device, "cuda:0" if device == "cuda" else "cpu", "under test", split)
        backend = open_backend(choice, checkpoint, PAGES_EACH * MAX_ROWS, MAX_POSITIONS, options)
        stack.enter_context(closing(backend.group))
        backend.resize_slots(MAX_ROWS)
        assert backend.max_rows == MAX_ROWS
        return backend

    with ExitStack() as stack:
        yield opened


def prompted(backend, indices, sampling=None):
    """Those sequences, each just prefilled but for its last token."""
    seqs = []
    for index in indices:
        length, pages = LENGTHS[index], [*range(index * PAGES_EACH, (index + 1) * PAGES_EACH)]
        assert length < (PAGES_EACH - 0.25) * PAGE_POSITIONS
        text, row = some_tokens(backend, length + 1, index), Row(0, pages, slot=index)
        if length:
            backend.prefill_batch([PrefillInput(row, text[:-1], next_token=text[-1])])
        own = sampling(index) if sampling else SamplingMetadata(backend.spec.vocab)
        seqs.append(SequenceInput(row.after(length), text, own, len(text)))
    return seqs


def logits_of(backend, indices, steps=1):
    seqs = prompted(backend, indices)
    tokens = [some_tokens(backend, steps, 100 + index) for index in indices]
    return backend.batch_logits([seq.row for seq in seqs], tokens)


def test_a_row_has_the_same_bits_at_1_16_17_and_64_rows(opened):
    backend = opened("llama")
    starts = range(0, MAX_ROWS, NARROW_ROWS)
    expected = torch.cat([logits_of(backend, range(start, start + NARROW_ROWS)) for start in starts])
    for size in 1, NARROW_ROWS + 1, MAX_ROWS:
        order = random.Random(size).sample(range(MAX_ROWS), size)
        assert torch.equal(logits_of(backend, order), expected[order])
    assert backend.executable.program.width == MAX_ROWS


FORMS = [
    "qwen3-moe/lossless",
    "qwen3-wide/fp8",
    "four-bit",
    "mixtral/fp8",
    "llama-biases/ranks",
    "olmoe/ranks",
]


@pytest.mark.parametrize("name", [*FORMS, "llama3", "qwen2", "granite-moe", "olmoe", "mtp-dense", *NEWER])
def test_so_it_has_in_every_family_and_codec(opened, name):
    backend = opened(name)
    steps = 2 if backend.graph.recurrent_states or backend.device.type == "cuda" else 1
    expected = torch.cat([logits_of(backend, [index], steps) for index in WATCHED])
    assert torch.equal(logits_of(backend, range(MAX_ROWS), steps)[WATCHED], expected)


def test_one_rows_nan_reaches_no_other_through_the_experts(opened):
    backend = opened("qwen3-moe/lossless")
    seqs = prompted(backend, range(NARROW_ROWS + 3))
    rows, tokens = [seq.row for seq in seqs], [seq.token_ids[-1:] for seq in seqs]
    expected = backend.batch_logits(rows, tokens)
    for part in backend.kv.parts:
        part[rows[3].pages[0]] = math.nan
    logits = backend.batch_logits(rows, tokens)
    assert logits[3].isnan().all()
    logits[3] = expected[3]
    assert torch.equal(logits, expected)


def varied(vocab):
    """Each sequence samples in a way of its own. Those with few tokens repeat themselves, and so draft."""
    hot = SamplingMetadata(vocab, temperature=8.0)
    kinds = [
        replace(hot, vocab_limit=3, frequency_penalty=0.5, repetition_penalty=1.2),
        replace(hot, top_k=40, top_p=0.9, logprobs=2),
        SamplingMetadata(2, logit_bias={1: 0.5}),
        replace(hot, min_p=0.1),
    ]
    return lambda index: replace(kinds[index % len(kinds)], seed=index)


def sampling(backend, indices):
    seqs = prompted(backend, indices, varied(backend.spec.vocab))
    mask = random_masks(backend.spec.vocab)
    return [replace(seq, mask=mask) if seq.row.slot % 8 == 7 else seq for seq in seqs]


def samples_alone(backend, index, steps):
    return [sampled for (sampled,) in backend.decode_batch(sampling(backend, [index]), steps)]


@pytest.mark.parametrize("name", ["llama", "qwen3-wide/fp8"])
def test_each_row_samples_as_it_does_alone(opened, name):
    backend = opened(name)
    replies = [*zip(*backend.decode_batch(sampling(backend, range(MAX_ROWS)), 2), strict=True)]
    for index in 1, 32, 46, MAX_ROWS - 1:
        assert [*replies[index]] == samples_alone(backend, index, 2)


def test_late_masks_in_all_of_a_warps_rows_are_no_stall(opened, monkeypatch):
    backend = opened("llama")
    monkeypatch.setattr(backend, "options", replace(backend.options, deadline_seconds=0.2))
    late = outlasting(backend, 1)
    seqs = [
        SequenceInput(Row(0, [row]), [7], SamplingMetadata(2), mask=late if row % 8 == 7 else None)
        for row in range(MAX_ROWS)
    ]
    assert len([*backend.decode_batch(seqs, 3)]) == 1
    assert backend.executable.stalls() == []


# Each depth ends the lanes' runs of whole sequences elsewhere.
DRAFTING = {"eagle3-normed": 3, "llama": 15, "qwen3.5-moe": 10, "olmoe/ranks": 1, "gemma4": 7}


@pytest.mark.parametrize(("name", "drafts"), (dict.fromkeys(DRAFTED, 2) | DRAFTING).items())
def test_drafts_in_every_row_change_no_token_or_logprob(opened, name, drafts):
    backend, count, tokens = opened(name), MAX_ROWS // (1 + drafts), 6
    drafting = Trained(drafts) if backend.spec.draft else Lookup(drafts, 1, 2)
    passes = [*backend.speculate(sampling(backend, range(count)), drafting, tokens)]
    assert backend.executable.program.width == MAX_ROWS
    assert any(len(output.samples) > 1 for outputs in passes for output in outputs[count // 2 :])
    for index in 0, count // 2, count - 2, count - 1:
        samples = [sampled for outputs in passes for sampled in outputs[index].samples]
        assert samples == samples_alone(backend, index, len(samples))


@pytest.mark.parametrize(("name", "drafts"), [("eagle3-normed", 3), ("llama", 15), ("qwen3.5-moe", 10)])
def test_each_sequence_keeps_its_drafts_up_to_the_first_wrong_one(opened, name, drafts):
    backend, count = opened(name), MAX_ROWS // (1 + drafts)
    watched = {count // 2: 1, count - 1: drafts}
    expected = {index: samples_alone(backend, index, 1 + right) for index, right in watched.items()}
    given = [[1] * (index % drafts) for index in range(count)]
    for index, (*right, last) in expected.items():
        given[index] = [*(sampled.token for sampled in right), last.token ^ 1][:drafts]
    (outputs,) = backend.speculate(sampling(backend, range(count)), given, 1 + drafts)
    assert {index: outputs[index].samples for index in watched} == expected


def test_a_sequence_has_no_more_rows_than_in_a_narrow_build(opened):
    backend = opened("llama")
    with pytest.raises(ValueError, match="a sequence has up to 16 rows of a pass, not 17"):
        next(backend.speculate(prompted(backend, [2]), [[1] * 16], 17))


@pytest.mark.parametrize(("seqs", "plain", "drafting"), [(1, 1, 16), (2, 8, 64), (16, 16, 64), (17, 64, 64)])
def test_preparing_makes_every_build_that_so_many_sequences_can_need(
    opened, monkeypatch, seqs, plain, drafting
):
    backend = opened("llama")
    monkeypatch.setattr(backend, "_executables", {})
    monkeypatch.setattr(backend, "_new_executable", lambda *_: None)
    monkeypatch.setattr(backend, "_precompile", lambda _: None)
    monkeypatch.setattr(backend.executor, "warm_up", lambda: None)
    backend.prepare(seqs, speculative=True)
    expected = {(width, False) for width in WIDTHS if width <= plain}
    assert backend._executables.keys() == expected | {
        (width, True) for width in WIDTHS[1:] if width <= drafting
    }
