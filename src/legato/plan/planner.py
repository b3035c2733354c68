"""Deals the work of one decode step to the workers."""

from functools import lru_cache
from typing import NamedTuple

from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.errors import DeviceError, InputError
from legato.plan.abi import (
    BLOCK_ROWS,
    MAX_SPLITS,
    MESSAGE_WORDS,
    NONE,
    SPAN_POSITIONS,
    SUM_AFTER,
    WIDTHS,
    Op,
    Task,
)
from legato.plan.check.checker import check
from legato.plan.layout import WeightLayout, expert_pitch, padded, round_up
from legato.plan.limits import kernel_refusal
from legato.plan.program import LINE_WORDS, Machine, Mailbox, Program
from legato.plan.shared_memory import MIN_SLOTS, budget

_ATTENTION_UNITS = 128  # not the worker count, which must never change the order of a sum
_READ_FOR_EXPERTS = ("mixed", "scores", "chosen")


class _Share(NamedTuple):
    worker: int
    first: int
    size: int


class _Value(NamedTuple):
    """An activation, as the tasks that read it must wait for it."""

    mailbox: int
    tag: int
    pitch: int
    counter: int = NONE
    arrivals: int = 0
    exchange: int = NONE  # where all ranks' queries and keys lie too


@lru_cache(maxsize=8)  # the check takes a second, and the oracle builds several variants of each program
def plan(
    spec: ModelSpec,
    machine: Machine,
    keep_activations: bool = False,
    width: int = 1,
    speculative: bool = False,
) -> Program:
    """The Program for one step. `keep_activations` gives each layer its own mailboxes, to read afterwards."""
    program = plan_unchecked(spec, machine, keep_activations, width, speculative)
    if not kernel_refusal(spec):  # only the torch backend runs the others, one task at a time
        check(program)
    return program


def plan_unchecked(
    spec: ModelSpec,
    machine: Machine,
    keep_activations: bool = False,
    width: int = 1,
    speculative: bool = False,
) -> Program:
    if machine.workers < 1:
        raise InputError(f"a program needs at least 1 SM, not {machine.workers}")
    if width not in WIDTHS:
        raise InputError(f"a program's width is one of {WIDTHS}, not {width}")
    if speculative and width == 1:
        raise InputError("a program of width 1 has no row for a draft")
    return _Planner(spec, machine, keep_activations, width, speculative).build()


class _Mailboxes(dict[str, Mailbox]):
    words = 0

    def place(self, name: str, words: int, tagged: bool = True) -> int:
        if name in self and self[name].words != words:
            name = f"{name}.{words}"
        if name not in self:
            self[name] = Mailbox(self.words, words, tagged)
            self.words += round_up(words, LINE_WORDS)
        return self[name].offset


class _Planner:
    def __init__(
        self, spec: ModelSpec, machine: Machine, keep_activations: bool, width: int, speculative: bool
    ) -> None:
        self.spec = spec
        self.machine = machine
        self.keep_activations = keep_activations
        self.width = width
        self.speculative = speculative
        self.layout = WeightLayout(spec)
        self.queues: list[list[Task]] = [[] for _ in range(machine.workers)]
        self.load = [0] * machine.workers  # bytes dealt to each worker so far
        self.mail, self.inbox = _Mailboxes(), _Mailboxes()
        kv_heads = max(layer.mixer.kv_heads for layer in spec.layers)
        self.splits = max(1, min(MAX_SPLITS, _ATTENTION_UNITS // kv_heads))
        # A worker keeps its rows of the residual stream in shared memory, so they never move. Any
        # workers that can be spared take none: attention goes to them, and OUT need not wait for those.
        blocks = padded(spec.hidden) // BLOCK_ROWS
        fewest = -(-blocks // -(-blocks // machine.workers))
        self.residual_shares = self._deal(blocks, among=fewest)

    def build(self) -> Program:
        residual_rows = BLOCK_ROWS * max(share.size for share in self.residual_shares)
        shared = budget(self.spec, self.width, residual_rows, self.machine.shared_bytes, self.speculative)
        if shared.slots < MIN_SLOTS:
            raise DeviceError(
                f"{self.width} rows of this model on {self.machine.workers} SMs leave no room for weight "
                f"tiles in {self.machine.shared_bytes} bytes of shared memory"
            )
        table = self.layout.matrices["embedding"]
        embed = Task(Op.EMBED, weights=table.index, columns=table.columns)
        stream = self._add_to_stream(self._stream(0), embed)
        for index in range(len(self.spec.layers)):
            stream = self._add_layer(index, stream)
        self._add_head(stream)
        queues, tags = tuple(map(tuple, self.queues)), len(self.spec.layers) + 1
        return Program(
            self.spec,
            self.machine,
            self.layout,
            queues,
            dict(self.mail),
            self.splits,
            tags,
            shared,
            self.width,
            self.speculative,
            dict(self.inbox),
        )

    def _add_layer(self, index: int, stream: _Value) -> _Value:
        layer = self.spec.layers[index]
        qkv = self._tagged("qkv", index, self.layout.matrices[f"layers.{index}.qkv"].rows)
        if layer.mixer.qk_norm and layer.mixer.qk_norm_whole:  # the norm spans every rank's heads
            qkv = qkv._replace(exchange=self._exchange("qkv", self.width * qkv.pitch))
        qkv = self._project(Op.QKV, index, stream, qkv, "mixer_norm")
        attended = self._attend(index, qkv)
        mixed = self._project(Op.OUT, index, attended, self._input("mixed", index, padded(self.spec.hidden)))
        if isinstance(layer.mlp, ExpertsSpec):
            return self._add_experts(index, layer.mlp, mixed)
        gated = self._input("gated", index, padded(layer.mlp.width))
        gated = self._project(Op.GATE_UP, index, mixed, gated, "mlp_norm")
        return self._project(Op.DOWN, index, gated, self._stream(index + 1))

    def _attend(self, index: int, qkv: _Value) -> _Value:
        mixer = self.spec.layers[index].mixer
        attended = self._input("attended", index, padded(mixer.q_width))
        # For each head and split: the outputs, the maximum and the total, as float32 and a tag each.
        partials = self._tagged("partials", index, 2 * mixer.heads * self.splits * (mixer.head_dim + 2))
        window = min(mixer.window or 0, self.spec.max_positions)
        gain = self._vector(f"layers.{index}.qk_norm")
        attend = _reading(qkv, Task(Op.ATTEND, index, gain=gain, partials=partials.mailbox, window=window))
        # A short context uses the first units alone: give those to the workers with the least to read.
        # A unit keeps its worker from step to step, so only speculation makes KV cross SMs in a launch.
        units = self._deal(self.splits * mixer.kv_heads, lightest_first=True)
        for worker, first, size in units if self.width == 1 else ():
            first_split_units = max(0, min(size, mixer.kv_heads - first))
            self.load[worker] += first_split_units * 4 * mixer.head_dim * SPAN_POSITIONS // 2
        heads = self._deal(self.width * mixer.heads) if self.splits > 1 else []
        # One signal covers both of a worker's tasks.
        merging = {share.worker for share in heads}
        self._produce(attended._replace(counter=NONE), attend, [s for s in units if s.worker in merging])
        attended = self._produce(attended, attend, [s for s in units if s.worker not in merging])
        return self._produce(attended, _reading(partials, Task(Op.MERGE, index, window=window)), heads)

    def _add_experts(self, index: int, experts: ExpertsSpec, mixed: _Value) -> _Value:
        at = f"layers.{index}."
        scores = self._tagged("scores", index, self.layout.matrices[at + "router"].rows, words_each=2)
        scores = self._project(Op.ROUTER, index, mixed, scores, "mlp_norm")
        # Every worker with a share gets a block whatever the routing, so none reads without being waited for.
        # Where other ranks may hold all that was chosen, each layer has mailboxes of its own instead.
        blocks = experts.chosen * self.layout.matrices[at + "expert_gate_up"].blocks
        sharing = [share.worker for share in self._deal(blocks)]
        routing = sorted({*sharing, *(share.worker for share in self.residual_shares)})
        self._assign(_reading(scores, Task(Op.ROUTE, index)), _turns(routing))
        gated = self._input("chosen", index, experts.chosen * expert_pitch(experts))
        gate_up = _reading(mixed, self._projection(Op.EXPERT_GATE_UP, index, "mlp_norm"))
        gated = self._produce(gated, gate_up, _turns(sharing))
        return self._project(Op.EXPERT_DOWN, index, gated, self._stream(index + 1))

    def _add_head(self, stream: _Value) -> None:
        last, head = len(self.spec.layers), self.layout.matrices["head"]
        shares = self._deal(head.blocks)
        self.queues[0].append(Task(Op.LISTEN, last))
        task = Task(Op.HEAD, last, weights=head.index, columns=head.columns, gain=self._vector("final_norm"))
        self._assign(_reading(stream, task), shares)
        # Rounds alternate between two sets. Everyone speaks in each, so nobody is more than one behind.
        messages = self.mail.place("messages", self.width * 2 * self.machine.workers * MESSAGE_WORDS)
        everyone = {worker: _Share(worker, 0, 0) for worker in range(self.machine.workers)}
        everyone |= {share.worker: share for share in shares}
        summaries = self._exchange("messages", self.width * 2 * MESSAGE_WORDS)
        sample = Task(Op.SAMPLE, last, source=messages, target=messages, exchange=summaries)
        if self.speculative:  # it makes the step's KV visible to a worker that has no HEAD to wait in
            sample = sample._replace(counter=stream.counter, arrivals=stream.arrivals)
        self._assign(sample, [*everyone.values()])

    def _project(self, op: Op, index: int, source: _Value, target: _Value, gain: str = "") -> _Value:
        task = _reading(source, self._projection(op, index, gain))
        blocks = self.layout.matrices[f"layers.{index}.{op.name.lower()}"].blocks
        shares = self.residual_shares if op in SUM_AFTER else self._deal(blocks)
        for worker, _, size in shares:
            self.load[worker] += 2 * size * BLOCK_ROWS * task.columns
        return self._add_to_stream(target, task) if op in SUM_AFTER else self._produce(target, task, shares)

    def _add_to_stream(self, stream: _Value, task: Task) -> _Value:
        """With several ranks, `task` posts its terms to them all, and a sum on the same SM adds them."""
        if self.spec.split.ranks > 1:
            # The two take turns, and a rank posts to one only after it has heard everyone in the other.
            name = "mixer terms" if task.op is Op.OUT else "mlp terms"
            terms = self._exchange(name, self.width * 2 * stream.pitch)
            tag = task.layer + 1 + (task.op in (Op.DOWN, Op.EXPERT_DOWN))
            self._assign(
                task._replace(exchange=terms, target_tag=tag, pitch=stream.pitch), self.residual_shares
            )
            task = Task(SUM_AFTER[task.op], task.layer, source_tag=tag, exchange=terms)
        return self._produce(stream, task, self.residual_shares)

    def _projection(self, op: Op, index: int, gain: str) -> Task:
        name = f"layers.{index}.{op.name.lower()}"
        matrix, bias = self.layout.matrices[name], self._vector(name + "_bias")
        gain_offset = self._vector(f"layers.{index}.{gain}")
        return Task(op, index, weights=matrix.index, columns=matrix.columns, gain=gain_offset, bias=bias)

    def _produce(self, value: _Value, task: Task, shares: list[_Share]) -> _Value:
        """Has `shares` of `task` write `value`, whose readers must then wait for them too."""
        task = task._replace(target=value.mailbox, target_tag=value.tag, pitch=value.pitch)
        if value.exchange != NONE:
            task = task._replace(exchange=value.exchange)
        self._assign(task._replace(signal=value.counter), shares)
        return value if value.counter == NONE else value._replace(arrivals=value.arrivals + len(shares))

    def _assign(self, task: Task, shares: list[_Share]) -> None:
        for worker, first, size in shares:
            self.queues[worker].append(Task(task.op, task.layer, first, size, *task[4:]))

    def _deal(self, items: int, lightest_first: bool = False, among: int | None = None) -> list[_Share]:
        """Contiguous, nearly equal shares. The workers with the least to read take the remainder."""
        workers = range(among or self.machine.workers)
        by_load = sorted(workers, key=self.load.__getitem__)
        base, remainder = divmod(items, len(workers))
        larger = set(by_load[:remainder])
        shares, first = [], 0
        for worker in by_load if lightest_first else workers:
            if size := base + (worker in larger):
                shares.append(_Share(worker, first, size))
                first += size
        return shares

    def _vector(self, name: str) -> int:
        vector = self.layout.vectors.get(name)
        return vector.offset if vector else NONE

    def _stream(self, layer: int) -> _Value:
        """The residual stream as it enters `layer`."""
        return self._input("stream", layer, padded(self.spec.hidden))

    def _input(self, kind: str, layer: int, values: int) -> _Value:
        """What a projection reads. Every SM reads all of it, so a batch cannot afford tags."""
        if self.width == 1:
            return self._tagged(kind, layer, values)
        mailbox = self.mail.place(self._name(kind, layer), self.width * values // 2, tagged=False)
        # Each layer has its own counter, since an idle task may signal layers ahead of the rest.
        return _Value(mailbox, 0, values, self.mail.place(f"layers.{layer}.{kind}.counter", 1, tagged=False))

    def _tagged(self, kind: str, layer: int, values: int, words_each: int = 1) -> _Value:
        mailbox = self.mail.place(self._name(kind, layer), self.width * values * words_each)
        return _Value(mailbox, layer + 1, values)

    def _name(self, kind: str, layer: int) -> str:
        """Layers share a mailbox of one kind and size, which keeps it in the L2 cache."""
        unawaited = self.spec.experts and self.spec.experts.holders > 1 and kind in _READ_FOR_EXPERTS
        return f"layers.{layer}.{kind}" if self.keep_activations or unawaited else kind

    def _exchange(self, name: str, words: int) -> int:
        return self.inbox.place(name, words) if self.spec.split.ranks > 1 else NONE


def _reading(value: _Value, task: Task) -> Task:
    return task._replace(
        source=value.mailbox,
        source_tag=value.tag,
        counter=value.counter,
        arrivals=value.arrivals,
        exchange=value.exchange,
    )


def _turns(workers: list[int]) -> list[_Share]:
    return [_Share(worker, turn, len(workers)) for turn, worker in enumerate(workers)]
