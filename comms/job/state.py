"""The one object that owns this rank's state for a job, and its way of waiting."""

import atexit
import functools
import json
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.ledger import Ledger, rank_set_of
from comms.agreement.monitor import Monitor
from comms.agreement.reporter import Reporter, Wait
from comms.agreement.status import Status
from comms.agreement.store import can_be_monitored, own_connection, parse_list
from comms.codecs import buffers
from comms.errors import PeerError
from comms.job.rendezvous import agent_hosts_store
from comms.job.teardown import Teardown
from comms.polling import pause, spacing
from comms.text import log, name_ranks, warn_once
from comms.transport.custom_all_reduce import Buffers

# How long a rank that knows of trouble lets the monitors work out who caused it.
_DIAGNOSIS_SECONDS = 4.5


class Traffic(NamedTuple):
    """One rank's bytes so far."""

    sent: int  # to ranks on other hosts
    carried: int  # of its collectives' whole tensors

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.carried + other.carried)


class Attachment:
    """State that a layer above keeps for as long as the job lasts. `Job.attachment` makes it."""

    def __init__(self, job: "Job") -> None:
        self.job = job

    def tick(self) -> None:
        """Called twice a second on the monitor's thread, in a job of several ranks."""

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        """Called on that thread, with fresh statuses of the ranks beside this one in its groups."""

    def hear(self) -> None:
        """Called on that thread after any rank has rung."""

    def close(self) -> None:
        """Called when the job ends."""


A = TypeVar("A", bound=Attachment)
_ledger_names: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


class Job:
    """All that this rank keeps for one default process group.

    It begins when that group is first used, and ends when the group is destroyed or the world is
    closed. What it owns goes with it, so the next job starts afresh.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)  # A strong one would keep its sockets open.
        self._process = os.getpid()
        self.rank, self.size = group.rank(), group.size()
        self.timeout = compat.timeout_of(group) or 600.0
        self.verdict: Verdict | None = None  # why no collective can run any more
        self.teardown = Teardown()
        self.reporter = Reporter(self.rank)
        self.world: Any = None  # the `World`, once `init_comms` has made it
        self.peer_buffers: Buffers | None = None  # of FBGEMM's custom all-reduce
        # `dispatch` fills these four. They are plain tables because every collective reads them.
        self.communicators: dict[tuple[str, str], Any] = {}  # by group and type of device
        self.plans: dict[str, Any] = {}  # by their text
        self.bound: dict[
            object, Any
        ] = {}  # specs by their text, and eager calls by their arguments
        self.started: dict[int, Any] = {}  # collectives in flight, by their ticket's address
        self._attachments: dict[type[Attachment], Any] = {}
        self._unchecked: dict[str, Ledger] = {}  # which the monitor does not see
        self._raised = False
        self._retired = Traffic(0, 0)
        self.monitor: Monitor | None = None
        if self.size > 1 and dist.get_backend(group) != "fake":
            self._start_monitor(compat.default_store())

    def _start_monitor(self, store: dist.Store) -> None:
        if not can_be_monitored(store):
            warn_once(
                "the job's store lacks compare_set or check. So ranks are not checked, and "
                "collectives go straight to the backend. A TCPStore has both"
            )
            return
        # With a connection of its own, a blocking call elsewhere cannot silence it.
        connection = own_connection(store)
        self.monitor = Monitor(connection, self.reporter, self.size, _on_rank_zero(store))
        self.monitor.on_verdict = self._accept
        self.monitor.on_tick = functools.partial(self._tell, "tick")
        self.monitor.on_news = functools.partial(self._tell, "hear")
        self.monitor.on_neighbours = functools.partial(self._tell, "compare")
        self.monitor.start(self.is_live)

    def is_live(self) -> bool:
        group = self._group()
        return group is not None and group is dist.group.WORLD

    def is_inherited(self) -> bool:
        """In a forked child, such as a data loader's worker. It must not end its parent's job."""
        return self._process != os.getpid()

    def attachment(self, kind: type[A]) -> A:
        """This job's one instance of `kind`."""
        if kind not in self._attachments:
            self._attachments[kind] = kind(self)
        return self._attachments[kind]

    def has_attachment(self, kind: type[Attachment]) -> bool:
        return kind in self._attachments

    def ledger(self, group: dist.ProcessGroup, checked: bool) -> Ledger:
        name = ledger_name(group)
        ledgers = self.reporter.ledgers if checked else self._unchecked
        return ledgers.setdefault(name, Ledger(name))

    @property
    def ranks_here(self) -> Collection[int]:
        """Those on this host that have attached so far."""
        return self.monitor.same_host.processes if self.monitor else [self.rank]

    def traffic(self) -> Traffic:
        """Of the groups that reach other hosts. Asking needs no other rank."""
        each = [known.traffic(self.ranks_here) for known in list(self.communicators.values())]
        return functools.reduce(Traffic.plus, each, self._retired)

    def retire(self, key: tuple[str, str]) -> None:
        """Frees the links of a communicator whose group has been destroyed."""
        if old := self.communicators.pop(key, None):
            self._retired = self._retired.plus(old.traffic(self.ranks_here))
            self.bound = {k: b for k, b in self.bound.copy().items() if b.communicator is not old}
            old.close()
            self.teardown.run(failed=False)

    def raise_verdict(self) -> None:
        if self.verdict:
            self._raised = True
            raise self.verdict.error(self.rank)

    def wait_until(self, done: Callable[[], Any], wait: Wait, longest_pause: float = 0.0) -> Any:
        """Returns the first true value of `done`."""
        try:
            while not (result := done()):
                self.idle(wait)
                pause(time.monotonic() - wait.since, longest_pause)
            return result
        finally:
            self.reporter.end()

    def idle(self, wait: Wait) -> None:
        """Every blocked thread calls this regularly. It raises once the wait cannot end."""
        self.reporter.begin(wait)
        self.raise_verdict()
        waited = time.monotonic() - wait.since
        if waited > wait.timeout:
            wait.overdue = wait.timeout
        if waited > wait.timeout + 2 * _DIAGNOSIS_SECONDS:
            self.give_up(wait, f"did not answer in {wait.timeout:g} s")
        if self.monitor:
            if waited < 2 or wait.ledger.verified < wait.ledger.gate:
                self.monitor.hurry()
            if self.monitor.store_lost and waited > 1 and self._needs_rank_zero(wait):
                self.raise_verdict()
                self.give_up(wait, "died or exited, and took the job's store along", [0])

    def _needs_rank_zero(self, wait: Wait) -> bool:
        assert self.monitor
        ledger = wait.ledger
        finished = self.monitor.rank_zero_finished.get(ledger.name, 0)
        to_do = 0 in ledger.members and (wait.position is None or wait.position >= finished)
        return to_do or ledger.verified < ledger.gate or bool(wait.proposal)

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

    def handshake(
        self,
        topic: str,
        wait: Wait,
        ranks: Sequence[int],
        offer: Callable[[], Any] = lambda: None,
        answer: Callable[[Any], Any] = lambda offer: None,
    ) -> tuple[str, list[Any]]:
        """The first of the ranks makes an offer. Gives a name that is theirs, and all answers."""
        assert self.monitor
        store, longest = self.monitor.store, spacing(self.size)
        key = f"offer/{wait.ledger.name}/{topic}/{ranks[0]}"
        try:
            if self.rank == ranks[0]:
                store.pin(key, [secrets.token_hex(8), offer()])
            name, details = self.wait_until(lambda: store.read(key), wait, longest)
            space: Any = dist.PrefixStore(name, store.root)
            space.append("answers", f"{json.dumps([self.rank, answer(details)])},")
            space.add("count", 1)
            self.wait_until(lambda: space.add("count", 0) == len(ranks), wait, longest)
            answers = dict(parse_list(space.get("answers")))
            return name, [answers[rank] for rank in ranks]
        except dist.DistError as error:
            self.raise_verdict()
            raise PeerError("rank 0 died or exited, and took the job's store along", [0]) from error

    def _tell(self, method: str, *arguments: object) -> None:
        for attachment in list(self._attachments.values()):
            getattr(attachment, method)(*arguments)

    def _accept(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if verdict.mismatch or not self.reporter.waits:  # No step may come to raise it.
            log.error("disthooks: %s", verdict.text)

    def close(
        self, cause: BaseException | None, ending: Sequence[dist.ProcessGroup] = ()
    ) -> RuntimeError | None:
        """Returns a mismatch that was found but never raised.

        The caller is about to destroy the groups in `ending`. After a failure they are aborted.
        """
        if cause and not isinstance(cause, SystemExit):
            self.reporter.left = f"{type(cause).__name__}: {cause}".splitlines()[0][:300]
        elif any(each.is_midway() for each in self.communicators.values()):
            self.reporter.left = "it exited in the middle of a collective"
        failed = bool(self.verdict) or is_failure(cause or sys.exception())
        if self.monitor:
            self.monitor.stop()
        if sent := self.traffic().sent:
            log.info("this rank has sent %s bytes to other hosts", f"{sent:,}")
        for each in (*self._attachments.values(), *self.communicators.values()):
            each.close()
        # Once this job's default group is gone, PyTorch's groups are those of the next job.
        groups = list(compat.groups()) if self.is_live() else []
        self.teardown.run(failed, groups if self.verdict else ending, groups)
        # Compiled code may hold on to a closed job.
        for table in (self._attachments, self.communicators, self.plans, self.bound, self.started):
            table.clear()
        self.world = None
        buffers.release()
        if self.verdict and self.verdict.mismatch and not self._raised:
            return self.verdict.error(self.rank)
        return None


def ledger_name(group: dist.ProcessGroup) -> str:
    if group not in _ledger_names:
        members = rank_set_of(dist.get_process_group_ranks(group))
        _ledger_names[group] = f"{members}/{group.group_name}"
    return _ledger_names[group]


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, StopIteration | GeneratorExit)


def _on_rank_zero(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore) and not agent_hosts_store()


# The latest job, which may have died since. Only a caller that checks its groups may read this.
latest: Job | None = None
_lock = threading.RLock()


def current() -> Job:
    """The job of the default process group, begun if need be."""
    global latest
    with _lock:
        if latest is None or not latest.is_live():
            close(None)
            if not dist.is_initialized():
                raise RuntimeError("there is no process group yet: call init_comms() first")
            assert dist.group.WORLD is not None
            latest = Job(dist.group.WORLD)
        return latest


def attach() -> Job | None:
    """`current`, where a process group exists."""
    return current() if dist.is_initialized() else None


def close(
    cause: BaseException | None, ending: Sequence[dist.ProcessGroup] = ()
) -> RuntimeError | None:
    global latest
    with _lock:
        job, latest = latest, None
    return job.close(cause, ending) if job and not job.is_inherited() else None


def uncaught_exception() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
atexit.register(lambda: close(uncaught_exception()))
