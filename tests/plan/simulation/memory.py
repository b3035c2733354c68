"""A rank's mail, or one sender's section of its inbox."""

from collections import defaultdict

from plan.simulation.faults import require
from plan.simulation.scheduler import Bell

CELL = 4  # the words of tagged mail that move together; as many plain values take half


def cells(mailbox, start, words, size=CELL):
    """The first word of each cell in a run of words."""
    require(mailbox % CELL == 0 and start % size == 0, "misaligned")
    return range(mailbox + start, mailbox + start + words, size)


class Memory(dict):
    """A tag and a symbol for each cell. A counter keeps its count in place of a tag."""

    def __init__(self, words):
        self.words, self.bells, self.written = words, defaultdict(Bell), set()

    def __missing__(self, cell):
        self.require_inside(cell)
        return 0, 0

    def require_inside(self, cell):
        require(0 <= cell < self.words, "out of bounds")

    def write(self, cell, tag, symbol, occasion):
        self.require_inside(cell)
        require((cell, tag, occasion) not in self.written, "written twice")
        self.written.add((cell, tag, occasion))
        self[cell] = tag, symbol
        if cell in self.bells:
            self.bells.pop(cell).ring()

    def receive(self, cells, tag):
        """One after another, which leaves the most time for a cell to be overwritten unread."""
        yield
        symbols = []
        for cell in cells:
            while (held := self[cell])[0] != tag:
                yield self.bells[cell]
            symbols.append(held[1])
        return tuple(symbols)

    def signal(self, counter):
        self[counter] = self[counter][0] + 1, 0
        self.bells[counter].ring()

    def await_count(self, counter, count):
        while self[counter][0] < count:
            yield self.bells[counter]
