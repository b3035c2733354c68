"""The decode kernel multiplies by exactly the weights that four-bit tiles stand for, at every width."""

import pytest
import torch
from four_bit_tiles import FOUR_BIT, SAMPLE, awkward, pack_four_bit
from kernel.rig import some_tokens
from reference import assert_within_tolerance
from tiny_models import TINY, write_config

from legato.backends.protocol import Row
from legato.checkpoint import checkpoint as checkpoints
from legato.checkpoint.transformers_model import transformers_model
from legato.errors import CheckpointError
from legato.weights.codecs import build_codecs
from legato.weights.codecs.lossless import LosslessCodec

# A whole tile and a short one, and experts whose blocks end inside a slot. On 3 SMs, the head's tasks have
# 15, 14 and 14 blocks, and the other tasks end after each number of a slot's tiles.
CONFIG = TINY["qwen3-moe"] | {"hidden_size": 1096, "intermediate_size": 67, "vocab_size": 341}
CONFIG |= {
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "head_dim": 64,
    "experts_implementation": "eager",
}
CONFIG |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 29}
REST = [codec for codec in FOUR_BIT.values() if codec not in SAMPLE]
BUILDS = {"sample": SAMPLE, "more": REST[:5], "rest": REST[5:10], "others": REST[10:]}

pytestmark = pytest.mark.apart("codecs")


@pytest.fixture(scope="module", params=BUILDS)
def codecs(request):
    return BUILDS[request.param]


@pytest.fixture(scope="module")
def checkpoint(dummy, codecs):
    return mixed(dummy(CONFIG), codecs)


def mixed(plain, codecs):
    """Its matrices take those codecs in turn, but for the lossless `out` of one layer."""
    matrices = [node.weights["matrix"] for node in plain.graph.nodes.values() if "matrix" in node.weights]
    matrices = [m for m in matrices if not m.name.endswith(("embedding", "router", "0.out"))]
    schemes = {p.name: codecs[i % len(codecs)].scheme for i, m in enumerate(matrices) for p in m.parts}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "chosen_at_load", lambda *_: schemes)
        return plain.with_scheme(codecs[0].scheme)


@pytest.fixture(scope="module")
def backend(open_kernel, checkpoint, codecs):
    backend = open_kernel(checkpoint, num_sms=3)
    assert {*codecs} < {packed.codec for packed in backend.weights.packed.values()}
    assert isinstance(backend.weights.packed["layers.0.out"].codec, LosslessCodec)
    return backend


def logits_of(backend, tokens):
    return backend.batch_logits([Row(0, [page]) for page in range(len(tokens))], [[each] for each in tokens])[
        :, 0
    ]


def test_the_logits_are_those_of_transformers_on_the_dequantised_weights(backend, checkpoint, tmp_path):
    transformers_model(checkpoint, backend.device).save_pretrained(tmp_path)
    write_config(CONFIG, tmp_path)
    tokens = some_tokens(backend, 3)
    logits = backend.logits(Row(0, [0]), tokens)
    assert_within_tolerance(logits, tmp_path, tokens, routes=backend.routes[:, :, 0])


@pytest.mark.parametrize("rows", [3, 11])
@pytest.mark.gpu_sample(
    ("codecs", "rows"), [("sample", 3), ("sample", 11), ("more", 3), ("rest", 11), ("others", 11)]
)
def test_a_row_has_the_same_bits_at_every_width(backend, rows):
    tokens = some_tokens(backend, rows)
    together = logits_of(backend, tokens)
    for row in (1, rows - 1):
        assert torch.equal(together[row], logits_of(backend, [tokens[row]])[0])


@pytest.mark.gpu_sample("codecs", ["sample"])
def test_the_number_of_sms_changes_no_bit(backend, open_kernel, checkpoint, most_sms):
    other = open_kernel(checkpoint, num_sms=min(most_sms, 132) if backend.device.type == "cuda" else 7)
    assert torch.equal(logits_of(other, [5]), logits_of(backend, [5]))


def test_more_formats_than_a_task_can_name_are_refused(dummy):
    plain = dummy(CONFIG)
    assert len(build_codecs(mixed(plain, REST[:6]))) == 8
    with pytest.raises(CheckpointError, match="mixes 9 formats of weights, and a kernel holds up to 8"):
        build_codecs(mixed(plain, REST[:7]))


@pytest.fixture(scope="module")
def head_error(open_kernel, checkpoint):
    """The head's logits are one product in float32. This is its greatest error, over its row's terms."""
    backend = open_kernel(checkpoint, num_sms=3)
    matrix, shapes = backend.weights.packed["head"].matrix, checkpoint.graph.shapes
    silenced = (name for name in shapes if name.endswith(("out", "down", ".o")))
    backend.update_weights({name: torch.zeros(shapes[name]) for name in silenced})
    residual = backend.weights.matrix("embedding")[7].cpu()
    gain = backend.weights.vector(backend.graph.head.weights["norm"].name).cpu()
    scale = (residual.double().square().sum() / backend.spec.hidden + backend.spec.norm_eps).rsqrt()
    inputs = (residual * gain).double() * scale

    def head_error(codec, change=lambda tensor: tensor):
        tensor = awkward(codec.scheme, matrix.rows, matrix.columns)
        backend.weights.packed["head"] = pack_four_bit(change(tensor), matrix, codec, backend.device)
        backend.relink()
        terms = (tensor.dequantize().double() * inputs)[: backend.spec.vocab]
        errors = logits_of(backend, [7])[0].cpu() - terms.sum(1)
        return (errors.abs() / terms.abs().sum(1).clamp_min(1e-30)).max()

    return head_error


def test_a_product_has_only_the_error_of_float32(head_error, codecs):
    for codec in codecs:
        assert head_error(codec) < 1e-6, codec.name


def swapped_nibbles(tensor):
    return tensor._replace(codes=tensor.codes.unflatten(1, (-1, 2)).flip(2).flatten(1))


def zeros_off_by_one(tensor):
    return tensor._replace(extra=(tensor.extra + 1) % 16)


def scales_in_bf16(tensor):
    return tensor._replace(scales=tensor.scales.bfloat16().half())


def subnormal_scales_flushed(tensor):
    return tensor._replace(scales=tensor.scales * (tensor.scales >= 8))


@pytest.mark.parametrize("codecs", ["sample"], indirect=True)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mxfp4", swapped_nibbles),
        ("int4_32_zeros_float16", zeros_off_by_one),
        ("int4_64_float16", scales_in_bf16),
        ("nvfp4", subnormal_scales_flushed),
    ],
)
def test_that_would_show_a_fault(head_error, name, fault):
    assert head_error(FOUR_BIT[name], fault) > 1e-5
