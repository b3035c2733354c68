"""The end of a step: one worker listens to the host, and all agree on each row's token."""

from dataclasses import replace
from typing import Any

from legato.model.graph import Epilogue
from legato.plan.abi import MESSAGE_WORDS, Task
from legato.plan.builder import Part, ProgramBuilder
from legato.plan.check.effects import MESSAGES, SUMMARIES, Access, Action, Effects
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.ops.sections import by_section, end_context, end_pass
from legato.plan.program import Program
from legato.plan.stage import Stage

MAX_VOCAB = 1 << 22  # ids, counts and masses must fit their fields
_MAX_WORKERS = 480  # a lane has 31 bits for the halves of messages that it awaits


def plan_listen(builder: ProgramBuilder, head: Stage[Any]) -> None:
    """It comes before its worker's part of the head, while that would be waiting for the last layer."""
    builder.assign(builder.add(Listen(head.node, head.layout, "LISTEN")), [Part(0, 0, 0)])


def plan_sampling(builder: ProgramBuilder, head: Stage[Any], head_task: Task, parts: list[Part]) -> None:
    builder.assign(head_task, parts)
    # Rounds alternate between two sets. Everyone speaks in each, so nobody is more than one behind.
    workers = builder.machine.workers
    messages = builder.mail.place("messages", builder.width * 2 * workers * MESSAGE_WORDS).offset
    summaries = builder.exchange("messages", 2 * MESSAGE_WORDS)
    task = builder.add(Sample(head.node, head.layout, "SAMPLE"))
    task = task._replace(source=messages, target=messages, exchange=summaries)
    if builder.speculative:  # it makes the step's KV visible to a worker that has no HEAD to wait in
        task = task._replace(counter=head_task.counter, arrivals=head_task.arrivals)
    everyone = {worker: Part(worker, 0, 0) for worker in range(workers)}
    everyone |= {part.worker: part for part in parts}
    builder.assign(task, [*everyone.values()])
    if head.node.section:
        end_pass(builder, head)
    elif head.layout.graph.passes and not head.layout.graph.context:  # an empty section must end too
        end_context(builder, Stage(replace(head.node, section=0), head.layout))


class Listen(Stage[Any]):
    item = "item"

    def items(self, program: Program) -> int:
        return 0

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        return []

    @classmethod
    def check(cls, program: Program, queues: list[list[Placed]]) -> None:
        listeners = [str(placed) for queue in queues for placed in queue if isinstance(placed.stage, cls)]
        if len(listeners) != 1:
            raise UnsafeProgramError(
                f"one task must LISTEN to the host, not {' and '.join(listeners) or 'none'}"
            )


class Sample(Stage[Any]):
    """A task has the row blocks of its worker's HEAD."""

    polls_64_bit_words = True

    def operands(self) -> dict[str, int]:
        return {"state": self.node.section or 0}

    def items(self, program: Program) -> int:
        return self.layout.matrices[self.node.weights["matrix"].name].blocks

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        """One round stands for all. They take a row's two sets by turns, so it has the words of both."""
        task, workers = placed.task, effects.program.machine.workers
        messages = f"messages of pass {self.node.section}" if self.node.section else "messages"
        place = effects.place(task.target, 0, 2 * workers, MESSAGES)
        own = effects.always(placed.worker, 1, 1) + effects.always(workers + placed.worker, 1, 1)
        acquires = effects.program.speculative and not task.count  # as its HEAD would have
        vote = Action(placed, posts=(Access(messages, place, own),), barrier=True, acquires=acquires)
        votes = effects.wait(task, messages, MESSAGES, 2 * workers, effects.always(0, 2 * workers, 1))
        if effects.program.ranks == 1:
            return [vote, Action(placed, votes, barrier=True)]
        summary = effects.wait(task, "summaries", SUMMARIES, 2, effects.always(0, 2, 1))
        spoken = summary if placed.worker == 0 else ()
        return [vote, Action(placed, votes, spoken, barrier=True), Action(placed, summary, barrier=True)]

    @classmethod
    def check(cls, program: Program, queues: list[list[Placed]]) -> None:
        """SAMPLE seals the step's KV for the producer, and is the only way out of the loop.

        Nobody leaves it before all workers of all ranks have entered it. So no step overlaps the next, but
        for SAMPLE's own messages. And a token reaches the host only after every worker has read its mask.
        """
        if len(queues) > _MAX_WORKERS:
            raise UnsafeProgramError(f"SAMPLE hears up to {_MAX_WORKERS} SMs, not {len(queues)}")
        for queue in queues:
            sections = by_section(program, queue)
            passes = [tasks[:-1] or tasks for section, tasks in sections.items() if section]  # less ADVANCE
            blocks: dict[int, tuple[int, int]] = {}
            for *earlier, last in sections[None], *passes:
                _check_vote(earlier, last)
                # A token's counts, and the logits that a Markov head adds to, stay with one thread.
                own = last.task.first, last.task.count
                if blocks.setdefault(last.stage.items(program) or 0, own) != own:
                    raise UnsafeProgramError(f"{last} does not have the tokens that its SM had before")


def _check_vote(earlier: list[Placed], last: Placed) -> None:
    if not isinstance(last.stage, Sample):
        raise UnsafeProgramError(f"the queue of SM {last.worker} ends with {last.name}, not with SAMPLE")
    # It reads logits back with no fence, which only the thread that wrote them may do.
    heads = [(t.first, t.count) for t, _, _ in earlier if t.epilogue == Epilogue.LOGITS and t.count]
    if heads != [(last.task.first, last.task.count)] * bool(last.task.count):
        raise UnsafeProgramError(f"{last} does not have the blocks of that SM's one HEAD")
