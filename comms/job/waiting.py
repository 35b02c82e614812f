"""How a thread waits for other ranks in our own code: under a deadline, and until a verdict."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from comms.agreement.diagnosis import Verdict, scope_of
from comms.agreement.wait import Wait
from comms.job.job import DIAGNOSIS_SECONDS, Job
from comms.polling import pause
from comms.process import is_dead
from comms.text import name_ranks


def wait_until(job: Job, done: Callable[[], Any], wait: Wait, longest_pause: float = 0.0) -> Any:
    """Returns the first true value of `done`."""
    try:
        while not (result := done()):
            idle(job, wait)
            pause(time.monotonic() - wait.since, longest_pause)
        return result
    finally:
        job.reporter.waits.end()


def idle(job: Job, wait: Wait) -> None:
    """Every blocked thread calls this regularly. It raises once the wait cannot end."""
    waited, monitor = time.monotonic() - wait.since, job.monitor
    if monitor and (waited < 2 or wait.ledger.verified < wait.ledger.gate):
        monitor.hurry()
    if wait.in_background:
        return wait.in_background()
    job.reporter.waits.begin(wait)
    job.raise_verdict(wait.ledger)
    if waited > wait.timeout:
        wait.overdue = True
    # Stock PyTorch would not be waiting for a store that is being tried again.
    is_retrying = monitor and monitor.store.seconds_down()
    if waited > wait.timeout + 2 * DIAGNOSIS_SECONDS and not is_retrying:
        give_up(job, wait, f"did not answer in {wait.timeout:g} s")


def await_verdict(job: Job, wait: Wait) -> None:
    """After a transport has failed: raises the monitors' explanation, if one comes in time."""
    deadline = time.monotonic() + DIAGNOSIS_SECONDS
    wait_until(job, lambda: time.monotonic() > deadline or not job.is_monitored(), wait)
    job.raise_verdict(wait.ledger)


def give_up(job: Job, wait: Wait, what: str, ranks: list[int] | None = None) -> NoReturn:
    peers = ranks or [rank for rank in wait.ledger.members if rank != job.rank]
    who = name_ranks(peers) if len(peers) == 1 else f"one of {name_ranks(peers)}"
    where = job.reporter.describe(wait.ledger, wait.position)
    text = f"{who} {what}\nThis rank was waiting for {where}"
    scope = scope_of(wait.ledger.name) if wait.overdue else ""
    job.keep(verdict := Verdict(False, peers, text, scope))
    raise verdict.error(job.rank)


def lose_peer(job: Job, wait: Wait, what: str, ranks: list[int] | None = None) -> NoReturn:
    """Gives up with no diagnosis. If the store has gone too, it names the rank that had it."""
    monitor = job.monitor
    if monitor and monitor.on_rank_zero and monitor.store.is_lost:
        host = monitor.same_host.processes.get(0)
        if 0 in wait.ledger.members and (not host or is_dead(host)):
            give_up(job, wait, "died or exited, and took the job's store along", [0])
    give_up(job, wait, what, ranks)
