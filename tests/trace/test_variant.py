import re

import pytest
from tiny_models import TINY, write_config

from legato.backends.megakernel.build import DecodeBuild
from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.abi import Arguments
from legato.plan.planner import plan
from legato.plan.program import Machine


@pytest.mark.parametrize("tracing", [False, True])
def test_only_the_tracing_kernel_reads_the_trace_arguments(tracing, tmp_path):
    program = plan(open_checkpoint(write_config(TINY["llama"], tmp_path), "dummy").spec, Machine(4))
    cubin = DecodeBuild(program, trace=tracing).compile()
    # With line information, a cubin carries the PTX that it was assembled from.
    read = {int(offset) for offset in re.findall(rb"ld\.param[^;]*\+(\d+)\]", cubin.image)}
    assert Arguments.mail.offset in read
    assert (Arguments.trace.offset in read) == tracing
    assert (Arguments.trace_clocks.offset in read) == tracing
    assert cubin.spill_bytes == 0  # a spill would distort what the trace measures
