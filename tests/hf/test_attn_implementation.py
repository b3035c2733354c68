"""`attn_implementation="legato"` beside transformers' own attention, in tiny models."""

import copy
import logging
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    masking_utils,
)

import legato.hf
from legato import InputError
from legato.hf.attention import REFUSED, attention_forward
from legato.hf.mask import make_mask
from legato.plan.cards import CARDS

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOKENS = torch.randint(1, 50, (3, 11), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(11) < torch.tensor([[11], [6], [2]])).long()
RESTARTS = torch.tensor([[*range(11)], [*range(7), *range(4)], [0, *range(5), *range(5)]])
BATCHES = {
    "plain": {},
    "right": {"attention_mask": RIGHT},
    "left": {"attention_mask": RIGHT.flip(1)},
    "packed": {"position_ids": RESTARTS},
}


@pytest.fixture(params=["sdpa", "op"])
def route(request, monkeypatch):
    """What other cards take, and what Hopper takes, here with the op's own fallback."""
    if request.param == "op":
        monkeypatch.setattr(legato.hf.attention, "_runs_kernel", lambda *_: True)


def models(family, auto=AutoModelForCausalLM, **changes):
    """One with Legato's attention, and its twin with the eager one."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | changes)
    ours = auto.from_config(config, attn_implementation="legato").eval()
    theirs = copy.deepcopy(ours)
    theirs.set_attn_implementation("eager")
    return ours, theirs


def results(model, **inputs):
    """Of the tokens that are not padding, and every weight's gradient."""
    found = model(TOKENS, use_cache=False, **inputs)[0][inputs.get("attention_mask", TOKENS).bool()]
    return found, torch.autograd.grad(found.sin().mean(), [*model.parameters()], allow_unused=True)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("family", FAMILIES)
def test_training_matches_on_padded_and_packed_batches(monkeypatch, family):
    monkeypatch.setattr(legato.hf.mask, "_MOST_CELLS", 150)
    ours, theirs = models(family)
    ours.train().gradient_checkpointing_enable()
    for name, batch in BATCHES.items():
        if (name, family) != ("packed", "gpt_oss"):  # whose own attention ignores the packing
            torch.testing.assert_close(results(ours, **batch), results(theirs, **batch), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
@pytest.mark.parametrize("lengths", [False, True])
def test_a_flattened_batch_is_its_sequences_even_with_a_cache(family, lengths):
    ours, theirs = models(family)
    sequences = [TOKENS[0], TOKENS[1, :2], TOKENS[2, :7]]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=lengths)
    batch = collate([{"input_ids": each.tolist()} for each in sequences])
    expected = torch.cat([theirs(each[None]).logits for each in sequences], 1)
    torch.testing.assert_close(ours(**batch, use_cache=True).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_matches(family, cache):
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    ours, theirs = (
        model.generate(TOKENS, **BATCHES["left"], cache_implementation=cache, **options).logits
        for model in models(family)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("route")
def test_an_encoder_with_padding_matches():
    ours, theirs = models("bert", AutoModel)
    for batch in BATCHES["plain"], BATCHES["right"]:
        torch.testing.assert_close(results(ours, **batch), results(theirs, **batch), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("route")
def test_a_compiled_model_matches():
    ours, theirs = models("llama")
    compiled = torch.compile(ours, backend="aot_eager")
    for batch in BATCHES["right"], BATCHES["packed"]:
        torch.testing.assert_close(results(compiled, **batch), results(theirs, **batch), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("route")
def test_a_layer_with_no_mask_goes_by_its_options():
    q, k, v = torch.randn(3, 1, 2, 9, 64)
    starts, places = torch.tensor([0, 4, 9]), torch.arange(9)
    options = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "sliding_window": 3, "is_causal": False}
    seen = ((places[:, None] - places).abs() < 3) & ((places[:, None] < 4) == (places < 4))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2)
    torch.testing.assert_close(attention_forward(torch.nn.Module(), q, k, v, None, **options)[0], expected)


def test_a_mask_is_either_kept_exactly_or_refused():
    generator, taken = torch.Generator().manual_seed(0), 0
    for trial in range(300):
        left, right, cut = torch.randint(6, (3,), generator=generator).tolist()
        rows, keys = torch.arange(6)[trial % 3 :, None], torch.arange(6)
        seen = ((keys >= rows - left) & (keys <= rows + right) & ((keys < cut) == (rows < cut))).repeat(
            2, 1, 1
        )
        is_spoilt = trial % 2
        seen ^= torch.rand(seen.shape, generator=generator) < 0.03 * is_spoilt
        try:
            layout = make_mask(*seen.shape, lambda b, _, q, k, seen=seen: seen[b, q, k]).layout
        except InputError:
            assert is_spoilt
            continue
        found, is_causal = layout.for_sdpa
        if found is None:
            found = torch.ones_like(seen).tril(0 if is_causal else 6)
        assert torch.equal(found.view(seen.shape), seen)
        taken += is_spoilt
    assert 10 < taken < 100


def test_what_it_cannot_honour_is_refused():
    model, _ = models("llama", attention_dropout=0.1)
    with pytest.raises(InputError, match="cannot honour a prepared mask"):
        model(TOKENS, attention_mask=torch.ones(3, 1, 11, 11, dtype=torch.bool))
    with pytest.raises(InputError, match="cannot honour output_attentions"):
        model(TOKENS, output_attentions=True)
    with pytest.raises(InputError, match="cu_seq_lens_q must cover"):
        model(TOKENS, cu_seq_lens_q=torch.tensor([0, 5]), cu_seq_lens_k=torch.tensor([0, 5]))
    with pytest.raises(InputError, match="cannot honour dropout"):
        model.train()(TOKENS)
    with pytest.raises(InputError, match="cannot honour softcap"):
        models("gemma2")[0](TOKENS)
    prefix = masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k < 3)
    with pytest.raises(InputError, match="cannot honour this mask"):
        make_mask(1, 9, 9, prefix)
    with pytest.raises(AttributeError, match="is no tensor, and has no dtype"):
        _ = make_mask(1, 9, 9, masking_utils.causal_mask_function).dtype


def test_packed_sequences_are_refused_in_chunks_that_count_from_the_start_of_the_row():
    sizes = {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2}
    ours, theirs = models("llama4_text", **sizes)
    sequences = [TOKENS[0, :7], TOKENS[1, :6]]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": each.tolist()} for each in sequences])
    expected = torch.cat([theirs(each[None]).logits for each in sequences], 1)
    torch.testing.assert_close(ours(**batch, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="mask of chunks"):
        ours(**batch, use_cache=True)


def test_every_option_that_a_model_of_transformers_passes_is_known():
    honoured = {"query", "key", "value", "attention_mask", "scaling", "is_causal", "sliding_window", "s_aux"}
    honoured |= {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k"}
    needless = {"max_length_q", "max_length_k", "deterministic"}
    passed = {
        name
        for file in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
        for call in re.findall(r"attention_interface\(\n((?:.*,.*\n)+)", file.read_text())
        for name in re.findall(r"^ *(\w+)=", call, re.MULTILINE)
    }
    assert {"scaling", "softcap"} <= passed <= honoured | needless | REFUSED.keys()


def test_another_device_says_once_what_it_takes(caplog):
    legato.hf.attention._announce.cache_clear()
    with caplog.at_level(logging.WARNING, "legato"):
        models("llama")[0](TOKENS)
    (message,) = caplog.messages
    assert re.search("takes torch's scaled_dot_product_attention: .* the tensors are on cpu", message)


@pytest.mark.parametrize("card", ["h100", "a100", "rtx5090"])
def test_a_card_with_no_backward_kernel_takes_sdpa(monkeypatch, caplog, card):
    monkeypatch.setattr(legato.hf.attention, "device_refusal", lambda _: None)
    monkeypatch.setattr("legato.jit.launch.card_of", lambda _: CARDS[card])
    legato.hf.attention._announce.cache_clear()
    q, k, v = torch.randn(3, 1, 2, 9, 64, dtype=torch.bfloat16, requires_grad=True)
    outputs, _ = attention_forward(torch.nn.Module(), q, k, v)
    assert ("legato" in outputs.grad_fn.name()) == (card == "h100")
    assert ("the backward kernel needs a Hopper GPU" in caplog.text) == (card != "h100")
