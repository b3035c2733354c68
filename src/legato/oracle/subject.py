"""The backend under test. It runs on scattered pages, and KV that a run has yet to write is NaN."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from legato.backends.kernel_backend import KernelBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Draw, Row
from legato.backends.select import BackendChoice, open_backend
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import Checkpoint
from legato.engine.pages import pages_for
from legato.ops.kv_cache import page_slots
from legato.oracle.reference import Activations
from legato.plan.abi import PAGE_POSITIONS, Op, Task

_SPARE_PAGES = 3
_MAILBOXES = {Op.QKV: "qkv", Op.ATTEND: "attended", Op.OUT: "mixed", Op.GATE_UP: "gated"}


class Subject:
    def __init__(
        self, checkpoint: Checkpoint, choice: BackendChoice, options: KernelOptions, token_ids: Sequence[int]
    ) -> None:
        self.options = options
        self.token_ids = token_ids
        self._pool_pages = pages_for(len(token_ids)) + _SPARE_PAGES
        self._random = random.Random(0)
        self._prefilled: Row | None = None  # kept, since a prefill can cost more than the run after it
        backend = open_backend(choice, checkpoint, self._pool_pages, len(token_ids), options)
        assert isinstance(backend, KernelBackend | TorchBackend)
        self.backend = backend

    def move_pages(self) -> None:
        """Have the next run prefill again, on other pages."""
        self._prefilled = None

    def logits(self, run: range, variant: KernelOptions | None = None, relaunch: bool = False) -> Tensor:
        """Teacher-forced. With `relaunch`, the first token has a launch to itself."""
        pages = self._begin(run.start, variant).pages
        return torch.cat(
            [
                self.backend.logits(Row(part.start, pages), self.token_ids[part.start : part.stop])
                for part in ((run[:1], run[1:]) if relaunch else (run,))
            ]
        )

    def logits_of(self, start: int, token_ids: Sequence[int]) -> Tensor:
        """Teacher-forced, with other tokens from `start` on."""
        return self.backend.logits(self._begin(start), token_ids)

    def generate(self, run: range, draw: Draw) -> tuple[list[int], Tensor | None]:
        """The tokens, and the last step's logits if the backend keeps them."""
        backend = self.backend
        tokens = list(backend.decode(self._begin(run.start), self.token_ids[run.start], len(run), draw))
        return tokens, backend.last_logits() if isinstance(backend, KernelBackend) else None

    def activations(self, run: range, variant: KernelOptions | None = None) -> Activations:
        """What each op handed on in the run's last step, padding included. HEAD hands on the logits."""
        backend, layers = self.backend, len(self.backend.program.spec.layers)
        if isinstance(backend, TorchBackend):
            return self._observe(backend, run)
        logits = self.logits(run, replace(variant or self.options, keep_activations=True))
        found = {(0, Op.EMBED): backend.read_mailbox("layers.0.stream")}
        for layer in range(layers):
            for op, kind in _MAILBOXES.items():
                found[layer, op] = backend.read_mailbox(f"layers.{layer}.{kind}")
            found[layer, Op.DOWN] = backend.read_mailbox(f"layers.{layer + 1}.stream")
        return found | {(layers, Op.HEAD): logits[-1]}

    def _observe(self, backend: TorchBackend, run: range) -> Activations:
        found: Activations = {}

        def keep(task: Task, produced: Tensor | None) -> None:
            if produced is not None:  # its one worker runs each op as one task
                found[task.layer, task.op] = produced.to(torch.float32, copy=True)

        backend.observer = keep
        try:
            self.logits(run)
        finally:
            backend.observer = None
        return found

    def _begin(self, start: int, variant: KernelOptions | None = None) -> Row:
        backend, options = self.backend, variant or self.options
        if isinstance(backend, KernelBackend) and backend.options != options:
            backend.configure(options)
        if self._prefilled and self._prefilled.position == start:
            poison_kv(backend, self._prefilled)
            return self._prefilled
        for layer in backend.kv.data:
            layer.fill_(math.nan)
        pages = self._random.sample(range(self._pool_pages), self._pool_pages - _SPARE_PAGES)
        if start:
            backend.prefill(Row(0, pages), self.token_ids[:start])
        self._prefilled = Row(start, pages)
        return self._prefilled


def poison_kv(backend: KernelBackend | TorchBackend, row: Row) -> None:
    """Fill the row's KV with NaN from its position on, so that an early read finds no earlier run's."""
    slots = page_slots(row.pages, len(row.pages) * PAGE_POSITIONS)[row.position :].to(backend.device)
    for index, layer in enumerate(backend.program.spec.layers):
        shape = len(slots), layer.mixer.kv_heads, layer.mixer.head_dim
        heads = torch.full(shape, math.nan, dtype=torch.bfloat16, device=backend.device)
        backend.kv.write(index, slots, heads, heads)
