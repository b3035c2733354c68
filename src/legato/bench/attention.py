"""Times `legato.ops.attention` beside cuDNN's, and its paged form beside the contiguous one."""

import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from rich import box
from rich.table import Table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from legato.errors import KernelError
from legato.ops import attention, paged_attention, write_pages
from legato.ops.kv_cache import page_slots
from legato.plan.abi import PAGE_POSITIONS, STRIP_POSITIONS

TOKENS = 16_384  # in each case, over all its sequences
HIDDEN = 2048  # over all heads
CASES = tuple(itertools.product((64, 128), (True, False), (1024, 4096, 16_384)))

_FLUSH_BYTES = 512 << 20  # clearing them empties L2, and lasts until the host has queued the next launch
_AGREEMENT = 0.02  # of two bf16 results, relative to their norm


@dataclass(frozen=True)
class AttentionTiming:
    head_dim: int
    causal: bool
    length: int
    seconds: dict[str, float]  # of "cudnn", "legato" and "paged"

    def tflops(self, runner: str) -> float:
        return 4 * TOKENS * HIDDEN * self.length / (2 if self.causal else 1) / self.seconds[runner] / 1e12

    @property
    def against_cudnn(self) -> float:
        return self.seconds["cudnn"] / self.seconds["legato"]

    @property
    def paging_cost(self) -> float:
        return self.seconds["paged"] / self.seconds["legato"] - 1


def time_attention(repeats: int) -> list[AttentionTiming]:
    """Every case, on the current GPU."""
    return [AttentionTiming(*case, median_seconds(_runners(*case), repeats)) for case in CASES]


def attention_table(timings: list[AttentionTiming]) -> Table:
    mean = statistics.geometric_mean(timing.against_cudnn for timing in timings)
    table = Table(
        title="Attention forward, TFLOP/s", caption=f"Geometric mean: {mean:.3f}x cuDNN", box=box.SIMPLE
    )
    for column in ("Head dim", "Mask", "Length", "Legato", "cuDNN", "vs cuDNN", "Paged", "Paged time"):
        table.add_column(column, justify="right")
    for timing in timings:
        ours, cudnn, paged = (f"{timing.tflops(runner):.0f}" for runner in ("legato", "cudnn", "paged"))
        case = str(timing.head_dim), "causal" if timing.causal else "none", f"{timing.length:,}"
        table.add_row(*case, ours, cudnn, f"{timing.against_cudnn:.2f}x", paged, f"{timing.paging_cost:+.1%}")
    return table


def median_seconds(runners: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """GPU time from a cold L2. Runners take turns in a rotating order, so they meet the same clocks."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    names = list(runners)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for turn in range(1 + repeats):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            flush.zero_()
            start.record()
            runners[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in events[name][1:]) / 1e3 for name in names}


def _runners(head_dim: int, causal: bool, length: int) -> dict[str, Callable[[], object]]:
    """Each has the same random inputs in its own layout, and is checked against the others."""
    shape = 3, TOKENS // length, length, HIDDEN // head_dim, head_dim
    q, k, v = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    queries, keys, values = (heads.transpose(1, 2).contiguous() for heads in (q, k, v))
    pages = _scattered_pages(k, v)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=causal).transpose(1, 2)

    runners: dict[str, Callable[[], object]] = {
        "legato": lambda: attention(q, k, v, causal),
        "paged": lambda: paged_attention(q.flatten(0, 1), *pages, causal),
    }
    expected = cudnn()
    for name, run in runners.items():
        error = (torch.as_tensor(run()).view(q.shape) - expected).norm() / expected.norm()
        if not error < _AGREEMENT:
            raise KernelError(f"{name} attention differs from cuDNN's by {error:.1%} at length {length}")
    return runners | {"cudnn": cudnn}


def _scattered_pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, length, heads, head_dim = k.shape
    order = torch.randperm(TOKENS // PAGE_POSITIONS, dtype=torch.int32)
    kv = k.new_empty(len(order), heads, PAGE_POSITIONS // STRIP_POSITIONS, 2, STRIP_POSITIONS, head_dim)
    write_pages(kv, page_slots(order.tolist(), TOKENS).cuda(), k.flatten(0, 1), v.flatten(0, 1))
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length
    return kv, order.view(batch, -1).cuda(), starts, starts.diff()
