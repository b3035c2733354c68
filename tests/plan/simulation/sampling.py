"""LISTEN and SAMPLE."""

from plan.simulation.faults import require
from plan.simulation.memory import cells
from plan.simulation.seats import STEPS
from plan.simulation.state import WARPS

from legato.plan.abi import MESSAGE_WORDS


def listen(me, task):
    me.rank.results["listened", me.step] = True
    yield


def sample(me, task):
    worker, speculative = me.worker, me.scene.program.speculative
    if speculative and not task.count:
        yield from me.await_counter(task)
    yield from me.sync()
    if me.index == WARPS - 1 and not speculative:
        seal(me)
    for row in me.own_rows:
        logits = worker.logits.pop(row, {})
        token = yield from exchange(me, task, row, frozenset(logits.values()))
        for _ in range(token % 3):  # as filters and logprobs do, which read the logits back
            again = (logits.get(block, 0) for block in range(task.first, task.first + task.count))
            token = yield from exchange(me, task, row, frozenset(hash((y, token)) for y in again))
        worker.tokens[row] = token
    yield from me.sync()
    if speculative and me.step + 1 < STEPS:
        if me.index == 0:
            while worker.produced <= me.step:
                yield worker.to_warps
            seal(me)
        yield from me.sync()


def seal(me):
    me.worker.sealed, me.worker.copyable = me.step + 1, set(me.worker.visible)
    me.worker.to_producer.ring()


def exchange(me, task, row, message):
    worker, words, workers = me.worker, MESSAGE_WORDS, me.scene.program.machine.workers
    worker.rounds[row] += 1
    tag = worker.rounds[row]
    start = (2 * row + tag % 2) * words
    yield from me.post(task, cells(task.target, workers * start + worker.index * words, words), tag, message)
    summary = joined((yield from me.mail.receive(cells(task.source, workers * start, workers * words), tag)))
    if me.has_ranks:
        place = cells(task.exchange, start, words)
        if worker.index == 0:
            yield from me.post_to_every_rank(task, place, tag, summary)
        summary = joined((yield from me.hear_every_rank(place, tag)))
    return hash(summary)


def joined(messages):
    require(set(map(type, messages)) == {frozenset}, "data passed for a message")
    return frozenset().union(*messages)
