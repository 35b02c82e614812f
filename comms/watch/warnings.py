"""Prints a warning once for the job, however many ranks give it."""

import contextlib
import threading
from time import monotonic
from typing import Any

import torch.distributed as dist

from comms import text
from comms.agreement.plan import digest
from comms.job import state
from comms.job.job import Attachment, Job

# Many jobs show only rank 0's log. So other ranks leave it this long to give the same warning.
_HEAD_START = 2.0


class OncePerJob(Attachment, text.Warnings):
    """The first rank to claim a text in the store prints it."""

    def __init__(self, job: Job) -> None:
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
        monitor, is_first = self.job.monitor, True
        if monitor and not self.job.is_inherited() and monitor.store.has_server():
            with contextlib.suppress(dist.DistError, OSError):
                is_first = self._claim(monitor.store.root, monitor.store.epoch, message)
        if is_first:
            text.Warnings.give(self, message)

    def _claim(self, store: Any, epoch: int, message: str) -> bool:
        """Each rank raises the epoch as it joins. So a claim from further back is an old job's."""
        key, mine = f"warned/{digest(message)}", f"{epoch} {self.job.rank}"
        held = store.compare_set(key, "", mine).decode()
        if int(held.split()[0]) <= epoch - self.job.size:
            held = store.compare_set(key, held, mine).decode()
        return bool(held == mine)


state.FROM_THE_START.append(OncePerJob)
