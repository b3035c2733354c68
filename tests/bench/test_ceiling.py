import sys

import pytest
import torch

from legato.bench.ceiling import NEEDLE, READ_ENTRY, StreamingRead, ceiling_seconds
from legato.jit.bindings import device_attribute
from legato.jit.compiler import compile_kernel


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
def test_the_read_leaves_room_for_every_thread_of_an_sm():
    cubin = compile_kernel(READ_ENTRY, "")
    assert cubin.registers <= 32
    assert cubin.stack_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("buffer", [0, 1])
@pytest.mark.parametrize(("word", "found"), [(0, 1), (1_234_567, 1), (3_000_003, 1), (3_000_004, 0)])
def test_it_reads_both_buffers_and_no_further(buffer, word, found):
    memory = torch.zeros(2, 3_000_008, dtype=torch.int32, device="cuda")
    memory[buffer, word] = NEEDLE
    read = StreamingRead(*memory[:, :3_000_004])
    read.launch(blocks_per_sm=1, threads=256)
    assert read.found.item() == found


@pytest.mark.gpu
def test_the_ceiling_is_near_the_cards_bandwidth():
    weights = torch.randn(10**9, dtype=torch.bfloat16, device="cuda")
    rate = 3e9 / ceiling_seconds(weights, weight_bytes=2 * 10**9, kv_bytes=10**9)
    kilohertz, bits = (device_attribute(0, name) for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    peak = 2 * kilohertz * 1e3 * bits / 8
    assert 0.85 * peak < rate < peak
