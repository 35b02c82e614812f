"""`disthooks diff`: the first pass and collective at which ranks part."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from disthooks.dump import limits
from disthooks.dump.layout import printable, table
from disthooks.dump.reader import Dump, GraphDump
from disthooks.dump.shared import name_ranks

# The rule here is that of `Entry.value` in `comms`, which cannot be imported without torch.
# A dump leaves out the fields of an entry that have these values.
_ALWAYS_SHARED: dict[str, Any] = {
    "kind": "",
    "group": "",
    "op": "",
    "dtype": "",
    "parts": [],
    "route": "",
}
_ALWAYS_SHARED |= {"origins": [0], "names": [], "added_after": 0, "notes": []}
_DEFAULTS: dict[str, Any] = {
    **_ALWAYS_SHARED,
    "numel": 0,
    "codec": "",
    "widths": [],
    "min_numel": 0,
    "splits": [],
}
# What a collective's text does not show.
_DETAILS = (
    "parts",
    "route",
    "origins",
    "names",
    "notes",
    "added_after",
    "min_numel",
    "splits",
    "widths",
)
_BEFORE_PASSES = ("pre", "input")
StepKey = tuple[str, str]
Streams = dict[int, list[dict[str, Any]]]  # by rank: its collectives, one graph after another


class Verdict(enum.IntEnum):
    """Also the exit status of `diff`."""

    AGREE = 0
    PART = 1
    UNKNOWN = 2


def conclusion(dump: Dump) -> tuple[Verdict, str]:
    """As `compare`, with the dump's notes behind the words."""
    verdict, words = compare(dump)
    return verdict, "\n".join([words, *(f"note: {printable(note)}" for note in dump.notes)])


def compare(dump: Dump) -> tuple[Verdict, str]:
    """Whether the ranks agree, and the words for it."""
    # A rank that lacks one of its graphs would seem to part from the others.
    lacking = set(dump.unreadable.values())
    whole = {rank: own for rank, own in dump.ranks.items() if rank not in lacking}
    parting = _parting(replace(dump, ranks=whole))
    if dump.unreadable:
        records = table([(str(path),) for path in dump.unreadable])
        words = f"cannot compare all ranks, because these records cannot be read:\n{records}"
        return Verdict.UNKNOWN, f"{words}\n{parting}" if parting else words
    if parting:
        return Verdict.PART, parting
    ranks = name_ranks(dump.ranks)
    if len(dump.ranks) == 1:
        return Verdict.AGREE, f"only {ranks} is in this dump, so there is nothing to compare"
    return Verdict.AGREE, f"{ranks} agree on their collectives"


def _parting(dump: Dump) -> str | None:
    failed: dict[str, list[int]] = defaultdict(list)
    for rank, graphs in dump.ranks.items():
        for graph in (graph for graph in graphs if graph.failure):
            failed[str(graph.record["failure"].get("pass"))].append(rank)
    for name, ranks in failed.items():
        if set(ranks) != set(dump.ranks):
            return f"ranks part at pass {name!r}, which failed on {name_ranks(ranks)} alone"
    for rank_set, graphs_by_rank in _comparable(dump):
        keys = step_keys([graph for graphs in graphs_by_rank.values() for graph in graphs])
        if _first_difference(_streams(graphs_by_rank, rank_set, keys), rank_set) is None:
            continue
        for count, key in enumerate(keys, 1):
            streams = _streams(graphs_by_rank, rank_set, keys[:count])
            if (position := _first_difference(streams, rank_set)) is not None:
                return _describe(key, position, streams, dump)
    return None


def step_keys(graphs: Sequence[GraphDump]) -> list[StepKey]:
    """All steps in order, though ranks may have different ones."""
    keys: list[StepKey] = []
    for own in dict.fromkeys(tuple(map(key_of, graph.steps)) for graph in graphs):
        at = 0
        for key in own:
            if key not in keys:
                keys.insert(at, key)
            at = keys.index(key) + 1
    return keys


def key_of(step: dict[str, Any]) -> StepKey:
    return step["stage"], step["name"]


def _comparable(dump: Dump) -> Iterator[tuple[str, dict[int, list[GraphDump]]]]:
    """For each set of ranks, the graphs whose collectives should line up."""
    members: dict[str, set[int]] = defaultdict(set)
    rank_sets = {
        c["circle"]
        for gs in dump.ranks.values()
        for g in gs
        for s in g.steps
        for c in s["collectives"]
    }
    for rank_set in sorted(rank_sets):
        members[rank_set] = _present(_members(rank_set), dump)
    # A backward graph may compile early or late, so it lines up only with other backward graphs.
    for rank_set, backward, again in itertools.product(members, (False, True), (False, True)):
        chosen = {
            rank: [
                graph
                for graph in dump.ranks[rank]
                if (graph.record["phase"] == "backward", graph.record["recompile"])
                == (backward, again)
                and any(
                    c["circle"] == rank_set for step in graph.steps for c in step["collectives"]
                )
            ]
            for rank in sorted(members[rank_set])
        }
        # A rank may recompile alone.
        if not again or len({len(graphs) for graphs in chosen.values()}) == 1:
            yield rank_set, chosen


def _present(members: Sequence[int], dump: Dump) -> set[int]:
    if isinstance(members, range):
        return {rank for rank in dump.ranks if rank in members}
    return dump.ranks.keys() & members


def _members(rank_set: str) -> Sequence[int]:
    try:
        if ":" in rank_set:
            return range(*map(int, rank_set.split(":")))[: limits.RANKS]
        return [int(rank) for rank in rank_set.split(",")]
    except (TypeError, ValueError):
        return []


def _streams(
    graphs_by_rank: dict[int, list[GraphDump]], rank_set: str, keys: list[StepKey]
) -> Streams:
    """As they stood after the last of `keys`. Steps that a crash cut off count on no rank."""
    graphs = [graph for own in graphs_by_rank.values() for graph in own]
    for graph in (graph for graph in graphs if not graph.record["complete"]):
        if (last := key_of(graph.steps[-1])) in keys:
            keys = keys[: keys.index(last) + 1]
    streams: Streams = {rank: [] for rank in graphs_by_rank}
    wanted = set(keys)
    for rank, own in graphs_by_rank.items():
        for graph in own:
            steps = [step for step in graph.steps if key_of(step) in wanted] or graph.steps[:1]
            streams[rank] += [c for c in steps[-1]["collectives"] if c["circle"] == rank_set]
    return streams


def _first_difference(streams: Streams, rank_set: str) -> int | None:
    members = _members(rank_set)
    for position, row in enumerate(itertools.zip_longest(*streams.values())):
        if None in row:
            return position
        entries = [_DEFAULTS | collective["entry"] for collective in row]
        splits = {rank: entry["splits"] for rank, entry in zip(streams, entries, strict=True)}
        if not (_alike(entries) and _splits_fit(splits, members)):
            return position
    return None


def _alike(entries: list[dict[str, Any]]) -> bool:
    """A symbolic size stands for the others' size. If all are symbolic, any size must do."""
    sizes = {entry["numel"] for entry in entries} - {None}
    # Symbolic shapes have no widths until they run.
    widths: list[int] = next((entry["widths"] for entry in entries if entry["widths"]), [])
    entries = [{**entry, "widths": entry["widths"] or widths} for entry in entries]
    return len(sizes) <= 1 and all(
        _value(entry, size) == _value(entries[0], size)
        for size in sizes or {entry["min_numel"] for entry in entries}
        for entry in entries
    )


def _value(entry: dict[str, Any], size: int) -> list[Any]:
    """What ranks must share when the collective runs with `size` elements."""
    value = [entry[name] for name in _ALWAYS_SHARED]
    if entry["codec"] and entry["kind"] == "all_to_all":  # Each of its messages is judged alone.
        value += [entry["codec"], entry["widths"], entry["min_numel"]]
    elif entry["codec"] and size >= entry["min_numel"]:
        value += [entry["codec"], entry["widths"]]
    return value


def _splits_fit(splits: dict[int, list[int]], members: Sequence[int]) -> bool:
    """Each rank's list holds what it expects from each member, and then what it sends to each."""
    count = len(members)
    known = {members.index(rank): own for rank, own in splits.items() if len(own) == 2 * count}
    return all(known[a][count + b] == known[b][a] for a in known for b in known)


def _describe(key: StepKey, position: int, streams: Streams, dump: Dump) -> str:
    found = {rank: stream[position] for rank, stream in streams.items() if position < len(stream)}
    entries = {rank: _DEFAULTS | collective["entry"] for rank, collective in found.items()}
    differing = [k for k in _DETAILS if len({str(entry[k]) for entry in entries.values()}) > 1]
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in streams:
        if rank not in found:
            alike["nothing more", ""].append(rank)
            continue
        entry = entries[rank]
        details = "".join(
            f", {k} {'none' if entry[k] in ('', []) else entry[k]}" for k in differing
        )
        alike[found[rank]["text"] + details, str(entry.get("source", ""))].append(rank)
    names = next(iter(dump.ranks.values()))[0].record["group_names"]
    group = next((entry["group"] for entry in entries.values() if entry["group"]), "")
    group = next((name for name, raw in names.items() if raw == group), group)
    where = "in the program, before any pass" if key == _BEFORE_PASSES else f"at pass {key[1]!r}"
    rows = [(name_ranks(ranks), *cells) for cells, ranks in alike.items()]
    return f"ranks part {where}, on collective {position} of group {group!r}\n{table(rows)}"
