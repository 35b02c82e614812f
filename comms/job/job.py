"""The one object that owns this rank's state for a job."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch.distributed as dist

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.ledger import Ledger, rank_set_of
from comms.agreement.monitor import Monitor
from comms.agreement.reporter import Reporter
from comms.agreement.status import Status
from comms.codecs import buffers
from comms.errors import PeerError, RankMismatchError
from comms.job import monitoring
from comms.job.release import Release
from comms.job.teardown import Teardown
from comms.text import log, optional, warn_of_failure
from comms.transport.custom_all_reduce import Buffers

# How long a rank that knows of trouble lets the monitors work out who caused it.
DIAGNOSIS_SECONDS = 4.5


class Traffic(NamedTuple):
    """One rank's bytes so far."""

    sent: int  # to ranks on other hosts
    carried: int  # of its collectives' whole tensors

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.carried + other.carried)


class GroupEnd(Protocol):
    """What a job needs of a `Communicator`."""

    def confirm(self, position: int | None = None, patience: float = ...) -> None: ...

    def finish_unawaited(self) -> None: ...

    def is_midway(self) -> bool: ...

    def is_disused(self) -> bool: ...

    def traffic(self, near: Container[int]) -> Traffic: ...

    def close(self) -> None: ...


class Attachment:
    """State that a layer above keeps for as long as the job lasts. `Job.attachment` makes it."""

    def __init__(self, job: "Job") -> None:
        self.job = job

    def tick(self) -> None:
        """Called twice a second on the monitor's thread, in a job of several ranks."""

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        """Called on that thread, with fresh statuses of the ranks beside this one in its groups."""

    def hear(self) -> None:
        """Called on that thread after any rank has notified the others."""

    def fail(self, verdict: Verdict) -> None:
        """Called on any thread, once it is known why the job or one of its groups cannot go on."""

    def forget_destroyed_groups(self) -> None:
        """Called when the links of such a group are to be freed."""

    def finish(self) -> None:
        """Called when the job is about to end, while the monitor still runs."""

    def close(self) -> None:
        """Called when the job ends."""


A = TypeVar("A", bound=Attachment)
K = TypeVar("K")
V = TypeVar("V")
_ledger_names: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


class Table(Attachment, Generic[K, V]):
    """An attachment that is only a dictionary."""

    def __init__(self, job: "Job") -> None:
        super().__init__(job)
        self.items: dict[K, V] = {}

    def close(self) -> None:
        self.items.clear()


class GroupTable(Table[K, V]):
    """Each value has a weak reference `group`, and is dropped once that group is destroyed."""

    def forget_destroyed_groups(self) -> None:
        items: Any = self.items.copy().items()
        self.items = {key: each for key, each in items if each.group() in compat.groups()}


class Job:
    """All that this rank keeps for one default process group.

    It begins when that group is first used, and ends when the group is destroyed or the world is
    closed. What it owns goes with it, so the next job starts afresh.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)  # A strong one would keep its sockets open.
        self._process = os.getpid()
        self.rank, self.size = group.rank(), group.size()
        self.timeout: float | None = None  # of `init_comms`, for groups that were given none
        self.replaced_timeout: float | None = None  # that the default group had at that call
        self.verdict: Verdict | None = None  # why no collective can run any more
        self.group_verdicts: dict[str, Verdict] = {}  # the same, for one ledger, by its name
        self.teardown = Teardown()
        self.reporter = Reporter(self.rank)
        self.world: Any = None  # the `World`, once `init_comms` has made it
        self.peer_buffers: Buffers | None = None  # of FBGEMM's custom all-reduce
        self.communicators: dict[tuple[str, str, bool], GroupEnd] = {}  # as `communicator_for`
        self.links_made = Counter[object]()  # A new group can have the name of a destroyed one.
        self._attachments: dict[type[Attachment], Any] = {}
        self._attaching = threading.RLock()
        self._silenced: set[Attachment] = set()  # Each has failed on the monitor's thread.
        self._unchecked: dict[str, Ledger] = {}  # which the monitor does not see
        self._raised = False
        self._release: Release | None = None
        self._retired = Traffic(0, 0)
        self.monitor: Monitor | None = None
        if self.size > 1 and dist.get_backend(group) != "fake":
            self.monitor = monitoring.make_monitor(group, self.reporter)
        if self.monitor:
            self.monitor.on_verdict = self.accept
            self.monitor.on_tick = functools.partial(self._tell, "tick")
            self.monitor.on_notified = functools.partial(self._tell, "hear")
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
        if found := self._attachments.get(kind):
            return found
        with self._attaching:
            if kind not in self._attachments:
                self._attachments[kind] = kind(self)
        return self._attachments[kind]

    def has_attachment(self, kind: type[Attachment]) -> bool:
        return kind in self._attachments

    def can_check(self, group: dist.ProcessGroup) -> bool:
        """Whether the group's other members answer through the store."""
        fake = dist.get_backend(group) == "fake"
        return bool(self.monitor) and not fake and compat.has_fixed_members(group)

    def ledger(self, group: dist.ProcessGroup, plain_on: str = "") -> Ledger:
        """With `plain_on`, the ledger of the plain collectives on that type of device."""
        name = ledger_name(group) + f"/plain/{plain_on}" * bool(plain_on)
        is_checked = self.can_check(group) and name not in self.group_verdicts
        ledgers = self.reporter.ledgers if is_checked else self._unchecked
        return ledgers.setdefault(name, Ledger(name))

    @property
    def ranks_here(self) -> Collection[int]:
        """Those on this host that have attached so far."""
        return self.monitor.same_host.processes if self.monitor else [self.rank]

    def traffic(self) -> Traffic:
        """Of the groups that reach other hosts. Asking needs no other rank."""
        each = [known.traffic(self.ranks_here) for known in list(self.communicators.values())]
        return functools.reduce(Traffic.plus, each, self._retired)

    def retire(self, key: tuple[str, str, bool]) -> None:
        """Frees the links of a communicator whose group has been destroyed."""
        if old := self.communicators.pop(key, None):
            self._retired = self._retired.plus(old.traffic(self.ranks_here))
            for attachment in list(self._attachments.values()):
                attachment.forget_destroyed_groups()
            old.close()
            self.teardown.run(failed=False)

    def verdict_on(self, ledger: Ledger) -> Verdict | None:
        """Why the ledger's collectives can no longer run."""
        return self.verdict or self.group_verdicts.get(ledger.name)

    def raise_verdict(self, ledger: Ledger) -> None:
        if verdict := self.verdict_on(ledger):
            self._raised |= verdict is self.verdict
            raise verdict.error(self.rank)

    def is_monitored(self) -> bool:
        return bool(self.monitor and not self.monitor.has_stopped)

    def _tell(self, method: str, *arguments: object) -> None:
        for attachment in {*self._attachments.values()} - self._silenced:
            try:
                getattr(attachment, method)(*arguments)
            except dist.DistError:
                raise
            except Exception as error:
                self._silenced.add(attachment)
                warn_of_failure("a part of watching the job", error)

    def accept(self, verdict: Verdict) -> None:
        """Takes a verdict from another thread than the one that is to raise it."""
        is_unawaited = not (self.reporter.waits.own or verdict.only_for)
        self.keep(verdict)
        if verdict.mismatch or is_unawaited:  # No step may come to raise it.
            log.error("disthooks: %s", verdict.text)

    def keep(self, verdict: Verdict) -> None:
        # A ledger keeps its first verdict. That takes the ledger out of this rank's status, so a
        # second diagnosis would find this rank absent, and blame it too.
        if verdict.only_for in self.group_verdicts:
            return
        self._tell("fail", verdict)
        if verdict.only_for:
            self.group_verdicts[verdict.only_for] = verdict
            self.reporter.ledgers.pop(verdict.only_for, None)  # Its ranks may differ from here on.
            return
        self.verdict = verdict
        if not self._release:
            self._release = Release(verdict, self.reporter, self.teardown, lambda: self._raised)

    def close(
        self, cause: BaseException | None, ending: Sequence[dist.ProcessGroup] = ()
    ) -> RuntimeError | None:
        """Returns a mismatch that was found but never raised.

        The caller is about to destroy the groups in `ending`. After a failure they are aborted.
        """
        if not (self.verdict or is_failure(cause)):
            self._finish_the_last_collectives()
        if cause and not isinstance(cause, SystemExit):
            self.reporter.left = f"{type(cause).__name__}: {cause}".splitlines()[0][:300]
        elif any(each.is_midway() for each in self.communicators.values()):
            self.reporter.left = "it exited in the middle of a collective"
        failed = bool(self.verdict) or is_failure(cause or sys.exception())
        for attachment in list(self._attachments.values()):
            with optional("a part of watching the job"):
                attachment.finish()
        if self.monitor:
            self.monitor.stop()
        if self._release:
            self._release.close()
        if sent := self.traffic().sent:
            log.info("this rank has sent %s bytes to other hosts", f"{sent:,}")
        for attachment in reversed(list(self._attachments.values())):
            with optional("a part of watching the job"):
                attachment.close()
        for communicator in self.communicators.values():
            communicator.close()
        # Once this job's default group is gone, PyTorch's groups are those of the next job.
        groups = list(compat.groups()) if self.is_live() else []
        self.teardown.run(failed, groups if self.verdict else ending, groups)
        # Compiled code may hold on to a closed job.
        self._attachments.clear()
        self.communicators.clear()
        self.world = None
        buffers.release()
        if self.verdict and self.verdict.mismatch and not self._raised:
            return self.verdict.error(self.rank)
        return None

    def _finish_the_last_collectives(self) -> None:
        """A mismatch that this finds is left for `close` to return."""
        for communicator in list(self.communicators.values()):
            with contextlib.suppress(PeerError, RankMismatchError):
                communicator.finish_unawaited()
                if not communicator.is_midway():
                    communicator.confirm(patience=DIAGNOSIS_SECONDS)
        self._raised = False


def ledger_name(group: dist.ProcessGroup) -> str:
    if group not in _ledger_names:
        members = rank_set_of(dist.get_process_group_ranks(group))
        _ledger_names[group] = f"{members}/{group.group_name}"
    return _ledger_names[group]


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, StopIteration | GeneratorExit)
