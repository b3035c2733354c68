"""Reading the configs and files of Qwen3.5, Gemma, gpt-oss, Mistral 3, Phi-4 and SmolLM3."""

import json
from pathlib import Path

import pytest
import torch
from fp8_models import save_fp8
from safetensors.torch import load_file, save_file
from tiny_models import NEWER, TINY, in_layout, write_config
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from legato.checkpoint.checkpoint import OpenOptions, open_checkpoint
from legato.errors import CheckpointError
from legato.model.cost import parameter_count, step_weight_bytes
from legato.model.spec import Split
from legato.oracle.reference_weights import ReferenceWeights
from legato.plan.layout import WeightLayout
from legato.weights.codecs import BF16, wanted_codecs
from legato.weights.update import checked_update

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
CPU = torch.device("cpu")


def resaved(source, folder, tensors, **changes):
    write_config(json.loads((source / "config.json").read_text()) | changes, folder)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def state_of(checkpoint):
    return {key: checkpoint.state_tensor(key, CPU) for key in checkpoint.state_keys}


def assert_holds(folder, state):
    """Both as Legato reads it, and as its oracle does."""
    checkpoint = open_checkpoint(folder)
    reference = ReferenceWeights(checkpoint, CPU)
    torch.testing.assert_close(state_of(checkpoint), state, rtol=0, atol=0)
    assert all(torch.equal(reference[key].bfloat16(), tensor) for key, tensor in state.items())


@pytest.mark.parametrize("name", NEWER)
def test_the_tensors_are_those_of_transformers_in_files_and_in_updates(tiny_model, tmp_path, name):
    folder = tiny_model(name)
    state = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    checkpoint = open_checkpoint(folder)
    assert checkpoint.spec == open_checkpoint(write_config(NEWER[name], tmp_path), "dummy").spec
    update = checked_update(checkpoint, state)
    assert update.keys() == checkpoint.graph.parameters.keys()
    assert all(torch.equal(tensor, checkpoint.tensor(part, CPU)) for part, tensor in update.items())
    if checkpoint.spec.tied_head:
        del state["lm_head.weight"]
    assert_holds(folder, dict(state))
    assert all(len(tensor.unique()) > 1 or tensor.item() != 1 for tensor in state.values()), (
        "a weight may hide"
    )


@pytest.mark.parametrize(
    ("name", "millions", "read_megabytes"),
    [
        ("Qwen3.5-0.8B", 752, 1505),
        ("Qwen3.6-27B", 26896, 51249),
        ("gemma-3-27b", 27009, 54019),
        ("gemma-4-E4B", 7463, 9289),
        ("gemma-4-26B-A4B", 25233, 7645),
        ("gpt-oss-20b", 20915, 7217),
    ],
)
def test_real_shapes_have_their_published_sizes(name, millions, read_megabytes):
    graph = open_checkpoint(SHAPES / name, "dummy").graph
    assert (round(parameter_count(graph) / 1e6), round(step_weight_bytes(graph) / 1e6)) == (
        millions,
        read_megabytes,
    )


def test_gemma_3_may_leave_sizes_to_transformers(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    spec = open_checkpoint(
        write_config({"model_type": "gemma3", "text_config": text}, tmp_path), "dummy"
    ).spec
    assert (spec.vocab, spec.tied_head, spec.layers[0][0].heads) == (262_208, True, 8)
    assert [layer[0].window for layer in spec.layers[4:7]] == [1024, None, 1024]


def test_the_unified_gemma_4_is_a_plain_one(tmp_path):
    plain = NEWER["gemma4-moe"] | {"enable_moe_block": False}
    text = plain | {"model_type": "gemma4_unified_text"}
    unified = write_config({"model_type": "gemma4_unified", "text_config": text}, tmp_path / "unified")
    checkpoint = open_checkpoint(unified, "dummy")
    assert checkpoint.spec == open_checkpoint(write_config(plain, tmp_path), "dummy").spec
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(unified).text_config
        ).state_dict()
    assert {*checkpoint.state_keys, "lm_head.weight"} == theirs.keys()


def test_a_layer_that_shares_kv_may_still_store_its_own_projections(tiny_model, tmp_path):
    state = load_file(tiny_model("gemma4") / "model.safetensors")
    idle = {
        f"model.layers.3.self_attn.{part}.weight": torch.ones(3) for part in ("k_proj", "v_proj", "k_norm")
    }
    assert_holds(resaved(tiny_model("gemma4"), tmp_path, state | idle), state)


def test_an_fp8_release_of_qwen_has_separate_experts_and_bf16_gates(tiny_model, tmp_path):
    state = state_of(open_checkpoint(tiny_model("qwen3.5-moe")))
    convolutions = {key: state.pop(key) for key in [*state] if "conv1d" in key}
    apart = in_layout(state, "mlp: gate_proj up_proj down_proj") | convolutions
    kept = r"lm_head|.*(embed_tokens|\.gate|shared_expert_gate|conv1d|in_proj_[ab])"
    source = resaved(tiny_model("qwen3.5-moe"), tmp_path / "apart", apart)
    folder = save_fp8(source, tmp_path / "fp8", "blocks", exact_folder=tmp_path / "exact", kept=kept)
    assert_holds(folder, state_of(open_checkpoint(tmp_path / "exact")))
    checkpoint = open_checkpoint(folder)
    codecs = wanted_codecs(checkpoint, WeightLayout(checkpoint.graph))
    plain = {name.rpartition(".")[2] for name, codec in codecs.items() if codec is BF16}
    assert plain == {"embedding", "delta_in_tail", "router", "head"}


@pytest.fixture(scope="module")
def mxfp4(tiny_model, tmp_path_factory):
    """The folder of a gpt-oss with random codes and scales, and its state as transformers widens it."""
    state = load_file(tiny_model("gpt-oss") / "model.safetensors")
    stored, chance = dict(state), torch.Generator().manual_seed(0)
    for key in (key for key in state if key.endswith("_proj")):
        experts, columns, rows = stored.pop(key).shape
        grid = experts, rows, columns // 32
        blocks = stored[f"{key}_blocks"] = torch.randint(
            256, (*grid, 16), generator=chance, dtype=torch.uint8
        )
        scales = stored[f"{key}_scales"] = torch.randint(116, 123, grid, generator=chance, dtype=torch.uint8)
        state[key] = convert_moe_packed_tensors(blocks, scales)
    folder, declared = tmp_path_factory.mktemp("mxfp4"), {"quant_method": "mxfp4"}
    return resaved(tiny_model("gpt-oss"), folder, stored, quantization_config=declared), state


def test_mxfp4_experts_are_read_exactly(mxfp4, tiny_model, tmp_path):
    folder, state = mxfp4
    assert_holds(folder, state)
    assert open_checkpoint(folder).quantization == "mxfp4"
    shards = [
        open_checkpoint(each).of_rank(Split(2), 1)
        for each in (folder, resaved(tiny_model("gpt-oss"), tmp_path, state))
    ]
    for name in ("layers.1.experts.6.gate", "layers.1.experts.3.down"):
        assert torch.equal(*(shard.tensor(name, CPU) for shard in shards))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda scales: None, "lacks .*down_proj_scales"),
        (lambda scales: scales.float(), "down_proj_scales as F32, but U8"),
        (lambda scales: scales[:, 1:], "down_proj_scales with shape"),
        (lambda scales: scales.fill_(255), "down_proj_scales in .* NaN"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, tmp_path, damage, complaint):
    stored, key = load_file(mxfp4[0] / "model.safetensors"), "model.layers.0.mlp.experts.down_proj_scales"
    scales = damage(stored.pop(key).clone())
    folder = resaved(mxfp4[0], tmp_path, stored if scales is None else stored | {key: scales})
    with pytest.raises(CheckpointError, match=complaint):
        state_of(open_checkpoint(folder))


LINEAR = {"rope_type": "linear", "factor": 2.0}
SLIDING = {"sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"rope_scaling": LINEAR}, LINEAR),
        ({"rope_parameters": LINEAR}, LINEAR),
        ({"rope_scaling": {"full_attention": LINEAR}}, LINEAR),
        ({"rope_theta": 7e4}, {"rope_theta": 7e4}),
    ],
)
def test_an_override_of_rope_changes_the_global_layers_and_keeps_the_rest(tmp_path, name, overrides, changes):
    def spec(own, overrides):
        config = {key: value for key, value in NEWER[name].items() if "rope" not in key}
        blocks = SLIDING | {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5} | own}
        folder = write_config(config | {"rope_parameters": blocks}, tmp_path)
        return open_checkpoint(folder, "dummy", OpenOptions(hf_overrides=overrides)).spec

    assert spec({}, overrides) == spec(changes, {}) != spec({}, {})


def test_a_theta_that_no_type_of_layer_takes_is_named(tmp_path, caplog):
    open_checkpoint(write_config(NEWER["gemma3"] | {"rope_theta": 123.0}, tmp_path), "dummy")
    assert "is ignored" not in caplog.text
    open_checkpoint(write_config(NEWER["gemma4"] | {"rope_theta": 123.0}, tmp_path), "dummy")
    assert "rope_theta of 123.0 is ignored" in caplog.text


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 24, "long_factor": [2.0] * 24}


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate=False is not supported"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid' is not supported"),
        ("qwen3.5", {"mamba_ssm_dtype": "bfloat16"}, "mamba_ssm_dtype='bfloat16' is not supported"),
        ("qwen3.5", {"hidden_act": "gelu_new"}, "DeltaNet with the activation 'gelu_new'"),
        ("qwen3.5", {"linear_num_value_heads": 3}, r"linear_num_value_heads \(3\) must be a multiple"),
        ("qwen3.5", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be a whole number"),
        ("qwen3.5", {"partial_rotary_factor": 1.5}, "partial_rotary_factor must be at most 1"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}, "layers of type 'sliding_attention'"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob=False is not supported"),
        ("qwen3.5-moe", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size must be"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0 is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "no partial rotary embeddings"),
        ("gemma3", {"model_type": "gemma3", "text_config": NEWER["gemma3"]}, "final_logit_softcapping is"),
        ("gemma3", {"hidden_activation": "relu"}, "the activation 'relu' is not supported"),
        ("gemma3", {"final_logit_softcapping": 0.0}, "final_logit_softcapping must be a positive"),
        ("gemma3", {"rope_scaling": None, "rope_parameters": LINEAR}, "scaling would apply to no layer"),
        ("gemma3", {"rope_scaling": {"full_attention": LINEAR}}, "scaling would apply to no layer"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input other than"),
        ("gemma4", {"num_kv_shared_layers": 3}, "leaves no full_attention layer with KV"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers must be a whole number from 1 to 3"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "changes intermediate_size"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 64}}}, "all full_attention layers one shape"),
        ("gemma4", {"rope_parameters": {"rope_type": "default"}}, "no entry for sliding_attention"),
        ("gemma4-moe", {"top_k_experts": 12}, "top_k_experts must be a whole number from 1 to 11"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit=5.0 is not supported, only 7.0"),
        ("ministral3", {"rope_parameters": {"rope_type": "default"}}, "llama_4_scaling_beta must be"),
        ("phi3", {"rope_scaling": LONG_ROPE}, "RoPE of type 'longrope' is not supported"),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2}, "no_rope_layers has 1"),
        ("smollm3", {"model_type": "mistral3"}, "'mistral3' needs a text_config"),
        ("smollm3", {"model_type": "gemma3", "text_config": TINY["llama"]}, "text_config of type 'llama'"),
    ],
)
def test_a_value_that_is_not_built_is_refused_by_name(tmp_path, name, changes, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        open_checkpoint(write_config(NEWER[name] | changes, tmp_path), "dummy")
