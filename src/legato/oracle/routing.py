"""Watches or dictates the experts that a transformers model selects.

Near-ties flip experts, so arithmetic is judged with the routing forced, and the routing apart.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Routing(NamedTuple):
    """What one layer's router did."""

    logits: Tensor  # float32 [position, expert]
    routes: Tensor  # int64 [position, top-k]


def routers(module: nn.Module) -> dict[int, nn.Module]:
    """By layer index, the routers of a transformers model or of one of its layers."""
    layers = [layer for layer in module.modules() if type(layer).__name__.endswith("DecoderLayer")]
    return {
        _index_of(layer): part
        for layer in layers
        for part in layer.modules()
        if type(part).__name__.endswith("Router")
    }


def _index_of(layer: nn.Module) -> int:
    """Its mixer knows it, for the cache."""
    indices = (getattr(part, "layer_idx", None) for part in layer.modules())
    return next(int(index) for index in indices if index is not None)


@contextmanager
def forced_routing(module: nn.Module, routes: Tensor | None) -> Iterator[None]:
    """Have a model, or one of its layers, use the experts `routes[position, layer]`; None leaves it free.

    Only the result of each router's top-k is replaced, so the experts' weights follow its own formula.
    Each forward pass must cover all of the positions. The entries of dense layers are ignored.
    """
    with ExitStack() as undo:
        if routes is not None:
            for layer, router in routers(module).items():
                router.forward = _ForcedTopK(routes[:, layer]).around(router.forward)
                undo.callback(delattr, router, "forward")
        yield


@contextmanager
def recorded_routing(module: nn.Module) -> Iterator[dict[int, Routing]]:
    """By layer index, what each router did in the latest forward pass."""
    records: dict[int, Routing] = {}
    projected: list[Tensor] = []  # Gemma's router gives probabilities, and has its logits in a module

    def record(layer: int, router: nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        # Older versions of transformers have Granite's router return these in reverse.
        logits, _, routes = outputs if outputs[0].is_floating_point() else outputs[::-1]
        records[layer] = Routing((projected.pop() if projected else logits).float(), routes)

    with ExitStack() as undo:
        for layer, router in routers(module).items():
            undo.enter_context(router.register_forward_hook(partial(record, layer)))
            if isinstance(inner := getattr(router, "proj", None), nn.Module):
                undo.enter_context(inner.register_forward_hook(lambda *call: projected.append(call[2])))
        yield records


class _ForcedTopK(TorchFunctionMode):
    def __init__(self, routes: Tensor) -> None:
        super().__init__()
        self._routes = routes

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def forced(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return forced

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, routes = args[0], self._routes.to(result.indices)
        if routes.shape != result.indices.shape:
            raise ValueError(f"a layer's routes are {tuple(routes.shape)}, not {tuple(result.indices.shape)}")
        if not ((routes >= 0) & (routes < scores.shape[-1])).all():
            raise ValueError(f"routes must name experts from 0 to {scores.shape[-1] - 1}")
        return scores.gather(-1, routes), routes
