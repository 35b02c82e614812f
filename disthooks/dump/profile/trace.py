"""A timeline of each rank's latest collectives, in the JSON that Perfetto opens."""

import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from disthooks.dump.profile.reader import Place, Profile

_STEPS = 0  # a track. Spans that overlap take as many more as they need, or Perfetto drops them.
# Perfetto wants no number twice, and shows a process's beside its name, where it is not a rank's.
_FIRST_NUMBER = 10**6


def trace_of(profile: Profile) -> dict[str, Any]:
    shifts, events = _shifts(profile), []
    threads: dict[object, int] = {}
    for rank, record in profile.ranks.items():
        for event in _events(rank, record):
            thread = threads.setdefault((rank, event.get("tid")), 2 * _FIRST_NUMBER + len(threads))
            time = event.get("ts", 0) + shifts[record["host"]]
            events.append({**event, "pid": _FIRST_NUMBER + rank, "tid": thread, "ts": time})
    first = min((event["ts"] for event in events if event["ph"] == "X"), default=0)
    for event in events:
        event["ts"] = event["ts"] - first if event["ph"] == "X" else 0
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(rank: int, record: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    labels = [(place.what, place.where) for place in map(Place.of, record["sites"])]
    calls = record["recent_calls"]
    for began, ended, compiles in record["recent_steps"]:
        yield _span("step with compile time" if compiles else "step", _STEPS, began, ended)
    blocked, in_flight = [], []
    for site, number, began, started, awaited, ended in calls:
        what, details = labels[site][0], {"where": labels[site][1], "number": number}
        blocked.append((began, started, what, details))
        if ended > started:
            blocked.append((awaited, ended, f"wait for {what}", details))
            in_flight.append((started, ended, what, details))
    tracks = {_STEPS: "steps"}
    for name, spans in (("blocked", blocked), ("in flight", in_flight)):
        busy: list[tuple[int, int]] = []  # until when, and which track
        for began, ended, what, details in sorted(spans, key=lambda span: span[:2]):
            track = heapq.heappop(busy)[1] if busy and busy[0][0] <= began else len(tracks)
            heapq.heappush(busy, (ended, track))
            tracks[track] = name
            yield _span(what, track, began, ended, args=details)
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
    for track, name in tracks.items():
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}


def _span(name: str, track: int, began: int, ended: int, **more: Any) -> dict[str, Any]:
    return {
        "ph": "X",
        "name": name,
        "tid": track,
        "ts": began,
        "dur": max(ended - began, 0),
        **more,
    }


def _shifts(profile: Profile) -> dict[str, int]:
    """What to add to each host's clock, so that a collective ends on all at about one moment."""
    ends: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
    for record in profile.ranks.values():
        groups, own = [site["group"] for site in record["sites"]], ends[record["host"]]
        for site, number, _, started, awaited, ended in record["recent_calls"]:
            # Where the step did not have to wait, it saw the end late.
            if ended - awaited >= (awaited - started) / 10:
                own[groups[site], number] = ended
    shifts: dict[str, int] = {}
    known: dict[tuple[str, int], int] = {}
    while ends:
        host = next((host for host, own in ends.items() if not known.keys().isdisjoint(own)), None)
        own = ends.pop(host := host or next(iter(ends)))
        if gaps := [known[call] - ended for call, ended in own.items() if call in known]:
            shifts[host] = statistics.median_low(gaps)
        else:
            shifts[host] = max(known.values(), default=0) - max(own.values(), default=0)
        known |= {call: ended + shifts[host] for call, ended in own.items() if call not in known}
    return shifts
