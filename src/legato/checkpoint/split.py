"""How a model divides over ranks. Every rank's share has the same shape, so all run the same Program."""

from dataclasses import replace

from legato.checkpoint.spec import SHARE_MULTIPLE, AttentionSpec, ExpertsSpec, LayerSpec, ModelSpec, Split
from legato.errors import InputError

MAX_RANKS = 16


def share_spec(spec: ModelSpec, split: Split, scale_columns: int = 1) -> ModelSpec:
    """One rank's heads, MLP columns or experts, and vocabulary. The last ranks' may end in zeros.

    No cut falls within a run of `scale_columns` columns, which share an FP8 scale.
    """
    if split.by_experts and not spec.experts:
        raise InputError("enable_expert_parallel needs a model with experts, and this one is dense")
    if split.ranks == 1:
        return spec
    for layer in spec.layers:
        if obstacle := _obstacle(layer.mixer, split.ranks, scale_columns):
            sizes = ", ".join(map(str, dividing_sizes(spec, scale_columns)))
            raise InputError(
                f"tensor_parallel_size={split.ranks} does not divide this model: {obstacle}; "
                f"the sizes that do are {sizes}"
            )
    layers = tuple(_share_layer(layer, split, max(scale_columns, SHARE_MULTIPLE)) for layer in spec.layers)
    return replace(spec, layers=layers, split=split)


def dividing_sizes(spec: ModelSpec, scale_columns: int = 1) -> list[int]:
    mixers = {layer.mixer for layer in spec.layers}
    sizes = range(2, MAX_RANKS + 1)
    return [1, *(ranks for ranks in sizes if not any(_obstacle(m, ranks, scale_columns) for m in mixers))]


def _obstacle(mixer: AttentionSpec, ranks: int, scale_columns: int) -> str | None:
    if ranks > MAX_RANKS:
        return f"there may be at most {MAX_RANKS} ranks"
    if mixer.heads % ranks:
        return f"it has {mixer.heads} attention heads"
    if mixer.kv_heads % ranks and ranks % mixer.kv_heads:
        return f"its {mixer.kv_heads} KV heads can be neither dealt nor replicated evenly"
    if mixer.q_width // ranks % scale_columns:
        return f"a rank's heads would cut through its FP8 blocks of {scale_columns} columns"
    return None


def _share_layer(layer: LayerSpec, split: Split, multiple: int) -> LayerSpec:
    mixer, mlp = layer.mixer, layer.mlp
    mixer = replace(mixer, heads=mixer.heads // split.ranks, kv_heads=max(1, mixer.kv_heads // split.ranks))
    if split.by_experts and isinstance(mlp, ExpertsSpec):
        return LayerSpec(mixer, replace(mlp, holders=split.ranks))
    return LayerSpec(mixer, replace(mlp, width=split.share(mlp.width, multiple)))
