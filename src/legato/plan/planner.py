"""Deals the work of one decode step to the workers."""

from legato.checkpoint.spec import ModelSpec
from legato.errors import DeviceError, InputError
from legato.plan.abi import (
    BLOCK_ROWS,
    MAX_SPLITS,
    NONE,
    SPAN_POSITIONS,
    VOTE_WORDS,
    Op,
    Task,
)
from legato.plan.check.checker import check
from legato.plan.layout import WeightLayout, padded, round_up
from legato.plan.limits import kernel_refusal
from legato.plan.program import Machine, Mailbox, Program
from legato.plan.shared_memory import MIN_SLOTS, budget

_ATTENTION_UNITS = 128  # not the worker count, which must never change the order of a sum
_LINE_WORDS = 32  # no two mailboxes share a cache line

Share = tuple[int, int, int]  # worker, first, count


def plan(spec: ModelSpec, machine: Machine, keep_activations: bool = False) -> Program:
    """The Program for one step. `keep_activations` gives each layer its own mailboxes, to read afterwards."""
    program = plan_unchecked(spec, machine, keep_activations)
    if not kernel_refusal(spec):  # only the torch backend runs the others, one task at a time
        check(program)
    return program


def plan_unchecked(spec: ModelSpec, machine: Machine, keep_activations: bool = False) -> Program:
    if machine.workers < 1:
        raise InputError(f"a program needs at least 1 SM, not {machine.workers}")
    return _Planner(spec, machine, keep_activations).build()


class _Planner:
    def __init__(self, spec: ModelSpec, machine: Machine, keep_activations: bool) -> None:
        self.spec = spec
        self.machine = machine
        self.keep_activations = keep_activations
        self.layout = WeightLayout(spec)
        self.queues: list[list[Task]] = [[] for _ in range(machine.workers)]
        self.load = [0] * machine.workers  # bytes dealt to each worker so far
        self.mailboxes: dict[str, Mailbox] = {}
        self.mail_words = 0
        kv_heads = max(layer.mixer.kv_heads for layer in spec.layers)
        self.splits = max(1, min(MAX_SPLITS, _ATTENTION_UNITS // kv_heads))
        # A worker keeps its rows of the residual stream in shared memory, so they never move.
        self.residual_shares = self._deal(padded(spec.hidden) // BLOCK_ROWS)

    def build(self) -> Program:
        last = len(self.spec.layers)
        embedding = self.layout.matrices["embedding"]
        embed = Task(Op.EMBED, target=self._stream(0), target_tag=1, weights=embedding.offset)
        self._assign(embed._replace(columns=embedding.columns), self.residual_shares)
        for index in range(last):
            self._add_layer(index)
        self.queues[0].append(Task(Op.LISTEN, last))
        self._project(
            Task(Op.HEAD, last, source=self._stream(last), source_tag=last + 1), "head", "final_norm"
        )
        # Two sets of votes alternate. Everyone votes, so nobody can be more than one step behind.
        votes = self._mailbox("votes", None, 2 * self.machine.workers * VOTE_WORDS)
        for queue in self.queues:
            queue.append(Task(Op.SAMPLE, last, source=votes, source_tag=1, target=votes, target_tag=1))

        shared = budget(
            self.spec, (task for queue in self.queues for task in queue), self.machine.shared_bytes
        )
        if shared.slots < MIN_SLOTS:
            raise DeviceError(
                f"this model's widest layer leaves no room for weight tiles in {self.machine.shared_bytes} "
                "bytes of shared memory"
            )
        queues = tuple(map(tuple, self.queues))
        return Program(
            self.spec, self.machine, self.layout, queues, self.mailboxes, self.splits, last + 1, shared
        )

    def _add_layer(self, index: int) -> None:
        at, tag = f"layers.{index}.", index + 1
        layer, matrices = self.spec.layers[index], self.layout.matrices
        qkv = self._mailbox("qkv", index, matrices[at + "qkv"].rows)
        attended = self._mailbox("attended", index, padded(layer.mixer.q_width))
        mixed = self._mailbox("mixed", index, padded(self.spec.hidden))
        gated = self._mailbox("gated", index, padded(layer.mlp.width))

        def task(op: Op, source: int, target: int) -> Task:
            return Task(op, index, source=source, source_tag=tag, target=target, target_tag=tag)

        self._project(task(Op.QKV, self._stream(index), qkv), at + "qkv", at + "mixer_norm")
        self._attend(task(Op.ATTEND, qkv, attended))
        self._project(task(Op.OUT, attended, mixed), at + "out")
        self._project(task(Op.GATE_UP, mixed, gated), at + "gate_up", at + "mlp_norm")
        self._project(task(Op.DOWN, gated, self._stream(index + 1))._replace(target_tag=tag + 1), at + "down")

    def _project(self, task: Task, name: str, gain: str = "") -> None:
        matrix = self.layout.matrices[name]
        shares = self.residual_shares if task.op in (Op.OUT, Op.DOWN) else self._deal(matrix.blocks)
        task = task._replace(
            weights=matrix.offset,
            columns=matrix.columns,
            gain=self._vector(gain),
            bias=self._vector(name + "_bias"),
        )
        self._assign(task, shares)
        for worker, _, count in shares:
            self.load[worker] += 2 * count * BLOCK_ROWS * matrix.columns

    def _attend(self, task: Task) -> None:
        mixer = self.spec.layers[task.layer].mixer
        # For each head and split: the outputs, the maximum and the total, as float32 and a tag each.
        partials = self._mailbox("partials", task.layer, 2 * mixer.heads * self.splits * (mixer.head_dim + 2))
        task = task._replace(window=min(mixer.window or 0, self.spec.max_positions))
        # Short contexts use the first units alone: give those to the workers with the least to read.
        # A unit keeps its worker from step to step, so KV never crosses SMs within a launch.
        shares = self._deal(self.splits * mixer.kv_heads, lightest_first=True)
        gain = self._vector(f"layers.{task.layer}.qk_norm")
        self._assign(task._replace(gain=gain, partials=partials), shares)
        for worker, first, count in shares:
            first_split_units = max(0, min(count, mixer.kv_heads - first))
            self.load[worker] += first_split_units * 4 * mixer.head_dim * SPAN_POSITIONS // 2
        if self.splits > 1:
            self._assign(task._replace(op=Op.MERGE, source=partials), self._deal(mixer.heads))

    def _deal(self, items: int, lightest_first: bool = False) -> list[Share]:
        """Contiguous, nearly equal shares. The workers with the least to read take the remainder."""
        workers = range(self.machine.workers)
        by_load = sorted(workers, key=self.load.__getitem__)
        base, remainder = divmod(items, len(workers))
        larger = set(by_load[:remainder])
        shares, first = [], 0
        for worker in by_load if lightest_first else workers:
            if count := base + (worker in larger):
                shares.append((worker, first, count))
                first += count
        return shares

    def _assign(self, task: Task, shares: list[Share]) -> None:
        for worker, first, count in shares:
            self.queues[worker].append(Task(task.op, task.layer, first, count, *task[4:]))

    def _vector(self, name: str) -> int:
        vector = self.layout.vectors.get(name)
        return vector.offset if vector else NONE

    def _stream(self, layer: int) -> int:
        """The residual stream as it enters `layer`."""
        return self._mailbox("stream", layer, padded(self.spec.hidden))

    def _mailbox(self, kind: str, layer: int | None, words: int) -> int:
        """Layers share a mailbox of one kind and size, which keeps it in the L2 cache."""
        name = f"layers.{layer}.{kind}" if self.keep_activations and layer is not None else kind
        if name in self.mailboxes and self.mailboxes[name].words != words:
            name = f"{name}.{words}"
        if name not in self.mailboxes:
            self.mailboxes[name] = Mailbox(self.mail_words, words)
            self.mail_words += round_up(words, _LINE_WORDS)
        return self.mailboxes[name].offset
