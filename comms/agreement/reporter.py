"""Collects this rank's state into the status that its monitor publishes."""

import weakref
from dataclasses import dataclass
from typing import Any

from comms.agreement.ledger import Ledger
from comms.agreement.mismatch import title_of
from comms.agreement.status import Status, is_long_ago
from comms.agreement.waits import Waits, noun_for
from comms.compat import c10d
from comms.process import process_identity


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


class Reporter:
    """What the model's threads tell the monitor: their ledgers, their waits and their failures."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ledgers: dict[str, Ledger] = {}
        # These only count calls, and are not compared. Each goes with its group.
        self.unchecked = weakref.WeakValueDictionary[str, Ledger]()
        self.group_names: dict[str, str] = {}  # from the mesh's names to PyTorch's
        self.waits = Waits(self.ledgers, self.describe)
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
        waits, stacks = self.waits, self.waits.stacks
        waits.note_calls(sum(unchecked.values()) + sum(n for n, _ in status["reached"].values()))
        standstills = waits.standstills()
        if blocked := waits.blocked(standstills):
            status["blocked"] = blocked
        if in_question or blocked:
            plain = self.plain.copy().items()
            status["plain"] = {name: (each.issued, each.describe()) for name, each in plain}
            status["unchecked"] = unchecked
            status["arrived"] = {n: at for each in standstills for n, at in each.arrived.items()}
            status["stands_still"] = is_long_ago(waits.moved)
            stacks.sample()
            status["compiling"] = stacks.has_compiled()
            if with_stack:
                status["stack"] = stacks.latest()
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
        words = [f"{noun_for(entry)} {position} of group {group}: {entry.describe()}"]
        words += [f"of {', '.join(entry.names[:6])}"] if entry.names else []
        words += [entry.source] if entry.source else []
        words += [f"changed by pass {name!r}" for name in entry.changed_by[:1]]
        return "  ".join(words)
