"""Carries the collectives of one group: holds its links, and keeps their order."""

import threading
import time
from collections.abc import Callable, Container
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.reporter import Wait
from comms.background import BackgroundCall
from comms.dispatch import step_guard, streams
from comms.dispatch.links import Links
from comms.dispatch.waiter import Waiter
from comms.dispatch.worker import Worker, is_done, this_thread
from comms.job import state
from comms.job.state import Job, Traffic
from comms.transport.base import HeadersDiffer, NoWork, Outcome, Transfer
from comms.watch import profile
from comms.watch.device import DeviceClock
from comms.watch.lateness import Lateness
from comms.watch.meter import Meter, Running
from comms.watch.own_calls import OwnCalls
from comms.watch.pace import Pace

# The work of a first step that is to be taken on the communicator's starter thread.
UNSTARTED = NoWork()
T = TypeVar("T")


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


class Communicator(Waiter):
    """This rank's end of one process group, for one type of device.

    It has the group's links, and issues the steps of collectives in the same order as its peers
    do. With no device, it can only announce and vote.
    """

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str) -> None:
        super().__init__(job, group, device)
        self.links = Links(self, group, device)
        self.orphans: list[Pending] = []  # An exception left nothing to wait for these.
        self.carried = 0  # bytes of whole tensors, but for those that shared memory carried alone
        self._worker = Worker("disthooks-steps", lambda: not job.verdict)
        self._later = self._worker if self.links.gloo else streams.SideStreams()
        # It starts the asynchronous collectives that would block their caller, and those behind.
        self._starter = Worker("disthooks-starts", lambda: not job.verdict)
        self.last_deferred: Any = None  # the work that ends when the starter has nothing left
        self._stalls: dict[int, tuple[Wait, list[int]]] = {}  # see `idle`
        self._confirms_each = device == "cpu" and not (self.links.gloo or self.links.nccl)
        if self.checked and device and self._size > 1 and not self.links.compares_tags:
            self._needs_confirming = True
            step_guard.install()
        self._in_flight = 0
        self.pace, self._lateness = job.attachment(Pace), job.attachment(Lateness)
        self.own_calls = job.attachment(OwnCalls)
        on_gpu = streams.has_streams(device) and not self.links.fake
        self.device_module: Any = torch.get_device_module(device) if on_gpu else None
        self._device_clock = DeviceClock(device) if on_gpu and not self.links.gloo else None
        self.meter: Meter | None = None
        if device and self._size > 1 and profile.is_wanted():
            self.meter = Meter(job.attachment(profile.Profile), self.ledger, self._device_clock)

    def finish_orphans(self) -> None:
        while self.orphans:
            self.orphans.pop(0).result()

    def track(self, outcome: Outcome) -> Pending:
        """Takes charge of a collective that has just been started."""
        if not isinstance(outcome, list):
            self._in_flight += 1
            outcome = self._defer(outcome) if outcome.work is UNSTARTED else self._go_on(outcome)
        pending = Pending(self, outcome, self.position)
        if self.device_module:
            pending.stream = self.device_module.current_stream()
        if meter := self.meter:
            pending.running, meter.started = meter.started, None
        return pending

    def _go_on(self, outcome: Outcome) -> Outcome:
        """Sees to the later steps that communicate."""
        if isinstance(outcome, Transfer) and outcome.continues_on:
            return self._later.queue(outcome, outcome.continues_on)
        return outcome

    def _defer(self, first: Transfer) -> Transfer:
        assert first.continues_on
        start = Transfer(first.work, lambda: self._go_on(first.finish()), first.continues_on)
        deferred = self._starter.queue(start, first.continues_on)
        self.last_deferred = deferred.work
        return deferred

    def starter_is_busy(self) -> bool:
        if self.last_deferred and self.last_deferred.is_completed():
            self.last_deferred = None
        return self.last_deferred is not None

    def await_starter(self) -> None:
        self._count_wait(self.last_deferred, self.position)
        self.last_deferred = None

    def finish(self, outcome: Outcome) -> list[Tensor]:
        return self.track(outcome).result()

    def complete(self, outcome: Outcome) -> list[Tensor]:
        """Runs a collective that sets up a link, and so is none of the job's own."""
        if not isinstance(outcome, list):
            self._in_flight += 1
        return Pending(self, self._go_on(outcome), self.position).result()

    def await_call(self, call: Callable[[], T]) -> T:
        """Puts our deadline and our diagnosis on a call that blocks."""
        work = BackgroundCall(call)
        self.complete(Transfer(work, list))
        return work.result

    def advance(self, pending: Pending) -> None:
        """Wait for one step of a collective, and do the local work behind it."""
        transfer = pending.outcome
        assert isinstance(transfer, Transfer)
        if self._confirms_each and pending.position is not None:
            self.confirm(pending.position + 1)
        if self._device_clock:
            self._order_streams(transfer.work, self._device_clock)
        else:
            self._count_wait(transfer.work, pending.position)
        try:
            pending.outcome = transfer.finish()
        except HeadersDiffer as error:
            self.fail(error, self._wait_at(pending.position))
        if isinstance(pending.outcome, list):
            self._in_flight -= 1

    def _count_wait(self, work: dist.Work, position: int | None) -> None:
        began = time.monotonic()
        if self.links.gloo:
            self._await(work, position)
        else:
            work.wait()
        self.waited(time.monotonic() - began)

    def waited(self, seconds: float) -> None:
        if not this_thread.worker:  # The step loses nothing while one of our threads waits.
            self.pace.waited(self.ledger.name, self.pace.lap, seconds)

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
                except (RuntimeError, HeadersDiffer) as error:
                    self.fail(error, wait or self._wait_at(position))
                self._idle(wait := wait or self._wait_at(position))
        finally:
            if wait:
                self.job.reporter.end()

    def idle(self) -> None:
        """For a thread that waits in shared memory, where no broken connection shows a death."""
        wait, dead = self._stalls.get(threading.get_ident()) or (self.new_wait(), [])
        # They were dead before the last look at their rounds, so they had not just finished.
        if dead:
            self.job.lose_peer(wait, "died or exited", dead)
        dead = [] if self.job.is_monitored() else self.links.dead_neighbours()
        self._stalls[threading.get_ident()] = wait, dead
        self._idle(wait)

    def resume(self, waited: int) -> None:
        self._stalls.pop(threading.get_ident(), None)
        self.job.reporter.end()
        if waited < 0:
            self.fail(HeadersDiffer(), self.new_wait())
        self.waited(waited / 1e9)

    def _idle(self, wait: Wait) -> None:
        if failure := self._starter.failure or self._worker.failure:
            self.fail(failure, wait)
        self.job.idle(wait)

    def is_midway(self) -> bool:
        return bool(self._in_flight or self._stalls)

    def traffic(self, near: Container[int]) -> Traffic:
        sent = self.links.sent_beyond(near)
        return Traffic(0, 0) if sent is None else Traffic(sent, self.carried)

    def close(self) -> None:
        self.orphans.clear()
        self._starter.stop()
        self._worker.stop()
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
