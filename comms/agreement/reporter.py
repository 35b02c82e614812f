"""Collects this rank's state into the status that its monitor publishes."""

import threading
import time
import weakref
from dataclasses import dataclass, replace
from typing import Any

from comms import compat
from comms.agreement.device_waits import DeviceWaits, Standstill
from comms.agreement.ledger import Ledger
from comms.agreement.mismatch import title_of
from comms.agreement.plan import ABANDONED, Entry
from comms.agreement.stacks import Stacks, is_idle_worker, runs_the_scripts_code
from comms.agreement.status import Blocked, Status, is_long_ago
from comms.agreement.wait import StockWait, Wait
from comms.compat import c10d
from comms.process import process_identity

_WORTH_REPORTING = 0.25  # seconds; shorter waits are ordinary skew between ranks
_STOCK_WORTH_REPORTING = 1.0  # seconds. A pipeline's ranks wait for each other all the time.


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


class Reporter:
    """What the model's threads tell the monitor: their ledgers, their waits and their failures."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ledgers: dict[str, Ledger] = {}
        # These only count calls, and are not compared. Each goes with its group.
        self.unchecked = weakref.WeakValueDictionary[str, Ledger]()
        self.group_names: dict[str, str] = {}  # from the mesh's names to PyTorch's
        self.waits: dict[threading.Thread, Wait] = {}
        # By thread: the call that it is in, since when, and whether it surely waits for that.
        self.stock_waits: dict[int, tuple[StockWait, float, bool]] = {}
        self.device_waits: dict[str, DeviceWaits] = {}  # by type of device
        self.stacks = Stacks()
        self._counts, self._moved = 0, time.monotonic()  # calls started, and when that last grew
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

    def note_helper(self) -> None:
        """This thread, which is not the main one, takes part in the job."""
        self._have_waited.add(threading.current_thread())
        self.stacks.helper = threading.get_ident()

    def _is_beside_the_steps(self, thread: threading.Thread) -> bool:
        is_main = thread is threading.main_thread() or thread.ident == self.stacks.thread
        return not (is_main or compat.is_native(thread))

    def pass_failed(self, message: str) -> None:
        self._failed_passes += 1
        self._failure = (message, self.heads())

    def compiling_again(self) -> None:
        self._failure = None

    def status(self, in_question: bool = False, with_stack: bool = False) -> Status:
        """`in_question` says that another rank is blocked, and is looking for the cause."""
        self.ticks += 1
        status: Status = {
            "beat": self.ticks,
            "process": self.process,
            "heads": self.heads(),
            "reached": {n: self._reached(ledger) for n, ledger in list(self.ledgers.items())},
            "failed_passes": self._failed_passes,
        }
        # Unlike the table's own iterators, this is safe while another thread writes.
        ledgers = (each() for each in self.unchecked.valuerefs())
        unchecked = {each.name: each.cursor for each in ledgers if each and each.cursor}
        counts = sum(unchecked.values()) + sum(count for count, _ in status["reached"].values())
        if counts != self._counts:
            self._counts, self._moved = counts, time.monotonic()
        standstills = self.standstills()
        if blocked := self.blocked(standstills):
            status["blocked"] = blocked
        if in_question or blocked:
            plain = self.plain.copy().items()
            status["plain"] = {name: (each.issued, each.describe()) for name, each in plain}
            status["unchecked"] = unchecked
            status["arrived"] = {n: at for each in standstills for n, at in each.arrived.items()}
            status["stands_still"] = is_long_ago(self._moved)
            self.stacks.sample()
            status["compiling"] = self.stacks.has_compiled()
            if with_stack:
                status["stack"] = self.stacks.latest()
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
        noun = "message" if entry.kind in ("send", "recv") else "collective"
        words = [f"{noun} {position} of group {group}: {entry.describe()}"]
        words += [f"of {', '.join(entry.names[:6])}"] if entry.names else []
        words += [entry.source] if entry.source else []
        words += [f"changed by pass {name!r}" for name in entry.changed_by[:1]]
        return "  ".join(words)

    def standstills(self) -> list[Standstill]:
        return [each.standstill() for each in self.device_waits.copy().values()]

    def blocked(self, standstills: list[Standstill]) -> list[Blocked]:
        """All of this rank's waits that have lasted, the likeliest to hold up its steps first."""
        now, waits = time.monotonic(), self.waits.copy().items()
        found = [
            self._own_wait(thread, wait)
            for thread, wait in sorted(waits, key=lambda item: item[1].since)
            if now - wait.since >= _WORTH_REPORTING
        ]
        found.sort(
            key=lambda each: ("overdue" not in each and "broken" not in each, -each["seconds"])
        )
        main = threading.main_thread()
        found += [self._stock_wait(main, w, "device") for s in standstills for w in s.awaited]
        for wait in (wait for each in standstills for wait in each.started):
            found.append(self._stock_wait(main, wait, "device"))
            found[-1]["only_started"] = True
        for ident, (call, since, is_sure) in self.stock_waits.copy().items():
            if now - since < _STOCK_WORTH_REPORTING:
                continue
            # Autograd's threads may be unknown to Python, and work for the main one.
            thread = next((each for each in threading.enumerate() if each.ident == ident), main)
            # A thread may listen for messages all through a healthy job.
            if not self._is_beside_the_steps(thread) or self.stacks.waits_for_a_thread():
                wait = replace(call, since=since, is_certain=call.is_certain and is_sure)
                found.append(self._stock_wait(thread, wait, "host"))
        return found

    def _any_wait(
        self, thread: threading.Thread, wait: Wait | StockWait, timeout: float
    ) -> Blocked:
        # A thread that waits while the steps go on, as to save a checkpoint, holds nothing up.
        since = max(wait.since, self._moved) if self._is_beside_the_steps(thread) else wait.since
        line = None if wait.position is None else wait.ledger.line(wait.position)
        is_checked = wait.ledger.name in self.ledgers
        blocked: Blocked = {
            "ledger": wait.ledger.name,
            "group": wait.group,
            "position": wait.position,
            "what": self.describe(wait.ledger, wait.position),
            "timeout": timeout,
            "since": wait.since,
            "seconds": round(time.monotonic() - since, 2),
            "may_be_skipped": bool(
                is_checked and line and _may_be_skipped(line.entry, wait.ledger)
            ),
        }
        if line and line.entry.kind == ABANDONED:
            blocked["skipped"] = line.entry.numel or 0
        if self._has_other_threads(thread):
            blocked["other_threads"] = True
        return blocked

    def _own_wait(self, thread: threading.Thread, wait: Wait) -> Blocked:
        blocked = self._any_wait(thread, wait, wait.timeout)
        if wait.proposal:
            blocked["proposal"] = wait.proposal
        if wait.overdue:
            blocked["overdue"] = True
        if wait.broken:
            blocked["broken"] = wait.broken
        return blocked

    def _stock_wait(self, thread: threading.Thread, wait: StockWait, on: str) -> Blocked:
        groups = [group for group, name in compat.groups().copy().items() if name == wait.group]
        blocked = self._any_wait(thread, wait, next(map(compat.timeout_of, groups), None) or 600.0)
        blocked["stock"] = on
        # A daemon of the script's own may be about to send its first message.
        if on == "host" and blocked["what"].startswith("message"):
            others = (each for each in threading.enumerate() if each is not thread)
            if any(each.daemon and runs_the_scripts_code(each) for each in others):
                blocked["other_threads"] = True
        if not wait.is_certain:
            blocked["uncertain"] = True
        if wait.ledger.replayed or not wait.counts_match:
            blocked["position"] = None
        return blocked

    def _has_other_threads(self, waiting: threading.Thread) -> bool:
        """Daemons count only once they have communicated, since most libraries start some."""
        threads = [each for each in threading.enumerate() if not compat.is_native(each)]
        threads = [each for each in threads if each is waiting or not is_idle_worker(each)]
        active = [each for each in threads if not each.daemon or each in self._have_waited]
        # Autograd's own threads work for one of ours, which waits for them.
        return len(active) > 1 or (waiting in threads and active != [waiting])
