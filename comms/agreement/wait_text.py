"""The text that shows who waits for whom, and where the absent ranks are. It stays short."""

from collections.abc import Iterable, Sequence

from comms.agreement.readings import Readings
from comms.agreement.status import Blocked, Frame
from comms.text import name_ranks, rank_table, ranks_alike

_MOST_ROWS, _MOST_STACKS = 8, 3
_OUTER_FRAMES, _INNER_FRAMES, _LAST_FRAMES = 6, 10, 3


def some_ranks(ranks: Iterable[int]) -> str:
    return name_ranks(ranks, most_runs=6)


def verb(ranks: Sequence[int], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def place_of(wait: Blocked) -> str:
    """Its kind and source line, without its number and group."""
    return wait["what"].partition(": ")[2] or wait["what"]


def show_waits(readings: Readings, waiters: Iterable[int], absent: Iterable[int] = ()) -> str:
    """A row for each awaited collective, and one for the last that each `absent` rank started.

    Where that makes too many, groups that run the same collective side by side share a row.
    """
    waits = {rank: readings.waits[rank] for rank in waiters}
    absences = {id(readings.behind(each)): each for each in waits.values()}.values()
    awaited = {peer: each["ledger"] for each in absences for peer in readings.behind(each)}
    alike = ranks_alike({rank: (each["ledger"], each["what"]) for rank, each in waits.items()})
    if len(alike) > _MOST_ROWS // 2:
        alike = ranks_alike(
            {rank: (place_of(each), rank in awaited) for rank, each in waits.items()}
        )
    rows = [(ranks, _waiting(readings, ranks, awaited.keys())) for ranks in alike]
    last = {rank: _last_started(readings, rank, awaited.get(rank, "")) for rank in absent}
    rows += [(ranks, last[ranks[0]]) for ranks in ranks_alike(last) if last[ranks[0]]]
    if hidden := [rank for ranks, _ in rows[_MOST_ROWS:] for rank in ranks]:
        rows[_MOST_ROWS:] = [(hidden, "not shown")]
    return rank_table([(some_ranks(ranks), text) for ranks, text in rows])


def _waiting(readings: Readings, ranks: list[int], awaited: Iterable[int]) -> str:
    waits = [
        *{(w["ledger"], w["what"]): w for w in map(readings.waits.__getitem__, ranks)}.values()
    ]
    absent = {peer for wait in waits for peer in readings.behind(wait)}
    words = verb(ranks, "waits", "wait") + (f" for {some_ranks(absent)}" if absent else "")
    is_elsewhere = waits[0]["noun"] == "collective" and not set(ranks).isdisjoint(awaited)
    others = f", and in {len(waits) - 1} more like it" * (len(waits) > 1)
    return f"{words} in {'another collective, ' * is_elsewhere}{waits[0]['what']}{others}"


def _last_started(readings: Readings, rank: int, ledger: str) -> str:
    reached = readings.now[rank]["reached"] if rank in readings.now else {}
    count, last = reached.get(ledger, (0, ""))
    return f"last started {last}" if count else ""


def show_stacks(readings: Readings, ranks: Iterable[int]) -> list[str]:
    """Ranks with equal stacks share one. Where there are many, the rarest are shown."""
    given = ((r, readings.now[r].get("stack")) for r in ranks if r in readings.beating)
    texts = {rank: _stack_text(stack) for rank, stack in given if stack}
    stacks = [(texts[own[0]], own) for own in sorted(ranks_alike(texts), key=len)]
    lines = [
        f"The stack of {some_ranks(own)}, innermost last:\n{text}"
        for text, own in stacks[:_MOST_STACKS]
    ]
    if hidden := [rank for _, own in stacks[_MOST_STACKS:] for rank in own]:
        lines.append(f"Not shown: the stacks of {some_ranks(hidden)}")
    return lines


def _stack_text(stack: list[Frame]) -> str:
    """Of a run of PyTorch's own frames it has the first, and those that end the stack."""
    in_torch = [False, *(frame[0].startswith("torch/") for frame in stack)]
    lines = [
        f"  {path}:{line} in {function}"
        for depth, (path, line, function, _) in enumerate(stack)
        if not (in_torch[depth] and in_torch[depth + 1]) or depth >= len(stack) - _LAST_FRAMES
    ]
    if (skipped := len(lines) - _OUTER_FRAMES - _INNER_FRAMES) > 1:
        lines[_OUTER_FRAMES:-_INNER_FRAMES] = [f"  ... {skipped} more calls"]
    return "\n".join(lines)
