"""Finds the ranks that run without disthooks, in a job whose launcher was to hook them all."""

import time

import torch.distributed as dist

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.job import state
from comms.text import name_ranks

_PATIENCE = 3.0  # seconds from a group's connecting to the last of its ranks signing in


class _RollCall(state.Attachment):
    """Only a rank that waits asks. Once all have answered, nobody asks again."""

    _complete = False

    def tick(self) -> None:
        job, now = self.job, time.monotonic()
        waits = [
            wait for wait in job.reporter.waits.copy().values() if now - wait.since > _PATIENCE
        ]
        if self._complete or job.verdict or not (waits and job.monitor):
            return
        store, wait = job.monitor.store, waits[0]
        self._complete = not store.lacking("launched", range(job.size))
        groups = [group for group, name in compat.groups().copy().items() if name == wait.group]
        if self._complete or not any(map(compat.is_connected, groups)):
            return
        absent = store.lacking("launched", wait.ledger.members)
        # One that was not launched with hooks may have installed them by itself.
        if absent := sorted(set(absent) - store.statuses(absent).keys()):
            job.verdict = Verdict(
                False,
                absent,
                f"{name_ranks(absent)} joined the job without hooks, while rank {job.rank} has "
                "them. Start every rank with `disthooks run`. A rank that the script starts is "
                "hooked if it uses the same Python, and keeps PYTHONPATH and DISTHOOKS_RUN\n"
                f"This rank was waiting for {job.reporter.describe(wait.ledger, wait.position)}",
            )


def sign_in() -> None:
    """For a rank that has just made its default group."""
    if dist.get_backend() != "fake":
        compat.default_store().set(f"disthooks/launched/{dist.get_rank()}", "")
    state.current().attachment(_RollCall)
