"""Names a rank whose gradient's norm is far above its peers', and says if it is always that one."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from comms.agreement.ledger import members_of
from comms.agreement.status import Status
from comms.agreement.wait_text import some_ranks, verb
from comms.job.job import Attachment, Job
from comms.watch import profile
from comms.watch.norms import Norms, optimizer_step
from comms.watch.steps import Steps

FAR = 10.0  # times the peers' norm, both in that step and usually
_NOTE = "norms"
_PUBLISHED = 128  # steps
_MOST_PEERS = 16
_ENOUGH = 4  # steps with an outlier, to tell a pattern
_MOST_KEPT = 64  # such steps, in the store


@dataclass
class _Total:
    """Of one step's gradients that one set of ranks averages."""

    square: float = 0.0
    largest: tuple[float, str] = (-1.0, "")


@dataclass
class _Step:
    number: int
    totals: dict[tuple[str, bool], _Total] = field(default_factory=dict)  # by ranks, and if named
    averaged_by: dict[str, str] = field(default_factory=dict)  # by parameter: the first ranks


class Outliers(Attachment):
    """Each rank publishes its latest norms. One that stands out from a neighbour looks further."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps, self._open = job.attachment(Steps), deque[_Step](maxlen=8 * _PUBLISHED)
        self._latest = _Step(-1)
        self._ended: dict[str, deque[tuple[int, float, str]]] = {}  # by ranks: step, norm, what
        self._judged: dict[str, int] = {}  # by ranks: the last step

    def add(self, norms: Norms) -> None:
        if self._latest.number != norms.step:
            self._latest = _Step(norms.step)
            self._open.append(self._latest)
        step, ranks = self._latest, norms.group.partition("/")[0]
        # HSDP's second sum has the first one's result, which is no longer one rank's own.
        if norms.names and step.averaged_by.setdefault(norms.names[0], ranks) != ranks:
            return
        total = step.totals.setdefault((ranks, bool(norms.names)), _Total())
        total.square += sum(value * value for value in norms.values)
        if (largest := max(norms.values)) > total.largest[0]:
            total.largest = largest, norms.what(norms.values.index(largest))

    def has_read_all_before(self, number: int) -> None:
        """Called at each tick."""
        if not (self._open and self._open[0].number < number):
            return
        while self._open and self._open[0].number < number:
            self._end(self._open.popleft())
        self.job.reporter.notes[_NOTE] = {
            ranks: [(step, norm) for step, norm, _ in own] for ranks, own in self._ended.items()
        }

    def _end(self, step: _Step) -> None:
        """Without names, a sum on one of several groups may hold the result of another's."""
        chosen = {ranks: total for (ranks, is_named), total in step.totals.items() if is_named}
        if not chosen and len(step.totals) == 1 and self._steps.has_optimizer:
            chosen = {ranks: total for (ranks, _), total in step.totals.items()}
        for ranks, total in chosen.items():
            if math.isfinite(total.square):
                norm = float(f"{math.sqrt(total.square):.3g}")
                ended = self._ended.setdefault(ranks, deque(maxlen=_PUBLISHED))
                ended.append((step.number, norm, total.largest[1]))

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        for ranks, ended in self._ended.items():
            members = members_of(ranks)
            theirs = _norms_in(neighbours, ranks, members)
            # All must have published a step, or a rank that is ahead would skip it.
            latest = min((max(each) for each in theirs), default=-1)
            new = [each for each in ended if self._judged.get(ranks, -1) < each[0] <= latest]
            if new:
                self._judged[ranks] = new[-1][0]
            if suspects := [
                each
                for each in new
                if each[1] > FAR * min(peer.get(each[0], math.inf) for peer in theirs)
            ]:
                self._judge(ranks, members, suspects)

    def _judge(
        self, ranks: str, members: list[int], suspects: list[tuple[int, float, str]]
    ) -> None:
        assert self.job.monitor
        others = [rank for rank in members if rank != self.job.rank]
        asked = others[:: -(-len(others) // _MOST_PEERS)]
        peers = _norms_in(self.job.monitor.store.statuses(asked), ranks, asked)
        usual = statistics.median([norm for peer in peers for norm in peer.values()] or [0])
        found = []
        for step, norm, what in suspects:
            then = statistics.median([peer[step] for peer in peers if step in peer] or [0])
            if then and usual and norm > FAR * max(then, usual):
                text = (
                    f"in step {optimizer_step(step)}, rank {self.job.rank} had a gradient norm "
                    f"{norm / then:,.0f} times its peers', most of all in {what}"
                )
                found.append((step, text))
        if found:
            self._report(found)

    def _report(self, found: list[tuple[int, str]]) -> None:
        """The store has the job's first such steps. The first is logged, and so is the pattern."""
        assert self.job.monitor
        store, announcer = self.job.monitor.store, self.job.monitor.announcer
        before, after = store.read("outliers"), None
        while after is None:
            old = before or {"first": found[0][1], "cases": []}
            if len(_steps_in(old["cases"])) >= _MOST_KEPT:
                return
            new = {**old, "cases": old["cases"] + [[step, self.job.rank] for step, _ in found]}
            held = store.swap("outliers", before, new)
            before, after = (before, new) if held == new else (held, None)
        steps = _steps_in(after["cases"])
        text = f"{after['first']}. {_pattern(after['cases'])}"
        profile.keep_finding(self.job, _NOTE, "outlier", text)
        if not before or len(_steps_in(before["cases"])) < _ENOUGH <= len(steps):
            announcer.say(text)


def _norms_in(
    statuses: Mapping[int, Status], ranks: str, members: Iterable[int]
) -> list[dict[int, float]]:
    notes = (statuses[rank].get("notes", {}) for rank in statuses.keys() & {*members})
    return [dict(own) for note in notes if (own := note.get(_NOTE, {}).get(ranks))]


def _steps_in(cases: list[list[int]]) -> set[int]:
    return {step for step, _ in cases}


def _pattern(cases: list[list[int]]) -> str:
    count, by_rank = len(_steps_in(cases)), Counter(rank for _, rank in cases)
    if count < _ENOUGH:
        steps = "is the only such step" if count == 1 else f"makes {count} such steps"
        return f"That {steps} so far, too few to tell a bad batch from bad hardware"
    if always := sorted(rank for rank, own in by_rank.items() if own == count):
        return (
            f"In all {count} such steps so far it was {some_ranks(always)}, which points to "
            f"{verb(always, 'its', 'their')} hardware, unless the data there is unlike the others'"
        )
    return (
        f"In {count} such steps so far, the rank has varied among {some_ranks(by_rank)}, which "
        "points to the data"
    )
