"""Runs a program's table as the kernel would, on symbols, under a random schedule.

It is the checker's judge, so it shares no code with it and reasons about nothing. A result is a hash of
all that went into it, and a run is wrong if it hangs, leaves its memory, writes something twice, or
ends with other logits, routes and KV than a good program's.

A worker is three generators: two warps and the producer. Each yields whether it made progress.
It sees another's KV only once a counter has brought it word of that entry.
"""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

from legato.plan import abi
from legato.plan.abi import NONE, Op, Task

WARPS = 2
STEPS = 2
CELL = 4  # the words of tagged mail that move together; as many plain values take half


class MisbehavedError(Exception):
    pass


def require(condition, fault):
    if not condition:
        raise MisbehavedError(fault)


def cells(mailbox, start, words, size=CELL):
    """The first word of each cell in a run of words."""
    require(mailbox % CELL == 0 and start % size == 0, "misaligned")
    return range(mailbox + start, mailbox + start + words, size)


def ceil_to(value, multiple):
    return -(-value // multiple) * multiple


class Seat(NamedTuple):
    """A live row in one step."""

    position: int
    sequence: int
    rank: int = 0  # among its sequence's rows
    bundle: int = 1  # the rows that it leads
    accepted: bool = True


def plain_seats(program, positions):
    positions = positions[: program.width]
    return [{row: Seat(start + step, row) for row, start in enumerate(positions)} for step in range(STEPS)]


def speculative_seats(program, positions):
    """The positions decide how many drafts there are, how many are accepted, and the size of the bundles."""
    dice, positions = random.Random(str(positions)), positions[: program.width // 2]
    depth = min(4, program.width // len(positions))
    steps = [{} for _ in range(STEPS)]
    for sequence, position in enumerate(positions):
        for seats in steps:
            live, most = dice.randint(depth - 1, depth), dice.randint(1, min(depth, program.bundle_rows))
            accepted = dice.randint(1, live)
            for rank in range(live):
                bundle = 0 if rank % most else min(most, live - rank)
                seats[sequence * depth + rank] = Seat(
                    position + rank, sequence, rank, bundle, rank < accepted
                )
            position += accepted
    return steps


class Worker:
    def __init__(self, index, queue):
        self.index, self.queue = index, queue
        self.arrivals = 0
        self.tiles = []  # all that were ever copied
        self.released = [0] * WARPS
        self.sealed = self.produced = 0  # steps
        self.visible, self.copyable = set(), set()  # KV entries: to the warps, and to the producer
        self.inputs = {}  # by barrier and warp
        self.residual = {}
        self.tokens, self.rounds, self.logits = Counter(), Counter(), defaultdict(dict)  # by row
        self.choices = defaultdict(list)  # by row
        self.experts = []  # that any row chose
        self.routed_parity = 0


class Warp:
    def __init__(self, run, worker, index):
        self.run, self.worker, self.index = run, worker, index
        self.barriers = self.step = 0

    def loop(self):
        ops = {Op.EMBED: self.embed, Op.ATTEND: self.attend, Op.MERGE: self.merge}
        ops |= {Op.ROUTE: self.route, Op.LISTEN: self.listen, Op.SAMPLE: self.sample}
        for step in range(STEPS):
            self.step, self.seats = step, self.run.seats[step]
            self.own_rows = [row for row in self.seats if row % WARPS == self.index]
            for task in self.worker.queue:
                yield from ops.get(task.op, self.project)(task)
                if self.run.wide and task.signal != NONE:
                    yield from self.signal(task)

    def tag(self, tag):
        return self.step * self.run.program.tags_per_step + tag

    def receive(self, cells, tag):
        mail, got = self.run.mail, {}
        self.run.require_inside(cells)
        yield True
        while True:
            fresh = {cell: mail[cell][1] for cell in cells if cell not in got and mail[cell][0] == tag}
            got |= fresh
            if len(got) == len(cells):
                return tuple(got[cell] for cell in cells)
            yield bool(fresh)

    def post(self, task, cells, tag, symbol):
        yield True
        self.run.require_inside(cells)
        for part, cell in enumerate(cells):
            self.run.once(cell, self.step, tag, task.op, task.layer)
            self.run.mail[cell] = tag, symbol if task.op == Op.SAMPLE else hash((symbol, part))

    def input_cells(self, mailbox, start, values):
        """Where a projection's input lies."""
        if self.run.wide:
            return cells(mailbox, start // 2, values // 2, CELL // 2)
        return cells(mailbox, start, values)

    def send(self, task, row, column, values, symbol, shared=False):
        """Hands on an input. If `shared`, each warp writes a part."""
        out = self.input_cells(task.target, row * task.pitch + column, values)
        tag = -1 if self.run.wide else self.tag(task.target_tag)
        yield from self.post(task, self.mine(out) if shared else out, tag, symbol)

    def signal(self, task):
        yield from self.sync()
        if self.index == WARPS - 1:
            yield True
            self.run.require_inside([task.signal])
            self.run.mail[task.signal] = self.run.mail[task.signal][0] + 1, 0
            self.run.released[task.signal] |= self.worker.visible

    def await_counter(self, task):
        self.run.require_inside([task.counter])
        while self.index == 0 and self.run.mail[task.counter][0] < (self.step + 1) * task.arrivals:
            yield False
        if self.index == 0:
            self.worker.visible |= self.run.released[task.counter]
        yield from self.sync()

    def sync(self, mine=()):
        """Returns what each warp brought."""
        self.barriers += 1
        self.worker.inputs[self.barriers, self.index] = mine
        self.worker.arrivals += 1
        yield True
        while self.worker.arrivals < WARPS * self.barriers:
            yield False
        return tuple(self.worker.inputs[self.barriers, warp] for warp in range(WARPS))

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
        for row in self.own_rows:
            for own in range(task.count):
                symbol = hash((task.weights, task.columns, task.first + own, row, self.worker.tokens[row]))
                self.keep_residual(row, own, symbol)
                yield from self.send(task, row, (task.first + own) * 8, 8, symbol)

    def keep_residual(self, row, own, symbol):
        require((own + 1) * 8 <= self.run.program.shared.residual_rows, "residual out of bounds")
        self.worker.residual[row, own] = symbol

    def read_input(self, task, row):
        run, starts = self.run, [row * task.columns]
        if task.op == Op.EXPERT_DOWN:
            starts = [(row * run.chosen + slot) * run.expert_pitch for slot in range(run.chosen)]
        if not run.wide or task.gain != NONE:
            staged = len(starts) * ceil_to(task.columns, 1024) // 4
            require(staged <= run.program.shared.scratch_bytes, "scratch too small")
        wanted = [
            cell for at in starts for cell in self.mine(self.input_cells(task.source, at, task.columns))
        ]
        if not run.wide:
            return (yield from self.receive(wanted, self.tag(task.source_tag)))
        run.require_inside(wanted)
        yield True
        return tuple(run.mail[cell][1] for cell in wanted)

    def project(self, task):
        blocks, tiles_each = self.run.product(task, self.worker)
        if self.run.wide:
            yield from self.await_counter(task)
        inputs, tiles = {}, defaultdict(list)
        for row in self.seats:
            inputs[row] = yield from self.read_input(task, row)
        if not blocks:
            return
        for block in blocks:
            for _ in range(tiles_each):
                tiles[block].append((yield from self.take_tile()))
        halves = yield from self.sync(inputs)
        for row in self.own_rows:
            x = hash((*(half[row] for half in halves), task.gain, task.bias))
            for block in blocks:
                # Another row's experts meet zeros.
                used = (tile for tile in tiles[block] if tile[0] in (NONE, *self.worker.choices[row]))
                yield from self.finish(task, row, block, hash((x, *used)))

    def finish(self, task, row, block, y):
        worker, start = self.worker, row * task.pitch + 8 * block
        if task.op == Op.HEAD:
            self.run.result(("logits", self.step, row, block), y)
            worker.logits[row][block] = y
        elif task.op in (Op.QKV, Op.ROUTER):
            words = 1 if task.op == Op.QKV else 2
            out = cells(task.target, words * start, words * 8)
            yield from self.post(task, out, self.tag(task.target_tag), y)
        elif task.op == Op.GATE_UP:
            yield from self.send(task, row, 4 * block, 4, y)
        elif task.op == Op.EXPERT_GATE_UP:
            expert, within = self.run.expert_block(worker, block)
            if expert in worker.choices[row]:
                slot = worker.choices[row].index(expert)
                yield from self.send(task, row, slot * self.run.expert_pitch + 4 * within, 4, y)
        else:
            y = hash((y, worker.residual.get((row, block - task.first), 0)))
            self.keep_residual(row, block - task.first, y)
            yield from self.send(task, row, 8 * block, 8, y)

    def route(self, task):
        run, worker = self.run, self.worker
        words = 2 * ceil_to(run.experts.count, 8)
        for row in self.own_rows:
            scores = yield from self.receive(
                cells(task.source, row * words, words), self.tag(task.source_tag)
            )
            dice = random.Random(task.layer + self.step if run.alike else hash(scores))
            worker.choices[row] = sorted(dice.sample(range(run.experts.count), run.chosen))
            if task.first == 0:
                run.result(("route", self.step, task.layer, row), hash(scores))
        if run.wide:
            yield from self.sync()
        if self.index == 0:
            worker.experts = sorted({expert for row in self.seats for expert in worker.choices[row]})
            worker.routed_parity ^= 1
        yield from self.sync()

    def attend(self, task):
        run, mixer = self.run, self.run.mixer
        for bundle, split, kv_head in run.active_units(task, self.step):
            scratch = 4 * mixer.group * (mixer.head_dim + 8)
            require(scratch <= run.program.shared.scratch_bytes, "scratch too small")
            rows = [row for row in bundle if split in run.splits_at_work(task, self.seats[row])]
            queries = range(kv_head * mixer.group, (kv_head + 1) * mixer.group)
            fresh = range(bundle.start - self.seats[bundle.start].rank, bundle.stop)
            new = [row for row in fresh if run.split_at(self.seats[row].position) == split]
            heads = [(row, head) for row in rows for head in queries]
            heads += [(row, mixer.heads + at + kv_head) for row in new for at in (0, mixer.kv_heads)]
            staged = ()
            for row in fresh if mixer.qk_norm_whole else ():
                staged += yield from self.stage(task, [(row, h) for h in range(mixer.heads + mixer.kv_heads)])
            staged += yield from self.stage(task, heads)
            y = hash((staged, task.gain, (yield from self.take_tile())))
            for row in rows:
                for head in queries:
                    yield from self.post_attention(task, row, head, split, (y, row, head, self.index))
                if row in new and self.index == WARPS - 1:
                    run.result(entry := ("kv", self.step, task.layer, row, kv_head), hash(staged))
                    self.worker.visible.add(entry)
                yield from self.sync()

    def stage(self, task, heads):
        mixer = self.run.mixer
        starts = (row * (mixer.q_width + 2 * mixer.kv_width) + head * mixer.head_dim for row, head in heads)
        wanted = [cell for start in starts for cell in cells(task.source, start, mixer.head_dim)]
        return (yield from self.sync((yield from self.receive(self.mine(wanted), self.tag(task.source_tag)))))

    def post_attention(self, task, row, head, split, symbol):
        run, head_dim = self.run, self.run.mixer.head_dim
        if len(run.splits_at_work(task, self.seats[row])) > 1:
            out = run.partial(task.partials, row, head, split)
            yield from self.post(task, self.mine(out), self.tag(task.source_tag), symbol)
        else:
            yield from self.send(task, row, head * head_dim, head_dim, symbol, shared=True)

    def merge(self, task):
        run, mixer = self.run, self.run.mixer
        for item in range(task.first, task.first + task.count):
            row, head = divmod(item, mixer.heads)
            require(row >= 0, "no such row")
            if row in self.seats and len(splits := run.splits_at_work(task, self.seats[row])) > 1:
                records = [run.partial(task.source, row, head, split) for split in sorted(splits)]
                wanted = [cell for record in records for cell in (record[-1], *self.mine(record[:-1]))]
                y = yield from self.receive(wanted, self.tag(task.source_tag))
                yield from self.send(task, row, head * mixer.head_dim, mixer.head_dim, y, shared=True)

    def listen(self, task):
        self.run.results["listened", self.step] = True
        yield True

    def sample(self, task):
        worker, speculative = self.worker, self.run.program.speculative
        if speculative and not task.count:
            yield from self.await_counter(task)
        yield from self.sync()
        if self.index == WARPS - 1 and not speculative:
            self.seal()
        for row in self.own_rows:
            logits = worker.logits.pop(row, {})
            token = yield from self.exchange(task, row, frozenset(logits.values()))
            for _ in range(token % 3):  # as filters and logprobs do, which read the logits back
                again = (logits.get(block, 0) for block in range(task.first, task.first + task.count))
                token = yield from self.exchange(task, row, frozenset(hash((y, token)) for y in again))
            worker.tokens[row] = token
        yield from self.sync()
        if speculative and self.step + 1 < STEPS:
            while self.index == 0 and worker.produced <= self.step:
                yield False
            if self.index == 0:
                self.seal()
            yield from self.sync()

    def seal(self):
        self.worker.sealed, self.worker.copyable = self.step + 1, set(self.worker.visible)

    def exchange(self, task, row, message):
        worker, words, workers = self.worker, abi.MESSAGE_WORDS, len(self.run.workers)
        worker.rounds[row] += 1
        tag = worker.rounds[row]
        start = (2 * row + tag % 2) * workers * words
        yield from self.post(task, cells(task.target, start + worker.index * words, words), tag, message)
        heard = yield from self.receive(cells(task.source, start, workers * words), tag)
        require(all(isinstance(each, frozenset) for each in heard), "data passed for a message")
        return hash(frozenset().union(*heard))


class Run:
    def __init__(self, program, positions, alike):
        self.program, self.alike, self.wide = program, alike, program.width > 1
        self.seats = (speculative_seats if program.speculative else plain_seats)(program, positions)
        self.mixer, self.experts = program.spec.layers[0].mixer, program.spec.experts
        if self.experts:
            self.chosen, self.expert_pitch = self.experts.chosen, ceil_to(self.experts.width, 1024)
            self.expert_blocks = ceil_to(self.experts.width, 32) // 4
        words, starts = program.table(), program.queue_starts()
        tasks = [Task(*words[at : at + len(Task._fields)]) for at in range(0, len(words), abi.TASK_WORDS)]
        self.workers = [Worker(w, tasks[starts[w] : starts[w + 1]]) for w in range(len(starts) - 1)]
        self.mail, self.mail_words = defaultdict(lambda: (0, 0)), program.mail_words  # a tag and a symbol
        self.released = defaultdict(set)  # the KV entries that each counter's signals cover
        self.results, self.written = {}, set()
        self.progressed = False

    def require_inside(self, cells):
        require(not cells or 0 <= min(cells) <= max(cells) < self.mail_words, "out of bounds")

    def once(self, *place):
        require(place not in self.written, "written twice")
        self.written.add(place)

    def result(self, place, symbol):
        self.once(*place)
        self.results[place] = symbol

    def partial(self, mailbox, row, head, split):
        words = 2 * self.mixer.head_dim + 4
        return cells(mailbox, ((row * self.mixer.heads + head) * self.program.splits + split) * words, words)

    def oldest(self, task, seat):
        return max(0, seat.position - task.window + 1) if task.window else 0

    def split_at(self, position):
        return position // abi.SPAN_POSITIONS % self.program.splits

    def splits_at_work(self, task, seat):
        first, last = (end // abi.SPAN_POSITIONS for end in (self.oldest(task, seat), seat.position))
        return {span % self.program.splits for span in range(first, last + 1)}

    def active_units(self, task, step):
        seats = self.seats[step]
        bundles = (range(row, row + seat.bundle) for row, seat in seats.items() if seat.bundle)
        at_work = {b: {s for row in b for s in self.splits_at_work(task, seats[row])} for b in bundles}
        for unit in range(task.first, task.first + task.count):
            slot, kv_head = divmod(unit, self.mixer.kv_heads)
            for bundle, splits in at_work.items():
                if (split := (slot - bundle.start * self.program.row_stride) % self.program.splits) in splits:
                    yield bundle, split, kv_head

    def product(self, task, worker):
        """A projection's blocks, and the tiles of each, by the worker's routing as it stands."""
        used = len(worker.experts) if self.wide or not self.experts else self.chosen
        if task.op != Op.EXPERT_GATE_UP:
            return range(task.first, task.first + task.count), used if task.op == Op.EXPERT_DOWN else 1
        require(task.count > 0, "division by zero")
        blocks = used * self.expert_blocks
        return range(blocks * task.first // task.count, blocks * (task.first + 1) // task.count), 1

    def expert_block(self, worker, block):
        index, within = divmod(block, self.expert_blocks)
        return self.listed_expert(worker, index), within

    def listed_expert(self, worker, index):
        require(0 <= index < len(worker.experts), "no such expert is listed")
        return worker.experts[index]

    def produce(self, worker):
        parity = 0
        for step in range(STEPS):
            for task in worker.queue:
                if task.op in abi.PROJECTIONS:
                    yield from self.copy_weights(task, worker)
                elif task.op == Op.ATTEND:
                    yield from self.copy_kv(task, worker, step)
                elif task.op == Op.ROUTE:
                    while worker.routed_parity == parity:
                        yield False
                    parity ^= 1
                    yield True
                elif task.op == Op.SAMPLE:
                    worker.produced = step + 1
                    yield True

    def copy_weights(self, task, worker):
        blocks, tiles_each = self.product(task, worker)
        for block in blocks:
            for index in range(tiles_each):
                place = NONE, block
                if task.op == Op.EXPERT_GATE_UP:
                    place = self.expert_block(worker, block)
                elif task.op == Op.EXPERT_DOWN:
                    place = self.listed_expert(worker, index), block
                yield from self.copy(worker, (*place, task.weights, task.columns))

    def copy_kv(self, task, worker, step):
        units = list(self.active_units(task, step))
        while (units or self.program.speculative) and worker.sealed < step:
            yield False
        for bundle, split, kv_head in units:
            first = self.seats[step][bundle.start]
            entries = [
                ("kv", earlier, task.layer, row, kv_head)
                for earlier in range(step)
                for row, seat in self.seats[earlier].items()
                if seat.sequence == first.sequence and seat.accepted and self.split_at(seat.position) == split
            ]
            require(worker.copyable.issuperset(entries), "stale KV")
            yield from self.copy(worker, (self.oldest(task, first), *(self.results[at] for at in entries)))

    def copy(self, worker, tile):
        slots = self.program.shared.slots if self.program.machine.tiles_in_flight else 0
        while len(worker.tiles) - min(worker.released) >= slots:
            yield False
        worker.tiles.append(tile)
        self.progressed = True

    def finish(self, rng, suspects):
        """Runs to the end. Some threads of one worker move only when nothing else can."""
        shared = self.program.shared
        others = 8 * shared.scratch_bytes + 4 * self.program.width * shared.residual_rows
        require(shared.slots * abi.SLOT_BYTES + others <= shared.total_bytes, "shared memory overflows")
        victim = self.workers[rng.choice(suspects or range(len(self.workers)))]
        slow = rng.choice([(), (0,), (1,), (0, 1), (WARPS,)])
        eager, starved = [], []
        for worker in self.workers:
            threads = [*(Warp(self, worker, index).loop() for index in range(WARPS)), self.produce(worker)]
            for index, thread in enumerate(threads):
                (starved if worker is victim and index in slow else eager).append(thread)
        while eager or starved:
            require(self.sweep(eager, rng, 8) or self.sweep(starved, rng, 1), "hang")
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


def simulate(program, positions, alike, seed, suspects=()):
    """The results of a run with a sequence at each of `positions` that fits. Raises MisbehavedError.

    If `alike`, all rows choose the same experts. One of `suspects` is starved.
    """
    return Run(program, positions, alike).finish(random.Random(seed), suspects)
