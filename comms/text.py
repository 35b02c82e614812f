"""Wording shared by errors and logs."""

import functools
import logging
from collections.abc import Iterable

log = logging.getLogger("disthooks")


@functools.cache
def warn_once(message: str) -> None:
    log.warning("disthooks: %s", message)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def by_rank(lines: dict[int, str]) -> str:
    """An indented table with one row for all the ranks that have the same line."""
    alike: dict[str, list[int]] = {}
    for rank, line in sorted(lines.items()):
        alike.setdefault(line, []).append(rank)
    rows = [(name_ranks(ranks), line) for line, ranks in alike.items()]
    width = max((len(who) for who, _ in rows), default=0)
    return "\n".join(f"  {who:<{width}}  {line}" for who, line in rows)
