"""The decode kernel with trained drafts of the published shapes, as an H100 would get it."""

from dataclasses import replace

import pytest
from draft_models import with_mtp
from jit.test_decode_kernel import SHAPES, assert_compiles_cleanly
from packing import beside_bf16

from legato.backends.megakernel.build import DecodeBuild, fitted
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.draft_weights import DraftWeights
from legato.checkpoint.dummy import DummyWeights
from legato.checkpoint.quantized import AT_LOAD
from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec, Eagle3Spec
from legato.model.graph import RowConv
from legato.model.spec import MlpSpec
from legato.plan.planner import plan
from legato.plan.program import Machine
from legato.weights.codecs import build_codecs
from legato.weights.codecs.lossless import LOSSLESS


def mtp(target):
    return with_mtp(target, target.layers[-1])


def block(target, drafts, window=None, **options):
    attention = open_checkpoint(SHAPES / "Qwen3-8B", "dummy").spec.layers[0][0]
    layer = replace(attention, causal=False, window=window), target.layers[0][1]
    model = replace(target, layers=(layer,) * 5, tied_head=True)
    return replace(
        target, draft=BlockDraftSpec(model, (2, 10, 18, 26, 34), drafts, mask_token=151669, **options)
    )


def eagle3(target):
    attention, mlp = target.layers[0]
    model = replace(target, layers=((replace(attention, qk_norm=False), mlp),), vocab=32000)
    return replace(
        target, draft=Eagle3Spec(model, (2, 18, 33), 3, tuple(range(32000)), norm_before_residual=True)
    )


def dflash2(target):
    own = vars(block(target, 7, window=2048).draft)
    return replace(target, draft=DFlash2Spec(**own, conv=RowConv(2, 16), selector_rank=256, top_k=16))


def assistant(target, hidden, heads, clusters):
    mixers = [(index, layer[0]) for index, layer in enumerate(target.layers) if layer[0].kv_source is None]
    last = {own.window: replace(own, heads=heads, kv_source=index, ahead=True) for index, own in mixers}
    (sliding, full), mlp = last.values(), MlpSpec(8 * hidden, activation=target.layers[0][1].activation)
    layers = tuple((mixer, mlp) for mixer in (sliding, sliding, sliding, full))
    model = replace(target, hidden=hidden, layers=layers, tied_head=False, logit_cap=None)
    return replace(target, draft=AssistantSpec(model, (len(target.layers),), 3, None, clusters, 32))


DRAFTS = {
    "dflash2": dflash2,
    "small assistant": lambda target: assistant(target, 256, 4, 2048),
    "large assistant": lambda target: assistant(target, 1024, 32, 0),
    "mtp": mtp,
    "dflash": lambda target: block(target, 15),
    "dspark": lambda target: block(target, 7, from_anchor=True, markov_rank=256),
    "eagle3": eagle3,
}
BUILDS = [
    *((shape, "mtp", width) for shape in ("Qwen3.6-27B", "Qwen3.6-35B-A3B") for width in (1, 8, 16)),
    *(("Qwen3-8B", kind, width) for kind in ("dflash", "dspark", "eagle3") for width in (8, 16)),
    *(("Qwen3.6-27B", "dflash2", width) for width in (8, 16)),
    *(("gemma-4-E4B", "small assistant", width) for width in (1, 8, 16)),
    *(("gemma-4-31B", "large assistant", width) for width in (8, 16)),
]


@pytest.mark.parametrize(("shape", "kind", "width"), BUILDS)
def test_it_is_proved_and_compiles_without_a_spill(shape, kind, width):
    spec = DRAFTS[kind](open_checkpoint(SHAPES / shape, "dummy").spec)
    program = plan(spec, Machine(132), width=width, speculative=width > 1)
    assert_compiles_cleanly(DecodeBuild(program, beside_bf16(LOSSLESS)))


@pytest.mark.parametrize(
    ("shape", "kind", "width", "held", "own"),
    [
        *(("Qwen3-8B", "dspark", 8, "int4", own) for own in ("int4", "fp8")),
        ("Qwen3-8B", "dflash", 16, "int4", "fp8"),
        *(("Qwen3-8B", "dspark", width, "lossless", "fp8") for width in (1, 8, 16)),
        ("Qwen3.6-27B", "dflash2", 8, "lossless", "fp8"),
        ("Qwen3.6-27B", "dflash", 16, "lossless", "fp8"),
    ],
)
def test_a_narrowed_draft_does_too(shape, kind, width, held, own):
    target = open_checkpoint(SHAPES / shape, "dummy").with_quantization(held)
    spec = DRAFTS[kind](target.spec)
    both = target.with_draft(DraftWeights(spec, DummyWeights(spec)))
    codecs = build_codecs(both := both.with_draft_in(AT_LOAD[own]))
    program = plan(both.spec, fitted(Machine(132), codecs), width=width, speculative=width > 1)
    assert_compiles_cleanly(DecodeBuild(program, codecs))
