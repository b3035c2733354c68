"""A config's rotary embedding: its frequencies, and the context that they serve."""

import logging
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from legato.checkpoint.values import require_count, require_positive
from legato.errors import CheckpointError
from legato.model.spec import RopeSpec

GLOBAL_LAYERS = "full_attention"

_BLOCKS = ("rope_scaling", "rope_parameters")
_KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "proportional")
_POSITIVE_KEYS = ("factor", "attention_factor", "low_freq_factor", "high_freq_factor")
_NOT_PARTIAL = "this family has no partial rotary embeddings (partial_rotary_factor)"

_log = logging.getLogger("legato")


def is_by_layer_type(block: dict[str, Any]) -> bool:
    return not block.keys().isdisjoint((GLOBAL_LAYERS, "sliding_attention"))


def check_rope_block(settings: dict[str, Any], by_layer_type: bool) -> None:
    """Runs before transformers, whose own complaints about these shapes name no cause."""
    for key in _BLOCKS:
        block = settings.get(key) or {}
        if not isinstance(block, dict):
            raise CheckpointError(f"{key} must be a JSON object or null, not {block!r}")
        if is_by_layer_type(block) and not by_layer_type:
            raise CheckpointError("RoPE parameters for each layer type are not supported in this family")


def warn_of_ignored_theta(settings: dict[str, Any], config: PreTrainedConfig) -> None:
    """An added rope_scaling replaces all of rope_parameters, and a wrong theta shows only in long texts."""
    used = _global_parameters(config).get("rope_theta")
    for place in (settings, *(settings.get(key) or {} for key in _BLOCKS)):
        if (stated := place.get("rope_theta")) not in (None, used):
            _log.warning(
                "The config's rope_theta of %s is ignored, and %s is used, as in transformers. "
                "To choose, keep all RoPE settings in rope_parameters.",
                stated,
                used,
            )


def describe_rope(
    config: PreTrainedConfig, head_dim: int, may_be_partial: bool, layer_type: str | None
) -> RopeSpec:
    parameters = _parameters_of(config, layer_type) if layer_type else config.rope_parameters
    kind = parameters.get("rope_type")
    if kind not in _KINDS:
        raise CheckpointError(f"RoPE of type {kind!r} is not supported, only {', '.join(_KINDS)}")
    if (fraction := parameters.get("partial_rotary_factor")) not in (None, 1):
        if not may_be_partial and kind != "proportional":
            raise CheckpointError(_NOT_PARTIAL)
        require_positive("partial_rotary_factor", fraction)
        if fraction > 1:
            raise CheckpointError(f"partial_rotary_factor must be at most 1, not {fraction}")
        head_dim = head_dim if kind == "proportional" else int(head_dim * fraction)
    if head_dim % 2:
        raise CheckpointError(f"RoPE needs an even head dimension, not {head_dim}")
    require_positive("rope_theta", parameters.get("rope_theta"))
    for key in _POSITIVE_KEYS:
        if parameters.get(key) is not None:
            require_positive(f"RoPE's {key}", parameters[key])
    if "original_max_position_embeddings" in parameters:
        require_count("original_max_position_embeddings", parameters["original_max_position_embeddings"])

    # Dynamic scaling sets in only beyond the context that `context_length` allows.
    if kind in ("default", "dynamic"):
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        inv_freq, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        try:
            inv_freq, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the RoPE parameters {parameters} are invalid: {error}") from error
    if 2 * len(inv_freq) < head_dim:  # a scaling also reads the factor outside its layer type's block
        raise CheckpointError(_NOT_PARTIAL)
    if not inv_freq.isfinite().all():
        raise CheckpointError(f"the RoPE parameters {parameters} give frequencies that are not finite")
    return RopeSpec(tuple(inv_freq.tolist()), float(scale))


def context_length(config: PreTrainedConfig) -> int:
    parameters = _global_parameters(config)
    positions: int = config.max_position_embeddings
    if parameters.get("rope_type") == "dynamic":
        _log.warning(
            "The context is capped at %d tokens, where this model's dynamic RoPE sets in.", positions
        )
    if parameters.get("rope_type") == "yarn" and parameters["factor"] is not None:
        # Model cards say to add a yarn block, and leave max_position_embeddings as it was.
        return max(positions, int(parameters["original_max_position_embeddings"] * parameters["factor"]))
    return positions


def _global_parameters(config: PreTrainedConfig) -> dict[str, Any]:
    own = config.rope_parameters.get(GLOBAL_LAYERS)
    return own if isinstance(own, dict) else config.rope_parameters


def _parameters_of(config: PreTrainedConfig, layer_type: str) -> dict[str, Any]:
    """transformers passes over a scaling that stands in the wrong place, which shows only in long texts."""
    blocks = config.rope_parameters
    if not isinstance(parameters := blocks.get(layer_type), dict):
        raise CheckpointError(f"rope_parameters has no entry for {layer_type} layers")
    if blocks.get("rope_type", blocks.get("type")) not in (None, "default") or is_by_layer_type(parameters):
        raise CheckpointError(
            "this RoPE scaling would apply to no layer; "
            f"put it in rope_parameters, under {GLOBAL_LAYERS} or sliding_attention"
        )
    return parameters
