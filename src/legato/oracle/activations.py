"""Reads each node's output in a backend's last step, on every rank, padded only at the end of a row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from legato.backends.megakernel.backend import KernelBackend
from legato.backends.protocol import Backend
from legato.backends.torch_backend import TorchBackend
from legato.distributed.group import mirrored
from legato.model.graph import Epilogue, Node
from legato.oracle.hooks import Activations


@mirrored
def from_mailboxes(backend: KernelBackend, row: int) -> list[Activations]:
    """Of a build with `keep_activations` and `record_routes`. The logits are in no mailbox."""
    found: Activations = {}
    for node in backend.graph.nodes.values():
        if node.name in backend.executable.program.outputs:
            found[node.name] = backend.executable.read_output(node, row)
            if node.epilogue is Epilogue.EXPERT_GATED:
                found[node.name] = _by_selected_expert(backend, node, found[node.name], row)
    return _of_every_rank(backend, found)


@mirrored
def last_residuals(backend: KernelBackend) -> Tensor:
    """[rank, width]: the residual after the last layer, which even a plain build keeps."""
    residual = backend.graph.nodes[backend.graph.head.inputs[0]]
    return torch.stack([*backend.group.gather(backend.executable.read_output(residual, 0))])


def from_observer(backend: TorchBackend, run: Callable[[], object]) -> list[Activations]:
    """Of the last row that `run` has the backend decode."""
    _start_observing(backend)
    run()
    return _stop_observing(backend)


class _Recorder:
    def __init__(self) -> None:
        self.found: Activations = {}

    def __call__(self, node: Node[Any], label: str, output: Any) -> None:
        """As in the kernel's mailboxes, a sum over the ranks replaces its terms."""
        if isinstance(output, Tensor):
            self.found[node.name] = output[-1].to(torch.float32, copy=True)


@mirrored
def _start_observing(backend: TorchBackend) -> None:
    backend.executor.observer = _Recorder()


@mirrored
def _stop_observing(backend: TorchBackend) -> list[Activations]:
    recorder, backend.executor.observer = backend.executor.observer, None
    assert isinstance(recorder, _Recorder)
    return _of_every_rank(backend, recorder.found)


def _of_every_rank(backend: Backend, own: Activations) -> list[Activations]:
    ranks = backend.group.collect({place: values.cpu() for place, values in own.items()}, Activations)
    device = backend.device
    return [{place: values.to(device, copy=True) for place, values in each.items()} for each in ranks]


def _by_selected_expert(backend: KernelBackend, node: Node[Any], slots: Tensor, row: int) -> Tensor:
    """A rank that holds whole experts fills slots only for its own. The others' become zeros."""
    experts = node.op.experts
    slots = slots.view(experts.top_k, -1)
    if experts.holders == 1:
        return slots
    assert backend.routes is not None
    held = backend.routes[-1, node.layer, row] // experts.held == backend.group.rank
    return torch.zeros_like(slots).index_put_((held,), slots[: int(held.sum())])
