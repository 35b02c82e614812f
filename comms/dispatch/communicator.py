"""Carries the collectives of one group: holds its links, keeps their order, and waits."""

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
from comms.agreement.proposal import Proposal
from comms.agreement.reporter import Wait
from comms.dispatch.streams import SideStream
from comms.job import state
from comms.job.state import Job
from comms.transport import shared_memory
from comms.transport.backend import Backend
from comms.transport.base import Outcome, Transfer
from comms.transport.custom_all_reduce import Buffers
from comms.transport.shared_memory import SharedMemory

_SLICE = timedelta(milliseconds=20)
_LOST_PEER = re.compile("connect|closed|reset|broken pipe|read error|timed out", re.IGNORECASE)


class Pending:
    """A started collective."""

    __slots__ = ("communicator", "outcome", "position")

    def __init__(
        self, communicator: "Communicator", outcome: Outcome, position: int | None
    ) -> None:
        self.communicator, self.outcome, self.position = communicator, outcome, position

    def result(self) -> list[Tensor]:
        while not isinstance(self.outcome, list):
            self.communicator.advance(self)
        return self.outcome


class Communicator:
    """This rank's end of one process group, for one type of device.

    It has the group's ledger and its links, issues the steps of collectives in the same order as
    its peers do, and waits for them with a deadline. With no device, it can only announce and vote.
    """

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str) -> None:
        self.job = job
        self.group = weakref.ref(group)
        self.fake = dist.get_backend(group) == "fake"
        # Whether the other members answer through the store.
        self.checked = bool(job.monitor) and not self.fake and compat.has_fixed_members(group)
        self.ledger = job.ledger(group, self.checked)
        self.position: int | None = None  # of the collective being started
        # A collective on Gloo with steps that are still to be issued. That happens before the next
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
        self._side_stream = SideStream()

    @functools.cached_property
    def backend(self) -> Backend:
        group = compat.group_named(self._name)
        if not self.gloo:
            return Backend(weakref.proxy(group), gloo=False, nccl=self.nccl)
        # A Gloo group of our own: a rank that has fallen back to eager then cannot pair its
        # collectives with rewritten ones, which would give garbage or abort the process.
        topic = f"gloo/{self._device}"
        space = self.job.handshake(topic, self._wait(), lambda: None, lambda _: True)
        assert space is not None
        # Our own deadline, which can name a rank, comes first.
        return Backend(compat.gloo_beside(group, self._device, space, self.timeout + 60), True)

    @functools.cached_property
    def shared_memory(self) -> SharedMemory | None:
        """Stands in for Gloo alone. Any other backend was chosen for what it does."""
        if self._device != "cpu" or not self.gloo or self._size == 1:
            return None
        handshake = functools.partial(self.job.handshake, "memory", self._wait())
        return shared_memory.connect(handshake, self._rank, self._size, self)

    @property
    def peer_buffers(self) -> Buffers | None:
        return self.job.peer_buffers if self.nccl and self._device != "cpu" else None

    @property
    def timeout(self) -> float:
        return self._timeout or self.job.timeout

    def _wait(self) -> Wait:
        return self._wait_at(self.position)

    def _wait_at(self, position: int | None, proposal: str = "") -> Wait:
        return Wait(self.ledger, self._name, position, self.timeout, proposal)

    def await_vote(self, position: int) -> None:
        if self.checked:
            ledger = self.ledger
            self.job.wait_until(lambda: ledger.verified > position, self._wait_at(position))

    def propose(self, topic: str, digest: int | None, round: int = 0) -> Proposal:
        """Ask the group whether its next collectives may take this form."""
        proposal = Proposal(topic, self.ledger.next_position(), digest, round)
        if self.checked and self._size > 1:
            self.ledger.forms.proposals.append(proposal)
            assert self.job.monitor
            self.job.monitor.nudge()
        else:
            proposal.answer = True
        return proposal

    def answer_to(self, proposal: Proposal) -> Any:
        wait = self._wait_at(proposal.position, proposal.key(self.ledger.name))
        self.job.wait_until(lambda: proposal.answer is not None, wait)
        return proposal.answer

    def catch_up(self) -> None:
        """Comes before each collective that finds earlier ones unattended."""
        while self.unfinished:
            self.advance(self.unfinished)
        while self.orphans:
            self.orphans.pop(0).result()

    def track(self, outcome: Outcome) -> Pending:
        """Takes charge of a collective that has just been started."""
        pending = Pending(self, outcome, self.position)
        if not isinstance(outcome, list):
            self._in_flight += 1
            if outcome.continues_on and self.gloo:
                self.unfinished, self._owner = pending, threading.get_ident()
            elif outcome.continues_on:
                pending.outcome = self._side_stream.queue(outcome, outcome.continues_on)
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
        pending.outcome = outcome = transfer.finish()
        if isinstance(outcome, list):
            self._in_flight -= 1
        elif outcome.continues_on:
            self.unfinished = pending

    def keep_moving(self) -> None:
        """Another rank may need our next step before it can do what we are waiting for."""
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
                    self.job.await_verdict(wait)
                    self.job.give_up(wait, f"dropped the connection: {wait.broken}")
                self.job.idle(wait)
        finally:
            if wait:
                self.job.reporter.end()

    def idle(self) -> None:
        self._stall = self._stall or self._wait()
        self.job.idle(self._stall)

    def resume(self, mismatch: bool) -> None:
        self._stall = None
        self.job.reporter.end()
        if mismatch and self.job.monitor:
            evidence = "their messages through shared memory differ in kind, type or size"
            self.job.monitor.suspect(self.ledger.name, evidence)
            self.job.await_verdict(self._wait())
            self.job.verdict = Verdict(True, self.ledger.members, f"ranks disagree: {evidence}")
            self.job.raise_verdict()

    def close(self) -> None:
        self.orphans.clear()
        self.__dict__.pop("shared_memory", None)
        backend = self.__dict__.pop("backend", None)
        if backend and self.gloo and self._in_flight:
            compat.abandon(backend.backend)


def communicator_for(group_name: str, device: str = "") -> Communicator:
    job, group = state.current(), compat.group_named(group_name)
    known = job.communicators.get((group_name, device))
    if known is None or known.group() is not group:
        if known:  # Its group was destroyed, and a new one has the name.
            known.close()
        known = job.communicators[group_name, device] = Communicator(job, group, device)
    return known
