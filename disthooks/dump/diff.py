"""`disthooks diff`: the first pass and collective at which ranks part."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from disthooks.dump.layout import name_ranks, table
from disthooks.dump.reader import Dump, GraphDump

_SHARED = ("kind", "group", "op", "dtype", "parts", "codec", "route", "origins", "names")
_BEFORE_PASSES = ("pre", "input")
StepKey = tuple[str, str]
Streams = dict[int, list[dict[str, Any]]]  # by rank: its collectives, one graph after another


def compare(dump: Dump) -> tuple[bool, str]:
    """Whether the ranks agree, and the words for it."""
    failed: dict[str, list[int]] = defaultdict(list)
    for rank, graphs in dump.ranks.items():
        for graph in (graph for graph in graphs if graph.failure):
            failed[str(graph.record["failure"].get("pass"))].append(rank)
    for name, ranks in failed.items():
        if set(ranks) != set(dump.ranks):
            return False, f"ranks part at pass {name!r}, which failed on {name_ranks(ranks)} alone"
    for circle, graphs_by_rank in _comparable(dump):
        keys = step_keys([graph for graphs in graphs_by_rank.values() for graph in graphs])
        if _first_difference(_streams(graphs_by_rank, circle, keys)) is None:
            continue
        for count, key in enumerate(keys, 1):
            streams = _streams(graphs_by_rank, circle, keys[:count])
            if (position := _first_difference(streams)) is not None:
                return False, _describe(key, position, streams, dump)
    if len(dump.ranks) == 1:
        return (
            True,
            f"only {name_ranks(dump.ranks)} is in this dump, so there is nothing to compare",
        )
    return True, f"{name_ranks(dump.ranks)} agree on their collectives"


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
    circles = {
        c["circle"]
        for gs in dump.ranks.values()
        for g in gs
        for s in g.steps
        for c in s["collectives"]
    }
    for circle in sorted(circles):
        members[circle] = {rank for rank in dump.ranks if _includes(circle, rank)}
    # A backward graph may compile early or late, so it lines up only with other backward graphs.
    for circle, backward, again in itertools.product(members, (False, True), (False, True)):
        chosen = {
            rank: [
                graph
                for graph in dump.ranks[rank]
                if (graph.record["phase"] == "backward", graph.record["recompile"])
                == (backward, again)
                and any(c["circle"] == circle for step in graph.steps for c in step["collectives"])
            ]
            for rank in sorted(members[circle])
        }
        # A rank may recompile alone.
        if not again or len({len(graphs) for graphs in chosen.values()}) == 1:
            yield circle, chosen


def _includes(circle: str, rank: int) -> bool:
    try:
        return (
            rank in range(*map(int, circle.split(":")))
            if ":" in circle
            else str(rank) in circle.split(",")
        )
    except (TypeError, ValueError):
        return False


def _streams(
    graphs_by_rank: dict[int, list[GraphDump]], circle: str, keys: list[StepKey]
) -> Streams:
    """As they stood after the last of `keys`. Steps that a crash cut off count on no rank."""
    graphs = [graph for own in graphs_by_rank.values() for graph in own]
    for graph in (graph for graph in graphs if not graph.record["complete"]):
        if (last := key_of(graph.steps[-1])) in keys:
            keys = keys[: keys.index(last) + 1]
    streams: Streams = {rank: [] for rank in graphs_by_rank}
    for rank, own in graphs_by_rank.items():
        for graph in own:
            steps = [step for step in graph.steps if key_of(step) in keys] or graph.steps[:1]
            streams[rank] += [c for c in steps[-1]["collectives"] if c["circle"] == circle]
    return streams


def _first_difference(streams: Streams) -> int | None:
    for position, row in enumerate(itertools.zip_longest(*streams.values())):
        if None in row:
            return position
        entries = [collective["entry"] for collective in row]
        sizes = {str(entry.get("numel", 0)) for entry in entries} - {"None"}  # symbolic fits any
        splits = [entry.get("splits") for entry in entries]
        if (
            len(sizes) > 1
            or not _splits_fit(splits)
            or len({str([entry.get(k) for k in _SHARED]) for entry in entries}) > 1
        ):
            return position
    return None


def _splits_fit(splits: list[Any]) -> bool:
    """Each rank's list holds what it expects from each rank, and then what it sends to each."""
    count = len(splits)
    if not all(isinstance(each, list) and len(each) == 2 * count for each in splits):
        return True
    return all(splits[a][count + b] == splits[b][a] for a in range(count) for b in range(count))


def _describe(key: StepKey, position: int, streams: Streams, dump: Dump) -> str:
    found = {rank: stream[position] for rank, stream in streams.items() if position < len(stream)}
    entries = [collective["entry"] for collective in found.values()]
    differing = [
        k for k in (*_SHARED[4:], "splits") if len({str(entry.get(k)) for entry in entries}) > 1
    ]
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in streams:
        if rank not in found:
            alike["nothing more", ""].append(rank)
            continue
        entry = found[rank]["entry"]
        usual = {"origins": [0]}
        details = "".join(
            f", {k} {entry.get(k, usual.get(k, 'none'))}" for k in differing if k != "codec"
        )
        alike[found[rank]["text"] + details, str(entry.get("source", ""))].append(rank)
    names = next(iter(dump.ranks.values()))[0].record["group_names"]
    group = next((entry["group"] for entry in entries if "group" in entry), "")
    group = next((name for name, raw in names.items() if raw == group), group)
    where = "in the program, before any pass" if key == _BEFORE_PASSES else f"at pass {key[1]!r}"
    rows = [(name_ranks(ranks), *cells) for cells, ranks in alike.items()]
    return f"ranks part {where}, on collective {position} of group {group!r}\n{table(rows)}"
