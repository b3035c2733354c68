"""One Program with its compiled kernel, and the memory that only it uses."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from legato.plan import abi
from legato.plan.program import Program


class Launcher(Protocol):
    def start(self, arguments: abi.Arguments, buffers: Mapping[str, Tensor]) -> None:
        """Launch after all torch work queued so far. `buffers` are what the arguments point to, by name."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class Variant:
    def __init__(self, program: Program, launcher: Launcher, trace: bool, device: torch.device) -> None:
        self.program = program
        self.launcher = launcher
        workers, starts = program.machine.workers, program.queue_starts()
        # One allocation, so that one fill clears both.
        self._cleared = torch.zeros(program.mail_words + workers, dtype=torch.int32, device=device)
        self.buffers = {
            "tasks": torch.frombuffer(program.table(), dtype=torch.int32).to(device, copy=True),
            "queue_starts": torch.tensor(starts, dtype=torch.int32, device=device),
            "mail": self._cleared[: program.mail_words],
            "stalls": self._cleared[program.mail_words :],
        }
        if trace:
            self.buffers["trace"] = self._cleared.new_zeros(starts[-1], abi.CONSUMER_WARPS, 4)
            self.buffers["trace_clocks"] = self._cleared.new_zeros(workers, 2, 2, dtype=torch.int64)

    def start(self, arguments: abi.Arguments, buffers: Mapping[str, Tensor]) -> None:
        self._in_use = {**self.buffers, **buffers}  # the kernel outlives this call
        for name, buffer in self._in_use.items():
            setattr(arguments, name, buffer.data_ptr())
        self._cleared.zero_()
        self.launcher.start(arguments, self._in_use)

    def read_mailbox(self, name: str, row: int) -> Tensor:
        """The activations that the last step left in a mailbox, padding included, as float32."""
        box = self.program.mailboxes[name]
        words = self.buffers["mail"][box.offset : box.offset + box.words].view(self.program.width, -1)[row]
        return (
            (words & ~abi.MAX_TAG).view(torch.float32) if box.tagged else words.view(torch.bfloat16).float()
        )

    def stall(self) -> str | None:
        """Names the earliest task that gave up, if any did: the later ones only waited for it."""
        stalls = []
        for worker, word in enumerate(self.buffers["stalls"].tolist()):
            if word:
                step, index = divmod(~word % 2**32, 1 << abi.PLACE_BITS)
                stalls.append((step, self.program.queues[worker][index], worker))
        if not stalls:
            return None
        step, task, worker = min(stalls, key=lambda stall: (stall[0], stall[1].layer, stall[1].op))
        return f"the kernel stalled in step {step}: {task} on SM {worker} gave up waiting"
