"""A consumer warp, and the waits and posts that all ops share."""

from plan.simulation.faults import require
from plan.simulation.memory import CELL, cells
from plan.simulation.state import WARPS


class Warp:
    def __init__(self, scene, ranks, worker, index):
        self.scene, self.worker, self.index = scene, worker, index
        self.rank, self.mail = worker.rank, worker.rank.mail
        self.outboxes = [rank.inbox[self.rank.index] for rank in ranks]
        self.has_ranks = len(ranks) > 1
        self.barriers = 0

    def enter(self, step):
        self.step, self.seats = step, self.scene.seats[step]
        self.own_rows = [row for row in self.seats if row % WARPS == self.index]

    def tag(self, tag):
        return self.step * self.scene.program.tags_per_step + tag

    def mine(self, cells):
        return cells[self.index * len(cells) // WARPS : (self.index + 1) * len(cells) // WARPS]

    def post(self, task, cells, tag, symbol, memory=None):
        yield
        memory, occasion = self.mail if memory is None else memory, (self.step, task.stage)
        for part, cell in enumerate(cells):
            memory.write(cell, tag, symbol if task.kind == "Sample" else hash((symbol, part)), occasion)

    def post_to_every_rank(self, task, cells, tag, symbol):
        for outbox in self.outboxes:
            yield from self.post(task, cells, tag, symbol, outbox)

    def hear_every_rank(self, cells, tag):
        heard = ()
        for section in self.rank.inbox:
            heard += yield from section.receive(cells, tag)
        return heard

    def input_cells(self, mailbox, start, values):
        """Where a GEMV's input lies."""
        if self.scene.wide:
            return cells(mailbox, start // 2, values // 2, CELL // 2)
        return cells(mailbox, start, values)

    def send(self, task, row, column, values, symbol, shared=False):
        """Hands on an input. If `shared`, each warp writes a part."""
        out = self.input_cells(task.target, row * task.pitch + column, values)
        tag = -1 if self.scene.wide else self.tag(task.target_tag)
        return self.post(task, self.mine(out) if shared else out, tag, symbol)

    def signal(self, task):
        yield from self.sync()
        if self.index == WARPS - 1:
            yield
            self.mail.signal(task.signal)
            self.rank.released[task.signal] |= self.worker.visible

    def await_counter(self, task):
        if self.index == 0:
            yield from self.mail.await_count(task.counter, (self.step + 1) * task.arrivals)
            self.worker.visible |= self.rank.released[task.counter]
        yield from self.sync()

    def sync(self, mine=()):
        """Returns what each warp brought."""
        worker = self.worker
        self.barriers += 1
        worker.inputs[self.barriers][self.index] = mine
        worker.arrivals += 1
        if worker.arrivals < WARPS * self.barriers:
            yield worker.barrier
        else:
            worker.barrier.ring()
            yield
        return tuple(worker.inputs[self.barriers])

    def take_tile(self):
        worker = self.worker
        while len(worker.tiles) <= worker.released[self.index]:
            yield worker.to_warps
        worker.released[self.index] += 1
        worker.to_producer.ring()
        return worker.tiles[worker.released[self.index] - 1]

    def add_to_residual(self, task, row, block, y, starts=False):
        own, residual = block - task.first, self.worker.residual
        require((own + 1) * 8 <= self.scene.program.shared.residual_rows, "residual out of bounds")
        y = residual[row, own] = y if starts else hash((y, residual.get((row, own), 0)))
        return self.send(task, row, 8 * block, 8, y)
