"""Chooses the backend for a device, and says why."""

import logging
import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Backend
from legato.distributed.environment import under_torchrun
from legato.distributed.group import Group
from legato.errors import CheckpointError, DeviceError, InputError
from legato.jit.probe import probe_gpu
from legato.model.build import build_graph
from legato.model.cost import layer_weights_read, weights_read
from legato.model.graph import Linear
from legato.model.spec import ModelSpec, Split
from legato.plan.abi import TILE_COLUMNS
from legato.plan.formats import Format
from legato.plan.layout import WeightLayout
from legato.plan.limits import kernel_refusal

if TYPE_CHECKING:  # it brings transformers, which `legato doctor` does without
    from legato.checkpoint.checkpoint import Checkpoint

_log = logging.getLogger("legato")

_MOST_EXPERT_SHARE = 0.7  # of the weights that a token uses; with more, packing slows prefill by over 10%
_MOST_BF16_BYTES = 70 * 10**9  # beyond it, only a packed model leaves an H100 room for KV


@dataclass(frozen=True)
class BackendChoice:
    name: Literal["cuda", "torch", "emulator"]
    device: str  # as torch spells it; of rank 0
    reason: str
    split: Split = Split()  # noqa: RUF009 (it is frozen)
    # Of each rank, if each has a process; otherwise all are in one launch. On another node: "node1/cuda:0".
    devices: tuple[str, ...] = ()

    def __str__(self) -> str:
        ranks = f", in {self.split.ranks} ranks" * (self.split.ranks > 1)
        return f"{self.name} backend on {', '.join(dict.fromkeys(self.devices or [self.device]))}{ranks}"

    def to_dict(self) -> dict[str, object]:
        """For the JSON of the commands."""
        unused = ("split", "devices") if self.split.ranks == 1 else ()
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
        share = checkpoint.with_quantization(quantization or checkpoint.quantization).shard_spec(self.split)
        if self.name == "torch" or (refusal := kernel_refusal(share)) is None:
            return self
        if self.name == "emulator":
            raise CheckpointError(f"the emulator cannot run this model: {refusal}")
        return replace(self, name="torch", reason=refusal)


def choose_backend(device: str) -> BackendChoice:
    """The best backend that this machine has for `device`. Only "auto" may settle for the CPU."""
    if device == "cpu":
        return BackendChoice("torch", "cpu", "the CPU was asked for")
    if device == "emulator":
        return BackendChoice("emulator", "cpu", "the emulator was asked for")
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
    return BackendChoice("cuda", f"cuda:{index}", f"{gpu.card} can run the persistent kernel")


def check_quantization(requested: object) -> None:
    from legato.checkpoint.checkpoint import QUANTIZATIONS

    if requested is not None and requested not in QUANTIZATIONS:
        names = ", ".join(map(repr, QUANTIZATIONS))
        raise InputError(f"quantization must be one of {names}, or None for the default, not {requested!r}")


def choose_quantization(
    choice: BackendChoice, checkpoint: "Checkpoint", requested: str | None
) -> "Checkpoint":
    """The checkpoint as it is to be held. The default changes no weight."""
    check_quantization(requested)
    if requested is None:
        requested = checkpoint.quantization
        if (
            requested == "none"
            and choice.name == "cuda"
            and _packing_pays(checkpoint.spec, choice.split.ranks)
        ):
            requested = "lossless"
    if choice.name == "torch" and requested != "none":
        _log.warning(f"the {choice} holds weights in bf16, so {requested} saves it neither time nor memory")
    return checkpoint.with_quantization(requested)


def _packing_pays(spec: ModelSpec, ranks: int) -> bool:
    """A short tile costs decoding as much as a whole one, and packed experts are slower to prefill."""
    if spec.hidden < TILE_COLUMNS:
        return False
    graph = build_graph(spec)
    if not spec.experts or WeightLayout(graph).nbytes > ranks * _MOST_BF16_BYTES:
        return True
    in_experts = sum(sum(weights_read(node).values()) for node in graph.of(Linear) if node.op.experts)
    return in_experts <= _MOST_EXPERT_SHARE * layer_weights_read(graph)


def weight_bytes(choice: BackendChoice, checkpoint: "Checkpoint") -> int:
    """The memory that one rank's weights will take, unless some pack badly."""
    from legato.weights.tiled import wanted_formats

    checkpoint = checkpoint.of_rank(choice.split, 0)
    layout = WeightLayout(checkpoint.graph)
    if choice.name == "torch":
        return layout.nbytes
    formats = wanted_formats(checkpoint, layout)
    return 2 * layout.vector_elements + sum(map(Format.nbytes, formats, layout.matrices.values()))


def open_backend(
    choice: BackendChoice,
    checkpoint: "Checkpoint",
    pool_pages: int,
    max_positions: int,
    options: KernelOptions,
) -> Backend:
    """Load the model, on every rank."""
    if choice.name == "torch":
        unused = "" if options.num_sms is None else " (so num_sms has no effect)"
        _log.warning(f"using the {choice}, not the persistent kernel{unused}: {choice.reason}")
    open_own = partial(open_rank, choice, checkpoint, pool_pages, max_positions, options)
    if choice.split.ranks == 1:
        return open_own(Group())
    checkpoint.shard_spec(choice.split)  # what does not divide should fail before any rank starts
    if not choice.devices:
        from legato.distributed.threads import lead_threads

        return lead_threads(choice.split.ranks, torch.device(choice.device), open_own)

    from legato.distributed.children import Children, threads_for_each
    from legato.distributed.processes import Opening, lead_processes
    from legato.distributed.torchrun import borrow_processes

    # Another node has the model in a folder of its own.
    model = checkpoint.name if choice.spans_nodes else str(checkpoint.folder)
    source = model, "dummy" if checkpoint.dummy else "auto", checkpoint.quantization
    split_model = SplitModel(choice, *source, pool_pages, max_positions, options)
    devices = [*map(choice.device_of, range(choice.split.ranks))]
    opening = Opening(devices, split_model, threads_for_each(devices))
    size = len(devices)
    processes = (
        borrow_processes(size) if under_torchrun() else Children.start(size, "legato.backends.follower")
    )
    return lead_processes(processes, opening, open_own)


@dataclass(frozen=True)
class SplitModel:
    """The arguments of `open_rank`, as another process is told them."""

    choice: BackendChoice
    model: str
    load_format: str
    quantization: str
    pool_pages: int
    max_positions: int
    options: KernelOptions

    def open(self, group: Group) -> Backend:
        from legato.checkpoint.checkpoint import open_checkpoint

        checkpoint = open_checkpoint(self.model, self.load_format).with_quantization(self.quantization)
        return open_rank(self.choice, checkpoint, self.pool_pages, self.max_positions, self.options, group)


def open_rank(
    choice: BackendChoice,
    checkpoint: "Checkpoint",
    pool_pages: int,
    max_positions: int,
    options: KernelOptions,
    group: Group,
) -> Backend:
    """A backend is imported only when chosen, as not every machine can import them all."""
    device = choice.device_of(group.rank)
    checkpoint = checkpoint.of_rank(choice.split, group.rank)
    match choice.name:
        case "cuda":
            from legato.backends.cuda import CudaBackend

            return CudaBackend(checkpoint, device, pool_pages, max_positions, options, group)
        case "emulator":
            from legato.backends.emulator.backend import EmulatorBackend

            return EmulatorBackend(checkpoint, pool_pages, max_positions, options, group)
        case "torch":
            from legato.backends.torch_backend import TorchBackend

            return TorchBackend(checkpoint, device, pool_pages, max_positions, group=group)
