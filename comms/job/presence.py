"""Finds the ranks that run without disthooks, in a job whose launcher was to hook them all."""

import time

import torch.distributed as dist

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.question import Question, ask
from comms.agreement.store import can_be_monitored
from comms.job import state
from comms.job.job import Attachment
from comms.text import name_ranks

_PATIENCE = 3.0  # seconds from a group's connecting to the last of its ranks signing in


class _RollCall(Attachment):
    """Looks for ranks that have not signed in, while this rank waits and until all have."""

    _complete = False

    def tick(self) -> None:
        job, now = self.job, time.monotonic()
        waits = [
            wait for wait in job.reporter.waits.own.copy().values() if now - wait.since > _PATIENCE
        ]
        if self._complete or job.verdict or not (waits and job.monitor):
            return
        store, wait = job.monitor.store, waits[0]
        missing = Question(store.shared, "launched", range(job.size)).missing()
        self._complete = not missing
        groups = [group for group, name in compat.groups().copy().items() if name == wait.group]
        if not any(map(compat.is_connected, groups)):
            return
        absent = sorted({*missing} & {*wait.ledger.members})
        # A rank that was not launched with hooks may have installed them by itself.
        if absent := sorted(set(absent) - store.statuses(absent).keys()):
            verdict = Verdict(
                False,
                absent,
                f"{name_ranks(absent)} joined the job without hooks, while rank {job.rank} has "
                "them. Start every rank with `disthooks run`. A rank that the script starts is "
                "hooked if it uses the same Python, and keeps PYTHONPATH and DISTHOOKS_RUN\n"
                f"This rank was waiting for {job.reporter.describe(wait.ledger, wait.position)}",
            )
            job.keep(verdict)


def sign_in() -> None:
    """Answers the roll call. It comes ahead of the `Job`, whose new connection can take seconds."""
    if dist.get_backend() != "fake" and can_be_monitored(store := compat.default_store()):
        ask(store, "disthooks/launched", range(dist.get_world_size()), dist.get_rank(), None)
    state.current().attachment(_RollCall)
