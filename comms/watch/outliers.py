"""Names a rank whose gradient's norm is far above its peers', and says if it is always that one."""

import functools
import math
import statistics
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from comms.agreement.ledger import members_of
from comms.agreement.status import Status
from comms.agreement.wait_text import some_ranks, verb
from comms.job.job import Job
from comms.polling import wait_briefly
from comms.watch import profile
from comms.watch.logged_steps import name_step
from comms.watch.norms import GradientSites, Norms
from comms.watch.steps import Steps
from comms.watch.totals import Site

FAR = 10.0  # times the peers' norm, both in that step and usually
_NOTE = "norms"
_PUBLISHED = 128  # parts
_MOST_PARTS = 256  # of one step
_MOST_PEERS = 16
_ENOUGH = 4  # steps with an outlier, to tell a pattern
_MOSTLY = 0.75  # of them, for a rank to count as always the outlier
_LAST_PATIENCE = 2.0  # seconds at exit, for the peers' last norms
_MOST_KEPT = 64  # such steps, in the store


@dataclass
class _Total:
    """Of one part's sums at one site."""

    ranks: str
    is_named: bool
    with_largest: Norms
    square: float = 0.0
    largest: float = -1.0  # norm of one tensor


@dataclass
class _Part:
    """The sums of a step, up to where a gradient is summed again or a `GradScaler` updates.

    Under accumulation, a later sum has the result of the earlier ones, and would hide their origin.
    """

    step: int
    place: int
    scaler_steps: int | None
    totals: dict[tuple[Site, bool], _Total] = field(default_factory=dict)
    averaged_by: dict[str, str] = field(default_factory=dict)  # by parameter: the first ranks


class _PartNorm(NamedTuple):
    number: int  # of the part, alike on all ranks
    norm: float
    largest: Norms  # the sum that has the largest tensor


class Outliers:
    """Each rank publishes its latest norms. One that stands out from a neighbour looks further."""

    def __init__(self, job: Job, sites: GradientSites) -> None:
        self.job, self._sites, self._steps = job, sites, job.attachment(Steps)
        self._open, self._latest = deque[_Part](maxlen=8 * _PUBLISHED), _Part(-1, 0, None)
        self._ended: dict[str, deque[_PartNorm]] = {}  # by the ranks that average it
        self._judged: dict[str, int] = {}  # likewise: the last part
        self._comparing = threading.Lock()

    def add(self, norms: Norms) -> None:
        part, ranks, is_named = self._latest, norms.group.partition("/")[0], bool(norms.names)
        is_again = is_named and part.averaged_by.get(norms.names[0]) == ranks
        if is_again or (part.step, part.scaler_steps) != (norms.step, norms.scaler_steps):
            place = min(part.place + 1, _MOST_PARTS - 1) if part.step == norms.step else 0
            part = self._latest = _Part(norms.step, place, norms.scaler_steps)
            self._open.append(part)
        # HSDP's second sum has the first one's result, which is no longer one rank's own.
        if is_named and norms.names[0] in part.averaged_by:
            return
        part.averaged_by |= dict.fromkeys(norms.names, ranks)
        total = part.totals.setdefault((norms.site, is_named), _Total(ranks, is_named, norms))
        total.square += sum(value * value for value in norms.values)
        if (largest := max(norms.values)) > total.largest:
            total.largest, total.with_largest = largest, norms

    def publish(self, number: int) -> None:
        """All sums ahead of that step have been read."""
        if not (self._open and self._open[0].step < number):
            return
        with self._comparing:
            while self._open and self._open[0].step < number:
                self._end(self._open.popleft())
            notes = {ranks: [each[:2] for each in own] for ranks, own in self._ended.items()}
            self.job.reporter.notes[_NOTE] = notes

    def _end(self, part: _Part) -> None:
        """Without names, a sum on one of several groups may hold the result of another's."""
        totals = [each for (site, _), each in part.totals.copy().items() if site in self._sites]
        chosen = [each for each in totals if each.is_named]
        if not chosen and len({each.ranks for each in totals}) == 1 and self._steps.has_optimizer:
            chosen = totals
        for ranks in {each.ranks for each in chosen}:
            own = [each for each in chosen if each.ranks == ranks]
            if math.isfinite(square := sum(each.square for each in own)):
                norm, top = float(f"{math.sqrt(square):.3g}"), max(own, key=lambda t: t.largest)
                ended = self._ended.setdefault(ranks, deque(maxlen=_PUBLISHED))
                ended.append(
                    _PartNorm(part.step * _MOST_PARTS + part.place, norm, top.with_largest)
                )

    def await_the_others(self) -> None:
        """At the job's end, if one of the last steps stands out from this rank's own others."""
        for ranks, ended in self._ended.items():
            usual = statistics.median(each.norm for each in ended)
            if any(each.norm > FAR * usual for each in self._unjudged(ranks)):
                wait_briefly(functools.partial(self._compare_all, ranks), _LAST_PATIENCE)

    def _compare_all(self, ranks: str) -> bool:
        self.compare(self._some_peers(ranks))
        return not self._unjudged(ranks)

    def _unjudged(self, ranks: str) -> list[_PartNorm]:
        return [each for each in self._ended[ranks] if each.number > self._judged.get(ranks, -1)]

    def _some_peers(self, ranks: str) -> dict[int, Status]:
        assert self.job.monitor
        others = [rank for rank in members_of(ranks) if rank != self.job.rank]
        return self.job.monitor.store.statuses(others[:: -(-len(others) // _MOST_PEERS)])

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        with self._comparing:
            for ranks in self._ended:
                theirs = _norms_in(neighbours, ranks)
                # All must have published a part, or a rank that is ahead would skip it.
                latest = min(map(max, theirs), default=-1)
                if new := [each for each in self._unjudged(ranks) if each.number <= latest]:
                    self._judged[ranks] = new[-1].number
                least = [min(peer.get(each.number, math.inf) for peer in theirs) for each in new]
                if suspects := [s for s, low in zip(new, least, strict=True) if s.norm > FAR * low]:
                    self._judge(ranks, suspects)

    def _judge(self, ranks: str, suspects: list[_PartNorm]) -> None:
        peers = _norms_in(self._some_peers(ranks), ranks)
        usual = statistics.median([norm for peer in peers for norm in peer.values()] or [0])
        found, has_optimizer = dict[int, str](), self._steps.has_optimizer
        for number, norm, norms in suspects:
            then = statistics.median([peer[number] for peer in peers if number in peer] or [0])
            if then and usual and norm > FAR * max(then, usual):
                times = f"{norm / then:,.0f}" if norm < 1e9 * then else f"{norm / then:.0e}"
                what = norms.what(norms.values.index(max(norms.values)))
                when = name_step(norms.logged_step, norms.counts[norms.group], has_optimizer)
                text = (
                    f"in {when}, rank {self.job.rank} had a gradient norm {times} "
                    f"times its peers', most of all in {what}"
                )
                found.setdefault(norms.logged_step if has_optimizer else number, text)
        if found:
            self._report(found)

    def _report(self, found: dict[int, str]) -> None:
        """The store has the job's first such steps. One is logged, and then each new pattern."""
        assert self.job.monitor
        store, rank = self.job.monitor.store, self.job.rank
        held = store.read("outliers")
        while True:
            old = held or {"cases": [], "examples": {}, "told": []}
            if len(_steps_in(old["cases"])) >= _MOST_KEPT:
                return
            cases = old["cases"] + [[s, rank] for s in found if [s, rank] not in old["cases"]]
            examples = {str(rank): found[min(found)]} | old["examples"]
            kind, pattern = _pattern(cases)
            new = {"cases": cases, "examples": examples, "told": sorted({*old["told"], kind})}
            if (held := store.swap("outliers", held, new)) == new:
                break
        commonest = Counter(each for _, each in cases).most_common(1)[0][0]
        text = f"{examples[str(commonest)]}. {pattern}"
        profile.keep_finding(self.job, _NOTE, "outlier", text)
        if kind not in old["told"]:
            self.job.monitor.announcer.say(text)


def _norms_in(statuses: Mapping[int, Status], ranks: str) -> list[dict[int, float]]:
    notes = (each.get("notes", {}).get(_NOTE, {}) for each in statuses.values())
    return [dict(note[ranks]) for note in notes if ranks in note]


def _steps_in(cases: list[list[int]]) -> set[int]:
    return {step for step, _ in cases}


def _pattern(cases: list[list[int]]) -> tuple[str, str]:
    """Its kind, and a sentence on it."""
    count, by_rank = len(_steps_in(cases)), Counter(rank for _, rank in cases)
    if count < _ENOUGH:
        steps = "is the only such step" if count == 1 else f"makes {count} such steps"
        return "few", f"That {steps} so far, too few to tell a bad batch from bad hardware"
    if usual := sorted(rank for rank, own in by_rank.items() if own >= _MOSTLY * count):
        least = min(by_rank[rank] for rank in usual)
        return "same", (
            f"In {'all' if least == count else f'{least} of the'} {count} such steps so far it was "
            f"{some_ranks(usual)}, which points to {verb(usual, 'its', 'their')} hardware, unless "
            "the data there is unlike the others'"
        )
    return "varied", (
        f"In {count} such steps so far, the rank has varied among {some_ranks(by_rank)}, which "
        "points to the data"
    )
