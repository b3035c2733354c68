"""Every size of the newer families is planned for an H100, and proved."""

import json
from pathlib import Path

import pytest
from tiny_models import write_config

from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.cost import parameter_count
from legato.plan.abi import MAX_ROWS
from legato.plan.limits import kernel_refusal, widest
from legato.plan.planner import plan
from legato.plan.program import Machine

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
H100 = Machine(132)
_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def sized(*sizes, **rest):
    return dict(zip(_SIZES, sizes, strict=True)) | {"layer_types": None} | rest


_WIDE = {"linear_num_value_heads": 64, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
# Those with no folder of their own: a sibling's, what differs from it, and billions of parameters.
SIBLINGS = {
    "Qwen3.5-122B-A10B": ("Qwen3.6-35B-A3B", sized(48, 3072, 1, 32, 2, **_WIDE), 122.1),
    "Qwen3.5-397B-A17B": (
        "Qwen3.6-35B-A3B",
        sized(60, 4096, 1, 32, 2, **_WIDE, num_experts=512, num_experts_per_tok=10),
        396.3,
    ),
    "gemma-3-270m": ("gemma-3-1b", sized(18, 640, 2048, 4, 1), 0.3),
    "gemma-3-12b": ("gemma-3-27b", sized(48, 3840, 15360, 16, 8, head_dim=256), 11.8),
    "gemma-4-E2B": ("gemma-4-E4B", sized(35, 1536, 6144, 8, 1, **_E2B), 4.6),
    "gemma-4-12B": ("gemma-4-31B", sized(48, 3840, 15360, 16, 8, num_global_key_value_heads=1), 11.9),
}
OWN = sorted(each.name for each in SHAPES.iterdir() if each.name.startswith(("Qwen3.", "gemma", "gpt-oss")))


@pytest.mark.parametrize("name", [*OWN, *SIBLINGS])
def test_it_is_proved_alone_and_at_the_full_width(tmp_path, name):
    folder, changes, billions = SIBLINGS.get(name, (name, {}, None))
    config = json.loads((SHAPES / folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    checkpoint = open_checkpoint(write_config(config, tmp_path), "dummy")
    assert billions in (None, round(parameter_count(checkpoint.graph) / 1e9, 1))
    assert (kernel_refusal(checkpoint.spec, H100), widest(checkpoint.spec, H100)) == (None, MAX_ROWS)
    for width in 1, MAX_ROWS:
        assert plan(checkpoint.spec, H100, width=width, speculative=width > 1).stages
