"""config.json becomes a ModelSpec. transformers settles the spellings and the defaults."""

import copy
import re
from dataclasses import replace
from functools import cache, partial
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from legato.checkpoint.declared import QUANTIZATION_KEYS
from legato.checkpoint.families import FAMILIES, MULTIMODAL, Family
from legato.checkpoint.rope import check_rope_block, context_length, describe_rope, warn_of_ignored_theta
from legato.checkpoint.values import MOST_WIDTH, count_of, positive_of, require_count, require_positive
from legato.errors import CheckpointError
from legato.model.spec import (
    Activation,
    AttentionSpec,
    BlockSpec,
    DeltaNetSpec,
    ExpertsSpec,
    MlpSpec,
    ModelSpec,
)

_REQUIRED_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
_OPTIONAL_SIZES = (
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "original_max_position_embeddings",
)
# Far beyond any real model. They keep a mistyped size from stalling the load.
_MOST_LAYERS = 4096
_MOST_EXPERTS = 4096
_MOST_EXPERTS_IN_ALL = 65536


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a multimodal model's text model. Any other model's are its own."""
    if not (types := MULTIMODAL.get(str(settings.get("model_type")))):
        return settings
    if not isinstance(text := settings.get("text_config"), dict):
        raise CheckpointError(f"a model of type {settings['model_type']!r} needs a text_config")
    if text.get("model_type", types[0]) not in types:
        raise CheckpointError(f"a text_config of type {text['model_type']!r} is not supported here")
    if settings["model_type"] == "gemma3" and text.get("final_logit_softcapping") is not None:
        raise CheckpointError(
            "final_logit_softcapping is not supported in a multimodal Gemma 3, where transformers ignores "
            "it; set it to null, or save the text model alone"
        )
    # The head belongs to the outer model.
    outer = {key: settings[key] for key in ("architectures", "tie_word_embeddings") if key in settings}
    return {"model_type": types[0]} | text | outer


def normalise(settings: dict[str, Any]) -> PreTrainedConfig:
    """The transformers config of the text model in a config.json. No code of the checkpoint's is run."""
    settings = text_settings(settings)
    _refuse_unsupported(settings)
    _check_sizes(settings)
    family = FAMILIES[settings["model_type"]]
    check_rope_block(settings, family.rope_by_layer_type)
    arguments = {key: value for key, value in settings.items() if _is_for_transformers(key)}
    if arguments.get("head_dim") is None:
        arguments.pop("head_dim", None)  # null means the family's default, as absence does
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**copy.deepcopy(arguments))  # it edits them
    except Exception as error:  # its validators raise anything from KeyError to classes of their own
        raise CheckpointError(" ".join(str(error.__cause__ or error).split())) from error
    if others := set(config.per_layer_attributes or ()) - set(family.per_layer_keys):
        raise CheckpointError(f"a per_layer_config that changes {min(others)} is not supported")
    if vars(config).get("head_dim", 0) is None:  # Mixtral leaves it null, which scaled RoPE cannot read
        config.head_dim = config.hidden_size // config.num_attention_heads
    warn_of_ignored_theta(settings, config)
    return config


def _is_for_transformers(key: str) -> bool:
    """It is only ever given dequantised weights, and would let any key replace a part of its class."""
    is_code = key.startswith("__") or key == "attribute_map" or callable(getattr(PreTrainedConfig, key, None))
    return not is_code and key not in (*QUANTIZATION_KEYS, "num_labels")  # it would make up that many labels


def describe(config: PreTrainedConfig) -> ModelSpec:
    family = FAMILIES[config.model_type]
    activation = _activation(config, family)
    require_positive("rms_norm_eps", config.rms_norm_eps)
    attention = cache(partial(_describe_attention, config, family))

    def describe_layer(index: int) -> tuple[BlockSpec, ...]:
        mixer: BlockSpec
        if family.has_delta_net(config, index):
            mixer = _describe_delta_net(config, activation)
        else:
            window = count_of(config, "sliding_window") if family.has_window(config, index) else None
            layer_type = config.layer_types[index] if family.rope_by_layer_type else None
            mixer = replace(attention(layer_type), window=window)
        if family.has_experts(config, index):
            return mixer, _describe_experts(config, family, activation)
        return mixer, MlpSpec(config.intermediate_size, family.mlp_bias(config), activation)

    spec = ModelSpec(
        hidden=config.hidden_size,
        vocab=config.vocab_size,
        layers=tuple(map(describe_layer, range(config.num_hidden_layers))),
        norm_eps=config.rms_norm_eps,
        max_positions=context_length(config),
        tied_head=config.tie_word_embeddings,
    )
    return family.refine(config, spec)


def _activation(config: PreTrainedConfig, family: Family) -> Activation:
    if isinstance(family.activation, Activation):
        return family.activation
    name = getattr(config, family.activation)
    if activation := next((each for each in Activation if name in each.value), None):
        return activation
    known = ", ".join(repr(spelling) for each in Activation for spelling in each.value[:1])
    raise CheckpointError(f"the activation {name!r} is not supported, only {known}")


def _describe_attention(config: PreTrainedConfig, family: Family, layer_type: str | None) -> AttentionSpec:
    if layer_type and family.per_layer_keys:
        try:
            config = config.per_layer_config[layer_type]  # type: ignore[call-overload]
        except ValueError as error:
            raise CheckpointError(f"per_layer_config must give all {layer_type} layers one shape") from error
    heads, kv_heads = config.num_attention_heads, count_of(config, "num_key_value_heads")
    if heads % kv_heads:
        raise CheckpointError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        )
    head_dim = getattr(config, "head_dim", config.hidden_size // heads)
    require_count("head_dim", head_dim, MOST_WIDTH)
    if family.qk_norm_whole and heads * head_dim != config.hidden_size:
        raise CheckpointError(
            f"{family.title}'s query norm needs num_attention_heads ({heads}) times head_dim ({head_dim}) "
            f"to equal hidden_size ({config.hidden_size})"
        )
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=describe_rope(config, head_dim, family.partial_rope, layer_type),
        qkv_bias=family.qkv_bias(config),
        out_bias=family.out_bias(config),
        qk_norm=family.qk_norm,
        qk_norm_whole=family.qk_norm_whole,
        clip=positive_of(config, "clip_qkv") if family.clips and config.clip_qkv is not None else None,
    )


def _describe_delta_net(config: PreTrainedConfig, activation: Activation) -> DeltaNetSpec:
    if activation is not Activation.SILU:
        raise CheckpointError(f"DeltaNet with the activation {config.hidden_act!r} is not supported")

    def size(key: str) -> int:
        return count_of(config, f"linear_{key}", MOST_WIDTH)

    heads, dims = (
        (size("num_key_heads"), size("num_value_heads")),
        (size("key_head_dim"), size("value_head_dim")),
    )
    spec = DeltaNetSpec(*heads, *dims, size("conv_kernel_dim"))
    if spec.value_heads % spec.key_heads:
        raise CheckpointError(
            f"linear_num_value_heads ({spec.value_heads}) must be a multiple of "
            f"linear_num_key_heads ({spec.key_heads})"
        )
    return spec


def _describe_experts(config: PreTrainedConfig, family: Family, activation: Activation) -> ExpertsSpec:
    count = getattr(config, family.expert_count_key)
    require_count("the number of experts (num_experts or num_local_experts)", count, _MOST_EXPERTS)
    require_count("layers times experts", config.num_hidden_layers * count, _MOST_EXPERTS_IN_ALL)
    for key in ("num_experts", "num_local_experts"):
        if getattr(config, key, count) != count:
            raise CheckpointError(
                f"{family.title} counts its experts in {family.expert_count_key}, not {key}"
            )
    top_k, width = count_of(config, family.top_k_key, count), count_of(config, family.expert_width_key)
    return ExpertsSpec(count, top_k, width, family.renormalize(config), activation)


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if "model_type" not in settings:
        raise CheckpointError("model_type is missing, so this is not a transformers model")
    model_type = settings["model_type"]
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
        raise CheckpointError(f"models of type {model_type!r} are not supported, only {titles}")
    architectures = settings.get("architectures")
    if architectures and not re.search("For(CausalLM|ConditionalGeneration)", str(architectures)):
        raise CheckpointError(f"{architectures} does not generate text; use a ...ForCausalLM model")
    if settings.get("is_causal") is False:
        raise CheckpointError("attention that is not causal (is_causal) is not supported")
    for key, allowed in FAMILIES[model_type].fixed.items():
        if settings.get(key) not in (None, *allowed):
            raise CheckpointError(f"{key}={settings[key]!r} is not supported, only {(*allowed, None)[0]!r}")
    if settings.get("per_layer_config") and not FAMILIES[model_type].per_layer_keys:
        raise CheckpointError("per_layer_config is not supported")


def _check_sizes(settings: dict[str, Any]) -> None:
    """Runs before transformers, which would divide by a size, or guess a missing one."""
    for key in _REQUIRED_SIZES:
        if key in settings:
            require_count(key, settings[key])
        elif key not in FAMILIES[settings["model_type"]].defaulted:
            raise CheckpointError(f"{key} is missing")
    require_count("num_hidden_layers", settings["num_hidden_layers"], _MOST_LAYERS)
    for key in _OPTIONAL_SIZES:
        if settings.get(key) is not None:
            require_count(key, settings[key])
    counts = settings.get("num_experts"), settings.get("num_local_experts")
    if None not in counts and counts[0] != counts[1]:
        raise CheckpointError(f"num_experts ({counts[0]!r}) and num_local_experts ({counts[1]!r}) disagree")
