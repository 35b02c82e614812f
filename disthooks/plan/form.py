"""The form of a graph's collectives: how passes have grouped and ordered them."""

from collections.abc import Sequence
from typing import NamedTuple

from comms.agreement.plan import digest
from disthooks.graph.collectives import Collective, memberships


class Item(NamedTuple):
    """A collective without its size, which may be symbolic on some ranks only."""

    group: str
    indices: list[tuple[int, ...]]  # for each input, the program's collectives that it stands for
    marks: tuple[str, ...]


def program_form(collectives: Sequence[Collective]) -> list[Item]:
    own = (each for each in collectives if each._spec.size > 1 and not each._origin.is_gradient)
    return [Item(c.group, [origin.indices for origin in c._origins], c._origin.notes) for c in own]


def regrouped(before: list[Item], after: list[Item]) -> dict[str, tuple[int, int]]:
    """For each group whose form has changed: a digest, and how many collectives it covers.

    A group's ranks must also agree on the order among its collectives and those of larger groups.
    """
    members = {name: set(ranks) for name, ranks in memberships().items()}
    forms = {}
    for group in dict.fromkeys(item.group for item in after):
        old, new = ([i for i in x if members[i.group] >= members[group]] for x in (before, after))
        while old and new and old[-1] == new[-1]:
            old.pop(), new.pop()
        if count := sum(item.group == group for item in new):
            forms[group] = (digest(new), count)
    return forms
