"""Follows the program's collectives through the passes, and writes down the resulting plan."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from comms.agreement.plan import DROPPED, Entry
from comms.codecs import widths_to_agree_on
from disthooks.compat import tracing
from disthooks.graph.collectives import Collective, source_of
from disthooks.graph.origin import ORIGINS, Origin
from disthooks.graph.values import value

Planned = tuple[Entry, Collective | None]  # None for the gap that dropped collectives leave


class Lineage:
    """Records which of the program's collectives each pass has changed or dropped."""

    def __init__(self, collectives: Sequence[Collective]) -> None:
        """Numbers the collectives of each set of ranks in program order, if not yet done.

        data_parallel's are known by their parameters instead, since not every run has them.
        """
        counts: Counter[str] = Counter()
        numbered = any(each._origin.indices for each in collectives)
        for each in () if numbered else (c for c in collectives if not c._origin.is_gradient):
            origin = replace(
                each._origin, rank_set=each._rank_set, indices=(counts[each._rank_set],)
            )
            each.node.meta[ORIGINS] = (
                replace(origin, source=origin.source or source_of(each.node)),
            )
            counts[each._rank_set] += 1
        self._groups = {each._rank_set: each.group for each in collectives if each._spec.size > 1}
        self._dropped: dict[tuple[str, int], Origin] = {}
        self._remember(collectives)

    def _remember(self, collectives: Sequence[Collective]) -> None:
        self._inputs = {each.node: each.inputs for each in collectives}
        self._origins = {each.node: each._origins for each in collectives}
        self._traits = {_key(each): _traits(each) for each in collectives}

    def update(self, pass_name: str, collectives: Sequence[Collective]) -> None:
        """Records `pass_name` as the cause of each change since the last call."""
        self._follow_inputs(collectives)
        keys = [_key(each) for each in collectives]
        present = set(keys)
        then = [key for key in self._traits if key in present]
        now = list(dict.fromkeys(key for key in keys if key in self._traits))
        moved = {new for old, new in zip(then, now, strict=True) if old != new}
        for each, key in zip(collectives, keys, strict=True):
            if key in moved or self._traits.get(key) != _traits(each):
                each.node.meta[ORIGINS] = tuple(_blamed(o, pass_name) for o in each._origins)
        kept = {(each._rank_set, index) for each in collectives for index in _indices(each)}
        for origins in self._origins.values():
            for origin in origins:
                for index in origin.indices:
                    if (origin.rank_set, index) not in kept:
                        self._dropped.setdefault(
                            (origin.rank_set, index), _blamed(origin, pass_name)
                        )
        self._remember(collectives)

    def _follow_inputs(self, collectives: Sequence[Collective]) -> None:
        """Moves an origin to the collective that now carries its inputs, if a hook rewired them."""
        inputs = {each.node: each.inputs for each in collectives}
        displaced: dict[tuple[Node, ...], list[tuple[Origin, ...]]] = defaultdict(list)
        for node, carried in self._inputs.items():
            if inputs.get(node) != carried:
                displaced[carried].append(self._origins[node])
        for each in collectives:
            rewired = self._inputs.get(each.node, each.inputs) != each.inputs
            if (rewired or ORIGINS not in each.node.meta) and displaced.get(each.inputs):
                each.node.meta[ORIGINS] = displaced[each.inputs].pop(0)

    def plan(self, collectives: Sequence[Collective]) -> dict[str, list[Planned]]:
        """The entries for each set of two or more ranks, in the order in which they run."""
        by_rank_set: dict[str, list[Collective]] = {rank_set: [] for rank_set in self._groups}
        for each in collectives:
            if each._spec.size > 1:
                by_rank_set.setdefault(each._rank_set, []).append(each)
        return {
            rank_set: self._entries(rank_set, members) for rank_set, members in by_rank_set.items()
        }

    @property
    def has_gaps(self) -> bool:
        return bool(self._dropped)

    def group_of(self, rank_set: str) -> str:
        return self._groups[rank_set]

    def _entries(self, rank_set: str, collectives: Sequence[Collective]) -> list[Planned]:
        planned: list[Planned] = []
        covered: set[int] = set()
        cursor = 0
        for each in (*collectives, None):
            gap = []
            while cursor in covered or (rank_set, cursor) in self._dropped:
                gap += [] if cursor in covered else [self._dropped[rank_set, cursor]]
                cursor += 1
            if gap:
                lost = Origin.union(gap)
                entry = Entry(DROPPED, origins=tuple(range(len(gap))), names=lost.names)
                planned.append(
                    (replace(entry, source=lost.source, changed_by=lost.changed_by), None)
                )
            if each is None:
                break
            indices = _indices(each)
            if not indices and (each._origin.is_gradient or each._spec.slots):
                planned.append((_entry(each, (0,)), each))
                continue
            if not indices and planned:
                # A rank whose graph ends here would otherwise never hear of the addition.
                last, carrier = planned[-1]
                blamed = tuple(dict.fromkeys(last.changed_by + each._origin.changed_by))
                planned[-1] = (replace(last, added_after=1, changed_by=blamed), carrier)
            planned.append((_entry(each, tuple(index - cursor for index in indices)), each))
            covered.update(indices)
        return planned


def _indices(collective: Collective) -> list[int]:
    """The program's collectives that this stands for, unless a pass moved it to other ranks."""
    own = (origin for origin in collective._origins if origin.rank_set == collective._rank_set)
    return [index for origin in own for index in origin.indices]


def _key(collective: Collective) -> Any:
    indices = _indices(collective)
    return (
        (collective._rank_set, *indices, collective._origin.notes) if indices else collective.node
    )


def _traits(collective: Collective) -> tuple[Any, ...]:
    return (collective._spec, collective.dtype, collective._numels)


def _blamed(origin: Origin, pass_name: str) -> Origin:
    if pass_name in origin.changed_by:
        return origin
    return replace(origin, changed_by=(*origin.changed_by, pass_name))


def _entry(collective: Collective, origins: tuple[int, ...]) -> Entry:
    spec, numels, origin = collective._spec, collective._numels, collective._origin
    numel = None if numels is None else sum(numels)
    splits: Any = collective._splits_by_rank
    if spec.kind == "all_to_all":  # Ranks agree on the width of a row, not on the number of rows.
        numel = 1
        for size in map(tracing.constant, value(collective.inputs[0]).shape[1:]):
            numel = None if size is None or numel is None else numel * size
        if numel is None or not all(isinstance(split, int) for split in splits):
            numel, splits = None, ()
    return Entry(
        spec.kind,
        spec.group,
        spec.action,
        str(collective.dtype).removeprefix("torch."),
        numel,
        parts=numels if numels and len(numels) > 1 else (),
        codec=spec.codec,
        widths=widths_to_agree_on(spec.kind, spec.codec, spec.size, collective._shapes or ()),
        min_numel=-(-spec.min_bytes // collective.dtype.itemsize),
        route=spec.route,
        origins=origins,
        names=origin.names,
        notes=origin.notes,
        splits=splits,
        slots=spec.slot_numbers,
        direct=spec.direct,
        source=collective.source,
        changed_by=origin.changed_by,
    )
