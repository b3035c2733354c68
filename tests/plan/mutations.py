"""Random changes to a program. Most are unsafe and some are harmless: the simulation tells which."""

from dataclasses import replace

from legato.plan.abi import NONE, PROJECTIONS, SLOT_BYTES, Op


class Mutant:
    """A program whose queues can be edited."""

    def __init__(self, program, rng=None):
        self.base, self.rng = program, rng
        self.queues = [list(queue) for queue in program.queues]

    @property
    def program(self):
        return replace(self.base, queues=tuple(map(tuple, self.queues)))

    def find(self, wanted):
        """The queue and the index of each task that is wanted."""
        return [(queue, i) for queue in self.queues for i, task in enumerate(queue) if wanted(task)]

    def pick(self, wanted=lambda task: True):
        return self.rng.choice(self.find(wanted))

    def nudge(self, field, amounts, wanted):
        queue, i = self.pick(wanted)
        queue[i] = queue[i]._replace(**{field: getattr(queue[i], field) + self.rng.choice(amounts)})

    def edit_all(self, wanted, **fields):
        for queue, i in self.find(wanted):
            queue[i] = queue[i]._replace(**fields)

    def redirect(self, old, new):
        """Moves a mailbox, for its writers and its readers alike."""
        for field in ("source", "target", "partials"):
            self.edit_all(lambda task, field=field: getattr(task, field) == old, **{field: new})

    def resize(self, **fields):
        self.base = replace(self.base, shared=replace(self.base.shared, **fields))


def dropped_wait(mutant):
    """The task settles for what the layer before left."""
    mutant.nudge("source_tag", [-1], lambda task: task.source != NONE)


def wrong_tag(mutant):
    mutant.nudge("target_tag", [-1, 1, 2], lambda task: task.target != NONE)


def reused_tag(mutant):
    """The second layer's writers and readers agree on the first layer's tag."""
    op = mutant.rng.choice([Op.OUT, Op.GATE_UP])
    mutant.edit_all(lambda task: (task.op, task.layer) == (op, 1), target_tag=1)
    mutant.edit_all(lambda task: (task.op, task.layer) == (op + 1, 1), source_tag=1)


def too_few_tags(mutant):
    mutant.base = replace(mutant.base, tags_per_step=mutant.rng.randrange(1, mutant.base.tags_per_step))


def swapped_tasks(mutant):
    queue, i = mutant.pick()
    queue[i - 1], queue[i] = queue[i], queue[i - 1]


def moved_task(mutant):
    """To another worker, at the place where its stage runs."""
    queue, i = mutant.pick()
    other = mutant.rng.choice([each for each in mutant.queues if each is not queue])
    other.append(queue.pop(i))
    other.sort(key=lambda task: (task.layer, task.op))


def dropped_task(mutant):
    queue, i = mutant.pick()
    del queue[i]


def repeated_task(mutant):
    queue, i = mutant.pick()
    queue.insert(i, queue[i])


def aliased_buffer(mutant):
    old, new = mutant.rng.sample(list(mutant.base.mailboxes.values()), 2)
    mutant.redirect(old.offset, new.offset + mutant.rng.choice([0, 0, 8, 32]))


def misplaced_buffer(mutant):
    box = mutant.rng.choice(list(mutant.base.mailboxes.values()))
    mutant.redirect(box.offset, mutant.rng.choice([box.offset + 2, -32, mutant.base.mail_words - 4]))


def overlapping_range(mutant):
    mutant.nudge("count", [1, 2], lambda task: task.count)


def missing_range(mutant):
    mutant.nudge("count", [-1], lambda task: task.count)


def shifted_range(mutant):
    mutant.nudge("first", [-1, 1], lambda task: task.count)


def idle_poller(mutant):
    """A task with no rows, which nobody waits for, on one of the least busy workers."""
    queue, i = mutant.pick(lambda task: task.op in PROJECTIONS)
    other = mutant.rng.choice(sorted(mutant.queues, key=len)[:3])
    other.append(queue[i]._replace(count=0))
    other.sort(key=lambda task: (task.layer, task.op))


def wrong_weights(mutant):
    field = mutant.rng.choice(["weights", "gain", "bias", "columns"])
    mutant.nudge(field, [-32, 32], lambda task: task.op in PROJECTIONS)


def wrong_window(mutant):
    mutant.nudge("window", [1, 200], lambda task: task.op in (Op.ATTEND, Op.MERGE))


def small_ring(mutant):
    if mutant.rng.random() < 0.5:
        mutant.resize(slots=mutant.rng.randrange(3))
    else:
        mutant.base = replace(mutant.base, machine=replace(mutant.base.machine, tiles_in_flight=0))


def small_shared_memory(mutant):
    field, step = mutant.rng.choice(
        [("scratch_bytes", 16), ("residual_rows", 8), ("total_bytes", SLOT_BYTES)]
    )
    mutant.resize(**{field: getattr(mutant.base.shared, field) - step})


MUTATIONS = [
    dropped_wait,
    wrong_tag,
    reused_tag,
    too_few_tags,
    swapped_tasks,
    moved_task,
    dropped_task,
    repeated_task,
    aliased_buffer,
    misplaced_buffer,
    overlapping_range,
    missing_range,
    shifted_range,
    idle_poller,
    wrong_weights,
    wrong_window,
    small_ring,
    small_shared_memory,
]
