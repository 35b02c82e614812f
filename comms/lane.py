"""Carries the collectives of one group: picks their transport, keeps their order, and waits."""

import functools
import re
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.forms import Proposal
from comms.agreement.reporter import Wait
from comms.session import Session
from comms.transport import same_host
from comms.transport.backend import Backend
from comms.transport.base import Outcome, Transfer

_SLICE = timedelta(milliseconds=20)
_LOST_PEER = re.compile("connect|closed|reset|broken pipe|read error|timed out", re.IGNORECASE)


class Pending:
    """A started collective."""

    __slots__ = ("lane", "outcome", "position")

    def __init__(self, lane: "Lane", outcome: Outcome, position: int | None) -> None:
        self.lane, self.outcome, self.position = lane, outcome, position

    def result(self) -> list[Tensor]:
        while not isinstance(self.outcome, list):
            self.lane.advance(self)
        return self.outcome


class Lane:
    def __init__(self, session: Session, group: dist.ProcessGroup, device: str) -> None:
        self.session = session
        self.group = weakref.ref(group)
        self.fake = dist.get_backend(group) == "fake"
        # Whether the other members answer through the store.
        self.checked = bool(session.monitor) and not self.fake and compat.has_fixed_members(group)
        self.ledger = session.ledger(group, self.checked)
        self.position: int | None = None  # of the collective being started
        # A collective on Gloo whose second step is still to be issued. That happens before the next
        # collective is issued, so Gloo sees one order on all ranks wherever they place waits.
        self.unfinished: Pending | None = None
        self._owner = 0  # the thread that started it
        self.orphans: list[Pending] = []  # An exception left nothing to wait for these.
        self._name, self._device = group.group_name, device
        self._rank, self._size = group.rank(), group.size()
        # Waiting for Gloo blocks the host. Waiting for NCCL only orders two streams.
        self.gloo = self.checked and bool(device) and compat.is_gloo(group, device)
        self.nccl = bool(device) and compat.is_nccl(group, device)
        self._timeout = None if group is dist.group.WORLD else compat.chosen_timeout(group)
        self._stall: Wait | None = None
        self._in_flight = 0
        session.on_idle.append(self._keep_moving)
        session.on_close.append(self._release)

    @functools.cached_property
    def backend(self) -> Backend:
        group = compat.group_named(self._name)
        if not self.gloo:
            return Backend(weakref.proxy(group), gloo=False, nccl=self.nccl)
        # A Gloo group of our own: a rank that has fallen back to eager then cannot pair its
        # collectives with rewritten ones, which would give garbage or abort the process.
        topic = f"gloo/{self._device}"
        space = self.session.convene(topic, self._wait(), lambda: None, lambda _: True)
        assert space is not None
        # Our own deadline, which can name a rank, comes first.
        return Backend(compat.gloo_beside(group, self._device, space, self.timeout + 60), True)

    @functools.cached_property
    def shared(self) -> same_host.SameHost | None:
        """Stands in for Gloo alone. Any other backend was chosen for what it does."""
        if self._device != "cpu" or not self.gloo or self._size == 1:
            return None
        convene = functools.partial(self.session.convene, "memory", self._wait())
        return same_host.connect(convene, self._rank, self._size, self)

    @property
    def timeout(self) -> float:
        return self._timeout or self.session.timeout

    def _wait(self) -> Wait:
        return self._wait_at(self.position)

    def _wait_at(self, position: int | None, proposal: str = "") -> Wait:
        return Wait(self.ledger, self._name, position, self.timeout, proposal)

    def await_vote(self, position: int) -> None:
        if self.checked:
            ledger = self.ledger
            self.session.wait_until(lambda: ledger.verified > position, self._wait_at(position))

    def propose(self, topic: str, digest: int | None, round: int = 0) -> Proposal:
        """Ask the group whether its next collectives may take this form."""
        proposal = Proposal(topic, self.ledger.next_position(), digest, round)
        if self.checked and self._size > 1:
            self.ledger.forms.proposals.append(proposal)
        else:
            proposal.answer = True
        return proposal

    def answer_to(self, proposal: Proposal) -> Any:
        wait = self._wait_at(proposal.position, proposal.key(self.ledger.name))
        self.session.wait_until(lambda: proposal.answer is not None, wait)
        return proposal.answer

    def catch_up(self) -> None:
        """Comes before each collective that finds earlier ones unattended."""
        if self.unfinished:
            self.advance(self.unfinished)
        while self.orphans:
            self.orphans.pop(0).result()

    def track(self, outcome: Outcome) -> Pending:
        pending = Pending(self, outcome, self.position)
        if not isinstance(outcome, list):
            self._in_flight += 1
            if outcome.continues:
                self.unfinished, self._owner = pending, threading.get_ident()
        return pending

    def advance(self, pending: Pending) -> None:
        """Wait for one step of a collective, and issue the next."""
        transfer = pending.outcome
        assert isinstance(transfer, Transfer)
        if pending is self.unfinished:
            self.unfinished = None
        if self.gloo:
            self._await(transfer.work, pending.position)
        else:
            transfer.work.wait()
        pending.outcome = transfer.finish()
        self._in_flight -= isinstance(pending.outcome, list)

    def _keep_moving(self) -> None:
        """Another rank may need our second step before it can do what we are waiting for."""
        if (pending := self.unfinished) and self._owner == threading.get_ident():
            assert isinstance(pending.outcome, Transfer)
            if pending.outcome.work.is_completed():
                self.advance(pending)

    def _await(self, work: dist.Work, position: int | None) -> None:
        wait = None
        try:
            while True:
                finished = work.is_completed()
                try:
                    work.wait(_SLICE)
                    return
                except RuntimeError as error:
                    wait = wait or self._wait_at(position)
                    if finished and not _LOST_PEER.search(str(error)):
                        raise
                    if finished:
                        wait.broken = str(error)[:200]
                if wait.broken:
                    self.session.await_verdict(wait)
                    self.session.give_up(wait, f"dropped the connection: {wait.broken}")
                self.session.idle(wait)
        finally:
            if wait:
                self.session.reporter.end()

    def idle(self) -> None:
        self._stall = self._stall or self._wait()
        self.session.idle(self._stall)

    def resume(self, mismatch: bool) -> None:
        self._stall = None
        self.session.reporter.end()
        if mismatch and self.session.monitor:
            evidence = "their messages through shared memory differ in kind, type or size"
            self.session.monitor.suspect(self.ledger.name, evidence)
            self.session.await_verdict(self._wait())
            self.session.verdict = Verdict(True, self.ledger.members, f"ranks disagree: {evidence}")
            self.session.raise_verdict()

    def _release(self) -> None:
        self.orphans.clear()
        self.__dict__.pop("shared", None)
        backend = self.__dict__.pop("backend", None)
        if backend and self.gloo and self._in_flight:
            compat.abandon(backend.backend)
