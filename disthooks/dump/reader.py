"""Opens a dump folder as plain data. Imports no torch, and executes nothing that it finds."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disthooks.dump import limits
from disthooks.dump.records import (
    choose_run,
    find_runs,
    fits,
    missing_ranks,
    read_json,
    require_record,
)
from disthooks.errors import BadInput

FORMAT = 1
RECORD = "record.json"
TRAFFIC = "traffic.json"
GRAPHS = "[0-9]*_*/"

# The shape of a record, as far as the commands rely on it.
_COLLECTIVE = {
    "circle": str,
    "entry": {
        "numel?": int | None,
        "min_numel?": int,
        "splits?": [int],
        "widths?": [int],
        "notes?": [str],
    },
    "text": str,
    "bytes": int | None,
    "span": ([int, int], None),
}
_SKIP = {"what": str, "reason": str, "source": str}
_STEP = {
    "name": str,
    "stage": str,
    "file": str,
    "digest": str,
    "seconds": int | float,
    "collectives": [_COLLECTIVE],
    "work": [str],
    "counts": dict,
    "skipped": [_SKIP],
}
_PASS = {"name": str, "stage": str, "text": str, "folder": str | None}
_RECORD = {
    "rank": int,
    "world_size": int,
    "groups": dict,
    "group_names": dict,
    "graph": int,
    "phase": str,
    "recompile": bool,
    "pipeline": str,
    "passes": [_PASS],
    "steps": [_STEP],
    "complete": bool,
}
_TRAFFIC = {"host": [int], "sent": int, "carried": int}


@dataclass
class GraphDump:
    folder: Path
    record: dict[str, Any]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return self.record["steps"]

    @property
    def title(self) -> str:
        return f"graph {self.record['graph']} ({self.record['phase']})"

    @property
    def failure(self) -> str | None:
        failure = self.record.get("failure")
        return str(failure.get("message")) if isinstance(failure, dict) else None

    def lines(self, step: dict[str, Any]) -> list[str]:
        """The graph after that step. Raises ValueError, with the cause, if it cannot be read."""
        path = self.folder / Path(step["file"]).name
        if os.path.islink(path):
            raise ValueError("it is not a plain file")
        text = limits.read_bytes(path, limits.SMALL_FILE_BYTES).decode("utf-8-sig", "replace")
        limits.require_at_most(len(lines := text.splitlines()), limits.LINES, "lines")
        return [line for line in map(str.rstrip, lines) if line]


@dataclass
class Dump:
    """One run of a job."""

    run: str
    ranks: dict[int, list[GraphDump]]
    notes: list[str] = field(default_factory=list)  # what is missing or damaged
    unreadable: dict[Path, int] = field(default_factory=dict)  # records, and the rank of each
    traffic: dict[int, dict[str, Any]] = field(default_factory=dict)  # by rank, where recorded

    @property
    def world_size(self) -> int:
        return max(graph.record["world_size"] for graphs in self.ranks.values() for graph in graphs)


def open_graph(folder: Path) -> GraphDump:
    record = require_record(read_json(folder / RECORD), FORMAT, _RECORD, folder)
    limits.require_at_most(len(record["steps"]), limits.STEPS, "steps")
    limits.require_at_most(len(record["passes"]), limits.STEPS, "passes")
    rank_sets = {each["circle"] for step in record["steps"] for each in step["collectives"]}
    limits.require_at_most(max(len(rank_sets), len(record["groups"])), limits.GROUPS, "groups")
    return GraphDump(folder, record)


def _read_traffic(path: Path) -> dict[str, Any]:
    traffic = read_json(path, limits.SMALL_FILE_BYTES)
    if not (fits(traffic, _TRAFFIC) and traffic["host"]):
        raise ValueError("it is damaged")
    return traffic


def open_dump(root: Path, run: str | None = None) -> Dump:
    """The latest run in `root`, unless another is named."""
    if not (runs := find_runs(root, GRAPHS)):
        raise BadInput(f"{root} holds no dump. Make one with DISTHOOKS_DUMP={root}")
    run, notes = choose_run(root, runs, run)
    dump = Dump(run, {}, notes)
    for rank, folders in sorted(runs[dump.run].items()):
        if (counts := folders[0].with_name(TRAFFIC)).exists():
            try:
                dump.traffic[rank] = _read_traffic(counts)
            except ValueError as error:
                dump.notes.append(f"left out {counts}: {error}")
        for folder in sorted(folders):
            try:
                graph_dump = open_graph(folder)
            except ValueError as error:
                dump.notes.append(f"left out {folder / RECORD}: {error}")
                dump.unreadable[folder / RECORD] = rank
                continue
            if graph_dump.steps:
                dump.ranks.setdefault(rank, []).append(graph_dump)
            if not graph_dump.record["complete"]:
                ending = graph_dump.failure or f"{graph_dump.title} was cut short"
                dump.notes.append(f"rank {rank}: {ending}")
    if not dump.ranks:
        raise BadInput("\n".join([f"no record in {root} can be read", *dump.notes]))
    steps = (step for graphs in dump.ranks.values() for graph in graphs for step in graph.steps)
    if (count := len({(step["stage"], step["name"]) for step in steps})) > limits.STEPS:
        raise BadInput(
            f"run {run} has {count:,} different steps, and the limit is {limits.STEPS:,}"
        )
    for graphs in dump.ranks.values():
        graphs.sort(key=lambda graph: graph.record["graph"])
    dump.notes += missing_ranks({*dump.ranks, *dump.unreadable.values()}, dump.world_size, "dump")
    return dump
