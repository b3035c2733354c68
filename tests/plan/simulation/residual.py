"""EMBED and the sums: how a rank's terms reach the residual."""

from plan.simulation.memory import cells

from legato.model.graph import Epilogue


def terms(task, row, block):
    return cells(task.exchange, 2 * (row * task.pitch + 8 * block), 2 * 8)


def contribute(me, task, row, block, y):
    if me.has_ranks:
        return me.post_to_every_rank(task, terms(task, row, block), me.tag(task.target_tag), y)
    return me.add_to_residual(task, row, block, y, starts=task.epilogue == Epilogue.START)


def embed(me, task):
    for row in me.own_rows:
        for block in range(task.first, task.first + task.count):
            y = hash((task.weights, task.columns, me.rank.index, block, row, me.worker.tokens[row]))
            yield from contribute(me, task, row, block, y)


def sum_ranks(me, task):
    for row in me.own_rows:
        for block in range(task.first, task.first + task.count):
            heard = yield from me.hear_every_rank(terms(task, row, block), me.tag(task.source_tag))
            yield from me.add_to_residual(
                task, row, block, hash(heard), starts=task.epilogue == Epilogue.START
            )
