"""Counts this rank's steps, and adds up the time that each has lost in collectives."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from comms import compat
from comms.compat import autograd
from comms.job import state
from comms.job.job import Attachment, Job

LEAST_DELAY = 0.01  # seconds that are worth a warning
_REMEMBERED_INTERVALS = 4096
_LONGEST_INTERVAL = 1.0
_QUIET_SECONDS = 2.0  # without a collective on the main thread, after which steps may run elsewhere
_LEAST_PATIENCE = 32  # repeats of the collectives, before an optimizer counts as idle
# Timing a call on a GPU takes up to four events. At this rate they cost well under 1% of the time.
_TIMED_A_SECOND = 400


@dataclass(slots=True)
class Interval:
    """One step, together with any very short steps before it. Both tables are by rank set."""

    began: float
    seconds: float = 0.0
    blocked: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    has_untimed_waits: bool = False
    has_other_threads: bool = False  # that have communicated


class _Cycle:
    """Finds an item that comes once in each round of a repeating stream, by Brent's method."""

    def __init__(self) -> None:
        self._marker: object = None
        self._patience = self._left = 0

    def begins_with(self, item: object) -> bool:
        if item != self._marker:
            self._left -= 1
            if self._left >= 0:
                return False
            self._marker, self._patience = item, 2 * self._patience + 4
        self._left = self._patience
        return True


class Steps(Attachment):
    """A step ends when an optimizer steps. Without one, it ends when the collectives repeat.

    Identical layers repeat their collectives too, and so look like very short steps. Waits are
    therefore added up by `Interval`. Ranks count the same steps, but not quite the same intervals.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.number = 0
        self.interval = Interval(monotonic())
        self.ended: deque[Interval] = deque(maxlen=_REMEMBERED_INTERVALS)
        self.may_time_devices = True
        self.missed: set[str] = set()  # See `unseen`.
        self.on_step: Callable[[int], None] | None = None  # gets the step that has ended
        self.on_optimizer: list[Callable[[torch.optim.Optimizer], None]] = []  # after its step
        self._step_began = self.interval.began
        self._repeats, self._patience, self._has_communicated = 0, 1, False
        self._optimizers, self._collectives = _Cycle(), _Cycle()
        self._threads = {threading.main_thread().ident}
        self.has_optimizer, self._last_seen = False, -math.inf
        self._lock = threading.RLock()  # Each group's collectives may have a thread of their own.
        self._hook = register_optimizer_step_post_hook(_after_optimizer_step)

    def runs_on_this_thread(self) -> bool:
        """False on a thread that communicates beside the steps, as to save a checkpoint.

        Steps run on the main thread and on those of optimizers. While neither does anything that
        we see, they run on any thread.
        """
        now = monotonic()
        if threading.get_ident() in self._threads or autograd.is_in_backward():
            self._last_seen = now
            return True
        self.job.reporter.waits.note_helper()
        if self.has_optimizer or now < self._last_seen + _QUIET_SECONDS:
            self.interval.has_other_threads = True
            return False
        return True

    def unseen(self) -> list[str]:
        """The kinds of traffic that this rank has, and whose waits are in no interval."""
        found, intervals = sorted(self.missed), self.ended.copy()
        if any(map(compat.is_written_in_python, compat.groups().copy())):
            found.append("process groups that are written in Python")
        if sum(each.has_other_threads for each in intervals) > len(intervals) // 4:
            found.append("any wait of the steps for other threads that communicate")
        return found

    def communicates(self, what: object) -> None:
        self._has_communicated = True
        if self._collectives.begins_with(what):
            with self._lock:
                self._repeats += 1
                if self._repeats > self._patience:
                    self._begin(self.number + 1, LEAST_DELAY)

    def optimizes(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that follows no collective trains something of this rank's own."""
        with self._lock:
            if threading.get_ident() not in self._threads:
                self._threads.add(threading.get_ident())
                self.job.reporter.waits.note_helper()
            self.has_optimizer = True
            if self._has_communicated and self._optimizers.begins_with(id(optimizer)):
                if not autograd.is_in_backward():
                    self.job.reporter.waits.stacks.thread = threading.get_ident()
                self._repeats, self._patience = 0, _LEAST_PATIENCE + 4 * self._repeats
                # The next multiple of 2**32. Ranks agree on it, whatever repeats they counted.
                self._begin((self.number | 0xFFFFFFFF) + 1, 0.0)
            self._has_communicated = False
        for listener in self.on_optimizer:
            listener(optimizer)

    def _begin(self, step: int, shortest_step: float) -> None:
        ended, self.number, now, last = self.number, step, monotonic(), self.interval
        if now - self._step_began >= shortest_step or now - last.began > _LONGEST_INTERVAL:
            self.interval, last.seconds = Interval(now), now - last.began
            self.ended.append(last)
            self.may_time_devices = sum(last.calls.copy().values()) < _TIMED_A_SECOND * last.seconds
        self._step_began = now
        if self.on_step:
            self.on_step(ended)

    def close(self) -> None:
        self._hook.remove()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if not torch.compiler.is_compiling() and (job := state.latest):
        job.attachment(Steps).optimizes(optimizer)
