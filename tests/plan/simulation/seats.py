"""Which rows are live in each step, and where they lie."""

import random
from typing import NamedTuple

STEPS = 2


class Seat(NamedTuple):
    """A live row in one step."""

    position: int
    sequence: int
    earlier: int = 0  # rows of its sequence
    query_tile: int = 1  # the rows that it leads
    accepted: bool = True


def plain_seats(program, positions):
    positions = positions[: program.width]
    return [{row: Seat(start + step, row) for row, start in enumerate(positions)} for step in range(STEPS)]


def speculative_seats(program, positions):
    """The positions decide how many drafts there are, how many are accepted, and the query tiles."""
    dice, positions = random.Random(str(positions)), positions[: program.width // 2]
    depth = min(4, program.width // len(positions))
    steps = [{} for _ in range(STEPS)]
    for sequence, position in enumerate(positions):
        for seats in steps:
            live, most = dice.randint(depth - 1, depth), dice.randint(1, min(depth, program.query_tile_rows))
            accepted = dice.randint(1, live)
            for earlier in range(live):
                query_tile = 0 if earlier % most else min(most, live - earlier)
                seats[sequence * depth + earlier] = Seat(
                    position + earlier, sequence, earlier, query_tile, earlier < accepted
                )
            position += accepted
    return steps
