"""Carries the collectives of one group: holds its links, keeps their order, and waits."""

import re
import time
import weakref
from collections.abc import Container
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.proposal import Proposal
from comms.agreement.reporter import Wait
from comms.dispatch import streams
from comms.dispatch.links import Links
from comms.dispatch.timing import profile
from comms.dispatch.timing.device import DeviceClock
from comms.dispatch.timing.lateness import Lateness
from comms.dispatch.timing.meter import Meter, Running
from comms.dispatch.timing.own_calls import OwnCalls
from comms.dispatch.timing.pace import Pace
from comms.dispatch.worker import HeadersDiffer, Worker, is_done
from comms.job import state
from comms.job.state import Job, Traffic
from comms.transport.base import Outcome, Transfer

_LOST_PEER = re.compile("connect|closed|reset|broken pipe|read error|timed out", re.IGNORECASE)


class Pending:
    """A started collective."""

    __slots__ = ("communicator", "outcome", "position", "running", "stream")

    def __init__(
        self, communicator: "Communicator", outcome: Outcome, position: int | None
    ) -> None:
        self.communicator, self.outcome, self.position = communicator, outcome, position
        self.running: Running | None = None  # while it is measured
        self.stream: Any = None  # on a GPU, the stream that started it

    def result(self) -> list[Tensor]:
        if running := self.running:
            self.running = None
            return running.finish(self.result)
        if (starter := self.stream) is not None:
            self.stream, current = None, self.communicator.device_module.current_stream()
            if current != starter:
                return streams.finish_across(starter, current, self.outcome, self.result)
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
        fake = dist.get_backend(group) == "fake"
        # Whether the other members answer through the store.
        self.checked = bool(job.monitor) and not fake and compat.has_fixed_members(group)
        self.ledger = job.ledger(group, self.checked)
        self.links = Links(self, group, device)
        self.position: int | None = None  # of the collective being started
        self.orphans: list[Pending] = []  # An exception left nothing to wait for these.
        self.carried = 0  # bytes of whole tensors, but for those that shared memory carried alone
        self.worker = Worker(lambda: not job.verdict)
        self._later = self.worker if self.links.gloo else streams.SideStreams()
        self._name, self._size = group.group_name, group.size()
        self._timeout = None if group is dist.group.WORLD else compat.chosen_timeout(group)
        self._stall: Wait | None = None
        self._in_flight = 0
        self.pace, self._lateness = job.attachment(Pace), job.attachment(Lateness)
        self.own_calls = job.attachment(OwnCalls)
        on_gpu = streams.has_streams(device) and not self.links.fake
        self.device_module: Any = torch.get_device_module(device) if on_gpu else None
        self._device_clock = DeviceClock(device) if on_gpu and not self.links.gloo else None
        self.meter: Meter | None = None
        if device and self._size > 1 and profile.is_wanted():
            self.meter = Meter(job.attachment(profile.Profile), self.ledger, self._device_clock)

    @property
    def timeout(self) -> float:
        return self._timeout or self.job.timeout

    def new_wait(self) -> Wait:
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

    def finish_orphans(self) -> None:
        while self.orphans:
            self.orphans.pop(0).result()

    def track(self, outcome: Outcome) -> Pending:
        """Takes charge of a collective that has just been started."""
        if not isinstance(outcome, list):
            self._in_flight += 1
            if outcome.continues_on:
                outcome = self._later.queue(outcome, outcome.continues_on)
        pending = Pending(self, outcome, self.position)
        if self.device_module:
            pending.stream = self.device_module.current_stream()
        if meter := self.meter:
            pending.running, meter.started = meter.started, None
        return pending

    def finish(self, outcome: Outcome) -> list[Tensor]:
        return self.track(outcome).result()

    def advance(self, pending: Pending) -> None:
        """Wait for one step of a collective, and do the local work behind it."""
        transfer = pending.outcome
        assert isinstance(transfer, Transfer)
        if self._device_clock:
            self._order_streams(transfer.work, self._device_clock)
        else:
            began = time.monotonic()
            if self.links.gloo:
                self._await(transfer.work, pending.position)
            else:
                transfer.work.wait()
            self.pace.waited(self.ledger.name, self.pace.lap, time.monotonic() - began)
        pending.outcome = transfer.finish()
        if isinstance(pending.outcome, list):
            self._in_flight -= 1

    def _order_streams(self, work: dist.Work, clock: DeviceClock) -> None:
        lap, before = self.pace.lap, None

        def read(seconds: list[float]) -> None:
            self.pace.waited(self.ledger.name, lap, seconds[1])
            if self.meter:
                self.meter.waited += seconds[1]

        if self.meter or self._lateness.may_time_devices:
            before = clock.mark()
        work.wait()
        if before is not None:
            clock.when_passed([before, clock.mark()], read)

    def _await(self, work: dist.Work, position: int | None) -> None:
        wait = None
        try:
            while True:
                try:
                    if is_done(work):
                        return
                except RuntimeError as error:
                    self._fail(error, wait or self._wait_at(position))
                self._idle(wait := wait or self._wait_at(position))
        finally:
            if wait:
                self.job.reporter.end()

    def idle(self) -> None:
        self._stall = self._stall or self.new_wait()
        self._idle(self._stall)

    def resume(self, waited: int) -> None:
        self._stall = None
        self.job.reporter.end()
        if waited < 0:
            self._fail(HeadersDiffer(), self.new_wait())
        self.pace.waited(self.ledger.name, self.pace.lap, waited / 1e9)

    def _idle(self, wait: Wait) -> None:
        if self.worker.failure:
            self._fail(self.worker.failure, wait)
        self.job.idle(wait)

    def _fail(self, error: Exception, wait: Wait) -> NoReturn:
        """If a transport's error is a peer's doing, raises the cause that the monitors find."""
        if isinstance(error, HeadersDiffer):
            assert self.job.monitor
            evidence = "their messages through shared memory differ in kind, type or size"
            self.job.monitor.suspect(self.ledger.name, evidence)
            self.job.await_verdict(wait)
            self.job.verdict = Verdict(True, self.ledger.members, f"ranks disagree: {evidence}")
            self.job.raise_verdict()
        elif isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            wait.broken = str(error)[:200]
            self.job.await_verdict(wait)
            self.job.give_up(wait, f"dropped the connection: {wait.broken}")
        raise error

    def is_midway(self) -> bool:
        return bool(self._in_flight or self._stall)

    def traffic(self, near: Container[int]) -> Traffic:
        sent = self.links.sent_beyond(near)
        return Traffic(0, 0) if sent is None else Traffic(sent, self.carried)

    def close(self) -> None:
        self.orphans.clear()
        self.worker.stop()
        self.links.close(in_flight=bool(self._in_flight))


def communicator_for(group_name: str, device: str = "") -> Communicator:
    job, group = state.current(), compat.group_named(group_name)
    known = job.communicators.get((group_name, device))
    if known is None or known.group() is not group:
        for key, old in list(job.communicators.items()):
            # Closing on NCCL waits for peers, so that is left until the name or the job ends.
            if old is known or (old.links.gloo and old.group() not in compat.groups()):
                job.retire(key)
        known = job.communicators[group_name, device] = Communicator(job, group, device)
    return known
