"""New weights on their way to every rank."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from torch import Tensor

from legato.backends.ranks.group import Group


def in_portions(update: Mapping[str, Tensor], group: Group) -> Iterator[Mapping[str, Tensor]]:
    """Other processes are sent copies, so they get a layer at a time."""
    if group.size == 1 or group.in_one_launch:
        yield update
        return
    for _, names in groupby(sorted(update), key=lambda name: name.split(".")[:2]):
        yield {name: update[name].to("cpu", copy=True) for name in names}
