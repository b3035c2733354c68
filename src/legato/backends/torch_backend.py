"""Runs a Program task by task with torch: the CPU's backend, and that of GPUs other than Hopper."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from legato.backends.prefill import Prefill
from legato.backends.protocol import Draw, Row
from legato.checkpoint.checkpoint import Checkpoint
from legato.ops.attention import attend_one, first_seen
from legato.ops.kv_cache import PlainKvCache, page_slots
from legato.ops.layer import head_gains, rms_norm, split_heads, swiglu, turned_heads
from legato.ops.rope import rope_table, rotation_matrix
from legato.ops.sampling import sample
from legato.plan.abi import BLOCK_ROWS, NONE, PROJECTIONS, Op, Task
from legato.plan.planner import plan
from legato.plan.program import Machine
from legato.weights.plain import PlainWeights

_UNLIMITED_SHARED_BYTES = 1 << 40


@dataclass
class _Step:
    token: int
    position: int
    slots: Tensor  # of every position up to and including this one
    own_slot: Tensor
    rotation: Tensor
    draw: Draw | None
    sampled: int = NONE


# A task, with every view that it needs made in advance: even a slice costs microseconds, and a small
# model's layer takes only hundreds. It returns what it produced.
_Action = Callable[[_Step], Tensor | None]


class TorchBackend:
    """Like the kernel, it keeps the residual stream in float32 and hands on activations in bf16.

    `observer` is called after each task with what the task wrote: its part of the target mailbox, or
    for HEAD its logits. Later tasks overwrite that tensor. Torch's attention divides the positions by
    itself, so a KV head's first split covers them all, and the other splits and MERGE produce None.
    """

    name = "torch"

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | str,
        pool_pages: int,
        max_positions: int,
        workers: int = 1,
    ) -> None:
        spec = checkpoint.spec
        self.device = torch.device(device)
        self.program = plan(spec, Machine(workers, _UNLIMITED_SHARED_BYTES))
        self.observer: Callable[[Task, Tensor | None], None] | None = None
        self.weights = PlainWeights(checkpoint, self.program.layout, self.device)
        self.kv = PlainKvCache(spec, pool_pages, self.device)
        self._rope = rope_table(spec.layers[0].mixer.rope, max_positions, self.device)
        self._prefill = Prefill(spec, self.weights, self.kv, self._rope)
        head = self.program.layout.matrices["head"]
        self._mail = torch.zeros(self.program.mail_words, dtype=torch.bfloat16, device=self.device)
        self._residual = torch.zeros(head.columns, device=self.device)
        self._logits = torch.zeros(head.rows, device=self.device)
        self._actions = [(task, self._bind(task)) for stage in self.program.stages() for task in stage]

    def prefill(self, row: Row, token_ids: Sequence[int]) -> None:
        self._prefill(row, token_ids)

    def decode(self, row: Row, token: int, steps: int, draw: Draw) -> Generator[int, None, None]:
        slots = page_slots(row.pages, row.position + steps).to(self.device)
        for position in range(row.position, row.position + steps):
            token = self._step(token, position, slots[: position + 1], draw)
            yield token
            if token in draw.stop_tokens:
                return

    def logits(self, row: Row, token_ids: Sequence[int]) -> Tensor:
        vocab = self.program.spec.vocab
        slots = page_slots(row.pages, row.position + len(token_ids)).to(self.device)
        logits = self._logits.new_empty(len(token_ids), vocab)
        for position, token in enumerate(token_ids, row.position):
            self._step(token, position, slots[: position + 1], None)
            logits[position - row.position] = self._logits[:vocab]
        return logits

    @torch.inference_mode()
    def _step(self, token: int, position: int, slots: Tensor, draw: Draw | None) -> int:
        step = _Step(token, position, slots, slots[-1:], rotation_matrix(self._rope[position]), draw)
        for task, action in self._actions:
            produced = action(step)
            if self.observer:
                self.observer(task, produced)
        return step.sampled

    def _bind(self, task: Task) -> _Action:
        if task.op is Op.EMBED:
            return self._embed(task)
        if task.op in PROJECTIONS:
            return self._project(task)
        if task.op is Op.ATTEND and task.first < self.program.spec.layers[task.layer].mixer.kv_heads:
            return self._attend(task)
        if task.op is Op.SAMPLE:
            return self._sample
        return lambda step: None

    def _embed(self, task: Task) -> _Action:
        rows = _rows(task)
        table, residual = self.weights.matrix("embedding")[:, rows], self._residual[rows]
        target = self._mail[task.target :][rows]
        return lambda step: target.copy_(residual.copy_(table[step.token]))

    def _project(self, task: Task) -> _Action:
        product, rows = self._product(task), _rows(task)
        if task.op is Op.HEAD:
            logits = self._logits[rows]
            return lambda step: logits.copy_(product())
        if task.op is Op.GATE_UP:
            gated = self._mail[task.target :][rows.start // 2 : rows.stop // 2]
            return lambda step: gated.copy_(swiglu(product()))
        target = self._mail[task.target :][rows]
        if task.op is Op.QKV:
            return lambda step: target.copy_(product())
        residual = self._residual[rows]
        return lambda step: target.copy_(residual.add_(product()))

    def _product(self, task: Task) -> Callable[[], Tensor]:
        """The task's rows of matrix @ norm(source) + bias."""
        spec, rows = self.program.spec, _rows(task)
        name = "head" if task.op is Op.HEAD else f"layers.{task.layer}.{task.op.name.lower()}"
        matrix = self.weights.matrix(name)[rows]
        source = self._mail[task.source :][: task.columns]
        gain = None if task.gain == NONE else self.weights.vectors[task.gain :][: task.columns]
        bias = None if task.bias == NONE else self.weights.vectors[task.bias :][rows]

        def product() -> Tensor:
            inputs = source if gain is None else rms_norm(source, gain, spec.hidden, spec.norm_eps)
            return torch.mv(matrix, inputs) if bias is None else torch.addmv(bias, matrix, inputs)

        return product

    def _attend(self, task: Task) -> _Action:
        mixer, eps = self.program.spec.layers[task.layer].mixer, self.program.spec.norm_eps
        own = slice(task.first, min(task.first + task.count, mixer.kv_heads))
        qk_norm = self.weights.vector(f"layers.{task.layer}.qk_norm")
        gains = None if qk_norm is None else head_gains(qk_norm, mixer)
        qkv = self._mail[None, task.source :]
        heads, new_values = turned_heads(qkv, mixer), split_heads(qkv, mixer)[2]
        turned = torch.empty_like(heads)  # not in place: other tasks read the mailbox too
        grouped = (1, mixer.kv_heads, mixer.group, mixer.head_dim)
        queries, new_keys = turned[:, : mixer.heads].view(grouped)[:, own], turned[:, mixer.heads :]
        target = self._mail[task.target :][: mixer.q_width].view(grouped)[:, own]
        produced = target.flatten()

        def attend(step: _Step) -> Tensor:
            normed = heads if gains is None else rms_norm(heads, gains, mixer.head_dim, eps)
            turned.copy_(normed.float() @ step.rotation)
            self.kv.write(task.layer, step.own_slot, new_keys, new_values)
            seen = step.slots[first_seen(step.position, mixer) :] if mixer.window else step.slots
            keys, values = self.kv.read(task.layer, seen)
            if task.first or task.count < mixer.kv_heads:
                keys, values = keys[:, own], values[:, own]
            target.copy_(attend_one(queries, keys, values, mixer.scale))
            return produced

        return attend

    def _sample(self, step: _Step) -> None:
        """Every worker has this task, and all would pick the same token."""
        if step.draw and step.sampled == NONE:
            step.sampled = sample(self._logits[: self.program.spec.vocab], step.draw, step.position)


def _rows(task: Task) -> slice:
    return slice(task.first * BLOCK_ROWS, (task.first + task.count) * BLOCK_ROWS)
