"""Opens a dump folder as plain data. Imports no torch, and executes nothing that it finds."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disthooks.errors import BadInput

FORMAT = 1
RECORD = "record.json"
TRAFFIC = "traffic.json"

# The shape of a record, as far as the commands rely on it. A key with "?" may be absent.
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
    """Raises ValueError if the record is damaged, and BadInput if it is from the future."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, RecursionError) as error:
        raise ValueError(f"cannot read it ({type(error).__name__})") from error
    version = record.get("format") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise BadInput(
            f"{folder} has format {version}; this disthooks reads up to {FORMAT}. Upgrade it"
        )
    if version != FORMAT or not _fits(record, _RECORD):
        raise ValueError("it is not a disthooks record")
    return GraphDump(folder, record)


def _read_traffic(path: Path) -> dict[str, Any] | None:
    try:
        traffic = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return traffic if _fits(traffic, _TRAFFIC) and traffic["host"] else None


def _fits(data: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(data, dict) and all(
            _fits(data[name], inner) if (name := key.rstrip("?")) in data else name != key
            for key, inner in shape.items()
        )
    if isinstance(shape, tuple):  # a list of just this shape, or null
        return data is None or (_fits(data, shape[0]) and len(data) == len(shape[0]))
    if isinstance(shape, list):
        return isinstance(data, list) and all(_fits(item, shape[0]) for item in data)
    return isinstance(data, shape)


def open_dump(root: Path, run: str | None = None) -> Dump:
    """The latest run in `root`, unless another is named."""
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder")
    runs: dict[str, dict[int, list[Path]]] = {}
    for graph in root.glob("rank*/*/[0-9]*_*/"):
        run_folder, rank_folder = graph.parents[:2]
        if re.fullmatch(r"rank[0-9]+", rank_folder.name) and re.match(r"\d{8}-", run_folder.name):
            runs.setdefault(run_folder.name, {}).setdefault(int(rank_folder.name[4:]), []).append(
                graph
            )
    if not runs:
        raise BadInput(f"{root} holds no dump. Make one with DISTHOOKS_DUMP={root}")
    if run is not None and run not in runs:
        raise BadInput(f"{root} has no run {run!r}; it has {', '.join(sorted(runs))}")
    dump = Dump(run or max(runs), {})
    if len(runs) > 1 and run is None:
        dump.notes.append(f"this is the latest of {len(runs)} runs; --run chooses another")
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
    present = {*dump.ranks, *dump.unreadable.values()}
    if (missing := dump.world_size - len(present)) > 0:
        first = next(rank for rank in range(dump.world_size + 1) if rank not in present)
        dump.notes.append(f"{missing} of {dump.world_size} ranks left no dump, rank {first} first")
    return dump
