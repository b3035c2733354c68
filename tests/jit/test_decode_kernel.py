"""The real decode kernel, compiled as an H100 would get it."""

import os
from pathlib import Path

import pytest
from packing import beside_bf16

from legato.backends.megakernel.build import DecodeBuild
from legato.checkpoint.checkpoint import OpenOptions, open_checkpoint
from legato.model.spec import Split
from legato.plan.abi import MAX_ROWS
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.codecs import BF16
from legato.weights.codecs.fp8 import FP8_BLOCKS, FP8_ROWS
from legato.weights.codecs.lossless import LOSSLESS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
# Each build costs seconds. Any build has the code for bf16 too, so a shape's widths share out the formats.
FORMATS = {1: LOSSLESS, 8: FP8_BLOCKS, 16: LOSSLESS}
# What these need, other builds have. `make nvrtc` compiles them too.
ALIKE = (
    "Llama-3.1-8B",
    "Llama-3.1-70B",
    "Mistral-7B-v0.3",
    "Mixtral-8x7B",
    "Qwen3-0.6B",
    "Qwen3-8B",
    "SmolLM2-135M",
)
# These are the slowest to compile, so all but one build of them is left to `make nvrtc`.
NEWER = ("Qwen3.5", "Qwen3.6", "gemma", "gpt-oss")
ALL = "LEGATO_TEST_NVRTC" in os.environ
BUILDS = [
    (folder.name, 1, FORMATS[1], False)
    for folder in sorted(SHAPES.iterdir())
    if ALL or not (folder.name in ALIKE or folder.name.startswith(NEWER))
]
WIDEST = "Qwen3.6-35B-A3B", "Qwen3.5-0.8B", "gemma-4-26B-A4B", "gemma-4-E4B", "gpt-oss-20b"
BUILDS += [(name, 16, LOSSLESS, True) for name in WIDEST[: None if ALL else 1]]
BUILDS += [("Llama-3.2-1B", 1, BF16, False), ("Mixtral-8x7B", 1, FP8_ROWS, False)]
BUILDS += [("Llama-3.2-1B", 8, BF16, False), ("Llama-3.2-1B", 16, FP8_ROWS, False)]
BUILDS += [(name, w, FORMATS[w], True) for name in ("Qwen3-8B", "Qwen3-30B-A3B") for w in (8, 16)][
    0 if ALL else 1 :
]
WIDE = [("Qwen3-8B", LOSSLESS, True), ("Qwen3-8B", FP8_BLOCKS, False), ("Qwen3-30B-A3B", LOSSLESS, False)]
WIDE += [(name, LOSSLESS, True) for name in WIDEST]
BUILDS += [(name, MAX_ROWS, *rest) for name, *rest in WIDE[: None if ALL else 1]]


@pytest.mark.parametrize(("shape", "width", "form", "speculative"), BUILDS)
def test_it_compiles_without_a_spill_or_a_stack_frame(shape, width, form, speculative):
    spec = open_checkpoint(SHAPES / shape, "dummy").spec
    program = plan_unchecked(spec, Machine(132), width=width, speculative=speculative)
    assert_compiles_cleanly(DecodeBuild(program, beside_bf16(form)))


FP8_KV = [("Qwen3-8B", 1, False), ("gpt-oss-20b", 16, True), ("gemma-4-26B-A4B", 16, True)]


@pytest.mark.parametrize(("shape", "width", "speculative"), FP8_KV)
def test_fp8_kv_does_too(shape, width, speculative):
    spec = open_checkpoint(SHAPES / shape, "dummy", OpenOptions(fp8_kv=True)).spec
    program = plan_unchecked(spec, Machine(132), width=width, speculative=speculative)
    assert_compiles_cleanly(DecodeBuild(program, beside_bf16(LOSSLESS)))


RANKS = [
    (*split, *build)
    for split in [("Llama-3.1-70B", False), ("Mixtral-8x7B", False), ("Mixtral-8x7B", True)]
    for build in [(16, True), (1, False)]
]


@pytest.mark.parametrize(
    ("shape", "by_experts", "width", "speculative"), RANKS if ALL else RANKS[::3] + RANKS[4:5]
)
def test_a_rank_of_eight_does_too(shape, by_experts, width, speculative):
    spec = open_checkpoint(SHAPES / shape, "dummy").shard_spec(Split(8, by_experts))
    program = plan_unchecked(spec, Machine(132), width=width, speculative=speculative)
    assert_compiles_cleanly(DecodeBuild(program, beside_bf16(LOSSLESS)))


def assert_compiles_cleanly(build):
    cubin = build.compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert "warning" not in cubin.log
    assert "setmaxnreg ignored" not in cubin.log
