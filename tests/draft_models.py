"""Small models with trained drafts of each kind, on dummy weights."""

from dataclasses import replace

from mixed_layers import ATTENTION, EXPERTS, MLP, rope, spec_of
from recurrent_models import DELTA

from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec, Eagle3Spec, MtpSpec
from legato.model.graph import RowConv
from legato.model.spec import Activation

GATED = replace(ATTENTION, heads=2, kv_heads=1, qk_norm=True, gated=True)
OWN = replace(ATTENTION, heads=2, rope=rope(500), qk_norm=True)
BLOCK_LAYER = replace(OWN, causal=False), MLP
TARGET = spec_of((ATTENTION, MLP), (MLP,), (MLP,))


def with_mtp(target, layer, drafts=3):
    model = replace(target, layers=(layer,), tied_head=True)
    return replace(target, draft=MtpSpec(model, (len(target.layers),), drafts))


def with_eagle3(target=TARGET, drafts=3, vocab=61, **options):
    model = replace(target, layers=((replace(OWN, qk_norm=False), MLP),), vocab=vocab, tied_head=False)
    return replace(
        target, draft=Eagle3Spec(model, (1, 2, 3), drafts, tuple(range(0, 2 * vocab, 2)), **options)
    )


def with_block(target=TARGET, drafts=7, layers=(BLOCK_LAYER,) * 2, **options):
    model = replace(target, layers=layers, tied_head=True)
    return replace(target, draft=BlockDraftSpec(model, (1, 3), drafts, mask_token=130, **options))


def with_dflash2(target=TARGET, conv=(3, 8), **options):
    """Its window is of a block that sees ahead."""
    layers = (replace(OWN, causal=False, window=20), MLP), BLOCK_LAYER
    block = with_block(replace(target, logit_scale=0.5), drafts=3, layers=layers).draft
    options = {"conv": RowConv(*conv), "selector_rank": 24, "top_k": 100} | options
    return replace(target, draft=DFlash2Spec(**vars(block), **options))


def with_assistant(fp8_kv=False, clusters=12):
    """Like Gemma 4, with a window in one layer of two. The draft has a width and heads of its own."""
    full = replace(ATTENTION, qk_norm=True, value_norm=True)
    mixers = replace(full, window=20, rope=rope(30)), full
    switches = {"branch_norms": True, "layer_scalars": True, "vocab": 132}
    target = replace(spec_of(*((mixer, MLP) for mixer in mixers)), **switches)
    layers = tuple((replace(own, heads=2, kv_source=i, ahead=True), MLP) for i, own in enumerate(mixers))
    model, tokens = replace(target, hidden=40, layers=layers), tuple(5 * i % 132 for i in range(132))
    draft = AssistantSpec(model, (2,), 3, None, clusters, 10, tokens)
    return replace(target, embedding_scale=3.0, fp8_kv=fp8_kv, draft=draft)


_SHARED = replace(EXPERTS, shared=MLP, shared_gate=True)
_HYBRID = replace(spec_of((DELTA, _SHARED), (GATED, _SHARED)), norm_offset=1.0)
_SLIDING = replace(OWN, window=20, qkv_bias=True), MLP
# A target and a draft that share no switch. Each epsilon is large enough to count.
_GELU = replace(MLP, activation=Activation.GELU_TANH)
_SWITCHES = {"embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 0.7, "logit_cap": 4.0}
_UNLIKE = replace(spec_of((ATTENTION, _GELU), (_GELU,), (_GELU,)), branch_norms=True, **_SWITCHES)
_OWN_DRAFT = with_block(replace(TARGET, norm_eps=0.01, logit_cap=9.0)).draft

DRAFTED = {
    "mtp-experts": with_mtp(_HYBRID, _HYBRID.layers[1]),
    "eagle3-normed": with_eagle3(norm_before_residual=True, norm_output=True, tap_norms=True),
    "dspark": with_block(drafts=3, layers=(_SLIDING, BLOCK_LAYER), from_anchor=True, markov_rank=32),
    "mtp-dense": with_mtp(replace(TARGET, fp8_kv=True), (replace(GATED, head_dim=256), MLP)),
    "eagle3-plain": with_eagle3(own_embedding=True),
    "dflash": replace(_UNLIKE, draft=_OWN_DRAFT),
    "dflash2": with_dflash2(),
    "assistant": with_assistant(fp8_kv=True),
}
# But for its Markov head, every matrix is of whole tiles.
_WHOLE = replace(ATTENTION, heads=16, kv_heads=1), replace(MLP, width=1024)
WHOLE_TILES = with_block(
    replace(spec_of(_WHOLE, _WHOLE[1:], _WHOLE[1:]), hidden=1024),
    drafts=3,
    layers=((replace(_WHOLE[0], causal=False),),),
    from_anchor=True,
    markov_rank=256,
)
WIDE_BLOCK = with_block(drafts=15, layers=((replace(BLOCK_LAYER[0], heads=4, kv_heads=1), MLP),))
