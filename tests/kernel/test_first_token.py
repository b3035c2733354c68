"""The launch of the head alone, which samples a prompt's first token, and the replay of a reply."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from kernel.rig import POOL_PAGES
from reference import assert_within_tolerance

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Awaited, Lookup, PrefillInput, Row, SamplingMetadata, SequenceInput
from legato.backends.sampling.sampler import sample
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.spec import Split
from legato.ops.kv_cache import page_slots
from legato.oracle.masks import random_masks


@pytest.fixture(scope="module")
def sampler_vocab(small_vocab):
    return small_vocab


def ending(row, token_ids, sampling):
    last = SequenceInput(row.after(len(token_ids) - 1), token_ids, sampling, len(token_ids))
    return PrefillInput(row, token_ids, last)


def test_each_prompt_is_sampled_from_its_own_logits_alike_in_any_batch(load, tiny_model):
    backend, rng = load(tiny_model("granite-moe")), random.Random(0)
    vocab, count = backend.spec.vocab, backend._head_width + 2
    assert count <= POOL_PAGES
    hot = partial(SamplingMetadata, vocab, 1.5, logprobs=2, repetition_penalty=0.5, top_p=0.9)
    inputs = [ending(Row(0, [at]), rng.choices(range(vocab), k=1 + at), hot(seed=at)) for at in range(count)]
    together = backend.prefill_batch(inputs)
    for index in (0, 9, count - 1):
        assert backend.prefill_batch(inputs[index : index + 1]) == together[index : index + 1]
        seq = inputs[index].sample
        assert together[index].sampled.token == sample(backend.last_logits(), seq, index).token
        expected = backend.executor.logits(backend._residuals.repeat(2, 1))[0]
        assert (backend.last_logits() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("lookup", [None, Lookup(1, 1, 1)], ids=["plain", "drafts"])
def test_a_launch_queued_behind_the_head_has_the_bits_of_one_made_after_it(sampler, lookup):
    vocab = sampler.spec.vocab
    # The bias makes replies repeat, so that the penalty and the lookup depend on the first token.
    fond = SamplingMetadata(vocab, logit_bias={7: 90, 8: 60}, logprobs=2, processed_logprobs=True)
    inputs = [
        ending(Row(0, [0]), [7, 7, 3], replace(fond, frequency_penalty=1)),
        ending(Row(0, [1]), [5], SamplingMetadata(vocab, logit_bias=dict.fromkeys(range(vocab), -torch.inf))),
        ending(Row(0, [2]), [6, 2], SamplingMetadata(vocab, 1.5, seed=1, logprobs=1)),
    ]
    neighbour = SequenceInput(Row(0, [3]), [9], SamplingMetadata(vocab, logprobs=1))

    def passes(tokens, awaited):
        seqs = [
            replace(seq, row=seq.row.after(1), token_ids=[*seq.token_ids, tokens[at]], awaited=awaited(at))
            for at in (2, 0, 1)
            if (seq := inputs[at].sample)
        ]
        seqs.insert(1, neighbour)
        return [*(sampler.speculate(seqs, lookup, 2) if lookup else sampler.decode_batch(seqs, 2))]

    first = [output.sampled for output in sampler.prefill_batch(inputs)]
    assert (first[0].token, first[1].ruled_out) == (7, True)
    expected = passes([max(0, sampled.token) for sampled in first], lambda _: None)
    assert not lookup or expected[0][2].drafted

    if sampler.device.type == "cuda":  # or so short a prefill would end before the launch is queued
        torch.cuda._sleep(10**8)
    queued, collected = sampler.queue_prefill(inputs), []
    assert queued.can_be_followed
    assert passes([4] * 3, lambda at: Awaited(at, lambda: collected.append(queued.samples()))) == expected
    assert collected == [first]
    assert not any(seq.awaited for seq in sampler._rows._seqs)


@pytest.mark.parametrize("lookup", [None, Lookup(1, 1, 1)], ids=["plain", "drafts"])
def test_masks_follow_the_first_token_and_leave_those_of_the_head_alone(sampler, monkeypatch, lookup):
    masks, hot = random_masks(sampler.spec.vocab), SamplingMetadata(sampler.spec.vocab, 3.0, seed=1)
    first, reply = ending(Row(0, [0]), [7, 3], hot), []
    first = first._replace(sample=replace(first.sample, mask=masks))

    def second_mask(tokens):
        (token,) = reply  # so it fails if it is asked too soon
        return masks([token, *tokens])

    def passes(token, awaited=None):
        own = SequenceInput(Row(2, [0]), [7, 3, token], hot, mask=second_mask, awaited=awaited)
        seqs = [SequenceInput(Row(0, [1]), [9], hot, mask=lambda tokens: masks([1, *tokens])), own]
        return [*(sampler.speculate(seqs, lookup, 2) if lookup else sampler.decode_batch(seqs, 2))]

    reply.append(sampler.prefill_batch([first])[0].sampled.token)
    expected, (token,) = passes(*reply), reply
    reply.clear()
    monkeypatch.setattr(sampler, "_collect_if_sampled", lambda: None)  # as behind a long prefill
    if sampler.device.type == "cuda":
        torch.cuda._sleep(10**8)
    queued = sampler.queue_prefill([first])
    assert passes(4, Awaited(0, lambda: reply.append(queued.samples()[0].token))) == expected
    assert reply == [token]


def test_a_launch_behind_the_head_has_no_step_if_its_first_mask_is_late(sampler, monkeypatch):
    monkeypatch.setattr("legato.backends.megakernel.host._MASK_SECONDS", 0.005)
    masks = random_masks(sampler.spec.vocab)
    first = ending(Row(0, [0]), [7, 3], SamplingMetadata(sampler.spec.vocab))

    def late(tokens):
        sampler.executable.launcher.wait()
        return masks(tokens)

    ((sampled, _),) = sampler.prefill_batch([first])
    seq = SequenceInput(Row(2, [0]), [sampled.token], first.sample.sampling, mask=masks)
    expected = [*sampler.decode_batch([seq], 1)]
    awaited = Awaited(0, sampler.queue_prefill([first]).samples)
    assert [*sampler.decode_batch([replace(seq, mask=late, awaited=awaited)], 1)] == []
    assert [*sampler.decode_batch([seq], 1)] == expected


@pytest.mark.parametrize("parts_done", range(4))
def test_a_first_token_is_collected_once_and_before_the_next_part_of_a_launch(
    sampler, monkeypatch, parts_done
):
    first = ending(Row(0, [0]), [7, 3], SamplingMetadata(sampler.spec.vocab, presence_penalty=1, logprobs=1))

    def step(token, awaited=None):
        seq = replace(first.sample, row=Row(2, [0]), token_ids=[7, 3, token], awaited=awaited)
        return [*sampler.decode_batch([seq], 1)]

    ((sampled, _),) = sampler.prefill_batch([first])
    expected, done = step(sampled.token), []

    def note(owner, name):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (usual(*args), done.append(name)))

    note(sampler._rows, "load")
    note(sampler._rows, "take_awaited")
    note(sampler.executable, "start")
    queued, read = sampler.queue_prefill([first]), sampler._head_rows.samples
    sampler._head.launcher.wait()
    monkeypatch.setattr(
        sampler._head_rows, "samples", lambda at: read(at) if len(done) >= parts_done else None
    )
    assert step(0, Awaited(0, lambda: done.append(queued.samples()))) == expected
    parts = ["load", "take_awaited", "start"]
    assert done == [*parts[:parts_done], [sampled], *parts[parts_done:]]


def test_ranks_sample_it_together_under_a_mask(device, tiny_model):
    choice = BackendChoice(device, "cuda:0" if device == "cuda" else "cpu", "under test", Split(2))
    options = KernelOptions(num_sms=3 if device == "emulator" else None)
    backend = open_backend(choice, open_checkpoint(tiny_model("llama-biases")), 2, 64, options)
    with closing(backend.group):
        vocab = backend.spec.vocab
        row, token_ids, seq, *_ = ending(Row(0, [0]), [7, 8, 9], SamplingMetadata(vocab))
        odd = torch.full((-(-vocab // 32),), -0x55555556, dtype=torch.int32)
        masked = PrefillInput(row, token_ids, replace(seq, mask=lambda tokens: odd))
        outputs = backend.prefill_batch([ending(Row(0, [1]), [4], SamplingMetadata(vocab)), masked])
        logits = backend.last_logits(1)
        assert outputs[1].sampled.token == 1 + 2 * logits[1::2].argmax()
        assert_within_tolerance(logits[None], tiny_model("llama-biases"), token_ids, 2)


def test_a_replay_writes_the_very_kv_of_plain_steps(load, tiny_model):
    backend = load(tiny_model("llama"))
    tokens, written = random.Random(0).choices(range(backend.spec.vocab), k=77), []
    for pages, decode in ([0, 1], backend.logits), ([2, 3], backend.replay):
        backend.prefill(Row(0, pages), tokens[:60])
        decode(Row(60, pages), tokens[60:])
        slots = page_slots(pages, 77).to(backend.device)
        written.append(torch.stack(backend.kv.read(len(backend.kv.parts) - 1, slots)))
    assert torch.equal(*written)
