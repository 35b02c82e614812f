"""Prints a warning once for the job, however many ranks give it."""

import contextlib
import threading
from time import monotonic

import torch.distributed as dist

from comms import text
from comms.agreement.plan import digest
from comms.job import state

# Many jobs show only rank 0's log. So other ranks leave it this long to give the same warning.
_HEAD_START = 2.0


class OncePerJob(state.Attachment, text.Warnings):
    """The first rank to claim a text in the store prints it."""

    def __init__(self, job: state.Job) -> None:
        super().__init__(job)
        self._held: dict[str, float] = {}  # with the time at which each was given
        self._lock = threading.Lock()
        text.warnings = self

    def give(self, message: str) -> None:
        if self.job.rank and self.job.is_monitored() and not self.job.is_inherited():
            text.log.debug("disthooks: %s", message)
            self._held[message] = monotonic()
        else:
            self._print_if_first(message)

    def tick(self) -> None:
        self._release(monotonic() - _HEAD_START)

    def close(self) -> None:
        text.warnings = text.Warnings()
        self._release(monotonic())

    def _release(self, given_by: float) -> None:
        with self._lock:
            for message in [each for each, time in self._held.copy().items() if time <= given_by]:
                del self._held[message]
                self._print_if_first(message)

    def _print_if_first(self, message: str) -> None:
        monitor, claims = self.job.monitor, 1
        if monitor and not self.job.is_inherited() and monitor.store.has_server():
            with contextlib.suppress(dist.DistError):
                claims = monitor.store.add(f"warned/{digest(message)}", 1)
        if claims == 1:
            text.Warnings.give(self, message)


state.FROM_THE_START.append(OncePerJob)
