"""What the threads of a worker share, and what the workers of a rank do."""

from collections import Counter, defaultdict

from plan.simulation.faults import require
from plan.simulation.memory import Memory
from plan.simulation.scheduler import Bell

WARPS = 2


class Rank:
    def __init__(self, index, program, expected):
        self.index, self.expected = index, expected
        self.mail = Memory(program.mail_words)
        self.inbox = [Memory(program.inbox_words) for _ in range(program.ranks)]  # by sender
        self.released = defaultdict(set)  # the KV entries that each counter's signals cover
        self.results = {}

    def record(self, place, symbol):
        require(place not in self.results, "written twice")
        require(self.expected is None or self.expected.get(place) == symbol, "wrong result")
        self.results[place] = symbol


class Worker:
    def __init__(self, rank, index, queue):
        self.rank, self.index, self.queue = rank, index, queue
        self.arrivals, self.barrier = 0, Bell()
        self.inputs = defaultdict(lambda: [()] * WARPS)  # by barrier and warp
        self.tiles = []  # all that were ever copied
        self.released = [0] * WARPS
        self.to_warps, self.to_producer = Bell(), Bell()
        self.sealed = self.produced = 0  # steps
        self.visible, self.copyable = set(), set()  # KV entries: to the warps, and to the producer
        self.residual = {}
        self.tokens, self.rounds, self.logits = Counter(), Counter(), defaultdict(dict)  # by row
        self.choices = defaultdict(list)  # by row: those that the rank holds
        self.experts = []  # that any row chose
        self.routed_parity = 0

    def listed_expert(self, index):
        require(0 <= index < len(self.experts), "no such expert is listed")
        return self.experts[index]
