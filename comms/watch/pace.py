"""Counts this rank's steps, and how long it has waited for other ranks in each."""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from comms.job import state

REMEMBERED_LAPS = 4096
LEAST_DELAY = 0.01  # seconds that are worth a warning
_LONGEST_LAP = 1.0
_LEAST_PATIENCE = 32  # repeats of the collectives, before an optimizer counts as idle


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


class Pace(state.Attachment):
    """A step ends with an optimizer's. While none is at work, it ends when collectives repeat.

    Like layers repeat their collectives too. So waits are counted by the lap: a step, together with
    the quick ones before it. Ranks count steps alike, but laps only roughly so.
    """

    def __init__(self, job: state.Job) -> None:
        super().__init__(job)
        self.step = self.lap = 0
        self._repeats, self._patience, self._has_communicated = 0, 1, False
        self._step_began = self.lap_began = monotonic()
        self.on_step: Callable[[int], None] | None = None  # gets the step that has ended
        # By ledger: the laps in which this rank has waited, each with its seconds.
        self.waits: dict[str, deque[list[Any]]] = defaultdict(
            functools.partial(deque, maxlen=REMEMBERED_LAPS)
        )
        self._optimizers, self._collectives = _Cycle(), _Cycle()
        self._lock = threading.RLock()  # Each group's collectives may have a thread of their own.
        _watch_optimizers()

    def communicates(self, what: object) -> None:
        self._has_communicated = True
        if self._collectives.begins_with(what):
            with self._lock:
                self._repeats += 1
                if self._repeats > self._patience:
                    self._begin(self.step + 1, LEAST_DELAY)

    def optimizes(self, optimizer: object) -> None:
        """One that follows no collective trains something of this rank's own."""
        with self._lock:
            if self._has_communicated and self._optimizers.begins_with(id(optimizer)):
                self._repeats, self._patience = 0, _LEAST_PATIENCE + 4 * self._repeats
                # Whatever repeats the ranks have counted, they agree again from here on.
                self._begin((self.step | 0xFFFFFFFF) + 1, 0.0)
            self._has_communicated = False

    def _begin(self, step: int, shortest_lap: float) -> None:
        ended, self.step, now = self.step, step, monotonic()
        if now - self._step_began >= shortest_lap or now - self.lap_began > _LONGEST_LAP:
            self.lap, self.lap_began = self.lap + 1, now
        self._step_began = now
        if self.on_step:
            self.on_step(ended)

    def waited(self, ledger: str, lap: int, seconds: float) -> None:
        with self._lock:
            waits = self.waits[ledger]
            if waits and waits[-1][0] >= lap:  # They must stay in order.
                waits[-1][1] += seconds
            else:
                waits.append([lap, seconds])


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_on_step)


def _on_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if not torch.compiler.is_compiling() and (job := state.latest):
        job.attachment(Pace).optimizes(optimizer)
