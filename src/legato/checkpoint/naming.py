"""The keys under which transformers keeps a model's tensors, in files and in its state dict."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato.model.build import build_graph
from legato.model.graph import Parameter
from legato.model.spec import ModelSpec

DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though the config determines it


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
class FusedTensor:
    """What lies under one key: some of the graph's parameters, all of one shape, one after another."""

    names: tuple[str, ...]
    shape: tuple[int, ...]


def full_key(key: str) -> str:
    """A decoder that was saved without its head has no `model.` before its keys."""
    return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key


def fused_tensors(spec: ModelSpec, layout: ExpertKeys | None) -> dict[str, FusedTensor]:
    """By key, the whole model in one layout."""
    groups: dict[str, list[Parameter]] = {}
    for parameter in build_graph(spec).parameters.values():
        key = parameter.key.format_map(vars(layout)).format(parameter.expert) if layout else parameter.key
        groups.setdefault(key, []).append(parameter)
    return {key: _fuse(parts, key) for key, parts in groups.items()}


def _fuse(parts: list[Parameter], key: str) -> FusedTensor:
    names, (rows, *columns), last = tuple(part.name for part in parts), parts[0].shape, parts[-1].expert
    if last is None or f".experts.{last}." in key:
        return FusedTensor(names, parts[0].shape)
    return FusedTensor(names, (last + 1, len(parts) // (last + 1) * rows, *columns))


def every_layout(spec: ModelSpec, layouts: Sequence[ExpertKeys]) -> list[dict[str, FusedTensor]]:
    """`fused_tensors` in each of a family's layouts. A dense family has just one."""
    return [fused_tensors(spec, layout) for layout in layouts] or [fused_tensors(spec, None)]
