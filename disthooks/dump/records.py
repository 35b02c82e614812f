"""Finds the runs in a folder, and reads their JSON without trusting it."""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from disthooks.dump import limits
from disthooks.errors import BadInput

Runs = dict[str, dict[int, list[Path]]]  # by run and rank


def find_runs(root: Path, pattern: str) -> Runs:
    """What matches `pattern` in each rank's folder of each run."""
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder")
    runs: Runs = defaultdict(lambda: defaultdict(list))
    for path in root.glob(f"rank*/*/{pattern}"):
        run, rank = (folder.name for folder in path.parents[:2])
        if re.fullmatch(r"rank[0-9]+", rank) and re.match(r"\d{8}-", run):
            runs[run][int(rank[4:])].append(path)
    return dict(runs)


def choose_run(root: Path, runs: Collection[str], run: str | None) -> tuple[str, list[str]]:
    """The latest, unless one is named; and any note on that."""
    if run is not None and run not in runs:
        raise BadInput(f"{root} has no run {run!r}; it has {', '.join(sorted(runs))}")
    note = f"this is the latest of {len(runs)} runs; --run chooses another"
    return run or max(runs), [note] if len(runs) > 1 and run is None else []


def read_json(path: Path, limit: int = limits.FILE_BYTES) -> Any:
    """Raises ValueError if the file is damaged or too large."""
    try:
        return json.loads(limits.read_bytes(path, limit))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from error
    except (RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read it ({type(error).__name__})") from error


def require_record(record: Any, version: int, shape: Any, named: Path) -> dict[str, Any]:
    """Raises ValueError if the record is damaged, and BadInput if it is from the future."""
    found = record.get("format") if isinstance(record, dict) else None
    if isinstance(found, int) and found > version:
        raise BadInput(
            f"{named} has format {found}; this disthooks reads up to {version}. Upgrade it"
        )
    if found != version:
        raise ValueError("it is not a disthooks record")
    if problem := _misfit(record, shape):
        raise ValueError(f"its {problem.removeprefix('/')}")
    limits.require_at_most(record["world_size"], limits.RANKS, "ranks")
    return record


def fits(data: Any, shape: Any) -> bool:
    return _misfit(data, shape) is None


def _misfit(data: Any, shape: Any) -> str | None:
    """The path to the first value that does not fit, and what is wrong with it.

    In a shape, a key with "?" may be absent, and a tuple stands for a list of one length or null.
    """
    if isinstance(shape, dict) and isinstance(data, dict):
        for key, inner in shape.items():
            if (name := key.rstrip("?")) not in data:
                if name == key:
                    return f"/{name} is missing"
            elif problem := _misfit(data[name], inner):
                return f"/{name}{problem}"
        return None
    if isinstance(shape, list) and isinstance(data, list):
        for index, item in enumerate(data):
            if problem := _misfit(item, shape[0]):
                return f"/{index}{problem}"
        return None
    if isinstance(shape, tuple):
        if isinstance(data, list) and len(data) == len(shape[0]):
            return _misfit(data, shape[0])
        return None if data is None else f" is not a list of {len(shape[0])}"
    if isinstance(shape, dict | list) or not isinstance(data, shape):
        return f" cannot be {reprlib.repr(data)}"
    too_large = isinstance(data, int) and abs(data) > limits.LARGEST_INTEGER
    return " is an integer of over 64 bits" if too_large else None


def missing_ranks(present: Collection[int], size: int, what: str) -> list[str]:
    if (missing := size - len(present)) <= 0:
        return []
    first = next(rank for rank in range(size + 1) if rank not in present)
    return [f"{missing} of {size} ranks left no {what}, rank {first} first"]
