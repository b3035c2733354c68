"""Reads what each op handed on in a backend's last step, padded only at the end."""

from collections.abc import Callable

import torch
from torch import Tensor

from legato.backends.kernel_variant import Variant
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.spec import ExpertsSpec
from legato.oracle.taps import Activations
from legato.plan.abi import Op, Task


def from_mailboxes(variant: Variant, row: int) -> Activations:
    """Of a build with `keep_activations`. The logits are in no mailbox."""
    found = {(0, Op.EMBED): variant.read_mailbox("layers.0.stream", row)}
    for index, layer in enumerate(variant.program.spec.layers):
        at = f"layers.{index}."
        for op, kind in ((Op.QKV, "qkv"), (Op.ATTEND, "attended"), (Op.OUT, "mixed")):
            found[index, op] = variant.read_mailbox(at + kind, row)
        stream = variant.read_mailbox(f"layers.{index + 1}.stream", row)
        if isinstance(layer.mlp, ExpertsSpec):
            found[index, Op.ROUTER] = _tagged_sums(variant, at + "scores", row)
            found[index, Op.EXPERT_GATE_UP] = _gapless(variant.read_mailbox(at + "chosen", row), layer.mlp)
            found[index, Op.EXPERT_DOWN] = stream
        else:
            found[index, Op.GATE_UP] = variant.read_mailbox(at + "gated", row)
            found[index, Op.DOWN] = stream
    return found


def from_observer(backend: TorchBackend, run: Callable[[], object]) -> Activations:
    """Of the last row that `run` has the backend decode."""
    found: Activations = {}

    def keep(task: Task, produced: Tensor | None) -> None:
        if produced is None:
            return
        if task.op is Op.EXPERT_GATE_UP:
            experts = backend.program.spec.layers[task.layer].mlp
            assert isinstance(experts, ExpertsSpec)
            produced = _gapless(produced, experts)
        # Its one worker runs each op as one task.
        found[task.layer, task.op] = produced.to(torch.float32, copy=True)

    backend.observer = keep
    try:
        run()
    finally:
        backend.observer = None
    return found


def _gapless(slots: Tensor, experts: ExpertsSpec) -> Tensor:
    return slots.view(experts.chosen, -1)[:, : experts.width].flatten()


def _tagged_sums(variant: Variant, name: str, row: int) -> Tensor:
    box = variant.program.mailboxes[name]
    words = variant.buffers["mail"][box.offset : box.offset + box.words].view(variant.program.width, -1, 2)
    return words[row, :, 1].clone().view(torch.float32)
