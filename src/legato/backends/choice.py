"""Chooses the backend for a device, and says why."""

import re
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Literal

import torch

from legato.errors import CheckpointError, DeviceError, InputError
from legato.jit.probe import probe_gpu
from legato.model.spec import Split
from legato.plan.cards import HOPPER, Card, named_card
from legato.plan.limits import kernel_refusal
from legato.plan.program import Machine

if TYPE_CHECKING:  # it brings transformers, which `legato doctor` does without
    from legato.checkpoint.checkpoint import Checkpoint


@dataclass(frozen=True)
class BackendChoice:
    name: Literal["cuda", "torch", "emulator"]
    device: str  # as torch spells it; of rank 0
    reason: str
    split: Split = Split()  # noqa: RUF009 (it is frozen)
    # Of each rank, if each has a process; otherwise all are in one launch. On another node: "node1/cuda:0".
    devices: tuple[str, ...] = ()
    card: Card | None = None  # that the kernels are built for; None for an emulator that plays none

    def __str__(self) -> str:
        ranks = f", in {self.split.ranks} ranks" * (self.split.ranks > 1)
        return f"{self.name} backend on {', '.join(dict.fromkeys(self.devices or [self.device]))}{ranks}"

    def to_dict(self) -> dict[str, object]:
        """For the JSON of the commands."""
        unused = ("card", "split", "devices") if self.split.ranks == 1 else ("card",)
        return {name: value for name, value in asdict(self).items() if name not in unused}

    @property
    def ranks_on_device(self) -> int:
        """Those that share the memory of rank 0."""
        return self.devices.count(self.device) or self.split.ranks

    @property
    def spans_nodes(self) -> bool:
        return any("/" in device for device in self.devices)

    def device_of(self, rank: int) -> torch.device:
        """On that rank's node."""
        return torch.device(self.devices[rank].rpartition("/")[2] if self.devices else self.device)

    def unsplit(self) -> "BackendChoice":
        """For a whole model beside rank 0."""
        return replace(self, split=Split(), devices=())

    def for_model(self, checkpoint: "Checkpoint", quantization: str | None = None) -> "BackendChoice":
        """This choice, or torch on the same GPU if the kernel cannot run the model's shape.

        Raises InputError if the model, held in that `quantization`, does not divide over the ranks.
        """
        held = checkpoint.with_quantization(quantization or checkpoint.quantization)
        if (refusal := self.refusal(held)) is None:
            return self
        if self.name == "emulator":
            raise CheckpointError(f"the emulator cannot run this model: {refusal}")
        return replace(self, name="torch", reason=refusal)

    def refusal(self, held: "Checkpoint") -> str | None:
        """Why this backend cannot run the model, held as it is."""
        shard = held.shard_spec(self.split)
        return None if self.name == "torch" else kernel_refusal(shard) or self._card_refusal(held)

    def _card_refusal(self, held: "Checkpoint") -> str | None:
        """Why this card's shared memory cannot hold a shape that Hopper's can."""
        if not self.card or (size := self.card.architecture.shared_bytes) >= HOPPER.shared_bytes:
            return None
        from legato.backends.megakernel.build import fitted
        from legato.weights.codecs import build_codecs

        own, where = held.of_rank(self.split, 0), f"{self.card.name} has {size // 1024} KB of shared memory"
        machine = Machine.of(self.card.architecture, max(1, self.card.sms // self.ranks_on_device))
        refusal = kernel_refusal(own.spec, fitted(machine, build_codecs(own)))
        return refusal and f"{where}, and there {refusal}"


def choose_backend(device: str) -> BackendChoice:
    """The best backend that this machine has for `device`. Only "auto" may settle for the CPU."""
    if device == "cpu":
        return BackendChoice("torch", "cpu", "the CPU was asked for")
    if device == "emulator":
        card = named_card()
        playing = f", standing in for {card.name}" if card else ""
        return BackendChoice("emulator", "cpu", f"the emulator was asked for{playing}", card=card)
    named = re.fullmatch(r"auto|cuda(?::([0-9]+))?", device)
    if named is None:
        raise InputError(f"device must be auto, cuda, cuda:N, cpu or emulator, not {device!r}")
    index = int(named[1]) if named[1] else None
    gpu = probe_gpu(index)
    if gpu.torch_refusal:
        if device == "auto":
            return BackendChoice("torch", "cpu", gpu.torch_refusal)
        raise DeviceError(f"cannot use {device}: {gpu.torch_refusal}")
    if index is None:
        index = torch.cuda.current_device()
    if gpu.kernel_refusal:
        return BackendChoice("torch", f"cuda:{index}", gpu.kernel_refusal)
    card = gpu.as_card()
    return BackendChoice("cuda", f"cuda:{index}", f"{card.name} can run the persistent kernel", card=card)
