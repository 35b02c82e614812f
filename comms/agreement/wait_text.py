"""The text that shows who waits for whom, and where the absent ranks are. It stays short."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from comms.agreement.readings import Readings
from comms.agreement.status import Frame
from comms.text import name_ranks, rank_table

_MOST_ROWS, _MOST_STACKS = 8, 3
_OUTER_FRAMES, _INNER_FRAMES = 5, 7


def some_ranks(ranks: Iterable[int]) -> str:
    return name_ranks(ranks, most_runs=6)


def verb(ranks: Sequence[int], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def show_waits(readings: Readings, waiters: Iterable[int], absent: Iterable[int] = ()) -> str:
    """A row for each awaited collective, and one for the last that each `absent` rank started.

    Groups that run the same collective side by side share a row.
    """
    alike: dict[tuple[str, bool], list[int]] = defaultdict(list)
    ledgers = {}
    for rank in waiters:
        wait = readings.waits[rank]
        behind = readings.behind(wait)
        alike[wait["what"].partition(": ")[2] or wait["what"], bool(behind)].append(rank)
        ledgers[id(behind)] = behind, wait["ledger"]
    awaited = {rank: ledger for behind, ledger in ledgers.values() for rank in behind}
    rows = [(ranks, _waiting(readings, ranks, awaited.keys())) for ranks in alike.values()]
    last: dict[str, list[int]] = defaultdict(list)
    for rank in absent:
        if text := _last_started(readings, rank, awaited.get(rank, "")):
            last[text].append(rank)
    rows += [(ranks, text) for text, ranks in last.items()]
    if hidden := [rank for ranks, _ in rows[_MOST_ROWS:] for rank in ranks]:
        rows[_MOST_ROWS:] = [(hidden, "not shown")]
    return rank_table([(some_ranks(ranks), text) for ranks, text in rows])


def _waiting(readings: Readings, ranks: list[int], awaited: Iterable[int]) -> str:
    waits = {readings.waits[rank]["what"]: readings.waits[rank] for rank in ranks}
    absent = {peer for wait in waits.values() for peer in readings.behind(wait)}
    words = verb(ranks, "waits", "wait") + (f" for {some_ranks(absent)}" if absent else "")
    where = "another collective, " if not set(ranks).isdisjoint(awaited) else ""
    others = f", and in {len(waits) - 1} more like it" * (len(waits) > 1)
    return f"{words} in {where}{next(iter(waits))}{others}"


def _last_started(readings: Readings, rank: int, ledger: str) -> str:
    reached = readings.now[rank]["reached"] if rank in readings.now else {}
    count, last = reached.get(ledger, (0, ""))
    return f"last started {last}" if count else ""


def show_stacks(readings: Readings, ranks: Iterable[int]) -> list[str]:
    """Ranks with equal stacks share one. Where there are many, the rarest are shown."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        if rank in readings.beating and (stack := readings.now[rank].get("stack")):
            alike[_stack_text(stack)].append(rank)
    stacks = sorted(alike.items(), key=lambda item: len(item[1]))
    lines = [
        f"The stack of {some_ranks(own)}, innermost last:\n{text}"
        for text, own in stacks[:_MOST_STACKS]
    ]
    if hidden := [rank for _, own in stacks[_MOST_STACKS:] for rank in own]:
        lines.append(f"Not shown: the stacks of {some_ranks(hidden)}")
    return lines


def _stack_text(stack: list[Frame]) -> str:
    lines = [f"  {path}:{line} in {function}" for path, line, function, _ in stack]
    if (skipped := len(lines) - _OUTER_FRAMES - _INNER_FRAMES) > 1:
        lines[_OUTER_FRAMES:-_INNER_FRAMES] = [f"  ... {skipped} more calls"]
    return "\n".join(lines)
