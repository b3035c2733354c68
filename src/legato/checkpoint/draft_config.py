"""A trained draft's config.json becomes a DraftSpec. No format's name appears past here.

Formats count the target's layers in two ways. `target_layer_ids` names the layers whose outputs are tapped,
and the `...aux_hidden_state_layer_ids` name those whose inputs are, as a DraftSpec does.
"""

from dataclasses import replace
from typing import Any

from legato.checkpoint.config import describe, normalise
from legato.checkpoint.values import MOST_WIDTH, is_integer, require_count, require_positive
from legato.errors import CheckpointError
from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec, Eagle3Spec, MtpSpec
from legato.model.graph import RowConv
from legato.model.spec import AttentionSpec, DraftSpec, MlpSpec, ModelSpec

Settings = dict[str, Any]

CHAIN_DRAFTS = 3  # by default: each further one costs a pass, and is right less often

_SPECULATORS = "speculators_model_type"
_ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
# vLLM's method for each kind, by its type in the speculators format or by its makers' name for it.
_METHODS = {
    "mtp": "mtp",
    **dict.fromkeys(_ASSISTANTS, "mtp"),
    "dflash": "dflash",
    "DFlashDraftModel": "dflash",
    "dflash2": "dflash",
    "DFlash2DraftModel": "dflash",
    "dspark": "dspark",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
    "eagle3": "eagle3",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
}
_DRAFT_MARKS = ("eagle", "dflash", "dspark", "medusa", "speculator", "draftmodel", "assistant")
# What a draft's layers read of their config. The rest was often copied from a target, and means nothing.
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "rms_norm_eps", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)
# Switches that are not built, with the values besides null that are.
_FIXED: dict[str, tuple[object, ...]] = {
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "use_swa": (False,),
    "use_aux_hidden_state": (True,),
    "norm_before_fc": (False,),
    "parallel_drafting": (False,),
}


def draft_method(settings: Settings) -> str | None:
    """Which kind of trained draft a config is of, or None for an ordinary model."""
    names = _names(settings)
    if method := next((_METHODS[name] for name in names if name in _METHODS), None):
        return method
    described = ", ".join(names)
    if _SPECULATORS in settings or any(mark in described.lower() for mark in _DRAFT_MARKS):
        raise CheckpointError(
            f"drafts of the kind {described} are not supported, "
            "only MTP, DFlash, DFlash2, DSpark, EAGLE-3 and Gemma 4's assistant"
        )
    return None


def describe_draft(settings: Settings, target: ModelSpec) -> DraftSpec:
    """With its default number of drafts. Its files settle the token ids, and which tables are its own."""
    method, own = draft_method(settings), _flattened(settings)
    for key, allowed in _FIXED.items():
        if own.get(key) not in (None, *allowed):
            raise CheckpointError(f"{key}={own[key]!r} is not supported, only {allowed[0]!r}")
    if str(own.get("model_type")) in _ASSISTANTS:
        return _assistant(own, target)
    _check_fit(own, target)
    if method == "mtp":
        return describe_mtp(target)
    if method == "eagle3":
        return _eagle3(own, target)
    block = _block(own, target, method == "dspark")
    return _dflash2(own, block, target) if _is_dflash2(own) else block


def describe_mtp(target: ModelSpec) -> MtpSpec:
    """Its one layer is like the target's that attend to the whole text."""
    for layer in reversed(target.layers):
        if isinstance(mixer := layer[0], AttentionSpec) and mixer.window is None and mixer.kv_source is None:
            return MtpSpec(
                replace(target, layers=(layer,), tied_head=True), (len(target.layers),), CHAIN_DRAFTS
            )
    raise CheckpointError("MTP needs a model that has a layer of full attention")


def _names(settings: Settings) -> list[str]:
    """What a config calls itself."""
    if _SPECULATORS in settings:
        return [str(settings[_SPECULATORS])]
    model_type, architectures = str(settings.get("model_type")), settings.get("architectures")
    named = architectures and isinstance(architectures, list) and model_type not in _ASSISTANTS
    return [*map(str, settings["architectures"])] if named else [model_type]


def _is_dflash2(own: Settings) -> bool:
    return not {"dflash2", "DFlash2DraftModel"}.isdisjoint(_names(own))


def _flattened(settings: Settings) -> Settings:
    """Formats nest some keys, and those count most."""
    own = dict(settings)
    for key in ("transformer_layer_config", "dflash_config", "eagle_config"):
        if not isinstance(nested := settings.get(key) or {}, dict):
            raise CheckpointError(f"{key} must be a JSON object, not {nested!r}")
        own |= nested
    return {key: value for key, value in own.items() if value is not None}


def _check_fit(own: Settings, target: ModelSpec) -> None:
    sizes = {
        "hidden_size": target.hidden,
        "target_hidden_size": target.hidden,
        "backbone_hidden_size": target.hidden,
        "vocab_size": target.vocab,
        "num_target_layers": len(target.layers),
    }
    for key, size in sizes.items():
        if own.get(key, size) != size:
            raise CheckpointError(
                f"it is for another model: its {key} is {own[key]!r}, and this one's is {size}"
            )


def _block(own: Settings, target: ModelSpec, is_dspark: bool) -> BlockDraftSpec:
    in_speculators, layers = _SPECULATORS in own, len(target.layers)
    model = _own_model(own, target, qk_norm=True)
    if in_speculators:
        taps = _taps(own, "aux_hidden_state_layer_ids", layers, [2, layers // 2, layers - 3])
    else:
        count = len(model.layers)
        spread = [round(1 + index * (layers - 4) / max(1, count - 1)) for index in range(count)]
        taps = _taps(own, "target_layer_ids", layers, spread if count > 1 else [layers // 2])
    from_anchor = bool(own.get("sample_from_anchor", is_dspark))
    require_count("block_size", rows := own.get("block_size", 8 if in_speculators else 16))
    if rows == 1 and not from_anchor:
        raise CheckpointError("a block_size of 1 holds no draft")
    if not is_integer(mask := own.get("mask_token_id")) or not 0 <= own["mask_token_id"] < target.vocab:
        raise CheckpointError(f"mask_token_id must be one of the model's {target.vocab:,} ids, not {mask!r}")
    if rank := own.get("markov_rank", 256 * in_speculators) if is_dspark else 0:
        require_count("markov_rank", rank, MOST_WIDTH)
    model = replace(
        model,
        embedding_scale=_factor(own, "input_embedding_scale") or 1.0,
        logit_scale=_factor(own, "output_multiplier") or 1.0,
        logit_cap=_factor(own, "final_logit_softcapping"),
    )
    model = _with_block_masks(own, model)
    drafts = rows - (not from_anchor)
    return BlockDraftSpec(model, taps, drafts, None, own["mask_token_id"], from_anchor, rank)


def _with_block_masks(own: Settings, model: ModelSpec) -> ModelSpec:
    """Unless the config says, only a sliding layer is causal within the block."""
    layers, non_causal = [], own.get("sliding_window_non_causal", own.get(_SPECULATORS) == "dflash2")
    for kind, (attention, *rest) in zip(_layer_types(own, len(model.layers)), model.layers, strict=True):
        assert isinstance(attention, AttentionSpec)
        causal = kind == "sliding_attention" and not non_causal
        layers.append(
            (replace(attention, causal=bool(own.get("is_causal", own.get("causal", causal)))), *rest)
        )
    return replace(model, layers=tuple(layers))


def _dflash2(own: Settings, block: BlockDraftSpec, target: ModelSpec) -> DFlash2Spec:
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    for key, default in sizes.items():
        require_count(
            key, own.setdefault(key, default), min(MOST_WIDTH, target.vocab) if "top" in key else MOST_WIDTH
        )
    taps, group, rank, top_k = (own[key] for key in sizes)
    if target.hidden % group:
        raise CheckpointError(f"conv_group_size ({group}) must divide hidden_size ({target.hidden})")
    if block.model.vocab != target.vocab:
        raise CheckpointError("DFlash2 needs the model's whole vocabulary as its draft_vocab_size")
    return DFlash2Spec(**vars(block), conv=RowConv(taps, group), selector_rank=rank, top_k=top_k)


def _assistant(own: Settings, target: ModelSpec) -> AssistantSpec:
    """Each layer reads the KV of the target's last layer that is like it."""
    if not isinstance(text := own.get("text_config"), dict):
        raise CheckpointError(f"a model of type {own['model_type']!r} needs a text_config")
    _check_fit(
        {
            "vocab_size": text.get("vocab_size", target.vocab),
            "backbone_hidden_size": own.get("backbone_hidden_size", 1536),
        },
        target,
    )
    alone = {"model_type": _ASSISTANTS[own["model_type"]], "num_kv_shared_layers": 0, "architectures": None}
    model = describe(normalise({"hidden_size_per_layer_input": 0} | text | alone))
    sources = {
        (mixer.window is None, mixer.kv_heads, mixer.head_dim): (index, mixer)
        for index, (mixer, *_) in enumerate(target.layers)
        if isinstance(mixer, AttentionSpec) and mixer.kv_source is None and mixer.value_norm
    }
    layers = []
    for attention, mlp, *others in model.layers:
        assert isinstance(attention, AttentionSpec)
        if others or not isinstance(mlp, MlpSpec):
            raise CheckpointError("an assistant's layers can have neither experts nor inputs of their own")
        if (shape := (attention.window is None, attention.kv_heads, attention.head_dim)) not in sources:
            kind = "full" if shape[0] else "sliding"
            raise CheckpointError(
                f"it is for another model: this one has no {kind} Gemma 4 layer "
                f"with {shape[1]} KV heads of {shape[2]}"
            )
        index, source = sources[shape]
        layers.append((replace(attention, kv_source=index, window=source.window, ahead=True), mlp))
    model = replace(model, layers=tuple(layers), tied_head=False, logit_cap=None)
    draft = AssistantSpec(model, (len(target.layers),), CHAIN_DRAFTS)
    if not own.get("use_ordered_embeddings"):
        return draft
    require_count("num_centroids", clusters := own.get("num_centroids", 2048))
    require_count("centroid_intermediate_top_k", top := own.get("centroid_intermediate_top_k", 32), clusters)
    if target.vocab % clusters:
        raise CheckpointError(f"num_centroids ({clusters}) must divide vocab_size ({target.vocab})")
    return replace(draft, clusters=clusters, top_clusters=top, cluster_tokens=tuple(range(target.vocab)))


def _eagle3(own: Settings, target: ModelSpec) -> Eagle3Spec:
    layers = len(target.layers)
    key = "target_layer_ids" if "Qwen3Eagle3Model" in _names(own) else "eagle_aux_hidden_state_layer_ids"
    model = replace(_own_model(own, target, qk_norm=own.get("model_type") == "qwen3"), tied_head=False)
    if len(model.layers) != 1:
        raise CheckpointError(f"an EAGLE-3 draft may have one layer, and this has {len(model.layers)}")
    return Eagle3Spec(
        replace(model, embedding_scale=1.0),
        _taps(own, key, layers, [2, layers // 2, layers - 3]),
        CHAIN_DRAFTS,
        norm_before_residual=bool(own.get("norm_before_residual")),
        norm_output=bool(own.get("norm_output")),
        tap_norms=bool(own.get("fc_norm")),
    )


def _own_model(own: Settings, target: ModelSpec, qk_norm: bool) -> ModelSpec:
    """Llama's layers, or with `qk_norm` Qwen3's, whatever the target is made of."""
    if (family := own.get("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise CheckpointError(f"a draft's layers may be of type 'llama' or 'qwen3', not {family!r}")
    model = describe(normalise({"model_type": family} | {key: own[key] for key in _LAYER_KEYS if key in own}))
    window = own.get("sliding_window") if own.get("use_sliding_window", family == "llama") else None
    if window is not None:
        require_count("sliding_window", window)
    layers = []
    for kind, (attention, *rest) in zip(_layer_types(own, len(model.layers)), model.layers, strict=True):
        assert isinstance(attention, AttentionSpec)
        seen = window if kind == "sliding_attention" else None
        layers.append((replace(attention, qk_norm=qk_norm, window=seen), *rest))
    vocab = own.get("draft_vocab_size", 32_000 if _SPECULATORS in own else target.vocab)
    require_count("draft_vocab_size", vocab, target.vocab)
    # A kernel has one kind of norm, and one format of KV.
    shared: dict[str, Any] = {"norm_offset": target.norm_offset, "fp8_kv": target.fp8_kv}
    return replace(model, layers=tuple(layers), vocab=vocab, tied_head=vocab == target.vocab, **shared)


def _layer_types(own: Settings, count: int) -> list[str]:
    kinds = own.get("layer_types", ["full_attention"] * count)
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != count or not all(kind in known for kind in kinds):
        raise CheckpointError(f"layer_types must list {count} of {' or '.join(known)}, not {kinds!r}")
    return kinds


def _taps(own: Settings, key: str, layers: int, default: list[int]) -> tuple[int, ...]:
    """The last layer's output is refused: some makers take it before the final norm, and some after."""
    ids, shift = own.get(key, default), int(key == "target_layer_ids")
    if (
        not isinstance(ids, list)
        or not ids
        or not all(is_integer(i) and 0 <= i + shift < layers for i in ids)
    ):
        raise CheckpointError(
            f"{key} must list some of this model's layers, from {-shift} to {layers - 1 - shift}, not {ids!r}"
        )
    return tuple(layer + shift for layer in ids)


def _factor(own: Settings, key: str) -> float | None:
    if not own.get(key):
        return None
    require_positive(key, own[key])
    return float(own[key])
