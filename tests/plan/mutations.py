"""Random changes to a program. Most are unsafe and some are harmless: the simulation tells which."""

from dataclasses import replace

from legato.plan.abi import NONE, SLOT_BYTES, Task


def labelled_queues(program):
    """Their tasks also know the `op` and `layer` of their stage."""

    class Labelled(Task):
        op = property(lambda task: program.stages[task.stage].label)
        layer = property(lambda task: program.stages[task.stage].node.layer)
        place = property(lambda task: (task.op, task.layer))

    return [[Labelled(*task) for task in queue] for queue in program.queues]


def is_gemv(task):
    return task.weights != NONE and task.op != "EMBED"


class Mutant:
    """A program whose queues can be edited."""

    def __init__(self, program, rng=None):
        self.base, self.rng = program, rng
        self.queues = labelled_queues(program)
        self.suspects = []  # the workers to starve, if not those whose queues changed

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
        """Moves a mailbox or a counter, for its writers and its readers alike."""
        for field in ("source", "target", "partials", "counter", "signal"):
            self.edit_all(lambda task, field=field: getattr(task, field) == old, **{field: new})

    def insert(self, queue, task):
        """At the place where its stage runs."""
        queue.append(task)
        queue.sort(key=lambda task: task.stage)

    def resize(self, **fields):
        self.base = replace(self.base, shared=replace(self.base.shared, **fields))


def dropped_wait(mutant):
    """The task settles for what the layer before left."""
    mutant.nudge("source_tag", [-1], lambda task: task.source_tag)


def wrong_tag(mutant):
    mutant.nudge("target_tag", [-1, 1, 2], lambda task: task.target_tag)


def reused_tag(mutant):
    """The second layer's writers and readers agree on the first layer's tag."""
    mutant.edit_all(lambda task: task.target_tag == 2, target_tag=1)
    mutant.edit_all(lambda task: task.source_tag == 2, source_tag=1)


def too_few_tags(mutant):
    mutant.base = replace(mutant.base, tags_per_step=mutant.rng.randrange(1, mutant.base.tags_per_step))


def swapped_tasks(mutant):
    queue, i = mutant.pick()
    queue[i - 1], queue[i] = queue[i], queue[i - 1]


def moved_task(mutant):
    queue, i = mutant.pick()
    mutant.insert(mutant.rng.choice([each for each in mutant.queues if each is not queue]), queue.pop(i))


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
    """A first-layer task with no rows, which nobody waits for, on a worker that is least busy after it."""
    queue, i = mutant.pick(lambda task: task.op in ("QKV", "OUT", "GATE_UP", "ROUTER") and not task.layer)
    stage = queue[i].stage
    again = next(task.stage for own in mutant.queues for task in own if task.place == (queue[i].op, 1))

    def gemvs_before_its_next(other):
        return sum(stage <= task.stage < again for task in other if is_gemv(task))

    other = mutant.rng.choice(sorted(mutant.queues, key=gemvs_before_its_next)[:3])
    mutant.insert(other, queue[i]._replace(count=0, signal=NONE))


def wrong_weights(mutant):
    field = mutant.rng.choice(["weights", "norm_weight", "bias", "columns"])
    mutant.nudge(field, [-32, 32], is_gemv)


def wrong_window(mutant):
    mutant.nudge("window", [1, 200], lambda task: task.op in ("ATTEND", "MERGE"))


def small_ring(mutant):
    if mutant.rng.random() < 0.5:
        mutant.resize(slots=mutant.rng.randrange(3))
    else:
        mutant.base = replace(mutant.base, machine=replace(mutant.base.machine, tiles_in_flight=0))


def small_shared_memory(mutant):
    field, step = mutant.rng.choice([("staged_bytes", 16), ("residual_rows", 8), ("total_bytes", SLOT_BYTES)])
    mutant.resize(**{field: getattr(mutant.base.shared, field) - step})


def signals(task):
    return task.signal != NONE


def counts(task):
    return task.counter != NONE


def recount(mutant, counter, change):
    for queue, i in mutant.find(lambda task: task.counter == counter):
        queue[i] = queue[i]._replace(arrivals=queue[i].arrivals + change)


def dropped_signal(mutant):
    """Half the time, the readers expect no more than they get."""
    queue, i = mutant.pick(signals)
    recount(mutant, queue[i].signal, mutant.rng.choice([0, -1]))
    queue[i] = queue[i]._replace(signal=NONE)


def early_signal(mutant):
    """The task before gives the signal instead, or as well."""
    queue, i = mutant.pick(lambda task: signals(task) and task.op != "EMBED")
    if not signals(queue[i - 1]) and mutant.rng.random() < 0.5:
        recount(mutant, queue[i].signal, 1)
        queue[i - 1] = queue[i - 1]._replace(signal=queue[i].signal)
    else:
        queue[i - 1 : i + 1] = queue[i - 1]._replace(signal=queue[i].signal), queue[i]._replace(signal=NONE)


def wrong_arrivals(mutant):
    if mutant.rng.random() < 0.5:
        mutant.nudge("arrivals", [-1, 1], counts)
    else:
        queue, i = mutant.pick(counts)
        recount(mutant, queue[i].counter, mutant.rng.choice([-1, 1]))


def wrong_counter(mutant):
    field, wanted = mutant.rng.choice([("signal", signals), ("counter", counts)])
    (queue, i), (other, j) = mutant.pick(wanted), mutant.pick(counts)
    queue[i] = queue[i]._replace(**{field: other[j].counter})


def shared_counter(mutant):
    mutant.redirect(*mutant.rng.sample(sorted({queue[i].counter for queue, i in mutant.find(counts)}), 2))


def wrong_pitch(mutant):
    """Of one writer, or of all of a stage."""
    queue, i = mutant.pick(lambda task: task.pitch)
    task = queue[i] = queue[i]._replace(pitch=queue[i].pitch + mutant.rng.choice([-8, 8, 32]))
    if mutant.rng.random() < 0.5:
        mutant.edit_all(lambda other: other.place == task.place, pitch=task.pitch)


def renumber_turns(mutant, op, layer):
    tasks = mutant.find(lambda task: task.place == (op, layer))
    for turn, (queue, i) in enumerate(tasks):
        queue[i] = queue[i]._replace(first=turn, count=len(tasks))


def missing_route(mutant):
    queue, i = mutant.pick(lambda task: task.op == "ROUTE")
    renumber_turns(mutant, *queue.pop(i).place)


def misplaced_route(mutant):
    queue, i = mutant.pick(lambda task: task.op == "ROUTE")
    queue.insert(i + mutant.rng.choice([-2, -1, 1, 2]), queue.pop(i))


def wrong_turn(mutant):
    field = mutant.rng.choice(["first", "count"])
    mutant.nudge(field, [-1, 1], lambda task: task.op in ("ROUTE", "EXPERT_GATE_UP"))


def fewer_parts(mutant):
    """A worker leaves the experts' gates to the others."""
    queue, i = mutant.pick(lambda task: task.op == "EXPERT_GATE_UP")
    task = queue.pop(i)
    renumber_turns(mutant, task.op, task.layer)
    if signals(task):
        recount(mutant, task.signal, mutant.rng.choice([0, -1]))


def seals(task):
    """It has no HEAD before it, so it awaits a counter itself."""
    return task.op == "SAMPLE" and not task.count


def early_seal(mutant):
    """Those workers settle for an earlier counter."""
    queue, i = mutant.pick(counts)
    mutant.edit_all(seals, counter=queue[i].counter, arrivals=queue[i].arrivals)


def miscounted_seal(mutant):
    queue, i = mutant.pick(seals)
    mutant.edit_all(seals, arrivals=mutant.rng.choice([0, queue[i].arrivals - 1, queue[i].arrivals + 1]))


def uncounted_seal(mutant):
    queue, i = mutant.pick(seals)
    word = mutant.rng.choice([NONE, queue[i].source, mutant.base.mail_words])
    queue[i] = queue[i]._replace(counter=word, arrivals=mutant.rng.choice([0, queue[i].arrivals]))


SPECULATIVE_MUTATIONS = [early_seal, miscounted_seal, uncounted_seal]
COUNTER_MUTATIONS = [dropped_signal, early_signal, wrong_arrivals, wrong_counter, shared_counter, wrong_pitch]
EXPERT_MUTATIONS = [missing_route, misplaced_route, wrong_turn, fewer_parts]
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
    wrong_weights,
    wrong_window,
    small_ring,
    small_shared_memory,
]
