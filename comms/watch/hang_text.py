"""Explains a long wait: its cause, the ranks at the end of its chain, and where those are."""

from dataclasses import dataclass

from comms.agreement.readings import Readings
from comms.agreement.status import Frame, is_long
from comms.agreement.wait_text import place_of, show_stacks, show_waits, some_ranks, verb

BUSY, COMPILING, FROZEN, LEFT, UNHEARD = "busy", "compiling", "frozen", "left", "unheard"
CIRCLE, PRESENT = "circle", "present"
_SILENT_INQUIRIES = 30  # about as many seconds, for which a compiler may hold the GIL
_ABSENT = {
    FROZEN: ("is dead or frozen", "are dead or frozen"),
    LEFT: ("has ended its job", "have ended their jobs"),
    UNHEARD: ("has never reported", "have never reported"),
    BUSY: ("is busy elsewhere", "are busy elsewhere"),
    COMPILING: ("is compiling", "are compiling"),
}
_ADVICE = {
    FROZEN: "A silent rank may be stopped, may hold Python's lock, or may have lost its host.",
    UNHEARD: "A rank reports only once disthooks runs in it.",
    CIRCLE: "Another thread, another stream or a timeout may still end one of these waits.",
    PRESENT: "Look at the link or at the devices. A very long transfer or kernel looks the same.",
}
_NEW_GROUP_ADVICE = "Every rank must call new_group for every group, its own or not, in one order."


@dataclass
class LongWait:
    cause: str
    seconds: float
    timeout: float
    text: str
    places: set[str]  # Two pauses are at the same place if they share any of these.
    is_complete: bool  # All the ranks that it is about have given their stacks.


def long_waiters(readings: Readings) -> list[int]:
    return [rank for rank, wait in readings.waits.items() if is_long(wait)]


def explain(readings: Readings, long: list[int]) -> LongWait | None:
    """`long` has the ranks that have waited for long. None if their cause has only just ended."""
    waits, (waiters, absent) = readings.waits, readings.follow(long)
    first = max(long, key=lambda rank: waits[rank]["seconds"])
    seconds, by_state = waits[first]["seconds"], _states(readings, absent)
    # Where some rank is absent, a call that all have started is only queued behind that.
    held_up = [rank for rank in waiters if readings.behind(waits[rank])]
    circle = readings.circle(held_up)
    recent = [rank for rank in {*waiters} - {*long} if readings.now[rank].get("compiling")]
    if recent and by_state.keys() <= {BUSY, COMPILING}:
        return None
    if by_state:
        cause, about, shown = next(iter(by_state)), absent, held_up
        whom = ", and for ".join(
            f"{some_ranks(ranks)}, which {verb(ranks, *_ABSENT[state])}"
            for state, ranks in by_state.items()
        )
        why = f"for {whom}"
    elif circle:
        cause, about, shown = CIRCLE, circle, held_up
        why = f"in a circle of waits among {some_ranks(circle)}"
    else:
        ends = {waits[rank]["ledger"]: waits[rank] for rank in {*waiters} - {*held_up}}
        about = sorted({rank for wait in ends.values() for rank in readings.members(wait)})
        cause, shown, why = PRESENT, waiters, "although all ranks are present"
    # The rank that was absent may have arrived a moment ago.
    settled = {*long} | {
        r for r in about if r in readings.now and readings.now[r].get("stands_still")
    }
    if not (by_state or settled.issuperset(about)):
        return None
    who = sorted({*shown} & {*long}) or long
    title = f"{some_ranks(who)} {verb(who, 'has', 'have')} waited {seconds:.0f} s {why}"
    lines = [title, show_waits(readings, shown), *show_stacks(readings, about)]
    lines += [_ADVICE[each] for each in (by_state or [cause]) if each in _ADVICE]
    if any(waits[r]["noun"] == "group" and waits[r]["group"].isdigit() for r in shown):
        lines.append(_NEW_GROUP_ADVICE)
    places = {f"{cause} {place_of(waits[first])}"}
    if cause == BUSY:
        waiting = readings.now[first].get("stack", [])
        stacks = (readings.now[rank].get("stack", []) for rank in by_state[BUSY])
        places = {place for stack in stacks for place in _parting(stack, waiting)} or places
    expected = [rank for rank in (first, *about) if rank in readings.now]
    is_complete = all("stack" in readings.now[r] and r in readings.beating for r in expected)
    timeout = min(waits[rank]["timeout"] for rank in long)
    return LongWait(cause, seconds, timeout, "\n".join(lines), places, is_complete)


def _states(readings: Readings, absent: list[int]) -> dict[str, list[int]]:
    """The absent ranks by what they are doing, the gravest first."""
    found: dict[str, list[int]] = {state: [] for state in _ABSENT}
    lately = max(each.get("inquiries", 0) for each in readings.now.values()) - _SILENT_INQUIRIES
    for rank in absent:
        if rank not in readings.now:
            state = UNHEARD
        elif readings.has_left(rank):
            state = LEFT
        elif (
            readings.now[rank].get("compiling") and readings.now[rank].get("inquiries", 0) > lately
        ):
            state = COMPILING
        else:
            state = BUSY if rank in readings.beating else FROZEN
        found[state].append(rank)
    return {state: ranks for state, ranks in found.items() if ranks}


def _parting(absent: list[Frame], waiting: list[Frame]) -> list[str]:
    """The lines at which an absent rank has left a waiting one's path, as to evaluate."""
    for depth, (path, line, function, lines) in enumerate(absent):
        is_shared = depth < len(waiting) and [*waiting[depth][:3]] == [path, line, function]
        if not is_shared or depth == len(absent) - 1:
            return [f"{path}:{each}" for each in lines]
    return []
