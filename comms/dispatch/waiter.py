"""Waits for the other ranks of one group: the deadline, votes, and what a failure means."""

import contextlib
import math
import re
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from comms import compat
from comms.agreement.confirmation import Confirmation
from comms.agreement.diagnosis import Verdict
from comms.agreement.proposal import Proposal
from comms.agreement.wait import Wait
from comms.dispatch.worker import this_thread
from comms.job import waiting
from comms.job.job import Job
from comms.transport.base import HeadersDiffer

_LOST_PEER = re.compile("connect|closed|reset|broken pipe|read error|timed out", re.IGNORECASE)


def has_lost_a_peer(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


class Waiter:
    """The part of a `Communicator` that has the group's ledger, and needs no link."""

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str, plain: bool) -> None:
        self.job = job
        self.group = weakref.ref(group)
        self.checked, self.ledger = job.can_check(group), job.ledger(group, device * plain)
        self.position: int | None = None  # of the collective being started
        self._name, self._size = group.group_name, group.size()
        self._device, self._last_vote = device, -1
        # Whether its collectives can return values that the ranks have not yet agreed on.
        self._needs_confirming = False
        self._confirmed_alone = 0  # times in a row

    @property
    def timeout(self) -> float:
        """The group's timeout as it is now. That of `init_comms` replaces PyTorch's default."""
        if this_thread.timeout > 0:
            return this_thread.timeout
        group = self.group()
        seconds = group and compat.timeout_of(group, self._device)
        if group is None or group not in compat.groups():
            return seconds or self.job.timeout or 600.0
        is_default = group is dist.group.WORLD
        replaced = self.job.replaced_timeout if is_default else compat.default_timeout(group)
        if self.job.timeout and seconds in (replaced, None):
            return self.job.timeout
        return seconds or compat.timeout_of(group) or self.job.timeout or 600.0

    def new_wait(self) -> Wait:
        return self._wait_at(self.position)

    def _wait_at(self, position: int | None, proposal: str = "") -> Wait:
        wait = Wait(self.ledger, self._name, position, self.timeout, proposal)
        wait.in_background = this_thread.worker.end_if_unwanted if this_thread.worker else None
        return wait

    def _await_monitors(
        self, done: Callable[[], bool], wait: Wait, patience: float = math.inf
    ) -> None:
        """Also returns once they have stopped, or after `patience`."""

        def is_over() -> bool:
            return done() or not self.job.is_monitored() or time.monotonic() > wait.since + patience

        waiting.wait_until(self.job, is_over, wait)

    def await_vote(self, position: int, patience: float = math.inf) -> None:
        """With `patience`, it waits for no vote while an earlier one is still overdue."""
        ledger = self.ledger
        if self.checked and (patience == math.inf or ledger.verified > self._last_vote):
            self._last_vote, wait = position, self._wait_at(position)
            self._await_monitors(lambda: ledger.verified > position, wait, patience)

    def confirm(self, position: int | None = None, patience: float = math.inf) -> None:
        """Returns once all ranks agree on the collectives below `position`, by default on all."""
        ledger, job = self.ledger, self.job
        if position is None:
            position = ledger.head[0] if ledger.replayed else ledger.cursor
        if not self._needs_confirming or position <= ledger.confirmed:
            return
        job.raise_verdict(ledger)
        if job.monitor and job.is_monitored():
            question = Confirmation(job.monitor, ledger, job.rank, position)
            wait = self._wait_at(position - 1)
            with contextlib.suppress(dist.DistStoreError):
                self._await_monitors(question.is_settled, wait, patience)
            if question.differs:
                self.fail(HeadersDiffer(), wait)
            job.raise_verdict(ledger)
            # Some of the group may have no optimizer, as where trainers send weights to servers.
            # Each step would then wait for their monitors, so the check is left to the audit.
            self._confirmed_alone = self._confirmed_alone + 1 if question.has_asked else 0
            self._needs_confirming = not ledger.is_plain or self._confirmed_alone < 3
        ledger.confirmed = position

    def propose(self, topic: str, digest: int | None, round: int = 0) -> Proposal:
        """Ask the group whether its next collectives may take this form."""
        proposal = Proposal(topic, self.ledger.next_position(), digest, round)
        if self.checked and self._size > 1 and self.job.is_monitored():
            self.ledger.forms.proposals.append(proposal)
            assert self.job.monitor
            self.job.monitor.nudge()
        else:
            proposal.answer = True
        return proposal

    def answer_to(self, proposal: Proposal) -> Any:
        wait = self._wait_at(proposal.position, proposal.key(self.ledger.name))
        self._await_monitors(lambda: proposal.answer is not None, wait)
        return True if proposal.answer is None else proposal.answer

    def fail(self, error: Exception, wait: Wait) -> NoReturn:
        """If a transport's error is a peer's doing, raises the cause that the monitors find."""
        if wait.in_background:  # The thread that waits for this one does that.
            raise error
        self.job.raise_verdict(self.ledger)
        if isinstance(error, HeadersDiffer):
            assert self.job.monitor
            evidence = "their collectives differ in kind, type, size or order"
            self.job.monitor.suspect(self.ledger.name, evidence)
            waiting.await_verdict(self.job, wait)
            where = self.job.reporter.describe(self.ledger, wait.position)
            text = f"ranks disagree: {evidence}\nThis rank had come to {where}"
            self.job.keep(Verdict(True, self.ledger.members, text))
            self.job.raise_verdict(self.ledger)
        elif has_lost_a_peer(error):
            wait.broken = str(error)[:200]
            waiting.await_verdict(self.job, wait)
            waiting.lose_peer(self.job, wait, f"dropped the connection: {wait.broken}")
        raise error
