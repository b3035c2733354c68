"""Narrow weights give the logits of the bf16 weights that they stand for."""

import re

import pytest
import torch
from awkward_weights import with_escapes
from fp8_models import save_fp8
from kernel.rig import some_tokens
from reference import assert_within_tolerance
from tiny_models import EXPERT, TINY

from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.fp8 import quantize
from legato.weights.codecs import BF16

# Between them: whole and short tiles, odd and even groups of blocks, experts, and a tied table.
ON_EMULATOR = {"lossless": ("qwen3-wide", "granite-moe"), "fp8": ("granite-moe",)}
ESCAPING = r"^(?!.*experts)|experts\.[1-3]\.(gate|down)"
BATCHED = {("qwen3-wide", "lossless"): (3,), ("granite-moe", "fp8"): (9,)}
ON_GPU = [*BATCHED, ("granite-moe", "lossless"), ("llama3", "lossless"), ("llama-biases", "fp8")]


@pytest.fixture(params=[(name, form) for name in TINY for form in ("lossless", "fp8")], ids="-".join)
def case(request, device):
    name, quantization = request.param
    if device == "emulator" and name not in ON_EMULATOR[quantization]:
        pytest.skip("each build costs the emulator seconds")
    return name, quantization, BATCHED.get(request.param, () if device == "emulator" else (9,))


def tensors_of(checkpoint):
    return {name: checkpoint.tensor(name, torch.device("cpu")) for name in checkpoint.graph.shapes}


def logits_of(backend, rows=1):
    """Of a few steps, after a prefill."""
    tokens = [3, *some_tokens(backend, 42)]  # `with_escapes` crowds row 3 of the table
    for page in range(rows):
        backend.prefill(Row(0, [page]), tokens[: 40 - page])
    return backend.batch_logits([Row(40 - page, [page]) for page in range(rows)], [tokens[:3]] * rows)


@pytest.mark.gpu_sample("case", ON_GPU)
@pytest.mark.apart
def test_the_logits_are_bitwise_those_of_bf16(open_kernel, tiny_model, case):
    name, quantization, batches = case
    original = open_checkpoint(tiny_model(name))
    checkpoint = original.with_quantization(quantization)
    narrow, plain = open_kernel(checkpoint), open_kernel(original)
    assert narrow.weights.nbytes < (0.9 if quantization == "lossless" else 0.7) * plain.weights.nbytes
    for rows in (1, *batches):  # variants and graphs that the update must not leave behind
        logits_of(narrow, rows)
    values = tensors_of(checkpoint)
    if quantization == "lossless":
        values |= {
            key: with_escapes(value)
            for key, value in values.items()
            if value.ndim == 2 and re.search(ESCAPING, key)
        }
        values["layers.1.v"] *= torch.exp2(-(torch.arange(original.spec.hidden) % 30)).bfloat16()
        narrow.update_weights(values)
        assert narrow.weights.packed["layers.1.qkv"].codec is BF16
        assert narrow.weights.packed["embedding"].counts["extended_tiles"]
        assert narrow.weights.packed["layers.0.out"].counts["extended_tiles"]
        assert name not in EXPERT or narrow.weights.packed["layers.0.expert_down"].counts["extended_tiles"]
    plain.update_weights(values)
    expected = logits_of(plain)
    assert torch.equal(logits_of(narrow), expected)
    for rows in batches:
        assert torch.equal(logits_of(narrow, rows)[:1], expected)
    if name in EXPERT and quantization == "lossless":  # this build takes its tiles one at a time
        first, *drafts = 3, *some_tokens(narrow, 42)[:8]
        (_,) = narrow.speculate(
            [SequenceInput(Row(40, [0]), [first], SamplingMetadata(original.spec.vocab))], [drafts], 16
        )
        assert torch.equal(torch.stack([narrow.last_logits(row) for row in range(3)]), expected[0])


@pytest.mark.parametrize(("name", "kind"), [("qwen3-wide", "blocks"), ("granite-moe", "channel")])
def test_published_scales_apply_to_the_right_weights(open_kernel, tiny_model, tmp_path, name, kind):
    exact = tmp_path / "exact"
    checkpoint = open_checkpoint(save_fp8(tiny_model(name), tmp_path / "fp8", kind, exact_folder=exact))
    narrow, plain = open_kernel(checkpoint), open_kernel(checkpoint.with_quantization("none"))
    assert narrow.weights.packed[narrow.graph.head.weights["matrix"].name].codec is BF16
    assert narrow.weights.packed["layers.0.out"].codec.bits == 8
    tokens = some_tokens(narrow, 3)
    logits = narrow.logits(Row(0, [0]), tokens)
    assert_within_tolerance(logits, exact, tokens, routes=narrow.routes[:, :, 0] if name in EXPERT else None)

    # An update takes scales that are powers of two, so bf16 can then hold the dequantised weights.
    values = {key: value for key, value in tensors_of(checkpoint).items() if key in checkpoint.schemes}
    for value in values.values():
        rows, columns = (torch.arange(size) // 128 for size in value.shape)
        value *= torch.exp2((rows[:, None] + columns) % 3 - 1).bfloat16()
    narrow.update_weights(values)
    scaling = checkpoint.schemes["layers.0.out"]
    plain.update_weights({key: quantize(value, scaling).dequantize() for key, value in values.items()})
    assert torch.equal(logits_of(narrow), logits_of(plain))
