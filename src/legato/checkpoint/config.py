"""config.json becomes a ModelSpec. transformers settles the spellings and the defaults."""

import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from legato.checkpoint.families import FAMILIES
from legato.checkpoint.rope import check_rope_block, context_length, describe_rope
from legato.checkpoint.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from legato.checkpoint.values import require_count, require_positive
from legato.errors import CheckpointError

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
_MOST_HEAD_DIM = 65536


def normalise(settings: dict[str, Any]) -> PreTrainedConfig:
    """The transformers config for the contents of a config.json. No code of the checkpoint's is run."""
    _refuse_unsupported(settings)
    _check_sizes(settings)
    check_rope_block(settings)
    settings = copy.deepcopy(settings)  # transformers edits the RoPE block in place
    if settings.get("head_dim") is None:
        settings.pop("head_dim", None)  # null means the family's default, as absence does
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**settings)
    except Exception as error:  # its validators raise anything from KeyError to classes of their own
        raise CheckpointError(" ".join(str(error.__cause__ or error).split())) from error
    return config


def describe(config: PreTrainedConfig) -> ModelSpec:
    family = FAMILIES[config.model_type]
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
    require_positive("rms_norm_eps", config.rms_norm_eps)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise CheckpointError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        )
    head_dim = getattr(config, "head_dim", config.hidden_size // heads)
    require_count("head_dim", head_dim, _MOST_HEAD_DIM)
    rope = describe_rope(config, head_dim)

    def describe_layer(index: int) -> LayerSpec:
        window = None
        if family.has_window(config, index):
            window = config.sliding_window
            require_count("sliding_window", window)
        attention = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=rope,
            window=window,
            qkv_bias=family.qkv_bias(config),
            out_bias=family.out_bias(config),
            qk_norm=family.qk_norm,
        )
        return LayerSpec(attention, MlpSpec(config.intermediate_size, bias=family.mlp_bias(config)))

    return ModelSpec(
        hidden=config.hidden_size,
        vocab=config.vocab_size,
        layers=tuple(map(describe_layer, range(config.num_hidden_layers))),
        norm_eps=config.rms_norm_eps,
        max_positions=context_length(config),
        tied_head=config.tie_word_embeddings,
    )


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if "model_type" not in settings:
        raise CheckpointError("model_type is missing, so this is not a transformers model")
    model_type = settings["model_type"]
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise CheckpointError(f"models of type {model_type!r} are not supported, only dense {titles}")
    architectures = settings.get("architectures")
    if architectures and "ForCausalLM" not in str(architectures):
        raise CheckpointError(f"{architectures} does not generate text; use a ...ForCausalLM model")
    if quantisation := settings.get("quantization_config") or settings.get("quantization"):
        method = (
            quantisation.get("quant_method", quantisation) if isinstance(quantisation, dict) else quantisation
        )
        raise CheckpointError(f"quantised weights ({method}) are not supported; use the unquantised model")
    if settings.get("is_causal") is False:
        raise CheckpointError("attention that is not causal (is_causal) is not supported")
    if settings.get("per_layer_config"):
        raise CheckpointError("per_layer_config is not supported")


def _check_sizes(settings: dict[str, Any]) -> None:
    """Runs before transformers, which would divide by a size, or guess a missing one."""
    for key in _REQUIRED_SIZES:
        if key not in settings:
            raise CheckpointError(f"{key} is missing")
        require_count(key, settings[key])
    require_count("num_hidden_layers", settings["num_hidden_layers"], _MOST_LAYERS)
    for key in _OPTIONAL_SIZES:
        if settings.get(key) is not None:
            require_count(key, settings[key])
