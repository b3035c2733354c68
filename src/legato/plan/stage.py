"""What the planner, the checker and the kernel's build ask of an op. plan/ops has the answers."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from legato.errors import KernelError
from legato.model.graph import Node, Op, RecurrentState
from legato.plan.abi import Task
from legato.plan.layout import WeightLayout

if TYPE_CHECKING:
    from legato.plan.builder import ProgramBuilder
    from legato.plan.check.effects import Access, Action, Effects
    from legato.plan.check.table import Placed
    from legato.plan.program import Program

Constants = dict[str, bool | int | float | Enum]

_FIRST_STAGES: dict[type, "type[Stage[Any]]"] = {}


class Stage(Generic[Op]):
    """One op of the decode kernel, at one place in a step. Its tasks divide its items among the workers.

    A subclass has the name of its struct in kernels/decode/ops. With `plans=`, it is the first stage of
    every node whose op has that type.
    """

    item = "block"
    may_idle: ClassVar[bool] = False  # at short contexts, some of its tasks have nothing to do
    polls_64_bit_words: ClassVar[bool] = False

    def __init_subclass__(cls, plans: type | None = None) -> None:
        super().__init_subclass__()
        if plans:
            _FIRST_STAGES[plans] = cls

    def __init__(self, node: Node[Op], layout: WeightLayout, label: str | None = None) -> None:
        self.node = node
        self.layout = layout
        self.label = label or node.label

    @staticmethod
    def first_of(node: Node[Any], layout: WeightLayout) -> "Stage[Any]":
        return _FIRST_STAGES.get(type(node.op), _Missing)(node, layout)

    def __str__(self) -> str:
        if (section := self.node.section) is None:
            return f"{self.label} of layer {self.node.layer}"
        part = f"pass {section}" if section else "context"
        return f"{self.label} of layer {self.node.layer} in the draft's {part}"

    def describe(self, task: Task) -> str:
        if self.item == "turn":
            return f"{self} (part {task.first} of {task.count})"
        return f"{self} [{task.first}:{task.first + task.count}]" if task.count else str(self)

    # Tasks

    def plan(self, builder: "ProgramBuilder") -> None:
        """Add this stage, and any that finish its node."""
        raise NotImplementedError

    def early_bytes(self, builder: "ProgramBuilder") -> dict[int, int]:
        """What some workers, but not all, can work through before its input arrives."""
        return {}

    def operands(self) -> dict[str, int]:
        """The fields of `Task` that say what it computes with."""
        return {}

    def items(self, program: "Program") -> int | None:
        """How many its tasks must cover. None if they have turns instead: each a `first`, of `count`."""
        raise NotImplementedError

    @property
    def keeps_rows(self) -> bool:
        """Whether a task's blocks are those of the stream in its worker's shared memory."""
        return self.node.is_branch

    @property
    def may_go_unawaited(self) -> bool:
        """Whether nobody may wait for it, so that its first input needs a mailbox that is never reused."""
        return False

    @property
    def reads_late(self) -> Collection[str]:
        """Values of earlier layers that it reads, whose mailboxes must never be reused either."""
        return ()

    # The build

    def refusal(self) -> str | None:
        """Why the kernel cannot run its node."""
        return None

    def constants(self) -> Constants:
        """Those of the build that it fixes, and so shares with the op's other stages."""
        return {}

    def staged_columns(self, width: int) -> int:
        """The longest vector that it stages in shared memory."""
        return 0

    def work_bytes(self, width: int, staged_bytes: int, speculative: bool) -> int:
        """What it needs of shared memory while it runs."""
        return 0

    def row_bytes(self) -> int:
        """What it leaves there for later stages, for each row."""
        return 0

    # The proof

    def effects(self, placed: "Placed", effects: "Effects") -> "list[Action]":
        """What one of its tasks does to the mail, written by hand from the CUDA source."""
        raise NotImplementedError

    def input_waits(self, name: str, waits: "tuple[Access, ...]") -> "tuple[Access, ...]":
        """Those for a node's output, which are optional if that node is of an earlier section.

        Its own section has shown that it has landed. If the proof counted on these waits too, that section's
        vote would not show that it has left its mailboxes.
        """
        if self.layout.graph.all_nodes[name].section == self.node.section:
            return waits
        return tuple(wait._replace(spans=(), optional=wait.spans) for wait in waits)

    @classmethod
    def check(cls, program: "Program", queues: "list[list[Placed]]") -> None:
        """Raise UnsafeProgramError unless the op's own rules hold."""


class _Missing(Stage[Any]):
    """Of an op that only the torch backend has."""

    def refusal(self) -> str:
        return f"the kernel has no op for {self.node.name}, a {type(self.node.op).__name__}"

    def plan(self, builder: "ProgramBuilder") -> None:
        raise KernelError(self.refusal())


def refusal(stages: Sequence[Stage[Any]]) -> str | None:
    fixed: Constants = {}
    for stage in stages:
        if reason := stage.refusal():
            return reason
        for name, value in stage.constants().items():
            if fixed.setdefault(name, value) != value:
                return (
                    f"the kernel needs the same {name.lower()} in every layer, not {fixed[name]} and {value}"
                )
    states = [stage.node.state for stage in stages if isinstance(stage.node.state, RecurrentState)]
    if len({(state.heads, state.fields) for state in states}) > 1:
        return "the kernel needs the same recurrent state in every layer that has one"
    return None
