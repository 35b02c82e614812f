"""Collects this rank's state into the status that its monitor publishes."""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from comms import compat
from comms.agreement.ledger import Ledger
from comms.agreement.mismatch import title_of
from comms.agreement.plan import ABANDONED, Entry
from comms.agreement.status import Blocked, Status
from comms.compat import c10d
from comms.process import process_identity

_WORTH_REPORTING = 0.25  # seconds; shorter waits are ordinary skew between ranks


@dataclass
class Wait:
    """A wait for other ranks that is in progress."""

    ledger: Ledger
    group: str
    position: int | None
    timeout: float
    proposal: str = ""
    since: float = field(default_factory=time.monotonic)
    overdue: bool = False
    broken: str = ""
    # Set on a thread of our own, in place of a deadline and a report. It raises to end the wait.
    in_background: Callable[[], None] | None = None


@dataclass(slots=True)
class PlainProgress:
    """How far this rank has come with one group's plain collectives, checked or not."""

    issued: int = 0
    unfinished: tuple[str, object] | None = None  # the kind and the source of the latest
    future: Any = None  # of that one, if its caller has asked for it

    def describe(self) -> str | None:
        unfinished, future = self.unfinished, self.future
        if not unfinished or (future and future.done()):
            return None
        return f"{unfinished[0]}, uncompiled  {unfinished[1]}"


def _may_be_skipped(entry: Entry, ledger: Ledger) -> bool:
    """Whether a peer that ends without this collective has disagreed, and not just left early."""
    return not entry.origins or (ledger.is_plain and not entry.notes)


def _age(item: tuple[threading.Thread, Wait]) -> float:
    return item[1].since


class Reporter:
    """What the model's threads tell the monitor: their ledgers, their waits and their failures."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ledgers: dict[str, Ledger] = {}
        self.group_names: dict[str, str] = {}  # from the mesh's names to PyTorch's
        self.waits: dict[threading.Thread, Wait] = {}
        self._have_waited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.left: str | None = None
        self.notes: dict[str, Any] = {}
        self._failure: tuple[str, dict[str, tuple[int, int]]] | None = None
        self._failed_passes = 0
        self.process = process_identity()
        self.ticks = 0  # how many statuses it has made
        self.plain: dict[str, PlainProgress] = {}  # by group

    def titles(self) -> dict[str, str]:
        """The names that the script knows its groups by, from PyTorch's."""
        return c10d.group_titles() | {raw: name for name, raw in reversed(self.group_names.items())}

    def begin(self, wait: Wait) -> None:
        self.waits[thread := threading.current_thread()] = wait
        self._have_waited.add(thread)

    def end(self) -> None:
        self.waits.pop(threading.current_thread(), None)

    def pass_failed(self, message: str) -> None:
        self._failed_passes += 1
        self._failure = (message, self.heads())

    def compiling_again(self) -> None:
        self._failure = None

    def status(self, in_question: bool = False) -> Status:
        """`in_question` says that another rank is blocked, and is looking for the cause."""
        self.ticks += 1
        status: Status = {
            "beat": self.ticks,
            "process": self.process,
            "heads": self.heads(),
            "reached": {n: self._reached(ledger) for n, ledger in list(self.ledgers.items())},
            "failed_passes": self._failed_passes,
        }
        if blocked := self._blocked():
            status["blocked"] = blocked
        if in_question or blocked:
            plain = self.plain.copy().items()
            status["plain"] = {name: (each.issued, each.describe()) for name, each in plain}
        if self.notes:
            status["notes"] = self.notes.copy()
        if self.left is not None:
            status["left"] = self.left
        if (failure := self._failure) and failure[1] == status["heads"]:
            status["failure"] = failure[0]
        return status

    def heads(self) -> dict[str, tuple[int, int]]:
        return {name: ledger.head for name, ledger in list(self.ledgers.items())}

    def _reached(self, ledger: Ledger) -> tuple[int, str]:
        count = ledger.cursor
        return count, self.describe(ledger, count - 1)

    def describe(self, ledger: Ledger, position: int | None) -> str:
        line = None if position is None else ledger.line(position)
        if line is None:
            return "an unchecked collective" if position is None else f"collective {position}"
        entry = line.entry
        group = title_of(entry.group, self.titles())
        words = [f"collective {position} of group {group}: {entry.describe()}"]
        words += [f"of {', '.join(entry.names[:6])}"] if entry.names else []
        words += [entry.source] if entry.source else []
        words += [f"changed by pass {name!r}" for name in entry.changed_by[:1]]
        return "  ".join(words)

    def _blocked(self) -> Blocked | None:
        thread, wait = min(self.waits.copy().items(), key=_age, default=(None, None))
        if not (thread and wait) or time.monotonic() - wait.since < _WORTH_REPORTING:
            return None
        line = None if wait.position is None else wait.ledger.line(wait.position)
        blocked: Blocked = {
            "ledger": wait.ledger.name,
            "group": wait.group,
            "position": wait.position,
            "what": self.describe(wait.ledger, wait.position),
            "timeout": wait.timeout,
            "may_be_skipped": bool(line and _may_be_skipped(line.entry, wait.ledger)),
        }
        if wait.proposal:
            blocked["proposal"] = wait.proposal
        if line and line.entry.kind == ABANDONED:
            blocked["skipped"] = line.entry.numel or 0
        if self._has_other_threads(thread):
            blocked["other_threads"] = True
        if wait.overdue:
            blocked["overdue"] = True
        if wait.broken:
            blocked["broken"] = wait.broken
        return blocked

    def _has_other_threads(self, waiting: threading.Thread) -> bool:
        """Daemons count only once they have communicated, since most libraries start some."""
        threads = [each for each in threading.enumerate() if not compat.is_native(each)]
        active = [each for each in threads if not each.daemon or each in self._have_waited]
        # Autograd's own threads work for one of ours, which waits for them.
        return len(active) > 1 or (waiting in threads and active != [waiting])
