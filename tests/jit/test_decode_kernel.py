"""The real decode kernel, compiled as an H100 would get it."""

from pathlib import Path

import pytest
from packing import beside_bf16

from legato.backends.megakernel.build import DecodeBuild
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.spec import Split
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.codecs import BF16
from legato.weights.codecs.fp8 import FP8_BLOCKS, FP8_ROWS
from legato.weights.codecs.lossless import LOSSLESS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
# Each build costs seconds. Any build has the code for bf16 too, so a shape's widths share out the formats.
FORMATS = {1: LOSSLESS, 8: FP8_BLOCKS, 16: LOSSLESS}
ALIKE = ("Llama-3.1-70B", "Mistral-7B-v0.3", "Qwen3-0.6B")  # what they need, other builds have
BUILDS = [
    (folder.name, 1, FORMATS[1], False) for folder in sorted(SHAPES.iterdir()) if folder.name not in ALIKE
]
BUILDS += [("Llama-3.2-1B", 1, BF16, False), ("Mixtral-8x7B", 1, FP8_ROWS, False)]
BUILDS += [("Llama-3.2-1B", 8, BF16, False), ("Llama-3.2-1B", 16, FP8_ROWS, False)]
BUILDS += [(name, w, FORMATS[w], True) for name in ("Qwen3-8B", "Qwen3-30B-A3B") for w in (8, 16)]


@pytest.mark.parametrize(("shape", "width", "form", "speculative"), BUILDS)
def test_it_compiles_without_a_spill_or_a_stack_frame(shape, width, form, speculative):
    spec = open_checkpoint(SHAPES / shape, "dummy").spec
    program = plan_unchecked(spec, Machine(132), width=width, speculative=speculative)
    assert_compiles_cleanly(DecodeBuild(program, beside_bf16(form)))


@pytest.mark.parametrize(("width", "speculative"), [(1, False), (16, True)])
@pytest.mark.parametrize(
    ("shape", "by_experts"), [("Llama-3.1-70B", False), ("Mixtral-8x7B", False), ("Mixtral-8x7B", True)]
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
