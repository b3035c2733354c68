"""The kernel's logits match transformers, and no schedule or machine changes a bit of them."""

import random

import pytest
import torch
from reference import assert_within_tolerance
from tiny_models import TINY, save_model

from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row
from legato.plan.abi import SPAN_POSITIONS

SCATTERED_PAGES = random.Random(0).sample(range(24), 24)


def some_tokens(backend, count):
    return random.Random(count).choices(range(backend.spec.vocab), k=count)


def logits_from(backend, tokens, start):
    """Prefill the tokens before `start`, and decode the rest."""
    if start:
        backend.prefill(Row(0, SCATTERED_PAGES), tokens[:start])
    return backend.logits(Row(start, SCATTERED_PAGES), tokens[start:])


def assert_matches_transformers(backend, folder, start, steps):
    tokens = some_tokens(backend, start + steps)
    assert_within_tolerance(logits_from(backend, tokens, start), folder, tokens, start)


@pytest.mark.parametrize("name", TINY)
def test_decode_alone(load, tiny_model, name):
    assert_matches_transformers(load(tiny_model(name)), tiny_model(name), start=0, steps=4)


@pytest.mark.parametrize("name", TINY)
def test_decode_after_a_prefill_into_a_second_split(load, tiny_model, name):
    assert_matches_transformers(load(tiny_model(name)), tiny_model(name), start=SPAN_POSITIONS - 2, steps=4)


def test_decode_across_strips_and_pages(load, tiny_model):
    assert_matches_transformers(load(tiny_model("llama")), tiny_model("llama"), start=46, steps=20)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        pytest.param("mistral", 38, id="starts-to-slide"),
        pytest.param("mistral", SPAN_POSITIONS + 37, id="leaves-the-first-span"),
        pytest.param("qwen2", 2 * SPAN_POSITIONS + 41, id="goes-from-three-spans-to-two"),
    ],
)
def test_sliding_window(load, tiny_model, name, start):
    assert_matches_transformers(load(tiny_model(name)), tiny_model(name), start, steps=4)


def test_a_split_takes_a_second_span(load, tmp_path):
    many_heads = {
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 64,
        "num_hidden_layers": 1,
    }
    folder = save_model(TINY["llama"] | many_heads, tmp_path)
    backend = load(folder)
    assert_matches_transformers(backend, folder, start=backend.program.splits * SPAN_POSITIONS - 1, steps=3)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_no_schedule_or_machine_changes_a_bit(load, tiny_model, most_sms, name):
    backend = load(tiny_model(name))
    tokens = some_tokens(backend, SPAN_POSITIONS + 1)
    expected = logits_from(backend, tokens, SPAN_POSITIONS - 1)
    for seed, sms in enumerate([1, 1, 7, 7, most_sms], start=1):
        backend.configure(KernelOptions(num_sms=sms, schedule_seed=seed))
        assert torch.equal(logits_from(backend, tokens, SPAN_POSITIONS - 1), expected), f"{sms} SMs"


@pytest.mark.parametrize(
    "variant",
    [{"max_launch_steps": 2}, {"trace": True}, {"jitter": True}, {"keep_activations": True}],
    ids=str,
)
def test_no_variant_changes_a_bit(load, tiny_model, variant):
    plain, varied = load(tiny_model("llama")), load(tiny_model("llama"), **variant)
    tokens = some_tokens(plain, 5)
    assert torch.equal(logits_from(varied, tokens, 0), logits_from(plain, tokens, 0))
