"""Faults to plant in a copy of the kernels, to show that the oracle can fail."""

import ctypes
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiny_models import NEWER, TINY

from legato.emulator.launcher import EmulatorLauncher
from legato.jit.sources import PACKAGED_KERNELS

# The emulator's time grows with the rows of the matrices, so these have as few as will do.
_SMALL = {"hidden_size": 128, "intermediate_size": 32, "vocab_size": 131, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "attention_bias": True}
_WINDOW_IN_LAYER_1 = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}
MODELS = {
    "dense": TINY["qwen3"] | _SMALL | _WINDOW_IN_LAYER_1,
    "experts": TINY["olmoe"] | _SMALL | {"hidden_size": 64, "num_experts": 5, "num_experts_per_tok": 2},
}
MODELS["dense in 2 ranks"] = TINY["llama-biases"] | _SMALL | {"hidden_size": 64, "num_attention_heads": 2}
# Neighbours share a KV head, and the last rank holds no expert.
MODELS["experts in 4 ranks"] = TINY["mixtral"] | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 131,
}
MODELS["recurrent"] = (TINY | NEWER)["qwen3.5"] | _SMALL | {"hidden_size": 32, "attention_bias": False}
MODELS["recurrent"] |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
MODELS["recurrent"]["layer_types"] = ["linear_attention", "full_attention"]
SPLITS = {
    "dense in 2 ranks": {"tensor_parallel_size": 2, "num_sms": 2},
    "experts in 4 ranks": {"tensor_parallel_size": 4, "enable_expert_parallel": True, "num_sms": 1},
}


@dataclass(frozen=True)
class Fault:
    file: str  # in kernels/decode
    anchor: str  # must occur exactly once; a run of spaces matches any white space
    replacement: str  # of the expression between the anchor's two $, or else of all of it
    departs: tuple[int, str] | None = None  # the layer and op to blame, for a fault of arithmetic
    caught_by: str = ""  # the start of a check's name, where only that one can see it
    model: str = "dense"  # of MODELS
    position: int = 8  # to decode across; a step at 256 costs the emulator several times as much
    says: str = ""  # a pattern in the failure's detail


_TERMS = """words, present ? low_bits(RANKS) : 0, me.tag(task.source_tag),
    [&](int rank) { return InboxAddress<ulonglong2>(me.args, rank, terms_offset(task, row, output)); }"""
_POST = "(reinterpret_cast<Words*>(args.outboxes[rank] + offset), words)"

# fmt: off
FAULTS = {
    # Synchronisation
    "removed wait for a tile": Fault(
        "runtime/consumer.cuh", "ptx::try_wait(shared.full[place.index], place.parity)", "true"),
    "removed wait for an activation": Fault(
        "runtime/consumer.cuh", "ptx::ballot(any) == 0", "true"),
    "removed wait for the last step's KV": Fault(
        "runtime/producer.cuh", "ptx::load_acquire(shared.sealed_steps) >= step + SPECULATIVE", "true"),
    "removed wait for a free slot": Fault(
        "runtime/producer.cuh", "ptx::try_wait(shared.empty[next.index], next.parity ^ 1)", "true"),
    "wrong mbarrier phase": Fault(
        "../common/ring.cuh", "parity ^= 1", "parity = 1"),
    "missing barrier after a GEMV": Fault(
        "ops/gemv.cuh", "$me.sync()$; const Task& renewed", "void()"),
    "slot released early": Fault(
        "runtime/consumer.cuh", "$ptx::sync_warp()$; if (lane == 0)", "void()"),
    "hang": Fault(  # stage 11 is GATE_UP of layer 1
        "runtime/consumer.cuh", "activation_word(value, $tag(task.target_tag)$)",
        "7 * (task.stage == 11) + tag(task.target_tag)", says=r"^deadlock.*\n.* DOWN of layer 1"),
    # Arithmetic
    "off-by-one causal mask": Fault(
        "ops/attention/context.cuh", "&& position <= $newest$;", "newest + 1", (0, "ATTEND")),
    "off-by-one window": Fault(
        "ops/attention/context.cuh", "first - window_of(task) + 1", "first - window_of(task) + 2",
        (1, "ATTEND"), caught_by="after prefill"),
    "wrong RoPE pair": Fault(
        "ops/attention/heads.cuh", "float4 unrotated = $low$;", "float4{low.y, low.x, low.w, low.z}",
        (0, "ATTEND")),
    "splits merged without their maxima": Fault(
        "ops/merge.cuh", "ptx::exp2(softmax.x - ordered_value(ptx::warp_max(ordered_bits(softmax.x))))",
        "weighs", (0, "MERGE"), caught_by="after prefill", position=256),
    "dropped bias": Fault(
        "ops/gemv.cuh", "task.bias != NONE", "task.bias != NONE && task.stage != 10", (1, "OUT")),
    # Batches
    "counter that ignores the step": Fault(
        "runtime/consumer.cuh", "(step + 1) * task.arrivals", "task.arrivals", caught_by="batch"),
    "another order of sums in a batch": Fault(
        "ops/gemv/pairs.cuh", "ptx::mma(first[t], x[0][i], weights[t][i].x, weights[t][i].y)",
        "[&](int j) { ptx::mma(first[t], x[0][j], weights[t][j].x, weights[t][j].y); }(i ^ 2 * (WIDTH > 1))",
        (2, "HEAD"), caught_by="batch"),
    # Experts
    "removed wait for the routing": Fault(
        "ops/gemv.cuh", "ptx::try_wait(me.shared.routed, me.routing_parity ^ 1)", "true", model="experts"),
    "an expert that is never routed to": Fault(
        "ops/route.cuh", "keys[i] = expert_at(i) < $EXPERTS$", "EXPERTS - 1",
        caught_by="routing", model="experts"),
    "expert weights renormalised": Fault(
        "ops/route.cuh", "if constexpr ($!RENORMALIZE$)", "false", (0, "ROUTE"), model="experts"),
    # Ranks
    "sum that does not wait for the last rank": Fault(
        "ops/all_reduce.cuh", f"me.receive({_TERMS})",
        """[&](auto& all, u32 wanted, u32 tag, auto at) {
             me.receive(all, wanted >> 1, tag, at);
             if (wanted) all[RANKS - 1] = poll(at(RANKS - 1));
           }""" + f"({_TERMS})",
        model="dense in 2 ranks"),
    "terms posted at GPU scope": Fault(
        "runtime/ranks.cuh", f"ptx::post<ptx::Scope::RANKS>{_POST}", f"ptx::post{_POST}",
        model="dense in 2 ranks",
        says=r"^wrong scope: SM \d of rank \d .*EMBED of layer 0.* mailbox terms 0 from rank"),
    "one rank's sums off by a thousandth": Fault(
        "ops/all_reduce.cuh", "float2 y = $partials(words[0])$;",
        "float2{partials(words[0]).x * (me.args.rank == 1 ? 1.001f : 1.0f), partials(words[0]).y}",
        caught_by="ranks agree", model="dense in 2 ranks", says="residual of rank 1 differs"),
    "missing zero term": Fault(
        "ops/gemv.cuh", "post_zero_terms(me, task, row)", "void()", model="experts in 4 ranks",
        says=r"^deadlock.*\n.* of rank \d .*SUM_DOWN of layer 0.* terms 0 from rank 3 in the inbox"),
    "sum doubled on one rank": Fault(
        "ops/all_reduce.cuh", "add_to_residual(me, task, row, output, $y$,",
        "float2{y.x * (1 + (me.args.rank == 1 && task.stage == 21)), y.y}",
        (1, "SUM_DOWN"), model="experts in 4 ranks"),
    # Recurrent state
    "a matrix that never decays": Fault(
        "ops/delta.cuh", "scaled(runs[run], decay)", "runs[run]", (0, "DELTA"), model="recurrent"),
    "accepted drafts that miss the matrix": Fault(
        "ops/delta.cuh", "u32(stored + i) % LOG_POSITIONS", "u32(stored + min(i, 0)) % LOG_POSITIONS",
        caught_by="speculation", model="recurrent"),
    # Sampling
    "noise that ignores the position": Fault(
        "sampling/logits.cuh", "sampling.seed, $sampling_position(me, row)$", "0", caught_by="sampling"),
    "wrong token fed back": Fault(
        "ops/sample.cuh", "int token = $winner.token$;", "winner.token / 2", caught_by="sampling"),
    "the last step's mask": Fault(
        "sampling/masks.cuh", "!ptx::ballot(any_bit_of(words) >> MASK_TAG_SHIFT)",
        "words = {u16(words.x), u16(words.y), u16(words.z), u16(words.w)}, true", caught_by="sampling"),
    "off-by-one top-k": Fault(
        "sampling/filter.cuh", "top_k_floor(grid, $sampling.top_k$,", "sampling.top_k - 1",
        caught_by="sampling"),
    "top-p of the wrong total": Fault(
        "sampling/filter.cuh", "sampling.top_p * float(heard.sum(3))", "sampling.top_p * MASS_OF_TOP",
        caught_by="sampling"),
}
# fmt: on

# The emulator must not take the switch for memory of the GPU.
_SWITCH = """extern "C" { __attribute__((visibility("default"))) int planted_fault = -1; }
__attribute__((noinline, no_sanitize("thread"))) static bool is_planted(int index) {
  return index == planted_fault;
}
"""


def copy_kernels(folder: Path) -> Path:
    return Path(shutil.copytree(PACKAGED_KERNELS, folder / "kernels"))


def plant(fault: Fault, folder: Path) -> Path:
    """A copy of the kernels, in `folder`, with this fault."""
    kernels = copy_kernels(folder)
    _patch(kernels, fault, lambda _: fault.replacement)
    return kernels


def plant_all(folder: Path, faults: dict[str, Fault] = FAULTS) -> Path:
    """A copy for the emulator with all faults, each off unless `switch_on` names it. So they share builds."""
    kernels = copy_kernels(folder)
    for index, fault in enumerate(faults.values()):
        _patch(kernels, fault, partial("(is_planted({}) ? ({}) : ({}))".format, index, fault.replacement))
    entry = kernels / "decode" / "kernel.cu"
    entry.write_text(_SWITCH + entry.read_text())
    return kernels


def switch_on(name: str, monkeypatch, faults: dict[str, Fault] = FAULTS) -> None:
    start = EmulatorLauncher.start

    def start_with_fault(launcher, ranks):
        ctypes.c_int.in_dll(launcher._library, "planted_fault").value = [*faults].index(name)
        start(launcher, ranks)

    monkeypatch.setattr(EmulatorLauncher, "start", start_with_fault)


def _patch(kernels: Path, fault: Fault, change: Callable[[str], str]) -> None:
    source = kernels / "decode" / fault.file
    parts = fault.anchor.split("$") if "$" in fault.anchor else ("", fault.anchor, "")
    pattern = "".join("({})".format(r"\s+".join(map(re.escape, re.split(r"\s+", part)))) for part in parts)

    def patched(found: re.Match) -> str:
        return found[1].replace("if constexpr", "if") + change(found[2]) + found[3]

    text, count = re.subn(pattern, patched, source.read_text())
    assert count == 1, f"{fault.file} has {fault.anchor!r} {count} times, not once: update the fault"
    source.write_text(text)
