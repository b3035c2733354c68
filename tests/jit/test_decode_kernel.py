"""The real decode kernel, compiled as an H100 would get it."""

from pathlib import Path

import pytest

from legato.checkpoint.checkpoint import open_checkpoint
from legato.jit.compiler import compile_kernel
from legato.jit.header import DECODE_ENTRY, decode_header
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
BATCHED = ("Llama-3.2-1B", "Qwen3-8B", "Qwen3-30B-A3B")
BUILDS = [(folder.name, 1) for folder in sorted(SHAPES.iterdir())]
BUILDS += [(name, width) for name in BATCHED for width in (8, 16)]


@pytest.mark.parametrize(("shape", "width"), BUILDS)
def test_it_compiles_without_a_spill_or_a_stack_frame(shape, width):
    program = plan_unchecked(open_checkpoint(SHAPES / shape, "dummy").spec, Machine(132), width=width)
    cubin = compile_kernel(DECODE_ENTRY, decode_header(program))
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
    assert "warning" not in cubin.log
    assert "setmaxnreg ignored" not in cubin.log
