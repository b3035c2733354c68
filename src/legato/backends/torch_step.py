"""One decode step of one row: each task of a Program as a few torch operators."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from legato.backends.ranks.group import Group
from legato.checkpoint.spec import ExpertsSpec
from legato.ops.experts import held_by, route, router_logits
from legato.ops.kv_cache import PlainKvCache
from legato.ops.layer import (
    clipped,
    head_gains,
    project_in_float32,
    qk_normed,
    rms_norm,
    split_heads,
    swiglu,
    turned_heads,
    whole_normed,
)
from legato.ops.sdpa import attend_one, first_seen
from legato.plan.abi import BLOCK_ROWS, NONE, PROJECTIONS, SUMS, Op, Task
from legato.plan.layout import padded
from legato.plan.program import Program
from legato.weights.plain import PlainWeights


@dataclass
class Step:
    token: int
    position: int
    slots: Tensor  # of every position up to and including this one
    own_slot: Tensor
    rotation: Tensor
    # The latest ROUTE's choice among this rank's experts, in ascending order.
    experts: list[int] = field(default_factory=list)
    expert_weights: list[float] = field(default_factory=list)


# A task, with every view that it needs made in advance: even a slice costs microseconds, and a small
# model's layer takes only hundreds. It returns what it produced.
Action = Callable[[Step], Tensor | None]


class TaskBinder:
    """Owns a step's activations. As in the kernel, the residual stream is float32 and the mail is bf16."""

    def __init__(self, program: Program, weights: PlainWeights, kv: PlainKvCache, group: Group) -> None:
        self._group = group
        self._spec, self._layout = program.spec, program.layout
        self._weights = weights
        self._kv = kv
        device, head = weights.vectors.device, self._layout.matrices["head"]
        self.logits = torch.zeros(head.rows, device=device)
        self._residual = torch.zeros(head.columns, device=device)
        self._terms = torch.zeros_like(self._residual)  # what this rank has for the next sum
        self._mail = torch.zeros(program.mail_words, dtype=torch.bfloat16, device=device)

    def bind(self, task: Task) -> Action:
        match task.op:
            case Op.EMBED:
                return self._embed(task)
            case Op.ATTEND if task.first < self._spec.layers[task.layer].mixer.kv_heads:
                return self._attend(task)
            case Op.HEAD:
                return self._head(task)
            case Op.ROUTER:
                return self._router(task)
            case Op.ROUTE if task.first == 0:  # the other workers would choose the same
                return self._route(task)
            case Op.EXPERT_GATE_UP:
                return self._expert_gate_up(task)
            case Op.EXPERT_DOWN:
                return self._expert_down(task)
            case op if op in SUMS:
                return self._sum(task)
        return self._project(task) if task.op in PROJECTIONS else lambda step: None

    def _embed(self, task: Task) -> Action:
        rows, scale = _rows(task), self._spec.embedding_scale
        table, residual = self._weights.matrix("embedding")[:, rows], self._residual[rows]
        if self._group.size > 1:
            terms, first = self._terms[rows], self._group.rank * len(table)
            held = range(first, first + len(table))
            return lambda step: (
                terms.copy_(table[step.token - first]).mul_(scale) if step.token in held else terms.zero_()
            )
        target = self._mail[task.target :][rows]
        return lambda step: target.copy_(residual.copy_(table[step.token]).mul_(scale))

    def _sum(self, task: Task) -> Action:
        rows, scale = _rows(task), self._spec.residual_scale
        terms, residual, target = self._terms[rows], self._residual[rows], self._mail[task.target :][rows]
        if task.op is Op.SUM_EMBED:
            return lambda step: target.copy_(residual.copy_(self._group.sum(terms)))
        return lambda step: target.copy_(residual.add_(self._group.sum(terms), alpha=scale))

    def _head(self, task: Task) -> Action:
        inputs, logits = self._inputs(task), self.logits[_rows(task)]
        matrix, scale = self._weights.matrix("head")[_rows(task)], self._spec.logit_scale
        return lambda step: torch.mul(project_in_float32(inputs()[None], matrix)[0], scale, out=logits)

    def _project(self, task: Task) -> Action:
        product, rows = self._product(task), _rows(task)
        if task.op is Op.GATE_UP:
            gated = self._mail[task.target :][rows.start // 2 : rows.stop // 2]
            return lambda step: gated.copy_(swiglu(product()))
        if task.op is not Op.QKV and self._group.size > 1:
            terms = self._terms[rows]
            return lambda step: terms.copy_(product())
        target = self._mail[task.target :][rows]
        if task.op is Op.QKV:
            return lambda step: target.copy_(product())
        residual, scale = self._residual[rows], self._spec.residual_scale
        return lambda step: target.copy_(residual.add_(product(), alpha=scale))

    def _product(self, task: Task) -> Callable[[], Tensor]:
        """The task's rows of matrix @ inputs + bias."""
        inputs, matrix = self._inputs(task), self._weights.matrix(_matrix_name(task))[_rows(task)]
        if task.bias == NONE:
            return lambda: torch.mv(matrix, inputs())
        bias = self._weights.vectors[task.bias :][_rows(task)]
        return lambda: torch.addmv(bias, matrix, inputs())

    def _inputs(self, task: Task) -> Callable[[], Tensor]:
        """The task's source, normed if it has a gain."""
        source = self._mail[task.source :][: task.columns]
        if task.gain == NONE:
            return lambda: source
        gain = self._weights.vectors[task.gain :][: task.columns]
        return lambda: rms_norm(source, gain, self._spec.hidden, self._spec.norm_eps)

    def _attend(self, task: Task) -> Action:
        mixer, eps = self._spec.layers[task.layer].mixer, self._spec.norm_eps
        own = slice(task.first, min(task.first + task.count, mixer.kv_heads))
        gains = head_gains(self._weights.vector(f"layers.{task.layer}.qk_norm"), mixer)
        qkv = self._mail[None, task.source :]
        heads, new_values = turned_heads(qkv, mixer), split_heads(qkv, mixer)[2]
        turned = torch.empty_like(heads)  # not in place: other tasks read the mailbox too
        grouped = (1, mixer.kv_heads, mixer.group, mixer.head_dim)
        queries, new_keys = turned[:, : mixer.heads].view(grouped)[:, own], turned[:, mixer.heads :]
        target = self._mail[task.target :][: mixer.q_width].view(grouped)[:, own]
        produced = target.flatten()

        def normed() -> Tensor:
            if gains is None or task.exchange == NONE:
                return qk_normed(heads, gains, mixer, eps)
            return whole_normed(heads, gains, mixer, eps, self._group.gather)

        def attend(step: Step) -> Tensor:
            turned.copy_(clipped(normed().float(), mixer) @ step.rotation)
            self._kv.write(task.layer, step.own_slot, new_keys, clipped(new_values, mixer))
            seen = step.slots[first_seen(step.position, mixer) :] if mixer.window else step.slots
            keys, values = self._kv.read(task.layer, seen)
            if task.first or task.count < mixer.kv_heads:
                keys, values = keys[:, own], values[:, own]
            target.copy_(attend_one(queries, keys, values, mixer.scale))
            return produced

        return attend

    def _router(self, task: Task) -> Action:
        inputs, scores = self._inputs(task), self._scores(task.target, task.layer)[_rows(task)]
        matrix = self._weights.matrix(_matrix_name(task))[_rows(task)]
        return lambda step: scores.copy_(router_logits(inputs(), matrix))

    def _route(self, task: Task) -> Action:
        scores, experts = self._scores(task.source, task.layer)[None], self._experts(task)

        def choose(step: Step) -> Tensor:
            routing = route(scores, experts)
            own, weights = (each[0].tolist() for each in held_by(self._group.rank, routing, experts))
            step.experts = [expert for expert in own if expert < experts.held]
            step.expert_weights = [weights[own.index(expert)] for expert in step.experts]
            return routing.experts[0]

        return choose

    def _expert_gate_up(self, task: Task) -> Action:
        """The chosen experts' rows lie below one another, and the task has its share of them."""
        inputs, matrices, chosen = self._inputs(task), self._expert_matrices(task), self._experts(task).chosen
        height = matrices.shape[1]
        blocks = chosen * height // BLOCK_ROWS
        start, stop = (BLOCK_ROWS * (blocks * turn // task.count) for turn in (task.first, task.first + 1))
        gated, parts = self._mail[task.target :], []
        for slot in range(start // height, -(-stop // height)):
            low, high = max(start, slot * height), min(stop, (slot + 1) * height)
            rows = slice(low - slot * height, high - slot * height)
            parts.append((slot, matrices[:, rows], gated[low // 2 : high // 2]))
        produced = gated[start // 2 : stop // 2]

        def gate(step: Step) -> Tensor:
            normed = inputs()
            for slot, own_rows, target in parts:
                if slot >= len(step.experts):  # other ranks hold the rest
                    break
                products = torch.mv(own_rows[step.experts[slot]], normed).float()
                target.copy_(swiglu(products).mul_(step.expert_weights[slot]))
            return produced

        return gate

    def _expert_down(self, task: Task) -> Action:
        rows, experts, scale = _rows(task), self._experts(task), self._spec.residual_scale
        matrices, width = self._expert_matrices(task)[:, rows], padded(experts.width)
        gated = self._mail[task.source :][: experts.chosen * width].view(-1, width).unbind()

        def combine(step: Step, total: Tensor, factor: float) -> Tensor:
            for expert, inputs in zip(step.experts, gated, strict=False):
                total.add_(torch.mv(matrices[expert], inputs), alpha=factor)
            return total

        if self._group.size > 1:
            terms = self._terms[rows]
            return lambda step: combine(step, terms.zero_(), 1)
        residual, target = self._residual[rows], self._mail[task.target :][rows]
        return lambda step: target.copy_(combine(step, residual, scale))

    def _experts(self, task: Task) -> ExpertsSpec:
        experts = self._spec.layers[task.layer].mlp
        assert isinstance(experts, ExpertsSpec)
        return experts

    def _expert_matrices(self, task: Task) -> Tensor:
        return self._weights.matrix(_matrix_name(task)).view(self._experts(task).held, -1, task.columns)

    def _scores(self, mailbox: int, layer: int) -> Tensor:
        """The router's logits, which stay in float32."""
        rows = self._layout.matrices[f"layers.{layer}.router"].rows
        return self._mail[mailbox:][: 2 * rows].view(torch.float32)


def _matrix_name(task: Task) -> str:
    return f"layers.{task.layer}.{task.op.name.lower()}"


def _rows(task: Task) -> slice:
    return slice(task.first * BLOCK_ROWS, (task.first + task.count) * BLOCK_ROWS)
