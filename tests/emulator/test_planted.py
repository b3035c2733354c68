"""Runs the small cases in planted/kernel.cu: each fault is reported, and the modelled instructions work."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from legato.backends.emulator.backend import EmulatorBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row, SamplingMetadata
from legato.checkpoint.checkpoint import open_checkpoint
from legato.emulator.build import find_compiler, is_clang
from legato.errors import KernelError

PLANTED = Path(__file__).parent / "planted"
CASES = re.findall(r"^  void (\w+)\(\)", (PLANTED / "kernel.cu").read_text(), re.MULTILINE)

UNORDERED_FETCH = r"warp 1 lane 0 .* reads word \d+ of mailbox .* write by SM 0 warp 1"

# What each report starts with, and what else it must say.
REPORTS = {
    "unfenced_source": (
        "missing proxy fence",
        r"warp 1 .* reads byte 0 of the \d+ in kv.* write by SM 1 warp 0",
    ),
    "unreleased_source": ("data race", r"bulk copy by .* in kv, and no release"),
    "unfenced_destination": ("missing proxy fence", r"copies over byte 20 of shared\.ring\[0\]"),
    "missing_barrier": ("data race", r"warp 1 lane 0 .* reads shared\.words\[3\].* write by SM 1 warp 0"),
    "missing_sync_warp": ("data race", r"warp 0 lane 1 .* reads shared\.words\[3\].* warp 0 lane 0"),
    "plain_read_across_sms": ("data race", r"reads word \d+ of mailbox \w+.* write by SM 0"),
    "missing_acquire": ("data race", UNORDERED_FETCH),
    "missing_barrier_after_acquire": ("data race", UNORDERED_FETCH),
    "missing_release": ("data race", UNORDERED_FETCH),
    "missing_barrier_before_release": ("data race", UNORDERED_FETCH),
    "fetch_before_any_publish": ("unwritten memory", r"fetches word \d+ of mailbox \w+ before any write"),
    "published_poison": ("unwritten memory", r"writes word 0 of mailbox"),
    "unawaited_tile": ("tile in flight", r"reads shared\.ring\[0\] without having waited"),
    "early_release": ("data race", r"copies over shared\.ring\[0\].* read by SM 1 warp 1"),
    "unexpected_bytes": (
        "deadlock",
        r"phase 0 of shared\.full\[0\], which lacks 0 of 1 arrivals and -16 bytes",
    ),
    "undrained_copy": ("exit with copies in flight", r"shared\.full\[0\]"),
    "over_arrival": ("mbarrier over-arrival", r"shared\.full\[1\]"),
    "uninitialised_mbarrier": ("unwritten memory", r"uses shared\.words\[0\]"),
    "unwritten_shared": ("unwritten memory", r"reads shared\.words\[9\]"),
    "poison_through_a_maximum": ("unwritten memory", r"writes word \d+ of mailbox"),
    "read_past_a_buffer": ("out-of-bounds access", "4 bytes at byte 12 of the 12 in queue_starts"),
    "post_before_a_buffer": ("out-of-bounds access", "byte -4 of the 8 in stalls"),
    "null_pointer": ("out-of-bounds access", "far from every buffer"),
    "copy_past_a_buffer": ("out-of-bounds access", "256 bytes at byte 0 of the 12 in queue_starts"),
    "write_past_shared": ("out-of-bounds access", r"byte (\d+) of the \1 in shared memory"),
    "index_past_an_array": ("out-of-bounds access", "indexes an array with 64"),
    "misaligned_global": ("misaligned access", r"16 bytes at byte 8 of the \d+ in embedding"),
    "misaligned_shared": ("misaligned access", r"8 bytes at shared\.words\[1\]"),
    "write_to_const": ("write to a const buffer", "in embedding"),
    "divide_by_zero": ("division by zero", "divides"),
    "lane_skips_a_collective": ("divergent warp", "warp 0 .*sync_warp"),
    "lanes_in_different_collectives": ("divergent warp", "calls warp_m.* waits in warp_m"),
    "mismatched_barrier": ("mismatched barrier", "barrier 1"),
    "warp_skips_a_barrier": ("deadlock", r"waits at barrier 0 with 352 of 384 threads \(11 warps"),
    "endless_loop": ("livelock", "keeps running"),
    "endless_poll": ("livelock", "keeps running"),
}


@pytest.fixture(scope="module")
def backend(tiny_model, tmp_path_factory):
    kernels = tmp_path_factory.mktemp("kernels")
    (kernels / "ptx").mkdir()
    shutil.copytree(PLANTED, kernels / "decode")
    (kernels / "decode/cases.cuh").write_text("".join(f"CASE({name})\n" for name in CASES))
    return EmulatorBackend(open_checkpoint(tiny_model("llama")), 1, 64, KernelOptions(2, kernels=kernels))


def run(backend, case):
    """Each launch of a backend has a schedule of its own."""
    return backend.logits(Row(0, [0]), [CASES.index(case)])[0]


@pytest.mark.parametrize("case", REPORTS)
def test_a_fault_is_reported_on_every_schedule(backend, case):
    if case in ("index_past_an_array", "misaligned_global") and is_clang(find_compiler()):
        pytest.skip("with clang++, indices go unchecked and vector loads may be split")
    kind, detail = REPORTS[case]
    task = re.escape(backend.program.describe(backend.program.queues[1][1]))
    for _ in range(1 if kind == "livelock" else 5):
        with pytest.raises(KernelError, match=f"(?s)^{kind}: .*{detail}") as report:
            run(backend, case)
        report.match(rf"SM 1 warp \d+ lane \d+ \(step 0, {task}")
    run(backend, "sound_hand_over")


@pytest.mark.parametrize("case", ["sound_hand_over", "sound_publication", "integer_like_poison"])
def test_a_sound_case_passes_on_every_schedule(backend, case):
    for _ in range(20):
        assert len(list(backend.decode(Row(0, [0]), CASES.index(case), 1, SamplingMetadata(1)))) == 1


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_a_report_names_the_source_line(backend):
    lines = (PLANTED / "kernel.cu").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, start=1) if "void write_to_const" in text)
    with pytest.raises(KernelError, match=rf"kernel\.cu:{line}\b"):
        run(backend, "write_to_const")


def test_posts_land_in_either_order_as_the_seed_decides(backend):
    def orders():
        backend.configure(backend.options)
        return [run(backend, "post_order")[0].item() for _ in range(100)]

    first = orders()
    assert set(first) == {0, 1}
    assert orders() == first


def test_ldmatrix_and_mma_multiply_all_sixteen_rows(backend):
    elements = backend.weights.packed["embedding"].data.view(torch.bfloat16)[:256].float()
    expected = elements.view(16, 16) @ elements[:128].view(16, 8) + 1
    torch.testing.assert_close(
        run(backend, "matrix_product")[:128].view(16, 8), expected, atol=1e-6, rtol=1e-6
    )
