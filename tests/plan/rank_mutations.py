"""Random changes to how ranks exchange their terms, heads and summaries, and partition experts."""

from dataclasses import replace

from legato.model.graph import Epilogue
from legato.plan.abi import NONE


def exchanges(task):
    return task.exchange != NONE


def is_sum(task):
    return task.op.startswith("SUM_")


def move_exchange(mutant, old, new):
    mutant.edit_all(lambda task: task.exchange == old, exchange=new)


def retag_terms(mutant, total, tag):
    """For all of the stage of the sum `total`, and all who post to it."""
    mutant.edit_all(lambda task: task.place == total.place, source_tag=tag)
    mutant.edit_all(lambda task: task.stage == total.stage - 1, target_tag=tag)


def one_terms_mailbox(mutant):
    """Every sum has its own tag, so only the order of the ranks is at stake."""
    tags, boxes = mutant.base.tags_per_step, mutant.base.exchanges
    mutant.base = replace(mutant.base, tags_per_step=2 * tags)
    for total in {queue[i] for queue, i in mutant.find(lambda task: task.op == "SUM_OUT")}:
        retag_terms(mutant, total, tags + total.source_tag)
    move_exchange(mutant, boxes["terms 1"].offset, boxes["terms 0"].offset)


def wrong_exchange(mutant):
    """Of one task."""
    queue, i = mutant.pick(exchanges)
    others = [box.offset for box in mutant.base.exchanges.values()]
    queue[i] = queue[i]._replace(exchange=mutant.rng.choice([NONE, queue[i].exchange + 16, *others]))


def aliased_exchange(mutant):
    old, new = mutant.rng.sample(list(mutant.base.exchanges.values()), 2)
    move_exchange(mutant, old.offset, new.offset + mutant.rng.choice([0, 0, 8, 32]))


def misplaced_exchange(mutant):
    box = mutant.rng.choice(list(mutant.base.exchanges.values()))
    move_exchange(mutant, box.offset, mutant.rng.choice([box.offset + 2, -32, mutant.base.inbox_words - 4]))


def small_inbox(mutant):
    *kept, _ = mutant.base.exchanges.items()
    mutant.base = replace(mutant.base, exchanges=dict(kept))


def wrong_terms_tag(mutant):
    """Of one sum, or of a whole exchange, whose two sides then agree."""
    queue, i = mutant.pick(is_sum)
    tag = mutant.rng.randrange(mutant.base.tags_per_step + 2)
    if mutant.rng.random() < 0.3:
        queue[i] = queue[i]._replace(source_tag=tag)
    else:
        retag_terms(mutant, queue[i], tag)


def dropped_sum(mutant):
    queue, i = mutant.pick(is_sum)
    del queue[i]


def misplaced_sum(mutant):
    queue, i = mutant.pick(is_sum)
    queue.insert(max(0, i + mutant.rng.choice([-2, -1, 1, 2])), queue.pop(i))


def moved_sum(mutant):
    queue, i = mutant.pick(is_sum)
    mutant.insert(mutant.rng.choice([each for each in mutant.queues if each is not queue]), queue.pop(i))


def traded_sums(mutant):
    """Two workers add up each other's rows."""
    queue, i = mutant.pick(is_sum)
    other, j = mutant.pick(lambda task: task.place == queue[i].place and task != queue[i])
    queue[i], other[j] = other[j], queue[i]


def wrong_sum(mutant):
    queue, i = mutant.pick(is_sum)
    starts = queue[i].epilogue == Epilogue.START
    queue[i] = queue[i]._replace(epilogue=Epilogue.RESIDUAL if starts else Epilogue.START)


def share_between_layers(mutant, kind):
    first, *later = (box for name, box in mutant.base.mailboxes.items() if name.endswith(f".{kind}"))
    for box in later:
        mutant.redirect(box.offset, first.offset)


def shared_expert_mailboxes(mutant):
    """As if every rank had work under every routing. Those whom no later QKV holds up are suspect."""
    for kind in mutant.rng.sample(["out", "router", "expert_gate_up"], mutant.rng.randint(1, 3)):
        share_between_layers(mutant, kind)
    mutant.suspects = [
        worker
        for worker, queue in enumerate(mutant.queues)
        if all(task.place != ("QKV", 1) for task in queue)
    ]


RANK_MUTATIONS = [
    one_terms_mailbox,
    wrong_exchange,
    aliased_exchange,
    misplaced_exchange,
    small_inbox,
    wrong_terms_tag,
    dropped_sum,
    misplaced_sum,
    moved_sum,
    traded_sums,
    wrong_sum,
]
