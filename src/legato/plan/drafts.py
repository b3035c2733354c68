"""What the kernel needs to know of a trained draft, and the drafts that it cannot run."""

from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec, Eagle3Spec, MtpSpec
from legato.model.spec import Activation, DraftSpec, ModelSpec
from legato.plan.abi import FRAGMENT_COLUMNS, MAX_DEPTH
from legato.plan.layout import round_up
from legato.plan.stage import Constants

CLUSTER_RUN = 128  # that a warp takes at once

_KINDS = (MtpSpec, Eagle3Spec, BlockDraftSpec, DFlash2Spec, AssistantSpec)
_OWN_SWITCHES = ("norm_eps", "embedding_scale", "residual_scale", "logit_scale", "logit_cap")


def draft_refusal(spec: ModelSpec) -> str | None:
    if not (draft := spec.draft):
        return None
    if type(draft) not in _KINDS:
        return f"the kernel runs no draft of type {type(draft).__name__}"
    if not 1 <= draft.drafts < MAX_DEPTH:
        return f"the kernel checks from 1 to {MAX_DEPTH - 1} drafts in a pass, not {draft.drafts}"
    if spec.hidden % FRAGMENT_COLUMNS:
        return f"the kernel's drafts are a multiple of {FRAGMENT_COLUMNS} wide, not {spec.hidden}"
    if draft.model.hidden > spec.hidden:
        return f"the draft is {draft.model.hidden} wide, and its target only {spec.hidden}"
    if draft.model.vocab > spec.vocab:
        return f"the draft has {draft.model.vocab} tokens, and its target only {spec.vocab}"
    if draft.model.experts and (not spec.experts or spec.branch_norms):
        return "the kernel runs a draft with experts only for a target that has them, and adds them alike"
    if draft.model.branch_norms and not spec.branch_norms:
        return "the kernel runs a draft with norms after its branches only for a target that has them"
    if (own := draft.model.norm_offset) != spec.norm_offset:
        return f"the kernel needs the target's norm_offset in a draft: {spec.norm_offset}, not {own}"
    return None


def draft_passes(draft: DraftSpec, drafts: int) -> int:
    """Those that give so many drafts."""
    if isinstance(draft, BlockDraftSpec):
        return 1 + drafts * draft.has_markov_head
    return drafts


def shortlist_bytes(draft: DraftSpec | None) -> int:
    """What says in shared memory which tokens a row may draft: a floor, or a bit for each cluster."""
    clusters = draft.clusters if isinstance(draft, AssistantSpec) else 0
    return 8 * isinstance(draft, DFlash2Spec) + round_up(clusters, CLUSTER_RUN) // 8


def draft_constants(spec: ModelSpec) -> Constants:
    draft = spec.draft
    model = draft.model if draft else spec
    block = draft if isinstance(draft, BlockDraftSpec) else None
    return {
        "HAS_DRAFT": draft is not None,
        "FIRST_DRAFT_STAGE": 0,  # unless it has one
        **{f"DRAFT_{name.upper()}": float(getattr(model, name) or 0) for name in _OWN_SWITCHES},
        "DRAFT_ACTIVATION": Activation.SILU,  # unless it has an MLP
        "DRAFT_HIDDEN": model.hidden,
        "DRAFT_BRANCH_NORMS": bool(draft and model.branch_norms),
        "DRAFT_CONVOLVES": isinstance(draft, DFlash2Spec),
        "STORED_EMBEDDING_SCALE": 1.0,  # unless it stores any
        "DRAFT_VOCAB": model.vocab,
        "DRAFT_TOP_K": draft.top_k if isinstance(draft, DFlash2Spec) else 0,
        "DRAFT_CLUSTERS": draft.clusters if isinstance(draft, AssistantSpec) else 0,
        "CLUSTER_RUN": CLUSTER_RUN,
        "DRAFTS_IN_PLACE": isinstance(draft, AssistantSpec),
        "DRAFT_MAPS_TOKENS": bool(draft and draft.tokens),
        "DRAFTS_IN_BLOCKS": block is not None,
        "DRAFTS_FROM_ANCHOR": bool(block and block.from_anchor),
        "HAS_MARKOV_HEAD": bool(block and block.has_markov_head),
        "MASK_TOKEN": block.mask_token if block else 0,
    }
