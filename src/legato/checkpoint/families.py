"""The table of model families: where each departs from the plain pre-norm decoder."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedConfig

from legato.errors import CheckpointError

Switch = Callable[[PreTrainedConfig], bool]


def _never(config: PreTrainedConfig) -> bool:
    return False


def _always(config: PreTrainedConfig) -> bool:
    return True


def _if_set(key: str) -> Switch:
    return lambda config: bool(getattr(config, key))


def _no_layer(config: PreTrainedConfig, layer: int) -> bool:
    return False


def _every_layer(config: PreTrainedConfig, layer: int) -> bool:
    # transformers reads such a config as another architecture, Ministral.
    if hasattr(config, "layer_types"):
        raise CheckpointError("layer_types makes this a Ministral model, which is not supported")
    return config.sliding_window is not None


def _by_layer_type(config: PreTrainedConfig, layer: int) -> bool:
    kind: str = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise CheckpointError(f"layers of type {kind!r} are not supported")
    if kind == "sliding_attention" and config.sliding_window is None:
        raise CheckpointError(
            "layer_types has sliding layers, but use_sliding_window or sliding_window is off"
        )
    return kind == "sliding_attention"


@dataclass(frozen=True)
class Family:
    """A family reads only its own switches: a stray `attention_bias` means nothing to Mistral."""

    title: str
    qkv_bias: Switch = _never
    out_bias: Switch = _never
    mlp_bias: Switch = _never
    qk_norm: bool = False
    has_window: Callable[[PreTrainedConfig, int], bool] = _no_layer


FAMILIES = {  # by the config's model_type
    "llama": Family(
        "Llama",
        qkv_bias=_if_set("attention_bias"),
        out_bias=_if_set("attention_bias"),
        mlp_bias=_if_set("mlp_bias"),
    ),
    "mistral": Family("Mistral", has_window=_every_layer),
    "qwen2": Family("Qwen2", qkv_bias=_always, has_window=_by_layer_type),
    "qwen3": Family(
        "Qwen3",
        qkv_bias=_if_set("attention_bias"),
        out_bias=_if_set("attention_bias"),
        qk_norm=True,
        has_window=_by_layer_type,
    ),
}

_MODULES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
}
_LAYER_MODULES = {
    "mixer_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def stored_name(name: str) -> str:
    """The key in a transformers state dict of one of `ModelSpec.tensor_shapes()`."""
    if name in _MODULES:
        return f"{_MODULES[name]}.weight"
    _, layer, role = name.split(".")
    parameter = "bias" if role.endswith("_bias") else "weight"
    return f"model.layers.{layer}.{_LAYER_MODULES[role.removesuffix('_bias')]}.{parameter}"
