"""Opens the ranks' `profile.json` files as plain data."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from disthooks.dump import limits
from disthooks.dump.records import missing_ranks, read_json, require_record

FORMAT = 1
FILE = "profile.json"
_LONGEST_LABEL = 1000  # characters. A timeline repeats it for each call.

_SITE = dict.fromkeys(("group", "group_name", "kind", "op", "dtype", "source"), str)
_STEPS = {"steps": int, "us": int, "sites": list}
_RECORD = {
    "world_size": int,
    "host": str,
    "finished": bool,
    "sites": [
        {**_SITE, "route": str, "transport": str, "names": [str]}
        | {"codec": str | None, "pipeline": str | None, "library?": str, "untimed?": bool}
    ],
    "errors": [
        {"name": str, "codec": str, "error": float, "samples": int}
        | {"adam_error?": float, "bias?": float}
    ],
    "unseen?": [str],
    "findings?": [{"key": str, "kind": str, "time": float | int, "text": str}],
    "steady": _STEPS,
    "apart": [{"number": int, **_STEPS}],
    "warm_up": {"compile_us": int, "numbers": [int]},
    **dict.fromkeys(("sample", "recent_calls", "recent_steps"), list),
}


class Place(NamedTuple):
    """A collective of the program, whichever of several like groups runs it."""

    group_name: str
    kind: str
    op: str
    dtype: str
    codec: str | None
    source: str
    names: tuple[str, ...]

    @staticmethod
    def of(site: Mapping[str, Any]) -> "Place":
        return Place._make([*(site[key] for key in Place._fields[:-1]), tuple(site["names"])])

    @property
    def what(self) -> str:
        words = (self.kind, self.op, self.dtype, self.codec and f"as {self.codec}")
        return f"{' '.join(filter(None, words))} on {self.group_name!r}"[:_LONGEST_LABEL]

    @property
    def where(self) -> str:
        names = "".join(self.names[:1]) + f" and {len(self.names) - 1} more" * (len(self.names) > 1)
        return ", ".join(filter(None, (self.source, names)))[:_LONGEST_LABEL] or "no source line"


@dataclass
class Profile:
    run: str
    ranks: dict[int, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what is missing or damaged

    @property
    def world_size(self) -> int:
        return max((record["world_size"] for record in self.ranks.values()), default=0)


def open_profile(run: str, files: Mapping[int, list[Path]]) -> Profile:
    profile = Profile(run)
    for rank, (path, *_) in sorted(files.items()):
        try:
            record = require_record(read_json(path, limits.SMALL_FILE_BYTES), FORMAT, _RECORD, path)
            _require_tables(record)
        except ValueError as error:
            profile.notes.append(f"left out {path}: {error}")
        else:
            profile.ranks[rank] = record
            for site in record["sites"]:
                _add_library(site)
    profile.notes += missing_ranks(files, profile.world_size, "profile")
    return profile


def _add_library(site: dict[str, Any]) -> None:
    """A file may lack this key. A source then names the library, as in `in DDP`."""
    if "library" not in site:
        library, _, purpose = site["source"].removeprefix("in ").partition(", ")
        site["library"] = library if site["source"].startswith("in ") else ""
        if (library, purpose) == ("DDP", "for its buffers"):
            site["kind"] = "broadcast"


def _require_tables(record: dict[str, Any]) -> None:
    """They are long, so each is checked as a whole. Their rows start with a site's number."""
    steps = [row for each in (record["steady"], *record["apart"]) for row in each["sites"]]
    for rows, width in ((steps, 7), (record["sample"], 3), (record["recent_calls"], 6)):
        _require_counts(rows, width)
        if rows and max(row[0] for row in rows) >= len(record["sites"]):
            raise ValueError("it has figures for a collective that it does not list")
    _require_counts(record["recent_steps"], 3)
    totals = (record["steady"], *record["apart"])
    _require_counts([[each["steps"], each["us"]] for each in totals], 2)
    _require_counts([[record["warm_up"]["compile_us"], record["world_size"]]], 2)


def _require_counts(rows: list[Any], width: int) -> None:
    shaped = {*map(type, rows)} <= {list} and {*map(len, rows)} <= {width}
    cells: list[Any] = [*itertools.chain.from_iterable(rows)] if shaped else [None]
    if {*map(type, cells)} - {int} or not 0 <= min(cells, default=0) <= max([0, *cells]) < 2**63:
        raise ValueError("its figures are damaged")
