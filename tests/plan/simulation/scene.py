"""What all threads of all ranks work out alike from the program and the rows' positions."""

from plan.simulation.faults import require
from plan.simulation.memory import cells
from plan.simulation.seats import plain_seats, speculative_seats

from legato.model.graph import Epilogue
from legato.plan.abi import SPAN_POSITIONS


def ceil_to(value, multiple):
    return -(-value // multiple) * multiple


class Scene:
    def __init__(self, program, positions, alike):
        self.program, self.alike, self.wide = program, alike, program.width > 1
        self.seats = (speculative_seats if program.speculative else plain_seats)(program, positions)
        self.mixer, self.experts = program.spec.layers[0][0], program.spec.experts
        self.splits = program.head_shapes[0].splits
        self.row_stride = max(1, self.splits // program.width)
        self.splits_experts = bool(self.experts) and self.experts.holders > 1
        if self.experts:
            self.top_k, self.expert_pitch = self.experts.top_k, ceil_to(self.experts.width, 1024)
            self.expert_blocks = ceil_to(self.experts.width, 32) // 4
        self._units = {}

    def partial(self, mailbox, row, head, split):
        words = 2 * self.mixer.head_dim + 4
        return cells(mailbox, ((row * self.mixer.heads + head) * self.splits + split) * words, words)

    def shift(self, row):
        return row * self.row_stride + (row // self.splits if self.program.width > 16 else 0)

    def oldest(self, task, seat):
        return max(0, seat.position - task.window + 1) if task.window else 0

    def split_at(self, position):
        return position // SPAN_POSITIONS % self.splits

    def splits_at_work(self, task, seat):
        first, last = self.oldest(task, seat) // SPAN_POSITIONS, seat.position // SPAN_POSITIONS
        return {span % self.splits for span in range(first, last + 1)}

    def active_units(self, task, step):
        """The query tile, the split and the KV head of each."""
        if (key := (task.first, task.count, task.window, step)) not in self._units:
            self._units[key] = list(self._find_active_units(task, self.seats[step]))
        return self._units[key]

    def _find_active_units(self, task, seats):
        query_tiles = (range(row, row + seat.query_tile) for row, seat in seats.items() if seat.query_tile)
        at_work = {b: {s for row in b for s in self.splits_at_work(task, seats[row])} for b in query_tiles}
        for unit in range(task.first, task.first + task.count):
            slot, kv_head = divmod(unit, self.mixer.kv_heads)
            for query_tile, splits in at_work.items():
                if (split := (slot - self.shift(query_tile.start)) % self.splits) in splits:
                    yield query_tile, split, kv_head

    def gemv_tiles(self, task, worker):
        """A GEMV's blocks, and the tiles of each, by the worker's routing as it stands."""
        if task.epilogue not in (Epilogue.EXPERT_GATED, Epilogue.EXPERT_RESIDUAL):
            return range(task.first, task.first + task.count), 1
        used = len(worker.experts) if self.wide or self.splits_experts else self.top_k
        if task.epilogue == Epilogue.EXPERT_RESIDUAL:
            return range(task.first, task.first + task.count), used
        require(task.count > 0, "division by zero")
        blocks = used * self.expert_blocks
        return range(blocks * task.first // task.count, blocks * (task.first + 1) // task.count), 1

    def expert_block(self, worker, block):
        index, within = divmod(block, self.expert_blocks)
        return worker.listed_expert(index), within
