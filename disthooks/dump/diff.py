"""`disthooks diff`: the first pass and collective at which ranks diverge."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from disthooks.dump import limits
from disthooks.dump.layout import printable, table
from disthooks.dump.reader import Dump, GraphDump
from disthooks.dump.shared import Entry, name_ranks, plan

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
_FIELDS = {field.name for field in fields(Entry)}
_BEFORE_PASSES = ("pre", "input")
StepKey = tuple[str, str]
Streams = dict[int, list[dict[str, Any]]]  # by rank: its collectives, one graph after another


class Finding(enum.IntEnum):
    """Whether the ranks agree. Its value is the exit status of `diff`."""

    AGREE = 0
    DIVERGE = 1
    UNKNOWN = 2


def conclusion(dump: Dump) -> tuple[Finding, str]:
    """What `compare` gives, with the dump's notes added to the text."""
    finding, words = compare(dump)
    return finding, "\n".join([words, *(f"note: {printable(note)}" for note in dump.notes)])


def compare(dump: Dump) -> tuple[Finding, str]:
    """Whether the ranks agree, and a text that says where they do not."""
    # A rank that lacks one of its graphs would seem to diverge from the others.
    lacking = set(dump.unreadable.values())
    whole = {rank: own for rank, own in dump.ranks.items() if rank not in lacking}
    divergence = _divergence(replace(dump, ranks=whole))
    if dump.unreadable:
        records = table([(str(path),) for path in dump.unreadable])
        words = f"cannot compare all ranks, because these records cannot be read:\n{records}"
        return Finding.UNKNOWN, f"{words}\n{divergence}" if divergence else words
    if divergence:
        return Finding.DIVERGE, divergence
    ranks = name_ranks(dump.ranks)
    if len(dump.ranks) == 1:
        return Finding.AGREE, f"only {ranks} is in this dump, so there is nothing to compare"
    return Finding.AGREE, f"{ranks} agree on their collectives"


def _divergence(dump: Dump) -> str | None:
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
    rank_sets = {
        c["circle"]
        for gs in dump.ranks.values()
        for g in gs
        for s in g.steps
        for c in s["collectives"]
    }
    members = {rank_set: _present(_members(rank_set), dump) for rank_set in sorted(rank_sets)}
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
    """Each rank's collectives after the last of `keys`, or after the last step before a crash."""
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
        entries = [_entry_of(collective) for collective in row]
        splits = {rank: entry.splits for rank, entry in zip(streams, entries, strict=True)}
        if not (_agree(entries) and plan.splits_fit(splits, members)):
            return position
    return None


def _entry_of(collective: dict[str, Any]) -> Entry:
    """Leaves out the keys that a newer release may have added."""
    known = {key: value for key, value in collective["entry"].items() if key in _FIELDS}
    return Entry.from_json({"kind": "", **known})


def _agree(entries: list[Entry]) -> bool:
    """A symbolic size stands for the others' size. If all are symbolic, any size must do."""
    sizes = {entry.numel for entry in entries if entry.numel is not None}
    # Symbolic shapes have no widths until they run.
    widths = next((entry.widths for entry in entries if entry.widths), ())
    entries = [entry if entry.widths else replace(entry, widths=widths) for entry in entries]
    return len(sizes) <= 1 and all(
        len({entry.value(size) for entry in entries}) == 1
        for size in sizes or {entry.min_numel for entry in entries}
    )


def _detail(entry: Entry, name: str) -> str:
    value = getattr(entry, name)
    return "none" if value in ("", ()) else str(list(value) if type(value) is tuple else value)


def _describe(key: StepKey, position: int, streams: Streams, dump: Dump) -> str:
    found = {rank: stream[position] for rank, stream in streams.items() if position < len(stream)}
    entries = {rank: _entry_of(collective) for rank, collective in found.items()}
    differing = [k for k in _DETAILS if len({_detail(e, k) for e in entries.values()}) > 1]
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in streams:
        if rank not in found:
            alike["nothing more", ""].append(rank)
            continue
        entry = entries[rank]
        details = "".join(f", {name} {_detail(entry, name)}" for name in differing)
        alike[found[rank]["text"] + details, str(entry.source)].append(rank)
    names = next(iter(dump.ranks.values()))[0].record["group_names"]
    group = next((entry.group for entry in entries.values() if entry.group), "")
    group = next((name for name, raw in names.items() if raw == group), group)
    where = "in the program, before any pass" if key == _BEFORE_PASSES else f"at pass {key[1]!r}"
    rows = [(name_ranks(ranks), *cells) for cells, ranks in alike.items()]
    return f"ranks part {where}, on collective {position} of group {group!r}\n{table(rows)}"
