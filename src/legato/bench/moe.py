"""Times `legato.ops.moe` beside sorting plus torch's grouped matmul, each in a CUDA graph."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from rich.table import Table
from torch import Tensor

from legato.bench.op_timing import median_seconds, require_agreement
from legato.bench.table import table_of
from legato.executor.layers.experts import group_by_expert
from legato.ops import moe

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8  # Qwen3-30B-A3B's
CASES = tuple(itertools.product((128, 1024, 8192), (False, True)))

_EXPERT_WEIGHTS = 3 * HIDDEN * INTERMEDIATE


@dataclass(frozen=True)
class MoeTiming:
    tokens: int
    skewed: bool
    experts_used: int
    largest_group: int
    seconds: dict[str, float]  # of "torch" and "legato"

    @property
    def against_torch(self) -> float:
        return self.seconds["torch"] / self.seconds["legato"]

    @property
    def tflops(self) -> float:
        return 2 * self.tokens * TOP_K * _EXPERT_WEIGHTS / self.seconds["legato"] / 1e12

    @property
    def weight_bytes_per_second(self) -> float:
        return 2 * self.experts_used * _EXPERT_WEIGHTS / self.seconds["legato"]


def time_moe(repeats: int) -> list[MoeTiming]:
    """Every case, on the current GPU."""
    generator = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device="cuda")
    matrices = (
        normal(EXPERTS, 2 * INTERMEDIATE, HIDDEN).mul_(0.02),
        normal(EXPERTS, HIDDEN, INTERMEDIATE).mul_(0.02),
    )
    timings = []
    for tokens, skewed in CASES:
        expert_ids, weights = draw_routing(tokens, skewed, generator)
        x = normal(tokens, HIDDEN)
        runners = _runners(x, expert_ids, weights, *matrices)
        sizes = expert_ids.flatten().bincount()
        groups = int(sizes.count_nonzero()), int(sizes.max())
        timings.append(MoeTiming(tokens, skewed, *groups, median_seconds(runners, repeats)))
    return timings


def moe_table(timings: list[MoeTiming]) -> Table:
    rows = [
        {
            "Tokens": f"{timing.tokens:,}",
            "Routing": "skewed" if timing.skewed else "even",
            "Largest group": f"{timing.largest_group:,}",
            "Legato": f"{timing.seconds['legato'] * 1e6:,.0f}",
            "torch": f"{timing.seconds['torch'] * 1e6:,.0f}",
            "vs torch": f"{timing.against_torch:.2f}x",
            "TFLOP/s": f"{timing.tflops:.0f}",
            "TB/s": f"{timing.weight_bytes_per_second / 1e12:.2f}",
        }
        for timing in timings
    ]
    return table_of(rows, "A layer of experts, in microseconds")


def draw_routing(tokens: int, skewed: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Distinct experts for each token. They are equally likely, or if `skewed` follow Zipf's law."""
    popularity = 1 + torch.randperm(EXPERTS, generator=generator, device=generator.device)
    odds = popularity.float() ** (-1 if skewed else 0)
    expert_ids = odds.expand(tokens, -1).multinomial(TOP_K, generator=generator)
    return expert_ids, torch.randn(tokens, TOP_K, generator=generator, device=generator.device).softmax(1)


def sorted_and_grouped(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """The peer, which never waits for the device either."""
    choices, bounds = group_by_expert(expert_ids, len(down))
    ends = bounds[1:].int()
    gates, ups = F.grouped_mm(x[choices // expert_ids.shape[1]], gate_up.mT, offs=ends).chunk(2, dim=1)
    grouped = F.grouped_mm(F.silu(gates) * ups, down.mT, offs=ends)
    places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=x.device))
    return torch.bmm(weights.to(x.dtype)[:, None], grouped[places].view(*weights.shape, -1))[:, 0]


def graphed(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()

    def replay() -> Tensor:
        graph.replay()
        return outputs

    return replay


def _runners(*arguments: Tensor) -> dict[str, Callable[[], Tensor]]:
    """They are checked against each other. The caller must keep `arguments` alive."""
    calls = {"legato": partial(moe, *arguments), "torch": partial(sorted_and_grouped, *arguments)}
    runners = {name: graphed(call) for name, call in calls.items()}
    expected = runners["torch"]().float()
    require_agreement(runners["legato"](), expected, f"legato.ops.moe at {len(expected)} tokens")
    return runners
