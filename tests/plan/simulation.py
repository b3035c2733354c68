"""Runs a program's table as the kernel would, on symbols, under a random schedule.

It is the checker's judge, so it shares no code with it and reasons about nothing. A result is a hash of
all that went into it, and a run is wrong if it hangs, leaves its memory, writes something twice, or
ends with other logits and KV than a good program's.

A worker is three generators: two warps and the producer. Each yields whether it made progress.
"""

import random
from collections import Counter

from legato.plan import abi
from legato.plan.abi import Op, Task

WARPS = 2
CELL = 4  # the words of mail that move together
STEPS = 3  # enough for a set of votes to be used again


class MisbehavedError(Exception):
    pass


def require(condition, fault):
    if not condition:
        raise MisbehavedError(fault)


class Worker:
    def __init__(self, index, queue):
        self.index, self.queue = index, queue
        self.arrivals = 0
        self.tiles = []  # all that were ever copied
        self.released = [0] * WARPS
        self.sealed = 0
        self.inputs = {}  # by barrier and warp
        self.residual = {}
        self.token = 0
        self.best = frozenset()


class Warp:
    def __init__(self, run, worker, index):
        self.run, self.worker, self.index = run, worker, index
        self.barriers = self.step = 0

    def loop(self):
        ops = {Op.EMBED: self.embed, Op.ATTEND: self.attend, Op.MERGE: self.merge, Op.SAMPLE: self.sample}
        for step in range(STEPS):
            self.step = step
            for task in self.worker.queue:
                if task.op == Op.LISTEN:
                    self.run.results["listened", step] = True
                else:
                    yield from ops.get(task.op, self.project)(task)

    def tag(self, tag):
        return self.step * self.run.program.tags_per_step + tag

    def receive(self, cells, tag):
        mail, tag, got = self.run.mail, self.tag(tag), {}
        require(all(0 <= cell < len(mail) for cell in cells), "read out of bounds")
        yield True
        while True:
            fresh = {cell: mail[cell][1] for cell in cells if cell not in got and mail[cell][0] == tag}
            got |= fresh
            if len(got) == len(cells):
                return tuple(got[cell] for cell in cells)
            yield bool(fresh)

    def post(self, cells, tag, symbol):
        yield True
        for part, cell in enumerate(cells):
            require(0 <= cell < len(self.run.mail), "write out of bounds")
            self.run.once("mail", cell, self.step, tag)
            self.run.mail[cell] = self.tag(tag), hash((symbol, part))

    def sync(self, mine=()):
        """Returns what all the warps brought."""
        self.barriers += 1
        self.worker.inputs[self.barriers, self.index] = mine
        self.worker.arrivals += 1
        yield True
        while self.worker.arrivals < WARPS * self.barriers:
            yield False
        return hash(tuple(self.worker.inputs[self.barriers, warp] for warp in range(WARPS)))

    def take_tile(self):
        released = self.worker.released
        while len(self.worker.tiles) <= released[self.index]:
            yield False
        released[self.index] += 1
        self.run.progressed = True
        return self.worker.tiles[released[self.index] - 1]

    def mine(self, cells):
        return cells[self.index * len(cells) // WARPS : (self.index + 1) * len(cells) // WARPS]

    def embed(self, task):
        for own in range(task.count if self.index == 0 else 0):
            symbol = hash((task.weights, task.columns, task.first + own, self.worker.token))
            self.keep_residual(own, symbol)
            yield from self.post(cells(task.target, task.first + own, 8), task.target_tag, symbol)

    def keep_residual(self, own, symbol):
        require((own + 1) * 8 <= self.run.program.shared.residual_rows, "residual out of bounds")
        self.worker.residual[own] = symbol

    def project(self, task):
        require(-(-task.columns // 1024) * 256 <= self.run.program.shared.scratch_bytes, "scratch too small")
        mine = yield from self.receive(self.mine(cells(task.source, 0, task.columns)), task.source_tag)
        if task.count <= 0:
            return
        tiles = []
        for _ in range(task.count):
            tiles.append((yield from self.take_tile()))
        x = yield from self.sync(mine)
        for own, tile in enumerate(tiles if self.index == 0 else ()):
            block, y = task.first + own, hash((x, tile, task.gain, task.bias))
            if task.op == Op.HEAD:
                self.run.result(("logits", self.step, block), y)
                self.worker.best |= {y}
                continue
            if task.op in (Op.OUT, Op.DOWN):
                y = hash((y, self.worker.residual.get(own, 0)))
                self.keep_residual(own, y)
            words = 4 if task.op == Op.GATE_UP else 8
            yield from self.post(cells(task.target, block, words), task.target_tag, y)

    def attend(self, task):
        run, mixer = self.run, self.run.mixer
        position, splits = run.position + self.step, run.splits_at_work(task, self.step)
        for split, kv_head in run.active_units(task, self.step):
            require(
                4 * mixer.group * (mixer.head_dim + 8) <= run.program.shared.scratch_bytes,
                "scratch too small",
            )
            queries = range(kv_head * mixer.group, (kv_head + 1) * mixer.group)
            new = [mixer.heads + kv_head, mixer.heads + mixer.kv_heads + kv_head]
            appends = position // abi.SPAN_POSITIONS % run.program.splits == split
            heads = [*queries, *new] if appends else queries
            wanted = [cell for head in heads for cell in cells(task.source, head, mixer.head_dim)]
            staged = yield from self.sync((yield from self.receive(self.mine(wanted), task.source_tag)))
            y = hash((staged, task.gain, (yield from self.take_tile())))
            for head in queries:
                if len(splits) > 1:
                    out = run.partial(task.partials, head, split)
                else:
                    out = cells(task.target, head, mixer.head_dim)
                yield from self.post(self.mine(out), task.target_tag, (y, head, self.index))
            if appends and self.index == WARPS - 1:
                run.result(("kv", task.layer, kv_head, position), staged)
            yield from self.sync()

    def merge(self, task):
        splits = self.run.splits_at_work(task, self.step)
        for head in range(task.first, task.first + task.count) if len(splits) > 1 else ():
            records = [self.run.partial(task.source, head, split) for split in sorted(splits)]
            wanted = [cell for record in records for cell in (record[-1], *self.mine(record[:-1]))]
            y = yield from self.receive(wanted, task.source_tag)
            yield from self.post(
                self.mine(cells(task.target, head, self.run.mixer.head_dim)), task.target_tag, y
            )

    def sample(self, task):
        worker, workers = self.worker, len(self.run.workers)
        yield from self.sync()
        if self.index == WARPS - 1:
            worker.sealed = self.step + 1
        if self.index == 0:
            ballot = cells(task.target, self.step % 2 * workers + worker.index, CELL)
            yield from self.post(ballot, task.target_tag, 0)
            self.run.ballots[self.run.mail[ballot[0]][0], worker.index] = worker.best
            votes = yield from self.receive(
                cells(task.source, self.step % 2, CELL * workers), task.source_tag
            )
            cast = (self.run.ballots.get((self.tag(task.source_tag), w), ()) for w in range(workers))
            worker.token, worker.best = hash((frozenset(votes), frozenset().union(*cast))), frozenset()
        yield from self.sync()


def cells(mailbox, item, words):
    """Those of the `item`-th run of `words` words."""
    require(mailbox % CELL == 0, "misaligned")
    return range((mailbox + item * words) // CELL, (mailbox + (item + 1) * words) // CELL)


class Run:
    def __init__(self, program, position):
        self.program, self.position, self.mixer = program, position, program.spec.layers[0].mixer
        words, starts = program.table(), program.queue_starts()
        tasks = [Task(*words[at : at + len(Task._fields)]) for at in range(0, len(words), abi.TASK_WORDS)]
        self.workers = [Worker(w, tasks[starts[w] : starts[w + 1]]) for w in range(len(starts) - 1)]
        self.mail = [(0, 0)] * (program.mail_words // CELL)
        self.ballots, self.results, self.writes = {}, {}, Counter()
        self.progressed = False

    def once(self, *place):
        self.writes[place] += 1
        require(self.writes[place] == 1, f"{place} written twice")

    def result(self, place, symbol):
        self.once(*place)
        self.results[place] = symbol

    def partial(self, mailbox, head, split):
        return cells(mailbox, head * self.program.splits + split, 2 * self.mixer.head_dim + 4)

    def oldest(self, task, step):
        return max(0, self.position + step - task.window + 1) if task.window else 0

    def splits_at_work(self, task, step):
        first, last = (p // abi.SPAN_POSITIONS for p in (self.oldest(task, step), self.position + step))
        return {span % self.program.splits for span in range(first, last + 1)}

    def active_units(self, task, step):
        splits = self.splits_at_work(task, step)
        units = (divmod(unit, self.mixer.kv_heads) for unit in range(task.first, task.first + task.count))
        return [(split, kv_head) for split, kv_head in units if split in splits]

    def produce(self, worker):
        for step in range(STEPS):
            for task in worker.queue:
                if task.op in abi.PROJECTIONS:
                    for block in range(task.first, task.first + task.count):
                        yield from self.copy(worker, (task.weights, task.columns, block))
                elif task.op == Op.ATTEND:
                    for split, kv_head in self.active_units(task, step):
                        while worker.sealed < step:
                            yield False
                        yield from self.copy(
                            worker, (self.oldest(task, step), self.cached(task, step, split, kv_head))
                        )

    def cached(self, task, step, split, kv_head):
        """The unit's keys and values that this launch has made."""
        earlier = range(self.position, self.position + step)
        own = (p for p in earlier if p // abi.SPAN_POSITIONS % self.program.splits == split)
        return tuple(self.results.get(("kv", task.layer, kv_head, p), 0) for p in own)

    def copy(self, worker, tile):
        slots = self.program.shared.slots if self.program.machine.tiles_in_flight else 0
        while len(worker.tiles) - min(worker.released) >= slots:
            yield False
        worker.tiles.append(tile)
        self.progressed = True

    def finish(self, rng, suspects):
        """Runs to the end. The warps of one worker, or just one of them, move only when nothing else can."""
        shared = self.program.shared
        others = 8 * shared.scratch_bytes + 4 * shared.residual_rows
        require(shared.slots * abi.SLOT_BYTES + others <= shared.total_bytes, "shared memory overflows")
        victim, slow = (
            self.workers[rng.choice(suspects or range(len(self.workers)))],
            rng.choice([(), (0,), (1,), (0, 1)]),
        )
        eager, starved = [self.produce(worker) for worker in self.workers], []
        for worker in self.workers:
            for index in range(WARPS):
                (starved if worker is victim and index in slow else eager).append(
                    Warp(self, worker, index).loop()
                )
        while eager or starved:
            require(self.sweep(eager, rng, 4) or self.sweep(starved, rng, 1), "hang")
        return self.results

    def sweep(self, threads, rng, longest_burst):
        self.progressed = False
        for thread in sorted(threads, key=lambda _: rng.random()):
            for _ in range(1 + int(rng.random() * longest_burst)):
                moved = next(thread, None)
                if moved is None:
                    threads.remove(thread)
                self.progressed |= moved is not False
                if not moved:
                    break
        return self.progressed


def simulate(program, position, seed, suspects=()):
    """The logits and KV of a run from `position`, starving one of `suspects`. Raises MisbehavedError."""
    return Run(program, position).finish(random.Random(seed), suspects)
