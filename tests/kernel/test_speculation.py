"""Checking drafts gives the tokens of plain decoding, and bitwise its logits."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from kernel.rig import POOL_PAGES, VOCAB, some_tokens
from tiny_models import TINY

from legato.backends.protocol import Lookup, Row, SamplingMetadata, SequenceInput
from legato.backends.sampling.lookup import find_drafts

PAGES = list(reversed(range(POOL_PAGES)))
# Between them: a window, query tiles of one octet of queries and of two, experts, and a norm over all heads.
SMALL = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 131, "head_dim": 64}
ON_EMULATOR = {"small": (TINY["qwen2"] | SMALL | {"num_attention_heads": 5}, 8), "olmoe": (None, 3)}


@pytest.fixture(scope="module")
def sampler_vocab(small_vocab):
    return small_vocab


@pytest.fixture(scope="module")
def prefilled(open_kernel, dummy, load, tiny_model):
    @cache
    def prefilled(name):
        if name == "small":
            backend = open_kernel(dummy(ON_EMULATOR[name][0]).with_quantization("lossless"))
        else:
            backend = load(tiny_model(name))
        tokens = some_tokens(backend, 1300)
        backend.prefill(Row(0, PAGES), tokens)
        return backend, tokens

    return prefilled


def plain_samples(backend, seq, count):
    return [samples[0] for samples in backend.decode_batch([seq], count)]


def assert_same_samples(outputs, expected):
    assert [sampled for output in outputs for sampled in output.samples] == expected


@pytest.mark.parametrize("position", [1278, 254, 0], ids=["bundled", "two spans", "no past"])
@pytest.mark.parametrize("name", ["small", *TINY])
@pytest.mark.gpu_sample("name", ["small", "llama3", "mistral", "qwen3-wide", "olmoe"])
@pytest.mark.apart("name")
def test_each_row_has_the_logits_and_leaves_the_kv_of_a_plain_step(prefilled, device, name, position):
    if device == "emulator" and name not in ON_EMULATOR:
        pytest.skip("each build costs the emulator seconds")
    backend, tokens = prefilled(name)
    drafts = ON_EMULATOR[name][1] if device == "emulator" else (7, 15)[len(name) % 2]
    row, inputs = Row(position, PAGES), tokens[position:][: 1 + drafts]
    expected = backend.logits(row, inputs)
    kv = backend.kv.data.clone()
    backend.prefill(row, inputs[::-1])
    seq = SequenceInput(row, inputs[:1], SamplingMetadata(backend.spec.vocab))
    ((output,),) = backend.speculate([seq], [inputs[1:]], 16)
    assert (output.drafted, output.samples[0].token) == (drafts, expected[0].argmax())
    assert torch.equal(torch.stack([backend.last_logits(i) for i in range(1 + drafts)]), expected)
    assert torch.equal(backend.kv.data.view(torch.int16), kv.view(torch.int16))


def test_rows_without_a_draft_read_no_experts(prefilled):
    backend, tokens = prefilled("olmoe")
    seqs = [
        SequenceInput(Row(0, [PAGES[-1 - i]]), [tokens[i]], SamplingMetadata(backend.spec.vocab))
        for i in range(2)
    ]
    (outputs,) = backend.speculate(seqs, [[5, 6, 7], [5]], 9)
    assert [output.drafted for output in outputs] == [3, 1]
    assert (backend.routes[0, 0, :, 0] >= 0).tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("right", [0, 2, 5])
def test_drafts_are_accepted_up_to_the_first_wrong_one(sampler, right):
    seq = SequenceInput(
        Row(0, [0]), [7], SamplingMetadata(VOCAB, temperature=1.0, seed=3, top_k=40, logprobs=2)
    )
    expected = plain_samples(sampler, seq, 6)
    drafts = [sampled.token + (index == right) for index, sampled in enumerate(expected[:5])]
    (outputs,) = sampler.speculate([seq], [drafts], 9)
    assert_same_samples(outputs, expected[: right + 1])


def test_a_stop_token_or_the_limit_ends_a_run(sampler):
    seq = SequenceInput(Row(0, [0]), [7], SamplingMetadata(VOCAB, temperature=1.0, seed=3))
    expected = plain_samples(sampler, seq, 6)
    drafts = [[sampled.token for sampled in expected]]
    stopping = replace(seq, sampling=replace(seq.sampling, stop_tokens=[expected[2].token]))
    assert_same_samples(*sampler.speculate([stopping], drafts, 9), expected[:3])
    assert [*sampler.speculate([seq], drafts, 4)] == [[(expected[:4], 3)]]


# So few tokens that the text repeats itself.
SAMPLINGS = {
    "greedy": SamplingMetadata(6),
    "sampled": SamplingMetadata(3, temperature=2.0, seed=5, logprobs=1),
    "penalised": SamplingMetadata(3, frequency_penalty=1.5, presence_penalty=0.3, repetition_penalty=1.2),
}


def passes_of(text, tokens, lookup):
    """What a lookup must draft and have accepted in each pass, given the tokens that will come."""
    done = 0
    while done < len(tokens):
        drafts = find_drafts([*text, *tokens[:done]], lookup)[: len(tokens) - done - 1]
        accepted = next((i for i, draft in enumerate(drafts) if draft != tokens[done + i]), len(drafts))
        yield accepted + 1, len(drafts)
        done += accepted + 1


@pytest.mark.parametrize("kind", SAMPLINGS)
def test_a_lookup_drafts_as_its_twin_does_and_changes_no_token(sampler, kind):
    text, lookup = [1, 2, 0, 1, 2, 2, 9, 0, 0, 1, 8], Lookup(drafts=6, shortest=2, longest=4)
    sampler.prefill(Row(0, PAGES), some_tokens(sampler, 245) + text[:-1])
    seq = SequenceInput(Row(255, PAGES), text, SAMPLINGS[kind], prompt_length=len(text))
    expected = plain_samples(sampler, seq, 24)
    outputs = [output for (output,) in sampler.speculate([seq], lookup, 24)]
    assert_same_samples(outputs, expected)
    passes = [(len(output.samples), output.drafted) for output in outputs]
    assert passes == [*passes_of(text, [sampled.token for sampled in expected], lookup)]
    assert len(outputs) < 22


def test_a_lookup_finds_the_longest_and_then_the_latest_match_in_a_long_text(sampler):
    first = plain_samples(sampler, SequenceInput(Row(0, [0]), [13], SamplingMetadata(VOCAB)), 1)[0].token
    text = [20 + token % 50 for token in some_tokens(sampler, 5000)] + [10, 11, 12, 13]
    text[3:8], text[700:704], text[2900:2904] = [10, 11, 12, 13, 1], [11, 12, 13, first], [11, 12, 13, 1]
    for longest, follower in [(4, 7), (3, 2903)]:
        own = [first if index == follower else token for index, token in enumerate(text)]
        launch = sampler.speculate(
            [SequenceInput(Row(0, [0]), own, SamplingMetadata(VOCAB))], Lookup(1, 1, longest), 2
        )
        assert [len(output.samples) for (output,) in launch] == [2]


@pytest.mark.parametrize("sms", [None, 40])
def test_sequences_of_a_batch_advance_at_their_own_pace(load_sampler, sms):
    """With 40 SMs, some have no rows of a layer, and their producers lag."""
    backend = load_sampler(num_sms=sms, schedule_seed=2)
    count = 6 if sms else 12
    seqs = [
        SequenceInput(Row(0, [page]), [1, 1, 1], sampling) for page, sampling in enumerate(SAMPLINGS.values())
    ][:2]
    expected = [plain_samples(backend, seq, count) for seq in seqs]
    by_sequence = [*zip(*backend.speculate(seqs, Lookup(3, 1, 3), count), strict=True)]
    lengths = [sum(len(output.samples) for output in outputs) for outputs in by_sequence]
    assert max(lengths) == count
    for outputs, samples, length in zip(by_sequence, expected, lengths, strict=True):
        assert_same_samples(outputs, samples[:length])


@pytest.mark.parametrize("position", [0, 1100], ids=["apart", "bundled"])
def test_a_fault_counts_only_in_an_accepted_row(load_sampler, sampler_vocab, position):
    table = torch.randn(sampler_vocab, 64) * 0.05
    table[9] = math.nan
    backend = load_sampler({"model.embed_tokens.weight": table})
    backend.prefill(Row(0, PAGES), [7] * (1 + position))
    seq = SequenceInput(Row(position, PAGES), [7], SamplingMetadata(VOCAB, logit_bias={4: 100.0}))
    (outputs,) = backend.speculate([seq], [[4, 4, 9]], 5)
    assert [sampled.token for sampled in outputs[0].samples] == [4, 4, 4]
    seq = replace(seq, row=Row(0, PAGES))
    (outputs,) = backend.speculate(
        [replace(seq, sampling=SamplingMetadata(VOCAB, logit_bias={9: 100.0}))], [[9, 9]], 5
    )
    assert [
        sampled.fault and "position 1 are not finite" in sampled.fault for sampled in outputs[0].samples
    ] == [
        None,
        True,
    ]


def test_closing_a_launch_stops_it(sampler):
    launch = sampler.speculate(
        [SequenceInput(Row(0, PAGES), [1, 1], SAMPLINGS["sampled"])], Lookup(3, 1, 2), 200
    )
    next(launch)
    launch.close()
    assert sampler.executable.launcher.done()
    assert sampler.executable.stalls() == []
