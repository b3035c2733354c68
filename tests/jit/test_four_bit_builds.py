"""The decode kernel with four-bit codecs, compiled as an H100 would get it."""

import pytest
from four_bit_tiles import FOUR_BIT
from jit.test_decode_kernel import ALL, SHAPES, assert_compiles_cleanly

from legato.backends.megakernel.build import DecodeBuild, fitted
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.spec import Split
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.codecs import BF16
from legato.weights.codecs.lossless import LOSSLESS

# All but the first are left to `make nvrtc`. The second needs the most registers.
BUILDS = [
    ("Qwen3-8B", "int4_128_zeros", 1, False, Split()),
    ("Qwen3-30B-A3B", "int4_32_zeros_float16", 16, True, Split()),
    ("Qwen3-30B-A3B", "int4_32_zeros_float16", 8, True, Split()),
    ("Qwen3-30B-A3B", "int4_128_zeros", 1, False, Split()),
    ("Qwen3-8B", "int4_128_zeros", 8, False, Split()),
    ("Qwen3-8B", "nvfp4", 16, True, Split()),
    ("Qwen3.6-27B", "int4_128_float16", 1, False, Split()),
    ("Llama-3.1-70B", "int4_32_zeros_float16", 1, False, Split()),
    ("Llama-3.1-70B", "nvfp4", 8, True, Split()),
    ("gemma-4-26B-A4B", "int4_32", 16, True, Split()),
    ("Qwen3-8B", "int4_32_zeros_float32", 16, True, Split()),
    ("gpt-oss-20b", "mxfp4", 1, False, Split()),
    ("gpt-oss-120b", "mxfp4", 16, True, Split()),
    ("Mixtral-8x7B", "int4_128_zeros_float16", 16, True, Split(8, by_experts=True)),
]


@pytest.mark.parametrize(("shape", "name", "width", "speculative", "split"), BUILDS[: None if ALL else 1])
def test_it_compiles_without_a_spill_or_a_stack_frame(shape, name, width, speculative, split):
    codecs = BF16, LOSSLESS, FOUR_BIT[name]
    spec = open_checkpoint(SHAPES / shape, "dummy").with_scheme(FOUR_BIT[name].scheme).shard_spec(split)
    program = plan_unchecked(spec, fitted(Machine(132), codecs), width=width, speculative=speculative)
    assert_compiles_cleanly(DecodeBuild(program, codecs))
