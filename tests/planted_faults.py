"""Faults to plant in a copy of the kernels, to show that the oracle can fail."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from legato.jit.sources import PACKAGED_KERNELS


@dataclass(frozen=True)
class Fault:
    file: str  # in kernels/decode
    anchor: str  # must occur exactly once; a run of spaces matches any white space
    replacement: str
    departs: tuple[int, str] | None = None  # the layer and op to blame, for a fault of arithmetic
    caught_by: str = ""  # the start of a check's name, where only that one can see it
    model: str = "llama"


# fmt: off
FAULTS = {
    # Synchronisation
    "removed wait for a tile": Fault(
        "consumer.cuh", "ptx::try_wait(shared.full[ring.slot], ring.lap_parity)", "true"),
    "removed wait for an activation": Fault("consumer.cuh", "!is_fresh(words[i], tag)", "false"),
    "removed wait for the last step's KV": Fault(
        "producer.cuh", "ptx::load_acquire(shared.sealed_steps) >= step", "true", caught_by="stress"),
    "wrong mbarrier phase": Fault("shared.cuh", "lap_parity ^= 1;", "lap_parity = 1;"),
    "missing barrier after a product": Fault(
        "project.cuh", "me.sync(); if (finishes)", "if (finishes)"),
    "slot released early": Fault(
        "consumer.cuh", "ptx::sync_warp(); if (lane == 0)", "if (lane == 0)"),
    "removed wait for a free slot": Fault(
        "producer.cuh", "ptx::try_wait(shared.empty[next.slot], next.lap_parity ^ 1)", "true"),
    "slot released by one warp for all": Fault(
        "kernel.cu", "shared.empty[slot], CONSUMER_WARPS", "shared.empty[slot], 1"),
    "hang": Fault(
        "project.cuh", "me.tag(task.source_tag)",
        "me.tag(task.source_tag) + (task.op == Op::DOWN && task.layer == 1)"),
    # Arithmetic
    "off-by-one causal mask": Fault(
        "attend.cuh", "position <= context.newest", "position <= context.newest + 1", (0, "ATTEND")),
    "off-by-one window": Fault(
        "context.cuh", "position - task.window + 1", "position - task.window + 2", (1, "ATTEND"),
        caught_by="after prefill", model="qwen3"),
    "wrong RoPE pair": Fault(
        "attend.cuh", "float4 unturned = low;", "float4 unturned = {low.y, low.x, low.w, low.z};",
        (0, "ATTEND")),
    "splits merged without their maxima": Fault(
        "merge.cuh", "ptx::exp2(softmax.x - max_lanes<LANES>(softmax.x))", "1.0f", (0, "MERGE"),
        caught_by="after prefill"),
    "dropped bias": Fault(
        "project.cuh", "task.bias != NONE", "task.bias != NONE && (task.op != Op::OUT || task.layer != 2)",
        (2, "OUT"), model="llama-biases"),
    "wrong sigmoid": Fault("project.cuh", "-LOG2_E * y.x", "-y.x", (0, "GATE_UP")),
    "norm over the wrong width": Fault("project.cuh", "1.0f / HIDDEN", "1.0f / (HIDDEN + 32)", (0, "QKV")),
    # Sampling
    "noise that ignores the position": Fault(
        "sample.cuh", "args.seed, me.position()", "args.seed, 0", caught_by="sampling"),
    "wrong token fed back": Fault(
        "sample.cuh", "me.token = winner.token;", "me.token = winner.token / 2;", caught_by="sampling"),
}
# fmt: on


def copy_kernels(folder: Path) -> Path:
    return Path(shutil.copytree(PACKAGED_KERNELS, folder / "kernels"))


def plant(fault: Fault, folder: Path) -> Path:
    """A copy of the kernels, in `folder`, with this fault."""
    kernels = copy_kernels(folder)
    source = kernels / "decode" / fault.file
    pattern = r"\s+".join(map(re.escape, fault.anchor.split()))
    patched, count = re.subn(pattern, lambda _: fault.replacement, source.read_text())
    assert count == 1, f"{fault.file} has {fault.anchor!r} {count} times, not once: update the fault"
    source.write_text(patched)
    return kernels
