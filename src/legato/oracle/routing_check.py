"""Judges the choice of experts, which the checks of arithmetic take as given."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.oracle.reference import Answers
from legato.oracle.report import FirstMismatch, Outcome, Status


class Routes(NamedTuple):
    """The experts that a backend chose, up to the end of a run."""

    experts: Tensor  # int64 [position from 0, layer, chosen], with -1 where none was recorded
    offered: int  # how many experts each layer has

    @property
    def valid(self) -> Tensor:
        """[position, layer]: whether the choice is of distinct experts that exist."""
        ordered = self.experts.sort(dim=2).values
        return (
            (ordered[..., 0] >= 0) & (ordered[..., -1] < self.offered) & (ordered.diff(dim=2) > 0).all(dim=2)
        )


def usable_routes(routes: Routes | None) -> Tensor | None:
    """For the reference to follow. The lowest experts stand in where there is no valid choice."""
    if routes is None:
        return None
    lowest = torch.arange(routes.experts.shape[2], device=routes.experts.device)
    return torch.where(routes.valid[..., None], routes.experts, lowest)


class _Choices(NamedTuple):
    """One layer's, each a row for a position."""

    valid: Tensor
    selected: Tensor  # bool [position, expert]
    exact: Tensor  # the router's logits
    bf16: Tensor

    @property
    def shortfall(self) -> Tensor:
        """How far the worst chosen expert trails the best of the others in float32."""
        best_other = self.exact.masked_fill(self.selected, -torch.inf).amax(dim=1)
        return best_other - self.exact.masked_fill(~self.selected, torch.inf).amin(dim=1)

    def faults(self, router: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield ~self.valid, "its experts are missing, repeated or out of range"
        # Two logits are nearly tied if they could swap by each moving as far as any does in bf16.
        near = 2 * (self.bf16 - self.exact).abs().max()
        yield self.shortfall > near, f"an expert that was passed over leads by more than {near:.1e}"
        # Only equal rows are sure to tie in every arithmetic.
        kinds = torch.unique(router.float(), dim=0, return_inverse=True)[1]
        lower_twins = (kinds[:, None] == kinds).tril(-1).float()
        passed_over = (self.selected.float() @ lower_twins > 0) & ~self.selected
        yield passed_over.any(dim=1), "a tie did not go to the lowest expert"


def check_routing(checkpoint: Checkpoint, runs: Mapping[range, tuple[Routes, Answers]]) -> Outcome:
    """Each of the reference's routers saw the input that follows from the backend's earlier choices."""
    total = matches = 0
    for run, (routes, (exact, bf16)) in runs.items():
        valid, usable = routes.valid, usable_routes(routes)
        assert usable is not None
        for layer, logits in exact.router_logits.items():
            # A prefill stops short of the last layer's experts.
            first = run.start if layer == len(checkpoint.spec.layers) - 1 else 0
            selected = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, usable[:, layer], True)
            parts = valid[:, layer], selected, logits, bf16.router_logits[layer]
            choices = _Choices(*(part[first:] for part in parts))
            for flags, evidence in choices.faults(checkpoint.tensor(f"layers.{layer}.router", logits.device)):
                if flags.any():
                    return _failure(run, first + int(flags.nonzero()[0]), layer, evidence)
            total += run.stop - first
            matches += int((choices.shortfall <= 0).sum())
    detail = f"{matches:,} of {total:,} choices are float32's" + "; the rest nearly tie" * (matches < total)
    return Outcome(Status.PASSED, detail, {"choices": total, "matches": matches})


def _failure(run: range, position: int, layer: int, evidence: str) -> Outcome:
    who = "the prefill" if position < run.start else "decode"
    departure = FirstMismatch(position, layer, ("ROUTER", "ROUTE"), evidence)
    return Outcome(Status.FAILED, f"{who} chose wrongly at position {position}", departure=departure)
