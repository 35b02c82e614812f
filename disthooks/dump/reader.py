"""Opens a dump folder as plain data. Imports no torch, and executes nothing that it finds."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disthooks.dump.records import choose_run, find_runs, fits, missing_ranks, read_record
from disthooks.errors import BadInput

FORMAT = 1
RECORD = "record.json"
TRAFFIC = "traffic.json"
GRAPHS = "[0-9]*_*/"

# The shape of a record, as far as the commands rely on it.
_COLLECTIVE = {
    "circle": str,
    "entry": {"numel?": int | None, "min_numel?": int, "splits?": [int]},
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

    def text(self, step: dict[str, Any]) -> str:
        path = self.folder / Path(step["file"]).name
        try:
            if path.is_symlink():
                return "(not a plain file)\n"
            return path.read_text("utf-8-sig", "replace")
        except (OSError, ValueError):
            return "(this file is missing)\n"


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
    return GraphDump(folder, read_record(folder / RECORD, FORMAT, _RECORD, folder))


def _read_traffic(path: Path) -> dict[str, Any] | None:
    try:
        traffic = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return traffic if fits(traffic, _TRAFFIC) and traffic["host"] else None


def open_dump(root: Path, run: str | None = None) -> Dump:
    """The latest run in `root`, unless another is named."""
    if not (runs := find_runs(root, GRAPHS)):
        raise BadInput(f"{root} holds no dump. Make one with DISTHOOKS_DUMP={root}")
    run, notes = choose_run(root, runs, run)
    dump = Dump(run, {}, notes)
    for rank, folders in sorted(runs[dump.run].items()):
        if traffic := _read_traffic(counts := folders[0].with_name(TRAFFIC)):
            dump.traffic[rank] = traffic
        elif counts.exists():
            dump.notes.append(f"left out {counts}: it is damaged")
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
    for graphs in dump.ranks.values():
        graphs.sort(key=lambda graph: graph.record["graph"])
    dump.notes += missing_ranks({*dump.ranks, *dump.unreadable.values()}, dump.world_size, "dump")
    return dump
