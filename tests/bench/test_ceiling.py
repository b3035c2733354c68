import sys

import pytest
import torch

from legato.bench.ceiling import NEEDLE, ReadBuild, StreamingRead, ceiling_seconds, fraction_that_fits
from legato.errors import DeviceError
from legato.jit.bindings import device_attribute


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
def test_the_read_leaves_room_for_every_thread_of_an_sm():
    cubin = ReadBuild().compile()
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


def test_the_read_shrinks_to_fit_but_never_towards_the_cache():
    assert fraction_that_fits(10**6, free=10**7) == fraction_that_fits(15 * 10**9, free=60 * 10**9) == 1
    assert fraction_that_fits(16 * 10**9, free=5 * 10**9) == 0.25
    with pytest.raises(DeviceError, match=r"takes 1\.25 GB of GPU memory, and 1\.20 GB is free"):
        fraction_that_fits(16 * 10**9, free=12 * 10**8)


@pytest.mark.gpu
@pytest.mark.parametrize("free", [10**10, 2 * 10**9])
def test_the_ceiling_is_near_the_cards_bandwidth(free, monkeypatch, alone):
    alone()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    rate = 3e9 / ceiling_seconds(torch.device("cuda", 0), weight_bytes=2 * 10**9, kv_bytes=10**9)
    kilohertz, bits = (device_attribute(0, name) for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    peak = 2 * kilohertz * 1e3 * bits / 8
    assert 0.85 * peak < rate < peak
