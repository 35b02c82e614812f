"""Warns of a rank that is late in step after step.

The ranks of a collective all leave it at about the same moment, so the one that waits least came
last. A rank that is late only because it was held up on another group has waited as long as its
peers in all, and so is not named.
"""

import bisect
import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from comms.agreement.status import Status
from comms.job import state
from comms.text import name_ranks
from comms.watch.pace import LEAST_DELAY, REMEMBERED_LAPS, Pace

# Waits are judged over at least so many laps, and so many of the monitor's ticks.
_LAPS, _TICKS = 16, 6
_LOOKS = 3  # in a row, as neighbours' figures are a tick older than this rank's
_LEAST_SHARE = 0.1  # of a lap, for a delay to be worth a warning
# Timing a wait on a GPU takes two events. At this rate they cost well under 1% of the time.
_TIMED_A_SECOND = 400
_NOTE = "waits"


class Waits(NamedTuple):
    """The quartiles of a rank's seconds of waiting in a lap. A rare long one moves none."""

    low: float
    median: float
    high: float
    collectives: float = 0.0  # in a lap


class _Tick(NamedTuple):
    time: float  # at which its lap began
    lap: int
    started: dict[str, int]  # collectives, by ledger


class Lateness(state.Attachment):
    def __init__(self, job: state.Job) -> None:
        super().__init__(job)
        self.may_time_devices = False
        self._pace = job.attachment(Pace)
        self._ticks: deque[_Tick] = deque(maxlen=_LAPS + 1)  # those that saw a new lap
        self._looks = self._compared_at = 0

    def tick(self) -> None:
        ticks, lap, reporter = self._ticks, self._pace.lap, self.job.reporter
        if ticks and ticks[-1].lap == lap:
            return
        started = {name: ledger.cursor for name, ledger in list(reporter.ledgers.items())}
        ticks.append(now := _Tick(self._pace.lap_began, lap, started))
        if len(ticks) > 1:
            count = sum(started.values()) - sum(ticks[-2].started.values())
            self.may_time_devices = count < _TIMED_A_SECOND * (now.time - ticks[-2].time)
        if early := [each for each in list(ticks)[:-_TICKS] if each.lap + _LAPS <= lap]:
            reporter.notes[_NOTE] = self._summary(early[-1], now)

    def _summary(self, first: _Tick, last: _Tick) -> dict[str, Any]:
        count = last.lap - first.lap
        laps = range(max(first.lap, last.lap - REMEMBERED_LAPS), last.lap)
        groups, total = {}, defaultdict[int, float](float)
        for name in {*last.started, *list(self._pace.waits)}:
            waits = list(self._pace.waits.get(name, ()))
            waits = waits[bisect.bisect(waits, [laps.start]) : bisect.bisect(waits, [laps.stop])]
            for lap, seconds in waits:
                total[lap] += seconds
            rate = (last.started.get(name, 0) - first.started.get(name, 0)) / count
            groups[name] = Waits._make([*_quartiles([w[1] for w in waits], len(laps)), rate])
        in_all = _quartiles(list(total.values()), len(laps))
        pairs = itertools.pairwise(each for each in self._ticks if each.lap >= first.lap)
        usual = statistics.median((b.time - a.time) / (b.lap - a.lap) for a, b in pairs)
        return {"lap": usual, "all": in_all, "groups": groups}

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        mine = self.job.reporter.notes.get(_NOTE)
        if not mine or self._compared_at == self._pace.lap:
            return
        self._compared_at = self._pace.lap
        suspects = late_ranks({**_notes_in(neighbours), self.job.rank: mine})
        self._looks = self._looks + 1 if suspects else 0
        if self._looks >= _LOOKS:
            self._looks = 0
            self._ask_everyone()

    def _ask_everyone(self) -> None:
        """Neighbours may all be waiting for another rank. One rank now and then looks at all."""
        job, lap = self.job, self._pace.lap
        assert job.monitor
        store, mine = job.monitor.store, [lap, job.rank]
        last = store.read("late")
        if last and abs(lap - last[0]) < max(_LAPS, job.size):
            return
        if store.swap("late", last, mine) != mine:
            return
        notes = _notes_in(store.statuses(range(job.size)))
        late = late_ranks(notes)
        if new := [rank for rank in late if store.add(f"late/{rank}", 1) == 1]:
            delay, lap_time = max(late[rank] for rank in new), notes[new[0]]["lap"]
            job.monitor.warn_on_rank_zero(
                f"{name_ranks(new)} {'are' if new[1:] else 'is'} steadily late: other ranks wait "
                f"about {delay * 1e3:,.0f} ms in each step of {lap_time * 1e3:,.0f} ms. Look "
                "there for slow data loading, a larger batch, or a busy or throttled processor"
            )


def _quartiles(waits: list[float], laps: int) -> list[float]:
    ordered = [0.0] * (laps - len(waits)) + sorted(waits)
    return [round(ordered[len(ordered) * quarter // 4], 5) for quarter in (1, 2, 3)]


def _notes_in(statuses: Mapping[int, Status]) -> dict[int, Any]:
    notes = {rank: status.get("notes", {}).get(_NOTE) for rank, status in statuses.items()}
    return {rank: note for rank, note in notes.items() if note}


def late_ranks(notes: Mapping[int, Any]) -> dict[int, float]:
    """Each with the seconds of a lap for which it keeps a usual rank of some group waiting."""
    groups: dict[str, dict[int, Waits]] = defaultdict(dict)
    for rank, note in notes.items():
        for name, waits in note["groups"].items():
            groups[name][rank] = Waits(*waits)
    late: dict[int, float] = {}
    for here in groups.values():
        in_all = {rank: Waits(*notes[rank]["all"]) for rank in here}
        usual, usual_in_all = _usual(here), _usual(in_all)
        least = min(waits.median for waits in here.values())
        for rank, waits in here.items():
            counts_alike = abs(waits.collectives - usual.collectives) <= usual.collectives / 4
            surely = min(usual.low - waits.high, usual_in_all.low - in_all[rank].high)
            matters = surely > max(LEAST_DELAY, _LEAST_SHARE * notes[rank]["lap"])
            # It may be slow itself, and still wait for one that is slower.
            if counts_alike and matters and waits.median - least < (usual.median - least) / 4:
                late[rank] = max(late.get(rank, 0), usual_in_all.median - in_all[rank].median)
    return late


def _usual(waits: Mapping[int, Waits]) -> Waits:
    return sorted(waits.values(), key=lambda each: each.median)[len(waits) // 2]
