"""One row's logits match transformers, and no schedule or machine changes a bit of them."""

import random

import pytest
import torch
from kernel.rig import OTHER_SMS, POOL_PAGES, VARIANTS, some_tokens
from reference import assert_within_tolerance
from tiny_models import EXPERT, TINY, save_model

from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.plan.abi import SPAN_POSITIONS

SCATTERED_PAGES = random.Random(0).sample(range(POOL_PAGES), POOL_PAGES)


def logits_from(backend, tokens, start):
    """Prefill the tokens before `start`, and decode the rest."""
    if start:
        backend.prefill(Row(0, SCATTERED_PAGES), tokens[:start])
    return backend.logits(Row(start, SCATTERED_PAGES), tokens[start:])


def assert_matches_transformers(backend, folder, start, steps):
    tokens = some_tokens(backend, start + steps)
    logits = logits_from(backend, tokens, start)
    assert_within_tolerance(logits, folder, tokens, start)
    return tokens, logits


@pytest.mark.parametrize("name", ["llama", *EXPERT])
def test_decode_alone(load, tiny_model, name):
    backend = load(tiny_model(name))
    tokens = some_tokens(backend, 3)
    logits = logits_from(backend, tokens, 0)
    routes = backend.routes[:, :, 0] if name in EXPERT else None
    assert_within_tolerance(logits, tiny_model(name), tokens, routes=routes)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.apart
def test_decode_into_a_second_split_is_right_and_alike_on_another_schedule(load, tiny_model, name):
    # Prefill records no routes to force, so these routers choose by a clear margin.
    folder = tiny_model(name, "same") if name in EXPERT else tiny_model(name)
    backend, start = load(folder), SPAN_POSITIONS - 1
    tokens, logits = assert_matches_transformers(backend, folder, start, steps=2)
    backend.configure(KernelOptions(num_sms=OTHER_SMS.get(name), schedule_seed=1))
    assert torch.equal(backend.logits(Row(start, SCATTERED_PAGES), tokens[start:]), logits)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        pytest.param("llama", 62, id="turns-a-page"),
        pytest.param("mistral", 39, id="starts-to-slide"),
        pytest.param("mistral", SPAN_POSITIONS + 38, id="slides-out-of-the-first-span"),
        pytest.param("qwen2", 2 * SPAN_POSITIONS + 42, id="slides-from-three-spans-to-two"),
    ],
)
def test_the_context_crosses_a_boundary(load, tiny_model, name, start):
    assert_matches_transformers(load(tiny_model(name)), tiny_model(name), start, steps=3)


def test_a_split_takes_a_second_span(load, tmp_path):
    many_heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    folder = save_model(TINY["llama"] | many_heads | {"num_hidden_layers": 1}, tmp_path)
    backend = load(folder)
    (heads,) = backend.program.head_shapes
    assert_matches_transformers(backend, folder, start=heads.splits * heads.span, steps=1)


def test_the_largest_machine_gives_the_logits_and_tokens_of_the_smallest(load_sampler, most_sms):
    results = []
    for sms in (1, most_sms):
        backend = load_sampler(num_sms=sms)
        sampling = SamplingMetadata(backend.spec.vocab, 2.0, top_k=200, top_p=0.5, logprobs=2)
        tokens = some_tokens(backend, SPAN_POSITIONS + 1)
        backend.prefill(Row(0, SCATTERED_PAGES), tokens[:-1])
        samples = list(
            backend.decode_batch([SequenceInput(Row(SPAN_POSITIONS, SCATTERED_PAGES), tokens, sampling)], 1)
        )
        results.append((samples, backend.last_logits().tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("variant", [{"max_launch_steps": 2}, *VARIANTS], ids=str)
def test_no_variant_changes_a_bit(load_sampler, sampler, variant):
    tokens = some_tokens(sampler, 3)
    assert torch.equal(logits_from(load_sampler(**variant), tokens, 0), logits_from(sampler, tokens, 0))
