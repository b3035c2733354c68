"""Finds an order of all actions that satisfies every wait, or names the cycle that forbids one."""

from collections import defaultdict

from legato.plan.check.effects import Action
from legato.plan.check.mail import Value, Values
from legato.plan.check.table import UnsafeProgramError


def schedule(actions: list[list[Action]], values: Values) -> list[tuple[int, int]]:
    """(worker, turn) pairs. A wait comes after all posts of its value, so one order always serves.

    It serves any number of ranks too, if all take each action before any takes the next.
    """
    unposted = {value: len(value.posts) for value in values.values()}
    sleepers: dict[Value, list[int]] = defaultdict(list)
    turns = [0] * len(actions)
    awake = list(range(len(actions)))
    order = []
    while awake:
        worker = awake.pop()
        queue = actions[worker]
        while turns[worker] < len(queue):
            action = queue[turns[worker]]
            if missing := _first_unposted(action, values, unposted):
                sleepers[missing].append(worker)
                break
            order.append((worker, turns[worker]))
            turns[worker] += 1
            for post in action.posts:
                value = values[post.value]
                unposted[value] -= 1
                if not unposted[value]:
                    awake += sleepers.pop(value, ())
    if sleepers:
        awaited = {worker: value for value, workers in sleepers.items() for worker in workers}
        raise UnsafeProgramError(f"deadlock: {_describe_cycle(actions, turns, awaited)}")
    return order


def _first_unposted(action: Action, values: Values, unposted: dict[Value, int]) -> Value | None:
    for wait in action.waits:
        if unposted[value := values[wait.value]]:
            return value
    return None


def _describe_cycle(actions: list[list[Action]], turns: list[int], awaited: dict[int, Value]) -> str:
    """Follows stuck workers, each to one that owes it a post, until one comes round again."""
    links: dict[int, str] = {}
    worker = min(awaited)
    while worker not in links:
        value = awaited[worker]
        owed = next(post.placed for post in value.posts if post.turn >= turns[post.placed.worker])
        stuck, blocker = (actions[each][turns[each]].placed for each in (worker, owed.worker))
        behind = "" if owed is blocker else f", which is queued behind {blocker.name}"
        links[worker] = f"{stuck} waits for {value} from {owed}{behind}"
        worker = owed.worker
    return "; ".join(list(links.values())[list(links).index(worker) :])
