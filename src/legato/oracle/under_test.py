"""The backend under test. It runs on scattered pages, and KV that a run has yet to write is NaN."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.megakernel.backend import KernelBackend
from legato.backends.protocol import Row
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import mirrored
from legato.engine.cache.pages import pages_for
from legato.ops.kv_cache import E4M3, page_slots
from legato.oracle.activations import from_mailboxes, from_observer, last_residuals
from legato.oracle.hooks import Activations
from legato.oracle.reference_kv import KvCodes, kept_positions
from legato.oracle.routing_check import Routes
from legato.oracle.shards import join_shards
from legato.plan.abi import MAX_ROWS, NARROW_ROWS, PAGE_POSITIONS

_BRANCH_PAGES = 2  # a branch may run across the end of one
_SAVED_SLOTS = NARROW_ROWS + 1  # after those of the rows


class BackendUnderTest:
    def __init__(
        self, checkpoint: Checkpoint, choice: BackendChoice, options: KernelOptions, token_ids: Sequence[int]
    ) -> None:
        self.spec = spec = checkpoint.spec
        self.graph = checkpoint.graph
        self.options = replace(options, record_routes=True, check_effects=True)
        self.token_ids = token_ids
        self._pool = list(range(pages_for(len(token_ids)) + MAX_ROWS * _BRANCH_PAGES))
        self._random = random.Random(0)
        self._prefilled: Row | None = None  # kept, since a prefill can cost more than the run after it
        backend = open_backend(choice, checkpoint, len(self._pool), len(token_ids), self.options)
        assert isinstance(backend, KernelBackend | TorchBackend)
        self.backend = backend
        backend.resize_slots(MAX_ROWS + _SAVED_SLOTS)
        self._saved: dict[int, int] = {}  # the slot that has the recurrent state at a position
        shape = len(token_ids), len(spec.layers), spec.experts.top_k if spec.experts else 0
        self._routes = routes = torch.full(shape, -1, device=backend.device)

        def note_routes(layer: int, start: int, experts: Tensor) -> None:
            routes[start : start + len(experts), layer] = experts

        if spec.experts:  # an observer costs the GPU's prefill its graphs
            backend.executor.route_observer = note_routes

    def move_pages(self) -> None:
        """Have the next run prefill again, on other pages."""
        self._prefilled = None

    def begin(self, start: int, variant: KernelOptions | None = None) -> Row:
        """The row, with the KV of the tokens before `start` and no other."""
        backend, options = self.backend, variant or self.options
        if isinstance(backend, KernelBackend) and backend.options != options:
            backend.configure(options)
        if self._prefilled and self._prefilled.position == start:
            poison_kv(backend, self._prefilled)
            return self._rewound(self._prefilled, self._prefilled.pages)
        _poison_pool(backend)
        self._routes.fill_(-1)
        self._random.shuffle(self._pool)
        pages = self._pool[: pages_for(len(self.token_ids))]
        self._prefilled, self._saved = Row(start, pages), {}
        self._prefill(start, pages)
        return self._rewound(self._prefilled, pages)

    def _prefill(self, stop: int, pages: Sequence[int]) -> None:
        if len(self._saved) == _SAVED_SLOTS:
            self._saved.clear()
        self._saved[stop] = slot = MAX_ROWS + len(self._saved)
        if stop:
            self.backend.prefill(Row(0, pages, slot=slot), self.token_ids[:stop])

    def _rewound(self, row: Row, trunk: Sequence[int]) -> Row:
        """With the recurrent state of its position. To make that writes the trunk's KV again, bit for bit."""
        if self.graph.recurrent_states:
            if row.position not in self._saved:
                self._prefill(row.position, trunk)
            self.backend.copy_slot(self._saved[row.position], row.slot)
        return row

    def branch(self, positions: Sequence[int], variant: KernelOptions | None = None) -> list[Row]:
        """Rows that go on from these positions. They share whole pages, and each has a copy of its last."""
        trunk = self.begin(len(self.token_ids), variant).pages
        spare = iter(self._pool[len(trunk) :])
        rows, sources, copies = list[Row](), [], []
        for position in positions:
            whole, rest = divmod(position, PAGE_POSITIONS)
            own = [next(spare) for _ in range(_BRANCH_PAGES)]
            rows.append(self._rewound(Row(position, [*trunk[:whole], *own], slot=len(rows)), trunk))
            sources.append(page_slots(trunk[whole:], rest))
            copies.append(page_slots(own, rest))
        _copy_kv(self.backend, torch.cat(sources), torch.cat(copies))
        poison_kv(self.backend, *rows)
        return rows

    def logits(self, run: range, variant: KernelOptions | None = None, relaunch: bool = False) -> Tensor:
        """Teacher-forced. With `relaunch`, the first token has a launch to itself."""
        backend, pages, logits = self.backend, self.begin(run.start, variant).pages, []
        # The kernel keeps the routes of one launch.
        starts = {
            *run[:: backend.program.max_steps if isinstance(backend, KernelBackend) else len(run)],
            *run[1 : 1 + relaunch],
        }
        for start, stop in pairwise([*sorted(starts), run.stop]):
            logits.append(backend.logits(Row(start, pages), self.token_ids[start:stop]))
            if isinstance(backend, KernelBackend) and backend.routes is not None:
                self._routes[start:stop] = backend.routes[:, :, 0]
        return torch.cat(logits)

    def routes(self, run: range) -> Routes | None:
        """Those of a run that has just given its `logits`, and of its prefill. None for a dense model."""
        experts = self.spec.experts
        return Routes(self._routes[: run.stop].clone(), experts.count) if experts else None

    def kv_codes(self, run: range) -> KvCodes:
        """The same for the codes of FP8 KV, on rank 0."""
        assert self._prefilled
        slots = page_slots(self._prefilled.pages, run.stop)[kept_positions(run).start :].to(
            self.backend.device
        )
        return {
            node.layer: torch.stack(self.backend.kv.read(node.state.index, slots)).cpu().to(E4M3)
            for node in self.graph.nodes.values()
            if "kv_scales" in node.weights and node.state and node.writes_state
        }

    def activations(self, run: range, variant: KernelOptions | None = None) -> Activations:
        """What each op handed on in the run's last step, as [copy, width]. HEAD hands on the logits."""
        return self.replay(lambda options: self.logits(run, options)[-1], variant)

    def residuals(self, run: range) -> Tensor:
        """[rank, width]: the residual that each rank hands to HEAD in the run's last step."""
        if isinstance(self.backend, TorchBackend):
            return self.activations(run)[self.graph.head.inputs[0]]
        self.logits(run)
        return last_residuals(self.backend)

    def replay(
        self, last_logits: Callable[[KernelOptions], Tensor], variant: KernelOptions | None, row: int = 0
    ) -> Activations:
        """The activations of `row` in the last step that `last_logits` runs with the given options."""
        options = replace(variant or self.options, keep_activations=True)
        backend = self.backend
        if isinstance(backend, TorchBackend):
            ranks = from_observer(backend, lambda: last_logits(options))
            return join_shards(ranks, self.graph, backend.graph)
        head = {self.graph.head.name: last_logits(options)[None]}
        return join_shards(from_mailboxes(backend, row), self.graph, backend.graph) | head


@mirrored
def _poison_pool(backend: KernelBackend | TorchBackend) -> None:
    for part in backend.kv.parts:
        part.fill_(math.nan)
    backend.executor.recurrent.data.fill_(0xFF)  # NaN in every type


@mirrored
def _copy_kv(backend: KernelBackend | TorchBackend, sources: Tensor, copies: Tensor) -> None:
    sources, copies = sources.to(backend.device), copies.to(backend.device)
    for state in backend.graph.kv_states:
        backend.kv.write(state.index, copies, *backend.kv.read(state.index, sources))


@mirrored
def poison_kv(backend: KernelBackend | TorchBackend, *rows: Row) -> None:
    """Fill each row's KV with NaN from its position on, so that an early read finds no earlier run's."""
    unwritten = (page_slots(row.pages, len(row.pages) * PAGE_POSITIONS)[row.position :] for row in rows)
    slots = torch.cat(list(unwritten)).to(backend.device)
    for state in backend.graph.kv_states:
        shape = len(slots), state.kv_heads, state.head_dim
        heads = torch.full(shape, math.nan, dtype=torch.bfloat16, device=backend.device)
        backend.kv.write(state.index, slots, heads, heads)
