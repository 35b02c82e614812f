"""Carries the collectives of one group: holds its links, and keeps their order."""

import threading
from collections import deque
from collections.abc import Callable, Container
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.wait import StockWait, Wait
from comms.background import BackgroundCall
from comms.dispatch import streams
from comms.dispatch.links import Links
from comms.dispatch.step_guard import StepGuard
from comms.dispatch.stock_waits import StockWaits, waits_on_stream
from comms.dispatch.waiter import Waiter
from comms.dispatch.worker import Worker, is_done
from comms.job import state, waiting
from comms.job.job import Job, Table, Traffic
from comms.transport.base import HeadersDiffer, NoWork, Outcome, Transfer
from comms.watch.recorder import Recorder, StreamTimer, Timer

# The work of a first step that is to be taken on the communicator's starter thread.
UNSTARTED = NoWork()
T = TypeVar("T")
_making = threading.RLock()


class Pending:
    """A started collective."""

    __slots__ = ("call", "communicator", "outcome", "position", "stream", "timer")

    def __init__(
        self, communicator: "Communicator", outcome: Outcome, position: int | None
    ) -> None:
        self.communicator, self.outcome, self.position = communicator, outcome, position
        self.timer: Timer | None = None
        self.call: StockWait | None = None  # where its waits are PyTorch's
        self.stream: Any = None  # on a GPU, the stream that started it

    def result(self) -> list[Tensor]:
        if not self.timer:
            return self._result()
        results, self.timer = self.timer.wait(self._result), None
        return results

    def _result(self) -> list[Tensor]:
        if (starter := self.stream) is not None:
            self.stream, current = None, self.communicator.device_module.current_stream()
            if current != starter:
                return streams.finish_across(starter, current, self.outcome, self._result)
        while not isinstance(outcome := self.outcome, list):
            self.communicator.advance(self, outcome)
        return outcome


class Communicator(Waiter):
    """This rank's end of one process group, for one type of device.

    It has the group's links, and issues the steps of collectives in the same order as its peers
    do. With no device, it can only announce and vote. The `plain` collectives have one apart.
    """

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str, plain: bool) -> None:
        super().__init__(job, group, device, plain)
        ledger = self.ledger
        job.links_made[ledger.name, device] += 1
        label = f"{device}{' plain' * plain} {job.links_made[ledger.name, device]}"
        self.links = Links(self, group, device, label)
        self.starting = threading.RLock()  # Eager calls may come from several threads.
        self.orphans: list[Pending] = []  # An exception left nothing to wait for these.
        self.unawaited: deque[Pending] = deque()  # See `leave`.
        self.prefetched: dict[Pending, None] = {}  # Their results may never be needed.
        self.carried = 0  # bytes of whole tensors, but for those that shared memory carried alone
        self._worker = Worker("disthooks-steps", lambda: not job.verdict_on(ledger))
        self._later = self._worker if self.links.gloo else streams.SideStreams()
        # It starts the asynchronous collectives that would block their caller, and those behind.
        self._starter = Worker("disthooks-starts", lambda: not job.verdict_on(ledger))
        self.last_deferred: Any = None  # the work that ends when the starter has nothing left
        self._stalls: dict[int, tuple[Wait, list[int]]] = {}  # see `idle`
        self._confirms_each = device == "cpu" and not (self.links.gloo or self.links.nccl)
        if self.checked and device and self._size > 1 and not self.links.compares_tags:
            self._needs_confirming = True
            job.attachment(StepGuard)
        self._in_flight: set[Pending] = set()
        on_gpu = streams.has_streams(device) and not self.links.fake
        self.device_module: Any = torch.get_device_module(device) if on_gpu else None
        self.recorder = recorder_for(job, group, device, plain)
        self.timer: Timer | None = None  # of the collective being started
        self.call: StockWait | None = None  # likewise
        self.stock_waits: StockWaits | None = None
        if self.checked and device and not self.links.gloo:
            self.stock_waits = StockWaits(job, group, device)

    def finish_orphans(self) -> None:
        while self.orphans:
            self.orphans.pop(0).result()

    def track(self, outcome: Outcome) -> Pending:
        """Takes charge of a collective that has just been started."""
        pending = Pending(self, outcome, self.position)
        if not isinstance(outcome, list):
            self._in_flight.add(pending)
            is_deferred = outcome.work is UNSTARTED
            pending.outcome = self._defer(outcome) if is_deferred else self._go_on(outcome)
            pending.timer, self.timer = self.timer, None
            pending.call, self.call = self.call, None
        if self.device_module:
            pending.stream = self.device_module.current_stream()
        return pending

    def leave(self, pending: Pending) -> Pending:
        """Keeps a collective that ends in the background. Its caller may never wait for it."""
        with self.starting:
            while self.unawaited and _has_ended(self.unawaited[0].outcome):
                self.unawaited.popleft().result()
            self.unawaited.append(pending)
        return pending

    def finish_unawaited(self) -> None:
        for pending in (*self.unawaited.copy(), *self.prefetched):
            pending.result()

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
        self.await_work(self.last_deferred, self.position)
        self.last_deferred = None

    def finish(self, outcome: Outcome) -> list[Tensor]:
        return self.track(outcome).result()

    def complete(self, outcome: Outcome) -> list[Tensor]:
        """Runs a collective that sets up a link, and so is none of the job's own."""
        pending = Pending(self, self._go_on(outcome), self.position)
        if not isinstance(outcome, list):
            self._in_flight.add(pending)
        return pending.result()

    def await_call(self, call: Callable[[], T]) -> T:
        """Puts our deadline and our diagnosis on a call that blocks."""
        work = BackgroundCall(call)
        self.complete(Transfer(work, list))
        return work.result

    def advance(self, pending: Pending, transfer: Transfer) -> None:
        """Waits for one step of a collective, and does the local work behind it."""
        if self._confirms_each and pending.position is not None:
            self.confirm(pending.position + 1)
        if self.links.gloo:
            self.await_work(transfer.work, pending.position)
        elif self.stock_waits and pending.call:
            self.stock_waits.wait(pending.call, lambda: _wait_for_link(pending, transfer.work))
        else:
            _wait_for_link(pending, transfer.work)
        try:
            pending.outcome = transfer.finish()
        except HeadersDiffer as error:
            self.fail(error, self._wait_at(pending.position))
        if isinstance(pending.outcome, list):
            self._in_flight.discard(pending)

    def await_work(self, work: dist.Work, position: int | None) -> None:
        """Waits for Gloo, under our deadline and with our diagnosis."""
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
                self.job.reporter.waits.end()

    def idle(self) -> None:
        """For a thread that waits in shared memory, where no broken connection shows a death."""
        wait, dead = self._stalls.get(threading.get_ident()) or (self.new_wait(), [])
        # They were dead before the last look at their rounds, so they had not just finished.
        if dead:
            waiting.lose_peer(self.job, wait, "died or exited", dead)
        dead = [] if self.job.is_monitored() else self.links.dead_neighbours()
        self._stalls[threading.get_ident()] = wait, dead
        self._idle(wait)

    def resume(self, waited: int) -> None:
        self._stalls.pop(threading.get_ident(), None)
        self.job.reporter.waits.end()
        if waited < 0:
            self.fail(HeadersDiffer(), self.new_wait())

    def _idle(self, wait: Wait) -> None:
        if failure := self._starter.failure or self._worker.failure:
            self.fail(failure, wait)
        waiting.idle(self.job, wait)

    def is_midway(self) -> bool:
        return (
            bool(self._in_flight or self._stalls)
            and self.ledger.name not in self.job.group_verdicts
        )

    def is_disused(self) -> bool:
        """Closing on NCCL waits for peers, so that is left until the name or the job ends."""
        is_awaited = any(not _has_ended(each.outcome) for each in self.unawaited.copy())
        return self.links.gloo and self.group() not in compat.groups() and not is_awaited

    def traffic(self, near: Container[int]) -> Traffic:
        sent = self.links.sent_beyond(near)
        return Traffic(0, 0) if sent is None else Traffic(sent, self.carried)

    def close(self) -> None:
        self.orphans.clear()
        self.unawaited.clear()
        self.prefetched.clear()
        self._starter.stop()
        self._worker.stop()
        self.links.close(in_flight=bool(self._in_flight))


def _wait_for_link(pending: Pending, work: dist.Work) -> None:
    if isinstance(pending.timer, StreamTimer):
        pending.timer.wait_for_link(work)
    else:
        work.wait()


def _has_ended(outcome: Outcome) -> bool:
    """For a collective whose steps are all on our threads, so that `finish` only reads."""
    while isinstance(outcome, Transfer) and outcome.work.is_completed():
        outcome = outcome.finish()
    return isinstance(outcome, list)


class _Recorders(Table[str, Recorder]):
    """By the name that a profile has for their collectives."""


def recorder_for(job: Job, group: dist.ProcessGroup, device: str, plain: bool) -> Recorder:
    ledger, known = job.ledger(group, device * plain), job.attachment(_Recorders).items
    if (name := ledger.name if plain else f"{ledger.name}/{device}") not in known:
        known[name] = Recorder(job, group, name, device, waits_on_stream(group, device))
    return known[name]


def retire_disused(job: Job) -> None:
    with _making:
        for key in [key for key, each in job.communicators.copy().items() if each.is_disused()]:
            job.retire(key)


def communicator_for(group_name: str, device: str = "", plain: bool = False) -> Communicator:
    job, group, key = state.current(), compat.group_named(group_name), (group_name, device, plain)
    with _making:
        known = job.communicators.get(key)
        if not isinstance(known, Communicator) or known.group() is not group:
            job.retire(key)
            retire_disused(job)
            known = job.communicators[key] = Communicator(job, group, device, plain)
    return known
