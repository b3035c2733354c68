"""SHORTLIST finds each row's best clusters of tokens. Every worker does so for itself, before its head."""

from legato.model import graph
from legato.plan.abi import BLOCK_ROWS
from legato.plan.builder import ProgramBuilder, turns
from legato.plan.check.effects import ACTIVATIONS, Action, Effects
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.layout import round_up
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage

_MOST_CLUSTERS = 2048  # a warp holds their logits in registers


class Shortlist(Stage[graph.Shortlist], plans=graph.Shortlist):
    item = "turn"

    @property
    def _clusters(self) -> int:
        return self.layout.graph.all_nodes[self.node.inputs[0]].width

    def plan(self, builder: ProgramBuilder) -> None:
        task = builder.values[self.node.inputs[0]].read_by(builder.add(self))
        builder.assign(task, turns([*range(builder.machine.workers)]))

    def items(self, program: Program) -> None:
        return None

    def refusal(self) -> str | None:
        if self._clusters > _MOST_CLUSTERS:
            return f"the kernel's drafts have up to {_MOST_CLUSTERS} clusters, not {self._clusters}"
        return None

    def constants(self) -> Constants:
        return {"TOP_CLUSTERS": self.node.op.top}

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        pitch = round_up(self._clusters, BLOCK_ROWS)
        waits = effects.wait(
            placed.task, self.node.inputs[0], ACTIVATIONS, pitch, effects.always(0, pitch, 1)
        )
        return [Action(placed, waits)]

    @classmethod
    def check(cls, program: Program, queues: list[list[Placed]]) -> None:
        stages = [stage for stage in program.stages if isinstance(stage, cls)]
        for worker, queue in enumerate(queues):
            if [placed.stage for placed in queue if isinstance(placed.stage, cls)] != stages:
                raise UnsafeProgramError(f"SM {worker} does not have one SHORTLIST in each pass")
