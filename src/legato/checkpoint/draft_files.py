"""Opens a trained draft, and gives its target's checkpoint with the draft in it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import torch

from legato.checkpoint.checkpoint import Checkpoint, reading
from legato.checkpoint.declared import Declared, declared_quantization
from legato.checkpoint.draft_config import describe_draft, describe_mtp, draft_method
from legato.checkpoint.draft_weights import DraftWeights
from legato.checkpoint.dummy import DummyWeights
from legato.checkpoint.families import FAMILIES
from legato.checkpoint.kv_scales import without_kv_declaration
from legato.checkpoint.overrides import overridden
from legato.checkpoint.source import CONFIG, Source
from legato.checkpoint.stored import StoredWeights
from legato.checkpoint.tensor_files import DTYPES, LONGS, WORDS, Entry, read_entries
from legato.errors import CheckpointError
from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, Eagle3Spec, MtpSpec
from legato.model.graph import DRAFT_PREFIX
from legato.model.spec import DraftSpec

_MOST_BY_DEFAULT = 15  # drafts of a larger block: no pass checks more
_MTP_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
_MTP_KEY = re.compile(r"(model\.)?mtp\.")
# Training needs these. The confidence head would cut drafts short, where rows cost the kernel nothing.
_UNUSED = re.compile(r"t2d|confidence_head\.|verifier_")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_OFFSETS, _ORDERING = "d2t", "masked_embedding.token_ordering"
# The graph's start of a key, for that in a file. The first that fits counts.
_RENAMED = {
    "mtp_layers.0.input_proj.": "fc.",
    "mtp_layers.0.final_layernorm.": "norm.",
    "mtp_layers.0.hidden_layernorm.": "pre_fc_norm_hidden.",
    "mtp_layers.0.token_layernorm.": "pre_fc_norm_embedding.",
    "mtp_layers.": "layers.",
    "midlayer.": "layers.0.",
}

_HOST = torch.device("cpu")


def method_of(source: Source) -> str | None:
    """vLLM's name for its kind of trained draft, or None for an ordinary model."""
    with reading(source, CONFIG) as settings:
        return draft_method(settings)


def has_mtp(target: Checkpoint) -> bool:
    if target.config.model_type not in _MTP_FAMILIES:
        return False
    return bool(getattr(target.config, "mtp_num_hidden_layers", 0) if target.dummy else _mtp_entries(target))


def with_mtp(target: Checkpoint, drafts: int | None = None) -> Checkpoint:
    """With the draft that its own files hold. With dummy weights, its config need not declare one."""
    if target.config.model_type not in _MTP_FAMILIES:
        title = FAMILIES[target.config.model_type].title
        raise CheckpointError(f"MTP is built for Qwen3.5 and later, and {target.name} is a {title} model")
    for key, allowed in {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}.items():
        if (value := getattr(target.config, key, allowed)) != allowed:
            raise CheckpointError(f"{target.name} has {key}={value!r}, and MTP is built only for {allowed}")
    entries = None if target.dummy else _mtp_entries(target)
    if entries == {}:
        raise CheckpointError(
            f"{target.name} has no mtp.* tensors; a fine-tune or a conversion may drop them"
        )
    assert target.source
    with reading(target.source, CONFIG) as settings:
        settings = overridden(settings, target.options.hf_overrides)
        declared = declared_quantization(without_kv_declaration(settings))
    draft = _limited(target.name, describe_mtp(target.spec), drafts)
    return _attached(target, draft, target.source, entries, declared)


def with_trained_draft(target: Checkpoint, source: Source, drafts: int | None = None) -> Checkpoint:
    """`drafts` is the most in a round. Its config is checked before any tensor is fetched."""
    with reading(source, CONFIG) as settings:
        draft, declared = describe_draft(settings, target.spec), declared_quantization(settings)
    draft, own_vocab = _limited(source.name, draft, drafts), draft.model.vocab
    entries = None if target.dummy else _renamed(read_entries(source).items())
    offsets = entries.pop(_OFFSETS, None) if entries else None
    if own_vocab < target.spec.vocab:
        spread = tuple(index * target.spec.vocab // own_vocab for index in range(own_vocab))
        tokens = spread if target.dummy else _tokens(source.name, offsets, own_vocab, target.spec.vocab)
        draft = replace(draft, tokens=tokens)
    if entries is not None and isinstance(draft, AssistantSpec):
        if embedding := entries.pop(_EMBEDDING, None):  # it serves only as the head
            entries.setdefault(_HEAD, embedding)
        draft = _with_clusters(source.name, draft, entries)
    elif entries is not None:
        draft = _sharing_tables(draft, entries, target)
    source.keep_for_offline(complete=not target.dummy)
    return _attached(target, draft, source, entries, declared)


def _limited(name: str, draft: DraftSpec, drafts: int | None) -> DraftSpec:
    if isinstance(draft, BlockDraftSpec) and drafts and drafts > draft.drafts:
        raise CheckpointError(f"the block of {name} holds {draft.drafts} drafts, not {drafts}")
    return replace(draft, drafts=drafts or min(draft.drafts, _MOST_BY_DEFAULT))


def _attached(
    target: Checkpoint,
    draft: DraftSpec,
    source: Source,
    entries: dict[str, Entry] | None,
    declared: Declared | None,
) -> Checkpoint:
    spec = replace(target.spec, draft=draft)
    if entries is None:
        weights = DraftWeights(spec, DummyWeights(spec))
    else:
        prefix = "mtp." if isinstance(draft, MtpSpec) else DRAFT_PREFIX
        layouts = FAMILIES[target.config.model_type].expert_layouts
        stored = StoredWeights(source, spec, layouts, declared, {prefix + k: e for k, e in entries.items()})
        weights = DraftWeights(spec, stored, stored.quantized)
    return target.with_draft(weights)


def _mtp_entries(target: Checkpoint) -> dict[str, Entry]:
    assert target.source
    entries = read_entries(target.source, lambda key: _MTP_KEY.match(key) is not None)
    return {_MTP_KEY.sub("", key, 1): entry for key, entry in entries.items()}


def _renamed(entries: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    renamed = {}
    for key, entry in entries:
        if not _UNUSED.match(key := key.removeprefix("model.")):
            start = next(filter(key.startswith, _RENAMED), "")
            key += ".weight" * key.endswith("_codebook")
            renamed[_RENAMED.get(start, "") + key.removeprefix(start)] = entry
    return renamed


def _tokens(name: str, offsets: Entry | None, count: int, vocab: int) -> tuple[int, ...]:
    """The target's id of each row of the head."""
    tokens = [index + offset for index, offset in enumerate(_integers(name, _OFFSETS, offsets, count))]
    if not all(before < after for before, after in pairwise([-1, *tokens, vocab])):
        raise CheckpointError(f"the d2t of {name} must give ascending ids below {vocab:,}")
    return tuple(tokens)


def _with_clusters(name: str, draft: AssistantSpec, entries: dict[str, Entry]) -> AssistantSpec:
    if not draft.clusters:
        return draft
    tokens = _integers(name, _ORDERING, entries.pop(_ORDERING, None), draft.model.vocab)
    if sorted(tokens) != [*range(len(tokens))]:
        raise CheckpointError(f"the {_ORDERING} of {name} must have each token once")
    return replace(draft, cluster_tokens=tuple(tokens))


def _integers(name: str, key: str, entry: Entry | None, count: int) -> list[int]:
    if entry is None or entry.dtype not in (LONGS, WORDS) or entry.shape != (count,):
        raise CheckpointError(f"{name} needs {count:,} integers as {key}")
    return entry.read(_HOST).tolist()


def _sharing_tables(draft: DraftSpec, entries: dict[str, Entry], target: Checkpoint) -> DraftSpec:
    """Many drafts store copies of the target's embedding and head. `entries` loses those."""
    tables = {_EMBEDDING: "embedding", _HEAD: target.graph.head_name}
    for key, own in tables.items():
        if key in entries and (isinstance(draft, MtpSpec) or _is_copy(entries[key], target, own)):
            del entries[key]
    if isinstance(draft, Eagle3Spec | BlockDraftSpec):
        draft = replace(draft, own_embedding=_EMBEDDING in entries)
    tied = _HEAD not in entries and not draft.tokens
    return replace(draft, model=replace(draft.model, tied_head=tied))


def _is_copy(entry: Entry, target: Checkpoint, name: str) -> bool:
    if entry.dtype not in DTYPES or entry.shape != target.graph.shapes[name]:
        return False
    pairs = zip(entry.slices(_HOST), target.stored_slices(name, _HOST), strict=True)
    return all(torch.equal(own.bfloat16(), theirs) for own, theirs in pairs)
