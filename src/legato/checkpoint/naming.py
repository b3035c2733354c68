"""The keys under which transformers keeps a model's tensors, in files and in its state dict."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato.checkpoint.spec import ExpertsSpec, ModelSpec

EMBEDDING_KEY = "model.embed_tokens.weight"
HEAD_KEY = "lm_head.weight"
DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though the config determines it

_KEYS = {"embedding": EMBEDDING_KEY, "final_norm": "model.norm.weight", "head": HEAD_KEY}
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


@dataclass(frozen=True)
class ExpertKeys:
    """One layout of a layer's experts. A key with {} is one expert's, and any other holds them all."""

    router: str
    gate: str
    up: str  # the same as `gate` where each expert's gate rows are followed by its up rows
    down: str


def fused_experts(block: str, router: str = "gate") -> ExpertKeys:
    gate_up = f"{block}.experts.gate_up_proj"
    return ExpertKeys(f"{block}.{router}.weight", gate_up, gate_up, f"{block}.experts.down_proj")


def separate_experts(block: str, gate: str, up: str, down: str) -> ExpertKeys:
    keys = (f"{block}.experts.{{}}.{module}.weight" for module in (gate, up, down))
    return ExpertKeys(f"{block}.gate.weight", *keys)


@dataclass(frozen=True)
class Bundle:
    """What lies under one key: some of `ModelSpec.tensor_shapes()`, all of one shape, one after another."""

    names: tuple[str, ...]
    shape: tuple[int, ...]


def full_key(key: str) -> str:
    """A decoder that was saved without its head has no `model.` before its keys."""
    return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key


def bundles(spec: ModelSpec, layout: ExpertKeys | None) -> dict[str, Bundle]:
    """By key, the whole model in one layout."""
    shapes = spec.tensor_shapes()
    found = {key: Bundle((name,), shapes[name]) for name, key in _KEYS.items() if name in shapes}
    for index, layer in enumerate(spec.layers):
        groups: dict[str, list[str]] = {}
        for name in layer.tensor_shapes(spec.hidden):
            groups.setdefault(_layer_key(name, layout), []).append(f"layers.{index}.{name}")
        for key, names in groups.items():
            shape = shapes[names[0]]
            if isinstance(layer.mlp, ExpertsSpec) and layout and key in (layout.gate, layout.down):
                shape = (layer.mlp.count, len(names) // layer.mlp.count * shape[0], shape[1])
            found[f"model.layers.{index}.{key}"] = Bundle(tuple(names), shape)
    return found


def every_layout(spec: ModelSpec, layouts: Sequence[ExpertKeys]) -> list[dict[str, Bundle]]:
    """`bundles` in each of a family's layouts. A dense family has just one."""
    return [bundles(spec, layout) for layout in layouts] or [bundles(spec, None)]


def _layer_key(name: str, layout: ExpertKeys | None) -> str:
    if layout and name == "router":
        return layout.router
    if name.startswith("experts."):
        _, expert, role = name.split(".")
        template: str = getattr(layout, role)
        return template.format(expert)
    parameter = "bias" if name.endswith("_bias") else "weight"
    return f"{_LAYER_MODULES[name.removesuffix('_bias')]}.{parameter}"
