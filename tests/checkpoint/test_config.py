"""config.json and generation_config.json: every spelling is read as transformers reads it, or refused."""

import json
import math
from pathlib import Path

import pytest
import torch
from tiny_models import EXPERT, TINY, write_config
from transformers import AutoConfig, AutoModelForCausalLM

from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import CheckpointError
from legato.model.spec import ExpertsSpec
from legato.oracle.routing import routers

ABSENT = object()
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "granite", *EXPERT]
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.fixture
def opened(tmp_path):
    """Opens a tiny config with some keys changed."""

    def open_changed(name="llama", generation=None, **changes):
        config = {key: value for key, value in (TINY[name] | changes).items() if value is not ABSENT}
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return open_checkpoint(write_config(config, tmp_path), "dummy")

    return open_changed


def assert_describes_transformers_model(checkpoint):
    config = AutoConfig.from_pretrained(checkpoint.folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    spec = checkpoint.spec
    shapes = {key: fused_tensor.shape for key, fused_tensor in checkpoint.state_keys.items()}
    assert shapes == {key: tuple(parameter.shape) for key, parameter in model.named_parameters()}
    assert spec.norm_eps == model.model.norm.variance_epsilon
    rotary = type(model.model.rotary_emb)(config)
    for layer, theirs in zip(spec.layers, model.model.layers, strict=True):
        assert layer[0].rope.inv_freq == tuple(rotary.inv_freq.tolist())
        assert layer[0].rope.scale == rotary.attention_scaling
        assert layer[0].scale == theirs.self_attn.scaling
        assert layer[0].group == theirs.self_attn.num_key_value_groups
    for index, router in routers(model).items():
        experts = spec.layers[index][1]
        assert (experts.count, experts.top_k) == (router.num_experts, router.top_k)
        assert experts.renormalize == getattr(router, "norm_topk_prob", True)


@pytest.mark.parametrize("name", TINY)
def test_a_spec_describes_the_model_that_transformers_builds(opened, name):
    assert_describes_transformers_model(opened(name))


@pytest.mark.parametrize("name", TINY)
def test_a_config_rewritten_by_transformers_means_the_same(opened, tiny_model, name):
    assert open_checkpoint(tiny_model(name)).spec == opened(name).spec


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("SmolLM2-135M", 135),
        ("Qwen2.5-0.5B", 494),
        ("Qwen3-0.6B", 596),
        ("Llama-3.2-1B", 1236),
        ("Mistral-7B-v0.3", 7248),
        ("Llama-3.1-8B", 8030),
        ("Qwen3-8B", 8191),
        ("Llama-3.1-70B", 70554),
        ("granite-3.1-1b-a400m", 1335),
        ("OLMoE-1B-7B", 6919),
        ("Qwen3-30B-A3B", 30532),
        ("Mixtral-8x7B", 46703),
    ],
)
def test_benchmark_shapes_have_their_models_size(name, millions):
    checkpoint = open_checkpoint(SHAPES / name, "dummy")
    assert round(sum(map(math.prod, checkpoint.graph.shapes.values())) / 1e6) == millions
    assert_describes_transformers_model(checkpoint)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500_000, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rope_theta": 5e5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"rope_theta": ABSENT, "rope_parameters": {"type": "linear", "factor": 2.0, "rope_theta": 5e5}},
        {"rope_theta": 1e4, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}},
    ],
)
def test_all_rope_spellings_agree(opened, spelling):
    expected = [5e5 ** (-pair / 32) / 2 for pair in range(32)]
    assert opened(**spelling).spec.layers[0][0].rope.inv_freq == pytest.approx(expected, rel=1e-5)


def test_a_theta_that_transformers_ignores_is_pointed_out(opened, caplog):
    saved = {"rope_theta": ABSENT, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    opened(**saved)
    assert "ignored" not in caplog.text
    assert_describes_transformers_model(opened(**saved, rope_scaling=YARN))
    assert "rope_theta of 500000.0 is ignored, and 10000.0 is used" in caplog.text
    opened(**saved | {"rope_theta": 1e6})
    assert "rope_theta of 1000000.0 is ignored, and 500000.0 is used" in caplog.text


def test_yarn_scales_attention_and_stretches_the_context(opened):
    spec = opened(rope_scaling=YARN).spec
    assert spec.layers[0][0].rope.scale == pytest.approx(1 + 0.1 * math.log(4))
    assert spec.max_positions == 16384
    assert opened(rope_scaling=YARN | {"attention_factor": 1.5}).spec.layers[0][0].rope.scale == 1.5


def test_dynamic_rope_is_plain_rope_in_a_capped_context(opened, caplog):
    checkpoint = opened(rope_scaling={"type": "dynamic", "factor": 2.0})
    assert_describes_transformers_model(checkpoint)
    assert checkpoint.spec == opened().spec
    assert "capped at 4096" in caplog.text


@pytest.mark.parametrize("unset", [ABSENT, None], ids=["absent", "null"])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_unset_head_dim_is_the_familys_default(opened, name, unset):
    spec = opened(name, head_dim=unset, hidden_size=160, num_attention_heads=2, num_key_value_heads=1).spec
    assert spec.layers[0][0].head_dim == (128 if name == "qwen3" else 80)


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("llama", {"sliding_window": 40}, [None, None]),
        ("mistral", {}, [40, 40]),
        ("mistral", {"sliding_window": ABSENT}, [4096, 4096]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("qwen2", {}, [None, 300]),
        ("qwen2", {"max_window_layers": 0}, [300, 300]),
        ("qwen2", {"use_sliding_window": False}, [None, None]),
        ("qwen2", {"use_sliding_window": ABSENT}, [None, None]),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}, [300, None]),
        ("qwen3", {}, [None, 70, None]),
        ("qwen3-moe", {"max_window_layers": 2}, [90, 90, 90]),
        ("qwen3-moe", {"sliding_window": ABSENT}, [4096, 4096, 4096]),
        ("qwen3-moe", {"use_sliding_window": ABSENT}, [None, None, None]),
        ("mixtral", {}, [None, None]),
        ("mixtral", {"sliding_window": 40}, [40, 40]),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, [None, None]),
        ("olmoe", {"sliding_window": 40}, [None, None]),
    ],
)
def test_windows(opened, name, changes, windows):
    assert [layer[0].window for layer in opened(name, **changes).spec.layers] == windows


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_heeds_only_its_own_bias_switches(opened, name, asked):
    assert_describes_transformers_model(opened(name, attention_bias=asked, mlp_bias=not asked))


@pytest.mark.parametrize(
    ("changes", "sparse"),
    [
        ({}, [0, 2, 3]),
        ({"mlp_only_layers": None}, [0, 1, 2, 3]),
        ({"mlp_only_layers": [-1, 9]}, [0, 1, 2, 3]),
        ({"mlp_only_layers": ABSENT, "decoder_sparse_step": 2}, [1, 3]),
        ({"decoder_sparse_step": 2}, [3]),
        ({"num_experts": 0}, []),
    ],
)
def test_dense_and_expert_layers_mix(opened, changes, sparse):
    checkpoint = opened("qwen3-moe", num_hidden_layers=4, **changes)
    assert_describes_transformers_model(checkpoint)
    assert [
        i for i, layer in enumerate(checkpoint.spec.layers) if isinstance(layer[1], ExpertsSpec)
    ] == sparse


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "olmoe"])
def test_both_spellings_count_the_experts(opened, name, key):
    checkpoint = opened(name, **{"num_experts": ABSENT, "num_local_experts": ABSENT, key: 11})
    assert_describes_transformers_model(checkpoint)
    assert checkpoint.spec.experts.count == 11


@pytest.mark.parametrize("asked", [True, False, ABSENT])
@pytest.mark.parametrize("name", EXPERT)
def test_only_some_families_may_leave_expert_weights_unnormalised(opened, name, asked):
    always = name in ("mixtral", "granite-moe")
    assert opened(name, norm_topk_prob=asked).spec.experts.renormalize == (always or asked is True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_heeds_only_its_own_multipliers_and_clip(opened, name):
    multipliers = {"embedding_multiplier": 3, "residual_multiplier": 0.5, "attention_multiplier": 0.01}
    spec = opened(name, **multipliers, logits_scaling=4, clip_qkv=2.5).spec
    mixer = spec.layers[0][0]
    scales = spec.embedding_scale, spec.residual_scale, mixer.scale, spec.logit_scale
    assert scales == ((3, 0.5, 0.01, 0.25) if "granite" in name else (1, 1, mixer.head_dim**-0.5, 1))
    assert mixer.clip == (2.5 if name == "olmoe" else None)


def test_granite_without_an_attention_multiplier_does_not_scale_its_scores(opened):
    assert opened("granite", attention_multiplier=ABSENT).spec.layers[0][0].scale == 1


@pytest.mark.parametrize("name", ["granite", *EXPERT])
def test_yarn_works_whether_or_not_a_family_states_its_head_dim(opened, name):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_scaling": YARN}
    rope = opened(name, head_dim=ABSENT, **shape).spec.layers[0][0].rope
    assert rope == opened("llama", **shape).spec.layers[0][0].rope


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": ABSENT}, "model_type is missing"),
        ("llama", {"model_type": "gemma2"}, "'gemma2' are not supported, only Llama, Mistral"),
        ("llama", {"model_type": "granitemoehybrid"}, "'granitemoehybrid' are not supported"),
        ("llama", {"model_type": "qwen2_moe"}, "'qwen2_moe' are not supported"),
        ("llama", {"model_type": ["llama"]}, "not supported"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ("llama", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, r"quantised weights \(hqq\)"),
        ("llama", {"quantization": {"bits": 4, "model.layers.0.mlp.gate": {"bits": 8}}}, r"\(4 bits\)"),
        ("qwen3-moe", {"quantization_config": {"quant_method": "mxfp8"}}, r"\(mxfp8\)"),
        (
            "qwen3-moe",
            {"quantization_config": {"quant_algo": "MXFP8", "ignore": ["lm_head"]}},
            "quant_algo MXFP8",
        ),
        ("mixtral", {"quantization_config": {"ignore": ["lm_head"]}}, r"weights \(of an unknown kind\)"),
        ("granite-moe", {"model_type": "granitemoeshared"}, "'granitemoeshared' are not supported"),
        ("llama", {"hidden_size": ABSENT}, "hidden_size is missing"),
        ("llama", {"hidden_size": "192"}, "hidden_size must be a whole number"),
        ("llama", {"vocab_size": True}, "vocab_size must be a whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number"),
        ("llama", {"max_position_embeddings": -1}, "max_position_embeddings must be a whole number"),
        ("llama", {"num_key_value_heads": 2}, "multiple of num_key_value_heads"),
        ("llama", {"head_dim": 63}, "even"),
        ("llama", {"rms_norm_eps": math.nan}, "rms_norm_eps must be a positive number"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"rope_theta": 0}, "rope_theta must be a positive number"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling must be"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": -2.0}}, "factor must be a positive number"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial rotary"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be a whole number"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "Ministral"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"use_sliding_window": False}, "use_sliding_window"),
        ("qwen3", {"rope_scaling": YARN | {"factor": 1e308}}, "factor must be a positive number"),
        ("qwen3", {"rope_scaling": {"full_attention": YARN, "sliding_attention": YARN}}, "each layer type"),
        ("qwen3-moe", {"num_experts": -1}, "number of experts.*must be a whole number"),
        ("qwen3-moe", {"num_experts": 10**9}, "number of experts.*must be a whole number"),
        ("qwen3-moe", {"num_experts": "75"}, "num_(local_)?experts"),
        ("qwen3-moe", {"num_local_experts": 64}, "disagree"),
        ("qwen3-moe", {"num_experts_per_tok": 76}, "num_experts_per_tok must be .* from 1 to 75"),
        ("qwen3-moe", {"moe_intermediate_size": 0}, "moe_intermediate_size must be a whole number"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a whole number"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("qwen3-moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers"),
        ("qwen3-moe", {"norm_topk_prob": "false"}, "norm_topk_prob"),
        ("qwen3-moe", {"layer_types": ["full_attention"] * 3}, "layer_types disagrees"),
        ("mixtral", {"num_local_experts": 0}, "number of experts.*must be a whole number"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok must be a whole number"),
        ("mixtral", {"num_experts_per_tok": True}, "num_experts_per_tok"),
        ("olmoe", {"clip_qkv": -1.0}, "clip_qkv must be a positive number"),
        ("olmoe", {"head_dim": 128}, "query norm needs"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ("granite", {"attention_multiplier": math.inf}, "attention_multiplier must be a positive number"),
        ("granite-moe", {"residual_multiplier": None}, "residual_multiplier must be a positive number"),
        ("granite-moe", {"embedding_multiplier": "12"}, "embedding_multiplier"),
        ("granite-moe", {"num_local_experts": None}, "number of experts.*must be a whole number"),
        ("granite-moe", {"num_local_experts": ABSENT, "num_experts": 18}, "not num_experts"),
    ],
)
def test_a_config_is_refused_in_one_line_that_names_the_cause(opened, name, changes, cause):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{cause}") as refusal:
        opened(name, **changes)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_saved_on_windows_means_the_same(opened, encoding):
    plain = opened(generation={"top_k": 5})
    for path in plain.folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    again = open_checkpoint(plain.folder, "dummy")
    assert (again.spec, again.sampling_defaults) == (plain.spec, {"top_k": 5})


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"a": 1,\n', "not valid JSON.*line 2"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[]", "must hold a JSON object"),
    ],
)
def test_malformed_json_is_refused(opened, file, content, cause):
    folder = opened().folder
    (folder / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{file} .*{cause}"):
        open_checkpoint(folder, "dummy")


def test_end_tokens_are_the_union_of_both_files(opened):
    assert opened(eos_token_id=7, generation={"eos_token_id": [8, 9]}).end_tokens == {7, 8, 9}


def test_end_tokens_are_never_guessed_nor_outside_the_vocabulary(opened):
    assert opened(eos_token_id=ABSENT, generation={"eos_token_id": [-1, 1003]}).end_tokens == set()


def test_sampling_defaults_are_those_that_the_file_sets(opened):
    assert opened().sampling_defaults == {}
    generation = {"temperature": 0.6, "top_k": 20, "top_p": None, "num_beams": 4}
    assert opened(generation=generation).sampling_defaults == {"temperature": 0.6, "top_k": 20}
    greedy = opened(generation=generation | {"do_sample": False})
    assert greedy.sampling_defaults == {"temperature": 0, "top_k": 20}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("temperature", -1), ("temperature", "0.6"), ("top_p", 0), ("top_k", 2.5), ("min_p", 2)],
        *[("presence_penalty", 3), ("no_repeat_ngram_size", -1), ("stop_strings", [""])],
    ],
)
def test_a_nonsense_sampling_default_is_refused(opened, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {key} must be"):
        opened(generation={key: value})


def test_bad_words_and_biases_are_applied_and_the_rest_is_named(opened):
    biases = [[[5], 1.5], [[6], -2], [[7], float("-inf")]]
    generation = {"eos_token_id": 9, "bad_words_ids": [[8], [9]], "sequence_bias": biases}
    assert opened(generation=generation).generation_rules == (
        {8},
        set(),
        [],
        {5: 1.5, 6: -2, 7: float("-inf")},
        0,
        None,
        [],
        [],
        [],
    )
    rules = opened(generation={"bad_words_ids": [[8], [3, 4], [4, 3]], "sequence_bias": 1}).generation_rules
    assert rules.suppressed == {8}
    assert [note.split()[0] for note in rules.not_applied] == ["sequence_bias"]
    assert rules.bad_words == [[3, 4], [4, 3]]
