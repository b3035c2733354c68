"""Random weights must repeat, and must make a model in which the tolerance catches a mistake."""

import pytest
import torch
from packing import pack
from reference import assert_within_tolerance, reference_logits, reference_routes, relative_errors
from tiny_models import EXPERT, TINY, save_model, write_config
from transformers import AutoModelForCausalLM

from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model
from legato.oracle.routing import recorded_routing
from legato.plan.layout import WeightLayout
from legato.weights.codecs.lossless import LOSSLESS

TOKENS = torch.randint(256, (96,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.no_grad()
def logits_of(model, **inputs):
    return model(torch.tensor([TOKENS]), **inputs).logits[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_depend_on_their_name_alone(tmp_path, device):
    device = torch.device(device)
    checkpoint = open_checkpoint(write_config(TINY["llama-biases"], tmp_path), "dummy")
    shapes = checkpoint.graph.shapes
    global_state = torch.get_rng_state()
    tensors = {name: checkpoint.tensor(name, device) for name in shapes}
    for name, tensor in reversed(tensors.items()):
        assert (tensor.shape, tensor.dtype, tensor.device.type) == (shapes[name], torch.bfloat16, device.type)
        assert torch.equal(tensor, checkpoint.tensor(name, device))
    assert not torch.equal(tensors["layers.0.gate"], tensors["layers.1.gate"])
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lossless_packing_meets_more_escapes_than_in_trained_weights(tmp_path, device):
    config = TINY["llama"] | {
        "hidden_size": 2048,
        "head_dim": 64,
        "num_attention_heads": 4,
        "vocab_size": 8192,
    }
    checkpoint = open_checkpoint(write_config(config, tmp_path), "dummy")
    rows = checkpoint.tensor("embedding", torch.device(device))
    packed = pack(rows, WeightLayout(checkpoint.graph).matrices["embedding"], LOSSLESS)
    assert 1.15e-4 < packed.counts["escapes"] / rows.numel() < 1.45e-4  # SmolLM2 has 1.035e-4
    assert (packed.codec, packed.counts["extended_tiles"]) == (LOSSLESS, 0)
    row, column = (rows.abs() < 2**-19 * rows.std()).nonzero().T
    assert len((row % 8 * 4 + column % 32 // 8).unique()) == 32  # every lane of a warp has some


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "granite"])
def test_a_wrong_norm_weight_or_a_lost_bias_fails_the_tolerance(tiny_model, name):
    folder = tiny_model(name)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_within_tolerance(logits_of(model), folder, TOKENS)
    for key, vector in model.model.layers[0].named_parameters():
        if vector.ndim == 1:
            right = vector.data
            vector.data = torch.full_like(right, 0 if key.endswith("bias") else right.mean().item())
            with pytest.raises(AssertionError, match="error"):
                assert_within_tolerance(logits_of(model), folder, TOKENS)
            vector.data = right


@pytest.mark.parametrize("name", TINY)
def test_rope_moves_the_logits_far_beyond_rounding(tiny_model, name):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(name), dtype=torch.float32)
    exact = logits_of(model)
    model.model.rotary_emb.inv_freq *= 1.2
    assert relative_errors(logits_of(model), exact).median() > 0.1


@pytest.mark.parametrize("name", EXPERT)
def test_one_wrong_expert_for_each_token_fails_the_tolerance(tiny_model, name):
    folder = tiny_model(name)
    routes = reference_routes(folder, TOKENS, torch.float32)
    wrong = routes.clone()
    wrong[:, -1, -1] = (wrong[:, -1, -1] + 1) % open_checkpoint(folder).spec.experts.count
    logits = reference_logits(folder, TOKENS, torch.float32, routes=wrong)
    with pytest.raises(AssertionError, match="error"):
        assert_within_tolerance(logits, folder, TOKENS, routes=routes)


def test_the_clip_bites(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("olmoe"), dtype=torch.float32)
    clipped = logits_of(model)
    model.config.clip_qkv = None
    assert relative_errors(logits_of(model), clipped).median() > 0.1


def test_routing_stays_spread_through_a_deep_model(tmp_path):
    shape = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 8, "mlp_only_layers": []}
    config = TINY["qwen3-moe"] | shape | {"num_attention_heads": 1}
    model = transformers_model(open_checkpoint(write_config(config, tmp_path), "dummy"), "cpu", torch.float32)
    with recorded_routing(model) as records:
        model(torch.randperm(256, generator=torch.Generator().manual_seed(0)).view(8, 32))
    assert len(records) == 48
    for record in records.values():
        routes = record.routes.view(8, 32, 8)
        across_sequences, along_a_sequence = routes.unbind(1), routes.view(32, 64)
        for groups in (across_sequences, along_a_sequence):
            # Eight independent choices of 8 among 128 touch 51.6 on average.
            assert sum(len(group.unique()) for group in groups) / len(groups) > 47
        assert len(routes.unique()) > 120


def test_a_deep_tied_model_is_neither_chaotic_nor_an_echo(tmp_path):
    folder = save_model(TINY["llama"] | {"num_hidden_layers": 36, "intermediate_size": 192}, tmp_path)
    exact = reference_logits(folder, TOKENS, torch.float32)
    # Rounding the residual stream 72 times costs 0.015 by itself.
    assert relative_errors(reference_logits(folder, TOKENS, torch.bfloat16), exact).median() < 0.025
    assert (exact.argmax(-1) == torch.tensor(TOKENS)).float().mean() < 0.1
    assert len(exact.argmax(-1).unique()) > len(TOKENS) / 2


@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_one_bad_position_fails_the_tolerance(tiny_model, fault):
    folder = tiny_model("llama")
    logits = reference_logits(folder, TOKENS, torch.bfloat16)[10:]
    assert_within_tolerance(logits, folder, TOKENS, start=10)
    logits[5] = fault
    with pytest.raises(AssertionError, match="position 15"):
        assert_within_tolerance(logits, folder, TOKENS, start=10)
