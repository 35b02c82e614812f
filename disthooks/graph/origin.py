"""What each tensor of a collective stands for in the user's program."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

ORIGINS = "disthooks_origins"  # in the meta of a collective's node: one for each input
WEIGHT, GRADIENT = "weight", "gradient"


@dataclass(frozen=True)
class Origin:
    """What one input of a collective stands for."""

    rank_set: str = ""  # the set of ranks among whose collectives the indices count
    indices: tuple[int, ...] = ()  # the program's own collectives; none if a pass added this one
    names: tuple[str, ...] = ()  # of its parameters
    source: str = ""
    changed_by: tuple[str, ...] = ()
    is_gradient: bool = False  # of a replicated parameter, and so sent in some runs only
    aliases: tuple[str, ...] = ()  # all full names of its parameters
    notes: tuple[str, ...] = ()  # what a pass has done that ranks must do alike, like "piece 2"
    role: str = ""  # for a sharded parameter: `WEIGHT` or `GRADIENT`

    @staticmethod
    def union(origins: Sequence["Origin"]) -> "Origin":
        if len(origins) == 1:
            return origins[0]
        return Origin(
            next((origin.rank_set for origin in origins if origin.rank_set), ""),
            tuple(index for origin in origins for index in origin.indices),
            tuple(name for origin in origins for name in origin.names),
            next((origin.source for origin in origins if origin.source), ""),
            tuple(dict.fromkeys(name for origin in origins for name in origin.changed_by)),
            all(origin.is_gradient for origin in origins),
            tuple(name for origin in origins for name in origin.aliases),
            tuple(note for origin in origins for note in origin.notes),
            next((origin.role for origin in origins if origin.role), ""),
        )


def inputs_of(start: Node) -> tuple[Node, ...]:
    first = start.args[0]
    return (first,) if isinstance(first, Node) else tuple(first)  # type: ignore[arg-type]


def origins_of(start: Node) -> tuple[Origin, ...]:
    return start.meta.get(ORIGINS) or (Origin(),) * len(inputs_of(start))
