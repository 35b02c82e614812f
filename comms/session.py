"""This rank's run-time state for one default process group, and its way of waiting."""

import atexit
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.ledger import Ledger, circle_of
from comms.agreement.monitor import Monitor
from comms.agreement.reporter import Reporter, Wait
from comms.errors import PeerError
from comms.rendezvous import agent_hosts_store
from comms.text import log, name_ranks

# How long a rank that knows of trouble lets the monitors work out who caused it.
_DIAGNOSIS_SECONDS = 4.5


class Session:
    def __init__(self, world: dist.ProcessGroup) -> None:
        self._world = weakref.ref(world)  # A strong one would keep its sockets open.
        self.rank, self.size = world.rank(), world.size()
        self.timeout = compat.timeout_of(world) or 600.0
        self.verdict: Verdict | None = None
        self.reporter = Reporter(self.rank)
        self.on_idle: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self._unchecked: dict[str, Ledger] = {}  # which the monitor does not see
        self._raised = False
        self.monitor: Monitor | None = None
        if self.size > 1 and dist.get_backend(world) != "fake":
            store = compat.default_store()
            # A clone has its own connection, so a blocking call elsewhere cannot silence it.
            self.monitor = Monitor(store.clone(), self.reporter, self.size, _on_rank_zero(store))
            self.monitor.on_verdict = self._accept
            self.monitor.start(self.is_live)

    def is_live(self) -> bool:
        world = self._world()
        return world is not None and world is dist.group.WORLD

    def ledger(self, group: dist.ProcessGroup, checked: bool) -> Ledger:
        name = f"{circle_of(dist.get_process_group_ranks(group))}/{group.group_name}"
        ledgers = self.reporter.ledgers if checked else self._unchecked
        return ledgers.setdefault(name, Ledger(name))

    def raise_verdict(self) -> None:
        if self.verdict:
            self._raised = True
            raise self.verdict.error(self.rank)

    def wait_until(self, done: Callable[[], Any], wait: Wait) -> Any:
        """Returns the first true value of `done`."""
        try:
            while not (result := done()):
                self.idle(wait)
                time.sleep(min(max((time.monotonic() - wait.since) / 4, 0.0005), 0.1))
            return result
        finally:
            self.reporter.end()

    def idle(self, wait: Wait) -> None:
        """Every blocked thread calls this regularly. It raises once the wait cannot end."""
        self.reporter.begin(wait)
        self.raise_verdict()
        for keep_moving in list(self.on_idle):
            keep_moving()
        waited = time.monotonic() - wait.since
        if waited > wait.timeout:
            wait.overdue = wait.timeout
        if waited > wait.timeout + 2 * _DIAGNOSIS_SECONDS:
            self.give_up(wait, f"did not answer in {wait.timeout:g} s")
        if self.monitor:
            if waited < 2 or wait.ledger.verified < wait.ledger.gate:
                self.monitor.nudge()
            if self.monitor.store_lost and waited > 1 and self._needs_rank_zero(wait):
                self.raise_verdict()
                self.give_up(wait, "died or exited, and took the job's store along", [0])

    def _needs_rank_zero(self, wait: Wait) -> bool:
        ledger = wait.ledger
        return 0 in ledger.members or ledger.verified < ledger.gate or bool(wait.proposal)

    def await_verdict(self, wait: Wait) -> None:
        """After a transport has failed: raises the monitors' explanation, if one comes in time."""
        deadline = time.monotonic() + _DIAGNOSIS_SECONDS
        self.wait_until(lambda: time.monotonic() > deadline, wait)

    def give_up(self, wait: Wait, what: str, ranks: list[int] | None = None) -> None:
        peers = ranks or [rank for rank in wait.ledger.members if rank != self.rank]
        who = name_ranks(peers) if len(peers) == 1 else f"one of {name_ranks(peers)}"
        where = self.reporter.describe(wait.ledger, wait.position)
        self.verdict = Verdict(False, peers, f"{who} {what}\nThis rank was waiting for {where}")
        self.raise_verdict()

    def convene(
        self, topic: str, wait: Wait, offer: Callable[[], Any], accept: Callable[[Any], bool]
    ) -> dist.Store | None:
        """The group's first rank makes an offer. If all accept, they get a private key space."""
        assert self.monitor
        board, members = self.monitor.board, wait.ledger.members
        key = f"offer/{wait.ledger.name}/{topic}"
        try:
            if self.rank == members[0]:
                board.pin(key, [secrets.token_hex(8), offer()])
            name, details = self.wait_until(lambda: board.read(key), wait)
            space = dist.PrefixStore(name, board.root)
            space.add("refusals", int(not accept(details)))
            space.add("answers", 1)
            self.wait_until(lambda: space.add("answers", 0) == len(members), wait)
            return None if space.add("refusals", 0) else space
        except dist.DistError as error:
            self.raise_verdict()
            raise PeerError("rank 0 died or exited, and took the job's store along", [0]) from error

    def _accept(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if verdict.mismatch or not self.reporter.waits:  # No step may come to raise it.
            log.error("disthooks: %s", verdict.text)

    def close(self, cause: BaseException | None) -> RuntimeError | None:
        """Returns a mismatch that was found but never raised."""
        if cause and not isinstance(cause, SystemExit):
            self.reporter.left = f"{type(cause).__name__}: {cause}".splitlines()[0][:300]
        if self.monitor:
            self.monitor.stop()
        for release in self.on_close:
            release()
        if self.verdict and self.verdict.mismatch and not self._raised:
            return self.verdict.error(self.rank)
        return None


def _on_rank_zero(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore) and not agent_hosts_store()


_session: Session | None = None
_lock = threading.RLock()


def current() -> Session:
    """The session of the default process group, begun if need be."""
    global _session
    with _lock:
        if _session is None or not _session.is_live():
            close(None)
            if not dist.is_initialized():
                raise RuntimeError("there is no process group yet: call init_comms() first")
            assert dist.group.WORLD is not None
            _session = Session(dist.group.WORLD)
        return _session


def is_current() -> bool:
    return _session is not None and _session.is_live()


def has_verdict() -> bool:
    return _session is not None and _session.verdict is not None


def attach() -> Session | None:
    """`current`, where a process group exists."""
    return current() if dist.is_initialized() else None


def close(cause: BaseException | None) -> RuntimeError | None:
    global _session
    with _lock:
        ending, _session = _session, None
    return ending.close(cause) if ending else None


def uncaught_exception() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _forget() -> None:
    global _session, _lock
    _session, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget)
atexit.register(lambda: close(uncaught_exception()))
