"""Collects a Program's stages, mailboxes and queues, as each op adds its own."""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple

from legato.plan.abi import BLOCK_ROWS, NONE, Task
from legato.plan.layout import WeightLayout, padded, round_up
from legato.plan.program import LINE_WORDS, Machine, Mailbox, Program
from legato.plan.shared_memory import SharedMemory
from legato.plan.stage import Stage


class Part(NamedTuple):
    """One worker's part of a stage's items."""

    worker: int
    first: int
    size: int


class Value(NamedTuple):
    """An activation, as the tasks that read it must wait for it."""

    name: str
    mailbox: int
    tag: int
    pitch: int
    counter: int = NONE
    arrivals: int = 0
    exchange: int = NONE  # where every rank's copy lies too

    def read_by(self, task: Task) -> Task:
        waits = {"counter": self.counter, "arrivals": self.arrivals, "exchange": self.exchange}
        return task._replace(source=self.mailbox, source_tag=self.tag, **waits)


class Mailboxes(dict[str, Mailbox]):
    words = 0

    def place(self, name: str, words: int, tagged: bool = True) -> Mailbox:
        if name in self and self[name].words != words:
            name = f"{name}.{words}"
        if name not in self:
            self[name] = Mailbox(self.words, words, tagged)
            self.words += round_up(words, LINE_WORDS)
        return self[name]


class ProgramBuilder:
    """Values of one role and size share a mailbox, which keeps it in L2, unless they are `private`."""

    def __init__(
        self, layout: WeightLayout, machine: Machine, width: int, speculative: bool, private: Collection[str]
    ) -> None:
        self.layout, self.machine, self.width, self.speculative = layout, machine, width, speculative
        self.ranks = layout.graph.spec.split.ranks
        self.values: dict[str, Value] = {}
        self.mail, self.inbox = Mailboxes(), Mailboxes()
        self.load = [0] * machine.workers  # the bytes that each worker has to read so far
        self.query_tile_rows = 1  # attention sets it
        self.state_parts: dict[object, list[Part]] = {}  # stages that share a state share its partition
        self.residual_writes = 0
        self.early: dict[int, int] = {}  # the next stage's `early_bytes`
        self._private = private
        self._outputs: dict[str, Mailbox] = {}
        self._ops: dict[type[Stage[Any]], int] = {}
        self._stages: list[Stage[Any]] = []
        self._queues: list[list[Task]] = [[] for _ in range(machine.workers)]
        self._tags: Counter[str] = Counter()
        self._stream_parts: dict[int, list[Part]] = {}
        self.residual_parts = self.stream_parts(layout.graph.spec.hidden)

    def stream_parts(self, hidden: int) -> list[Part]:
        """A worker keeps its rows of a stream so wide in shared memory, so they never move.

        Any workers that can be spared take none: attention goes to them, and OUT need not wait for those.
        """
        if (blocks := padded(hidden) // BLOCK_ROWS) not in self._stream_parts:
            among = -(-blocks // -(-blocks // self.machine.workers))
            self._stream_parts[blocks] = self.partition(blocks, among=among)
        return self._stream_parts[blocks]

    def add(self, stage: Stage[Any]) -> Task:
        """The next stage of the step. It gives what all its tasks have in common."""
        self._stages.append(stage)
        kind = self._ops.setdefault(type(stage), len(self._ops))
        return Task(kind, len(self._stages) - 1, **stage.operands())

    @property
    def model_stages(self) -> int:
        """Those so far that are not a draft's."""
        return sum(stage.node.section is None for stage in self._stages)

    def partition(self, items: int, lightest_first: bool = False, among: int | None = None) -> list[Part]:
        """Contiguous, nearly equal parts. The workers with the least to read take the remainder."""
        workers = range(among or self.machine.workers)
        by_load = sorted(workers, key=self.load.__getitem__)
        base, remainder = divmod(items, len(workers))
        larger = set(by_load[:remainder])
        parts, first = [], 0
        for worker in by_load if lightest_first else workers:
            if size := base + (worker in larger):
                parts.append(Part(worker, first, size))
                first += size
        return parts

    def partition_ahead(self, items: int, item_bytes: int) -> list[Part]:
        """The same, but a worker that can start early on the next stage takes so much less of this one."""
        if not self.early:
            return self.partition(items)
        workers = range(self.machine.workers)
        most = items // (len(workers) - len(self.early))
        spared = Counter({worker: min(most, nbytes // item_bytes) for worker, nbytes in self.early.items()})
        base, remainder = divmod(items + spared.total(), len(workers))
        larger = sorted(workers, key=lambda worker: (worker in spared, self.load[worker]))[:remainder]
        sizes = [base + (worker in larger) - spared[worker] for worker in workers]
        return [part for part in map(Part, workers, accumulate(sizes, initial=0), sizes) if part.size]

    def assign(self, task: Task, parts: list[Part]) -> None:
        for worker, first, size in parts:
            self._queues[worker].append(Task(task.kind, task.stage, first, size, *task[4:]))

    def produce(self, value: Value, task: Task, parts: list[Part], signals: bool = True) -> None:
        """Have `parts` of `task` write `value`, whose readers must then wait for them too."""
        task = task._replace(target=value.mailbox, target_tag=value.tag, pitch=value.pitch)
        if value.exchange != NONE:
            task = task._replace(exchange=value.exchange)
        if signals and value.counter != NONE:
            task = task._replace(signal=value.counter)
            value = value._replace(arrivals=self.values.get(value.name, value).arrivals + len(parts))
        self.assign(task, parts)
        self.values[value.name] = value

    def tagged(self, name: str, role: str, pitch: int, words_each: int = 1) -> Value:
        return Value(
            name, self._place(name, role, self.width * pitch * words_each), self.next_tag(role), pitch
        )

    def gemv_input(self, name: str, role: str, pitch: int) -> Value:
        """Every SM reads all of it, so a batch cannot afford tags."""
        if self.width == 1:
            return self.tagged(name, role, pitch)
        self.next_tag(role)  # so that launches are as long at every width
        return self.counted(name, role, pitch)

    def counted(self, name: str, role: str, pitch: int) -> Value:
        mailbox = self._place(name, role, self.width * pitch // 2, tagged=False)
        # Each value has its own counter, since an idle task may signal layers ahead of the rest.
        return Value(name, mailbox, 0, pitch, self.mail.place(f"{name}.counter", 1, tagged=False).offset)

    def exchange(self, role: str, words: int) -> int:
        """A mailbox in the inboxes, with so many words for each row."""
        return self.inbox.place(role, self.width * words).offset if self.ranks > 1 else NONE

    def next_tag(self, role: str) -> int:
        self._tags[role] += 1
        return self._tags[role]

    def finish(self, shared: SharedMemory) -> Program:
        return Program(
            machine=self.machine,
            layout=self.layout,
            ops=tuple(self._ops),
            stages=tuple(self._stages),
            queues=tuple(map(tuple, self._queues)),
            mailboxes=dict(self.mail),
            exchanges=dict(self.inbox),
            outputs=self._outputs,
            query_tile_rows=self.query_tile_rows,
            tags_per_step=max(self._tags.values()),
            shared=shared,
            width=self.width,
            speculative=self.speculative,
        )

    def _place(self, name: str, role: str, words: int, tagged: bool = True) -> int:
        self._outputs[name] = self.mail.place(name if name in self._private else role, words, tagged)
        return self._outputs[name].offset


def turns(workers: list[int]) -> list[Part]:
    return [Part(worker, turn, len(workers)) for turn, worker in enumerate(workers)]
