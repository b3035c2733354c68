"""Reads what each op handed on in a backend's last step, on every rank, padded only at the end."""

from collections.abc import Callable

import torch
from torch import Tensor

from legato.backends.kernel_backend import KernelBackend
from legato.backends.kernel_variant import Variant
from legato.backends.protocol import Backend
from legato.backends.ranks.group import mirrored
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.spec import ExpertsSpec
from legato.oracle.taps import Activations
from legato.plan.abi import SUMS, Op, Task


@mirrored
def from_mailboxes(backend: KernelBackend, row: int) -> list[Activations]:
    """Of a build with `keep_activations` and `record_routes`. The logits are in no mailbox."""
    variant = backend.variant
    found = {(0, Op.EMBED): variant.read_mailbox("layers.0.stream", row)}
    for index, layer in enumerate(variant.program.spec.layers):
        at = f"layers.{index}."
        for op, kind in ((Op.QKV, "qkv"), (Op.ATTEND, "attended"), (Op.OUT, "mixed")):
            found[index, op] = variant.read_mailbox(at + kind, row)
        stream = variant.read_mailbox(f"layers.{index + 1}.stream", row)
        if isinstance(layer.mlp, ExpertsSpec):
            assert backend.routes is not None
            slots, routes = variant.read_mailbox(at + "chosen", row), backend.routes[-1, index, row]
            found[index, Op.ROUTER] = _tagged_sums(variant, at + "scores", row)
            found[index, Op.EXPERT_GATE_UP] = _gapless(slots, routes, layer.mlp, backend.group.rank)
            found[index, Op.EXPERT_DOWN] = stream
        else:
            found[index, Op.GATE_UP] = variant.read_mailbox(at + "gated", row)
            found[index, Op.DOWN] = stream
    return _of_every_rank(backend, found)


@mirrored
def last_streams(backend: KernelBackend) -> Tensor:
    """[rank, width]: the residual stream after the last layer, which even a plain build keeps."""
    return torch.stack([*backend.group.gather(backend.read_mailbox("stream"))])


def from_observer(backend: TorchBackend, run: Callable[[], object]) -> list[Activations]:
    """Of the last row that `run` has the backend decode."""
    _start_observing(backend)
    run()
    return _stop_observing(backend)


class _Keeper:
    """The torch backend's one worker runs each op as one task."""

    def __init__(self, backend: TorchBackend) -> None:
        self.found: Activations = {}
        self._layers, self._rank = backend.program.spec.layers, backend.group.rank
        self._latest = 0, Op.EMBED

    def __call__(self, task: Task, produced: Tensor | None) -> None:
        if produced is None:
            return
        if task.op is Op.EXPERT_GATE_UP:
            experts = self._layers[task.layer].mlp
            assert isinstance(experts, ExpertsSpec)
            produced = _gapless(produced, self.found[task.layer, Op.ROUTE], experts, self._rank)
        if task.op not in SUMS:  # as in the kernel's mailboxes, a sum stands in for the terms before it
            self._latest = task.layer, task.op
        self.found[self._latest] = produced.to(torch.float32, copy=True)


@mirrored
def _start_observing(backend: TorchBackend) -> None:
    backend.observer = _Keeper(backend)


@mirrored
def _stop_observing(backend: TorchBackend) -> list[Activations]:
    keeper, backend.observer = backend.observer, None
    assert isinstance(keeper, _Keeper)
    return _of_every_rank(backend, keeper.found)


def _of_every_rank(backend: Backend, own: Activations) -> list[Activations]:
    ranks = backend.group.collect({place: values.cpu() for place, values in own.items()}, Activations)
    device = backend.device
    return [{place: values.to(device, copy=True) for place, values in each.items()} for each in ranks]


def _gapless(slots: Tensor, routes: Tensor, experts: ExpertsSpec, rank: int) -> Tensor:
    """A rank that holds whole experts fills a slot only for those of its own that were chosen."""
    used = experts.chosen if experts.holders == 1 else int((routes // experts.held == rank).sum())
    return slots.view(experts.chosen, -1)[:used, : experts.width].flatten()


def _tagged_sums(variant: Variant, name: str, row: int) -> Tensor:
    box = variant.program.mailboxes[name]
    words = variant.buffers["mail"][box.offset : box.offset + box.words].view(variant.program.width, -1, 2)
    return words[row, :, 1].clone().view(torch.float32)
