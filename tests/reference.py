"""The judge of all logits: plain transformers, with none of Legato's arithmetic or loading."""

from functools import lru_cache
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from legato.oracle.routing import forced_routing, recorded_routing

# How many times the error of transformers' own bf16 run is allowed.
MEDIAN_ALLOWANCE = 2
MAXIMUM_ALLOWANCE = 3


def reference_logits(folder, token_ids, dtype, device="cpu", routes=None) -> torch.Tensor:
    """Teacher-forced logits, computed in `dtype` on `device`: float32 [len, vocab] on the CPU.

    `routes` forces the choice of experts: int [len, layer, chosen], with -1 for dense layers.
    """
    return _run(folder, token_ids, dtype, device, routes).logits.clone()


def reference_routes(folder, token_ids, dtype, device="cpu") -> torch.Tensor:
    """The experts that transformers chooses, best first, in the form of `routes`."""
    return _run(folder, token_ids, dtype, device, None).routes.clone()


def reference_router_logits(folder, token_ids, dtype, device="cpu", routes=None) -> torch.Tensor:
    """float32 [len, layer, expert], with zeros for dense layers.

    Given `routes`, each router sees the input that follows from those choices in the layers before it.
    """
    return _run(folder, token_ids, dtype, device, routes).router_logits.clone()


class _Run(NamedTuple):
    logits: torch.Tensor
    routes: torch.Tensor
    router_logits: torch.Tensor


def _run(folder, token_ids, dtype, device, routes):
    if routes is not None:
        routes = tuple(tuple(map(tuple, position)) for position in torch.as_tensor(routes).tolist())
    return _cached_run(str(folder), tuple(map(int, token_ids)), dtype, str(device), routes)


@lru_cache(maxsize=32)
def _cached_run(folder, token_ids, dtype, device, routes):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    forced = None if routes is None else torch.tensor(routes)
    with torch.no_grad(), forced_routing(model, forced), recorded_routing(model) as records:
        logits = model(torch.tensor([token_ids], device=device), use_cache=False).logits[0].float().cpu()
    count, chosen = next(((r.logits.shape[1], r.routes.shape[1]) for r in records.values()), (0, 0))
    places = len(token_ids), model.config.num_hidden_layers
    run = _Run(logits, torch.full((*places, chosen), -1), torch.zeros(*places, count))
    for layer, record in records.items():
        run.routes[:, layer], run.router_logits[:, layer] = record.routes.cpu(), record.logits.cpu()
    return run


def relative_errors(logits, exact) -> torch.Tensor:
    """Each position's distance from the exact logits, as a share of their length."""
    return (logits.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)


def assert_within_tolerance(logits, folder, token_ids, start=0, routes=None):
    """`logits` are those of positions `start` and on, to the end of `token_ids`; `routes` start at 0."""
    exact = reference_logits(folder, token_ids, torch.float32, routes=routes)[start:]
    assert logits.shape == exact.shape, f"logits are {tuple(logits.shape)}, not {tuple(exact.shape)}"
    errors = relative_errors(logits, exact)
    usual = relative_errors(reference_logits(folder, token_ids, torch.bfloat16, routes=routes)[start:], exact)
    assert errors.isfinite().all(), f"logits at position {start + errors.argmax()} are not finite"
    assert errors.median() <= MEDIAN_ALLOWANCE * usual.median(), (
        f"the median error is {errors.median():.2e}, and {usual.median():.2e} for transformers in bf16"
    )
    assert errors.max() <= MAXIMUM_ALLOWANCE * usual.max(), (
        f"the error at position {start + errors.argmax()} is {errors.max():.2e}, "
        f"and at most {usual.max():.2e} for transformers in bf16"
    )
