"""Warns of a rank that is late in step after step."""

import statistics
from collections.abc import Mapping, Sequence

from comms.agreement.status import Status
from comms.job.job import Attachment, Job
from comms.text import name_ranks
from comms.watch.late_ranks import Delay, RankWaits, Waits, late_ranks
from comms.watch.steps import LEAST_DELAY, Interval, Steps

_INTERVALS, _SECONDS = 16, 3.0  # Waits are judged over at least so many of each.
_LOOKS = 3  # in a row, as neighbours' figures are a tick older than this rank's
_LEAST_SHARE = 0.1  # of a step, for a delay to be worth a warning
_NOTE = "waits"


class Lateness(Attachment):
    """Puts a summary of this rank's waits into its status, and compares it with its neighbours'."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps = job.attachment(Steps)
        self._summarized: Interval | None = None
        self._is_fresh, self._looks = False, 0

    def tick(self) -> None:
        steps = self._steps
        if self._summarized is steps.interval:
            return
        self._summarized, recent = steps.interval, []
        for interval in reversed(steps.ended.copy()):
            recent.append(interval)
            if len(recent) >= _INTERVALS and steps.interval.began - interval.began >= _SECONDS:
                break
        if len(recent) < len(steps.ended) or len(recent) == steps.ended.maxlen:
            self.job.reporter.notes[_NOTE], self._is_fresh = _summary(recent, steps), True

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        if not self._is_fresh:
            return
        self._is_fresh, mine = False, self.job.reporter.notes[_NOTE]
        suspects = _worth_a_warning({**_waits_in(neighbours), self.job.rank: mine})
        self._looks = self._looks + 1 if suspects else 0
        if self._looks >= _LOOKS:
            self._looks = 0
            self._look_at_all_ranks()

    def _look_at_all_ranks(self) -> None:
        """Neighbours may all be waiting for another rank. One rank now and then looks at all."""
        job = self.job
        assert job.monitor
        store, mine = job.monitor.store, [job.reporter.ticks, job.rank]
        last = store.read("late")
        if last and abs(job.reporter.ticks - last[0]) < max(_LOOKS, job.size // 4):
            return
        if store.swap("late", last, mine) != mine:
            return
        waits = _waits_in(store.statuses(range(job.size)))
        # The rank that is really late may be one whose summary has yet to come.
        members = {rank for each in job.reporter.ledgers.copy().values() for rank in each.members}
        late = _worth_a_warning(waits) if len(waits) > len(members) // 2 else {}
        if new := [rank for rank in late if store.add(f"late/{rank}", 1) == 1]:
            delay, step = max(late[rank].usual for rank in new), waits[new[0]].step
            job.monitor.announcer.say(
                f"{name_ranks(new)} {'are' if new[1:] else 'is'} steadily late: other ranks wait "
                f"about {delay * 1e3:,.0f} ms in each step of {step * 1e3:,.0f} ms. Look "
                "there for slow data loading, a larger batch, or a busy or throttled processor"
            )


def _summary(intervals: Sequence[Interval], steps: Steps) -> RankWaits:
    step = statistics.median(each.seconds for each in intervals)

    def quartiles(seconds: list[float], calls: int = 0) -> Waits:
        seconds.sort()
        low, median, high = (round(seconds[len(seconds) * n // 4] / step, 4) for n in (1, 2, 3))
        return Waits(low, median, high, calls / len(intervals))

    blocked = [each.blocked.copy() for each in intervals]  # A GPU's times may still be coming in.
    groups = {
        name: quartiles(
            [each.get(name, 0.0) for each in blocked],
            sum(each.calls.get(name, 0) for each in intervals),
        )
        for name in set().union(*blocked, *(each.calls.copy() for each in intervals))
    }
    untimed = sum(each.has_untimed_waits for each in intervals)
    is_partial = untimed > len(intervals) // 4 or bool(steps.unseen())
    return RankWaits(step, quartiles([sum(each.values()) for each in blocked]), groups, is_partial)


def _waits_in(statuses: Mapping[int, Status]) -> dict[int, RankWaits]:
    found = {}
    for rank, status in statuses.items():
        if note := status.get("notes", {}).get(_NOTE):
            step, in_all, groups, is_partial = note
            groups = {name: Waits(*each) for name, each in groups.items()}
            found[rank] = RankWaits(step, Waits(*in_all), groups, is_partial)
    return found


def _worth_a_warning(waits: Mapping[int, RankWaits]) -> dict[int, Delay]:
    return {
        rank: delay
        for rank, delay in late_ranks(waits).items()
        if delay.at_least > max(LEAST_DELAY, _LEAST_SHARE * waits[rank].step)
    }
