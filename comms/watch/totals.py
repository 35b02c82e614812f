"""What a profile keeps of the collectives that it has seen, in bounded memory."""

import heapq
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from comms.codecs import Codec

_LONGEST_STEPS = 32
_SAMPLED_CALLS, _RECENT_CALLS, _RECENT_STEPS, _LISTED_WARM_UPS = 2048, 1024, 256, 1024
_SET_UP_SECONDS = 5.0
FIRST_OPTIMIZER_STEP = 1 << 32  # as `Steps` numbers it
_LAG = 2  # steps for which a GPU's figures are awaited


@dataclass(slots=True, eq=False)
class Site:
    """A place in the program that runs a collective."""

    number: int
    about: dict[str, Any]
    calls: int = 0
    transport: str = "PyTorch"  # unless we choose one
    codec: Codec | None = None
    has_untimed_waits: bool = False
    sizes: Sequence[int] = ()  # of each named parameter in a row, where one flat buffer holds them

    def to_json(self) -> dict[str, Any]:
        how = {"transport": self.transport, "codec": self.codec and self.codec.name}
        return {**self.about, **how, "untimed": self.has_untimed_waits}


@dataclass(slots=True)
class Record:
    """One call of a collective. Its start and its wait each have a beginning and an end."""

    site: Site
    number: int  # on its group, and so the same on all ranks
    step: int
    nbytes: int
    began: float
    started: float
    awaited: float
    ended: float
    codec: float = 0.0  # seconds of those that it blocked
    sent: int = 0  # bytes to other hosts

    @property
    def blocked(self) -> float:
        return self.started - self.began + self.ended - self.awaited


@dataclass(order=True)
class _Steps:
    """One step, or the sum of many."""

    seconds: float = 0.0
    number: int = 0
    count: int = 1
    # By site: calls, bytes, bytes sent, and seconds blocked, in the codec, and overlapped.
    sites: dict[int, list[float]] = field(default_factory=dict, compare=False)

    def add(self, other: "_Steps") -> None:
        self.seconds, self.count = self.seconds + other.seconds, self.count + other.count
        for site, figures in other.sites.items():
            mine = self.sites.get(site)
            self.sites[site] = [*map(operator.add, mine, figures)] if mine else figures

    def to_json(self) -> dict[str, Any]:
        rows = [[site, *f[:3], *map(_microseconds, f[3:])] for site, f in self.sites.items()]
        return {"steps": self.count, "us": _microseconds(self.seconds), "sites": rows}


class Totals:
    """Leaves out the steps that warm up: those that compile, or run a collective that is new.

    A rank cannot know that it has waited for another's compiler. So it keeps its longest steps
    apart, for the reader to leave out those that warmed up on any rank.
    """

    def __init__(self, began: float, compiled: float) -> None:
        self._steady = _Steps(count=0)
        self._longest: list[_Steps] = []  # a heap
        self._open: dict[int, _Steps] = {}
        self._ended: deque[_Steps] = deque()
        self._first_open, self._last_end = 0, began
        self._compiled = compiled  # seconds, in this process
        self._warming, self._seen = {0}, set[Site]()
        self._warm_ups: deque[int] = deque(maxlen=_LISTED_WARM_UPS)
        self._sample: list[Record] = []
        self._chance = 1 << 32
        self._recent: deque[Record] = deque(maxlen=_RECENT_CALLS)
        self._recent_steps: deque[tuple[float, float, bool]] = deque(maxlen=_RECENT_STEPS)

    def add(self, calls: Iterable[Record]) -> None:
        step, current = _Steps(), None
        for call in calls:
            if call.step != current:
                number = max(current := call.step, self._first_open)
                step = self._open.setdefault(number, _Steps(number=number))
            if (figures := step.sites.get(call.site.number)) is None:
                figures = step.sites[call.site.number] = [0] * 6
                if call.site not in self._seen:
                    self._seen.add(call.site)
                    self._warming.add(step.number)
            figures[0] += 1
            figures[1] += call.nbytes
            figures[2] += call.sent
            figures[3] += call.blocked
            figures[4] += call.codec
            figures[5] += call.awaited - call.started
            self._recent.append(call)
            if _sample_key(call) < self._chance:
                self._keep(call)

    def _keep(self, call: Record) -> None:
        """All ranks draw the same calls, from all through the run."""
        self._sample.append(call)
        if len(self._sample) > _SAMPLED_CALLS:
            self._chance //= 2
            self._sample = [each for each in self._sample if _sample_key(each) < self._chance]

    def end_step(self, number: int, following: int, now: float, compiled: float) -> None:
        step = self._open.setdefault(number, _Steps(number=number))
        step.seconds, self._last_end = now - self._last_end, now
        if compiles := compiled != self._compiled:  # Peers may feel that only in the next step.
            self._warming |= {number, following}
            self._compiled = compiled
        if number < FIRST_OPTIMIZER_STEP <= following:
            self._drop_the_set_up()
        self._recent_steps.append((now - step.seconds, now, compiles))
        self._ended.append(step)
        if len(self._ended) > _LAG:
            self._close(self._ended.popleft())
            self._first_open = self._ended[0].number

    def _drop_the_set_up(self) -> None:
        """Setting a model up repeats collectives too, as to broadcast each weight, but briefly."""
        earlier = [each for each in self._ended if each.number not in self._warming]
        if sum(each.seconds for each in (self._steady, *self._longest, *earlier)) < _SET_UP_SECONDS:
            self._steady, self._longest = _Steps(count=0), []
            self._sample = [each for each in self._sample if each.step >= FIRST_OPTIMIZER_STEP]
            self._warming |= {number for number in self._open if number < FIRST_OPTIMIZER_STEP}

    def _close(self, step: _Steps) -> None:
        del self._open[step.number]
        if step.number in self._warming:
            self._warming.remove(step.number)
            self._warm_ups.append(step.number)
            self._sample = [each for each in self._sample if each.step != step.number]
        elif len(self._longest) < _LONGEST_STEPS:
            heapq.heappush(self._longest, step)
        else:
            self._steady.add(heapq.heappushpop(self._longest, step))

    def to_json(self) -> dict[str, Any]:
        apart = [*self._longest, *(s for s in self._ended if s.number not in self._warming)]
        sample = (call for call in self._sample if call.step not in self._warming)
        return {
            "steady": self._steady.to_json(),
            "apart": [{"number": step.number, **step.to_json()} for step in apart],
            "warm_up": {
                "compile_us": _microseconds(self._compiled),
                "numbers": [*self._warm_ups, *self._warming],
            },
            "sample": [[c.site.number, c.number, _microseconds(c.blocked)] for c in sample],
            "recent_calls": [
                [
                    c.site.number,
                    c.number,
                    *map(_microseconds, (c.began, c.started, c.awaited, c.ended)),
                ]
                for c in self._recent
            ],
            "recent_steps": [
                [_microseconds(began), _microseconds(ended), int(compiles)]
                for began, ended, compiles in self._recent_steps
            ],
        }


def _sample_key(call: Record) -> int:
    """A hash of the call's number, so that the sample matches no period of the program."""
    return call.number * 2654435769 & 0xFFFFFFFF


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
