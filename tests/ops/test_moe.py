"""The public op for a layer of experts: the fallback on a CPU, and the kernel on a GPU."""

import logging

import pytest
import torch
from awkward_weights import with_escapes
from ops.moe_cases import CASES, Case, as_tiles, assert_accurate
from packing import beside_bf16, pack
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import legato.ops
from legato import InputError
from legato.ops import fallback, moe
from legato.ops.moe_kernel import mix_tiles
from legato.ops.moe_op import _refusal
from legato.ops.moe_variant import Variant
from legato.weights.codecs import BF16
from legato.weights.codecs.fp8 import FP8_BLOCKS, FP8_ROWS
from legato.weights.codecs.lossless import LOSSLESS
from legato.weights.packed import Packed

ON_GPU = pytest.mark.gpu
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *shape: x.new_zeros(*shape).fill_(torch.nan))
    fallback._announce.cache_clear()


@devices
def test_it_is_accurate(device, caplog):
    for case in CASES:
        print(case)
        arguments = case.arguments(device)
        assert_accurate(moe(*arguments), *arguments)
    assert ("falls back" in caplog.text) == (device == "cpu")


def test_it_takes_the_matrices_of_transformers():
    x, ids, weights, gate_up, down = Case(20).arguments("cpu")
    layer = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=32, num_experts=5))
    layer.requires_grad_(False).load_state_dict({"gate_up_proj": gate_up, "down_proj": down})
    x = x.float()
    torch.testing.assert_close(
        moe(x, ids, weights, layer.gate_up_proj, layer.down_proj), layer(x, ids, weights)
    )


@devices
def test_every_type_and_stride_gives_the_same(device):
    x, ids, weights, gate_up, down = Case(40, routing="some unnamed").arguments(device)
    weights = weights.bfloat16()
    expected = moe(x, ids, weights.float(), gate_up, down)
    assert torch.equal(moe(x, ids.int(), weights, gate_up, down), expected)
    transposed = (t.T.contiguous().T for t in (x, ids, weights))
    within_wider = (torch.cat([m, m], dim=2)[..., : m.shape[2]] for m in (gate_up, down))
    assert torch.equal(moe(*transposed, *within_wider), expected)
    misaligned = torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape)
    assert torch.equal(moe(misaligned, ids, weights, gate_up, down), expected)
    # An id that names no expert adds nothing, whatever its weight and its lower half.
    far = ids.where((ids >= 0) & (ids < len(down)), 1 << 32)
    assert torch.equal(moe(x, far, weights.where(far == ids, torch.nan), gate_up, down), expected)


@devices
@pytest.mark.parametrize("case", [Case(0), Case(4, top_k=0)])
def test_no_choices_give_zeros(device, case):
    arguments = case.arguments(device)
    assert torch.equal(moe(*arguments), torch.zeros_like(arguments[0]))


@ON_GPU
def test_a_token_has_the_same_bits_in_a_batch_of_any_size_and_beside_nans():
    x, ids, weights, *matrices = Case(400, hidden=320, width=192, experts=1, top_k=1).arguments("cuda")
    whole = moe(x, ids, weights, *matrices)
    for count in range(1, 400, 7):
        assert torch.equal(moe(x[-count:], ids[-count:], weights[-count:], *matrices), whole[-count:])
    x[::2] = torch.nan
    assert torch.equal(moe(x, ids, weights, *matrices)[1::2], whole[1::2])


@ON_GPU
@pytest.mark.parametrize("routing", ["even", "skewed", "the last"])
def test_many_jobs_for_each_block_repeat_exactly_on_streams_that_compete(routing):
    arguments = Case(7000, hidden=576, width=384, experts=24, top_k=8, routing=routing).arguments("cuda")
    outputs = moe(*arguments)
    assert_accurate(outputs, *arguments)
    torch.cuda.synchronize()
    repeats = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            repeats.append(moe(*arguments))
    torch.cuda.synchronize()
    assert all(torch.equal(repeat, outputs) for repeat in repeats)


@ON_GPU
def test_a_graph_follows_the_routing_on_the_device():
    arguments = Case(500).arguments("cuda")
    moe(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = moe(*arguments)
    for routing in ("the last", "none named", "skewed"):
        arguments[1].copy_(Case(500, routing=routing).arguments("cuda")[1])
        graph.replay()
        assert_accurate(outputs, *arguments)


@devices
def test_torch_compile_takes_it_whole(device):
    def layer(x, *rest):
        return legato.ops.moe(x * 2, *rest) + x

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (70, 130):
        arguments = Case(tokens).arguments(device)
        assert torch.equal(compiled(*arguments), layer(*arguments))


@ON_GPU
@pytest.mark.slow
def test_torch_compile_with_cuda_graphs():
    compiled = torch.compile(lambda *arguments: moe(*arguments), fullgraph=True, mode="reduce-overhead")
    for routing in ("even", "skewed", "the last", "some unnamed"):
        arguments = Case(200, routing=routing).arguments("cuda")
        assert torch.equal(compiled(*arguments), moe(*arguments))


@ON_GPU
def test_tiles_are_accurate_and_lossless_ones_give_the_bits_of_bf16():
    case = Case(500, hidden=1120, width=1056, experts=4, top_k=3, routing="skewed")
    *tokens, gate_up, down = case.arguments("cpu")
    tokens, matrices = [t.cuda() for t in tokens], [with_escapes(m).cuda() for m in (gate_up, down)]
    plain, lossless = (as_tiles(*matrices, format) for format in (BF16, LOSSLESS))
    assert all(packed.counts["escapes"] and packed.counts["extended_tiles"] for packed in lossless)
    expected = mix_tiles(*tokens, *plain, Variant(beside_bf16(BF16)))
    assert_accurate(expected, *tokens, *matrices)
    for pair in (lossless, (plain[0], lossless[1]), (lossless[0], plain[1])):
        assert torch.equal(mix_tiles(*tokens, *pair, Variant(beside_bf16(LOSSLESS))), expected)


@ON_GPU
@pytest.mark.parametrize("format", [FP8_ROWS, FP8_BLOCKS])
def test_fp8_tiles_give_the_bits_of_their_codes_times_their_scales(format):
    *tokens, gate_up, down = Case(300, hidden=1120, width=288, experts=3).arguments("cuda")
    narrow, plain = [], as_tiles(gate_up, down, BF16)
    for packed in plain:
        narrow.append(Packed(packed.matrix, format, packed.data.device))
        scales = narrow[-1].read(keep=False)[1].uniform_(0.5, 2)
        if format is FP8_BLOCKS:  # a tile holds one scale for its even rows and one for its odd
            scales = scales[:, :, :2].repeat(1, 1, 4, 1)
        format.write(narrow[-1], packed.read()[0].to(torch.float8_e4m3fn).view(torch.uint8), scales)
    plain = [pack(packed.unpack(), packed.matrix, BF16) for packed in narrow]
    expected = mix_tiles(*tokens, *plain, Variant(beside_bf16(BF16)))
    assert expected.any()
    assert torch.equal(mix_tiles(*tokens, *narrow, Variant(beside_bf16(format))), expected)


@devices
def test_the_fallback_takes_other_shapes_and_says_so_once(device, caplog):
    arguments = Case(9, hidden=20).arguments(device)
    with caplog.at_level(logging.WARNING, "legato"):
        for _ in range(2):
            assert_accurate(moe(*arguments), *arguments)
    (message,) = caplog.messages
    assert "legato.ops.moe falls back" in message
    assert ("the tensors are on cpu" if device == "cpu" else "multiples of 8, not 20") in message


@pytest.mark.parametrize(
    ("case", "change", "reason"),
    [
        (Case(3), torch.Tensor.half, "not torch.float16"),
        (Case(3, width=12), torch.clone, "multiples of 8, not 64 and 12"),
        (Case(3, experts=513), torch.clone, "not 2 of 513"),
        (Case(3, top_k=33), torch.clone, "not 33 of 5"),
        (Case(3), lambda m: m.mT.contiguous().mT, "dense rows"),
    ],
)
def test_the_kernel_says_why_it_refuses(case, change, reason):
    _, ids, _, *matrices = case.arguments("cpu")
    assert reason in _refusal(ids, *map(change, matrices))


def test_the_kernel_takes_as_many_tokens_as_it_says():
    _, ids, _, *matrices = Case(1).arguments("cpu")
    assert _refusal(ids.expand(2_097_152, -1), *matrices) is None
    assert "at most 2,097,152 tokens" in _refusal(ids.expand(2_097_153, -1), *matrices)


def test_autocast_changes_nothing():
    arguments = [t.float() if t.is_floating_point() else t for t in Case(9).arguments("cpu")]
    expected = moe(*arguments)
    with torch.autocast("cpu"):
        assert torch.equal(moe(*arguments), expected)


def test_there_is_no_silent_gradient():
    x, *rest = Case(3).arguments("cpu")
    with pytest.raises(RuntimeError, match="no autograd formula"):
        moe(x.requires_grad_(), *rest).sum().backward()


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[None], r"x must be \[tokens, hidden\]"),
        (0, lambda x: x.double(), "x must be torch.bfloat16 or"),
        (1, lambda ids: ids[1:], r"must both be \[3 tokens, top_k\]"),
        (1, lambda ids: ids.float(), "expert_ids must be torch.int32 or torch.int64"),
        (2, lambda weights: weights[:, :1], "expert_ids and expert_weights must both be"),
        (2, lambda weights: weights.half(), "expert_weights must be torch.float32 or torch.bfloat16"),
        (3, lambda gate_up: gate_up[:, :32], r"which down makes \[5, 64, 64\]"),
        (3, lambda gate_up: gate_up.float(), "gate_up must be torch.bfloat16, not"),
        (4, lambda down: down.mT, r"down must be \[experts, 64 hidden, intermediate\]"),
        (4, lambda down: down.to("meta"), "down is on meta"),
    ],
)
def test_bad_arguments_are_named(index, change, message):
    arguments = Case(3).arguments("cpu")
    arguments[index] = change(arguments[index])
    with pytest.raises(InputError, match=message):
        moe(*arguments)
