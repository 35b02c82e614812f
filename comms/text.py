"""Wording shared by errors and logs."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping

log = logging.getLogger("disthooks")
_failed_parts: set[str] = set()


class Warnings:
    """Where `warn` sends its text. A job of several ranks puts its own in this place."""

    def give(self, message: str) -> None:
        log.warning("disthooks: %s", message)


warnings = Warnings()


def warn(message: str) -> None:
    warnings.give(message)


warn_once = functools.cache(warn)


def warn_of_failure(part: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    if part not in _failed_parts:
        _failed_parts.add(part)
        warn_once(f"{part} failed, and the job goes on without it: {cause}")


@contextlib.contextmanager
def optional(part: str) -> Iterator[None]:
    """For work that a job can do without, such as watching it. A failure gives one warning."""
    try:
        yield
    except Exception as error:
        warn_of_failure(part, error)


def name_ranks(ranks: Iterable[int], most_runs: int | None = None) -> str:
    """`rank 3`, or `ranks 0-2, 5`. Those beyond `most_runs` of neighbours are only counted."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = runs[:most_runs]
    spans = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in shown)
    if more := len(ordered) - sum(high + 1 - low for low, high in shown):
        spans += f" and {more:,} more"
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def by_rank(lines: dict[int, str]) -> str:
    """An indented table with one row for all the ranks that have the same line."""
    alike = ranks_alike(dict(sorted(lines.items())))
    return rank_table([(name_ranks(ranks), lines[ranks[0]]) for ranks in alike])


def ranks_alike(values: Mapping[int, object]) -> list[list[int]]:
    """The ranks that have equal values."""
    alike: dict[object, list[int]] = {}
    for rank, value in values.items():
        alike.setdefault(value, []).append(rank)
    return list(alike.values())


def rank_table(rows: list[tuple[str, str]]) -> str:
    width = max((len(who) for who, _ in rows), default=0)
    return "\n".join(f"  {who:<{width}}  {line}" for who, line in rows)
