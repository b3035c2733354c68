"""One Program with its compiled kernel, and the memory that only it uses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from legato.backends.megakernel.build import DecodeBuild
from legato.backends.megakernel.head import HeadWeights
from legato.distributed.group import Group
from legato.distributed.inbox import Inbox
from legato.model.graph import Epilogue, Node
from legato.plan import abi
from legato.weights.tiled import TiledWeights

_WEIGHTS, _LINK = (abi.Task._fields.index(name) for name in ("weights", "tiles_low"))


class RankLaunch(NamedTuple):
    arguments: abi.Arguments
    buffers: Mapping[str, Tensor]  # what the arguments and tasks point to


class Stall(NamedTuple):
    """A task that gave up. The least is the earliest."""

    step: int
    stage: int
    rank: int
    worker: int
    task: str


class Launcher(Protocol):
    def start(self, ranks: Sequence[RankLaunch]) -> None:
        """Launch after all torch work queued so far."""

    def precede(self) -> None:
        """Have all later torch work run after the launch, which the host need not wait for."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class Executable:
    """One rank's. Ranks in one launch have the same `launcher`, and only the first uses it."""

    def __init__(
        self, build: DecodeBuild, launcher: Launcher, weights: TiledWeights | HeadWeights, group: Group
    ) -> None:
        device = weights.vectors.device
        self.build = build
        self.program = program = build.program
        self.launcher = launcher
        self._group = group
        self._inbox = Inbox(program, group, device) if group.size > 1 else None
        workers, starts = program.machine.workers, program.queue_starts()
        # One allocation, so that one fill clears both.
        self._cleared = torch.zeros(program.mail_words + workers, dtype=torch.int32, device=device)
        self.buffers = {
            "queue_starts": torch.tensor(starts, dtype=torch.int32, device=device),
            "mail": self._cleared[: program.mail_words],
            "stalls": self._cleared[program.mail_words :],
        }
        if program.speculative:
            self.buffers["added_text"] = self._cleared.new_empty(
                workers, program.width // 2, abi.SPECULATED_TOKENS
            )
        if program.speculative and program.graph.passes:
            ends = [*map(program.queue_ends, range(1 + len(program.graph.passes)))]
            self._queue_ends = torch.tensor(ends, dtype=torch.int32, device=device)
        if build.trace:
            self.buffers["trace"] = self._cleared.new_zeros(starts[-1], abi.CONSUMER_WARPS, 4)
            self.buffers["trace_clocks"] = self._cleared.new_zeros(workers, 2, 2, dtype=torch.int64)
        self.link(weights)

    def link(self, weights: TiledWeights | HeadWeights) -> None:
        """Tell each task where its matrix lies, and in which codec."""
        matrices, codecs = weights.packed.values(), self.build.codecs
        links = torch.zeros(len(matrices) + 1, 3, dtype=torch.int32)  # NONE takes the last
        links[:-1, :2] = torch.tensor([[own.data.data_ptr()] for own in matrices]).view(torch.int32)
        words = [own.codec.bound(own) << abi.CODEC_BITS | codecs.index(own.codec) for own in matrices]
        links[:-1, 2] = torch.tensor(words)
        tasks = torch.frombuffer(self.program.table(), dtype=torch.int32).view(-1, abi.TASK_WORDS)
        tasks[:, _LINK : _LINK + 3] = links[tasks[:, _WEIGHTS]]
        self.buffers["tasks"] = tasks.to(weights.vectors.device, copy=True)
        self._matrices = weights.packed

    def start(self, arguments: abi.Arguments, buffers: Mapping[str, Tensor]) -> None:
        self._in_use = {**self.buffers, **buffers}  # the kernel outlives this call
        if self.program.speculative and self.program.graph.passes:
            self._in_use["queue_ends"] = self._queue_ends[arguments.draft_passes]
        if self._inbox:
            self._in_use["inbox"] = self._inbox.turn(arguments)
        for name, buffer in self._in_use.items():
            setattr(arguments, name, buffer.data_ptr())
        self._cleared.zero_()
        launch = RankLaunch(
            arguments, self._in_use | {name: own.data for name, own in self._matrices.items()}
        )
        if not self._group.in_one_launch:
            self.launcher.start([launch])
        elif (launches := self._group.collect(launch)) and self._group.rank == 0:
            self.launcher.start(launches)

    def read_output(self, node: Node[Any], row: int) -> Tensor:
        """What the last step left in a node's mailbox, padding included, as float32."""
        box = self.program.outputs[node.name]
        words = self.buffers["mail"][box.offset : box.offset + box.words].view(self.program.width, -1)[row]
        if node.epilogue is Epilogue.FLOAT32:
            return words[1::2].clone().view(torch.float32)
        return (
            (words & ~abi.MAX_TAG).view(torch.float32) if box.tagged else words.view(torch.bfloat16).float()
        )

    def stalls(self) -> list[Stall]:
        """Those of the last launch."""
        stalls = []
        for worker, word in enumerate(self.buffers["stalls"].tolist()):
            if word:
                step, index = divmod(~word % 2**32, 1 << abi.PLACE_BITS)
                task = self.program.queues[worker][index]
                stalls.append(Stall(step, task.stage, self._group.rank, worker, self.program.describe(task)))
        return stalls
