"""All of this rank's waits for others, and what its status says of those that last."""

import threading
import time
import weakref
from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

from comms import compat, frames
from comms.agreement.device_waits import DeviceWaits, Standstill
from comms.agreement.ledger import Ledger, rank_set_of
from comms.agreement.plan import ABANDONED, BETWEEN_TWO, Entry
from comms.agreement.stacks import Stacks, is_idle_worker, runs_the_scripts_code
from comms.agreement.status import Blocked
from comms.agreement.wait import StockWait, Wait
from comms.agreement.wait_text import some_ranks
from comms.compat import c10d
from comms.source import source_in

_WORTH_REPORTING = 0.25  # seconds; shorter waits are ordinary skew between ranks
_STOCK_WORTH_REPORTING = 1.0  # seconds. A pipeline's ranks wait for each other all the time.


def noun_for(entry: Entry) -> str:
    return "message" if entry.kind in BETWEEN_TWO else "collective"


def _may_be_skipped(entry: Entry, ledger: Ledger) -> bool:
    """Whether a peer that ends without this collective has disagreed, and not just left early."""
    return not entry.origins or (ledger.is_plain and not entry.notes)


class InNewGroup(NamedTuple):
    group: c10d.NewGroup
    since: float  # when it was first seen
    line: str


def _wait_for_new(group: c10d.NewGroup, since: float, line: str) -> Blocked:
    # With `use_local_synchronization`, a group's name is a long hash.
    title = f"the making of group {group.name[:8]!r}: new_group of {some_ranks(group.members)}"
    return {
        "ledger": f"{rank_set_of(group.awaited)}/{group.name}/new",
        "group": group.name,
        "position": None,
        "noun": "group",
        "what": f"{title}  {line}",
        "timeout": group.timeout,
        "since": since,
        "seconds": round(time.monotonic() - since, 2),
        "may_be_skipped": False,
        "stock": "host",
    }


class Waits:
    """The threads that wait fill its tables, and the monitor's thread reads them."""

    def __init__(
        self, checked: Container[str], describe: Callable[[Ledger, int | None], str]
    ) -> None:
        """`checked` has the names of the ledgers that ranks compare."""
        self._checked, self._describe = checked, describe
        self.own: dict[threading.Thread, Wait] = {}
        # By thread: the call that it is in, since when, and whether it surely waits for that.
        self.on_host: dict[int, tuple[StockWait, float, bool]] = {}
        self.on_device: dict[str, DeviceWaits] = {}  # by type of device
        self.stacks = Stacks()
        self._started, self.moved = 0, time.monotonic()  # calls so far, and when that last grew
        self._new_groups: dict[int, InNewGroup] = {}
        self._have_waited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def begin(self, wait: Wait) -> None:
        self.own[thread := threading.current_thread()] = wait
        self._have_waited.add(thread)

    def end(self) -> None:
        self.own.pop(threading.current_thread(), None)

    def note_helper(self) -> None:
        """This thread, which is not the main one, takes part in the job."""
        self._have_waited.add(threading.current_thread())
        self.stacks.helper = threading.get_ident()

    def _is_beside_the_steps(self, thread: threading.Thread) -> bool:
        is_main = thread is threading.main_thread() or thread.ident == self.stacks.thread
        return not (is_main or compat.is_native(thread))

    def note_calls(self, started: int) -> None:
        if started != self._started:
            self._started, self.moved = started, time.monotonic()

    def standstills(self) -> list[Standstill]:
        return [each.standstill() for each in self.on_device.copy().values()]

    def blocked(self, standstills: list[Standstill]) -> list[Blocked]:
        """All of this rank's waits that have lasted, the likeliest to hold up its steps first."""
        now, waits = time.monotonic(), self.own.copy().items()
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
        for ident, (call, since, is_sure) in self.on_host.copy().items():
            if now - since < _STOCK_WORTH_REPORTING:
                continue
            if thread := self._holding_up_the_steps(ident):
                wait = replace(call, since=since, is_certain=call.is_certain and is_sure)
                found.append(self._stock_wait(thread, wait, "host"))
        for ident, (group, since, line) in self.new_groups().items():
            if now - since >= _WORTH_REPORTING and self._holding_up_the_steps(ident):
                found.append(_wait_for_new(group, since, line))
        return found

    def _holding_up_the_steps(self, ident: int) -> threading.Thread | None:
        """That thread, unless the steps go on beside it, as they do beside a listener."""
        # Autograd's threads may be unknown to Python, and work for the main one.
        threads = (each for each in threading.enumerate() if each.ident == ident)
        thread = next(threads, threading.main_thread())
        is_beside = self._is_beside_the_steps(thread) and not self.stacks.waits_for_a_thread()
        return None if is_beside else thread

    def new_groups(self) -> dict[int, InNewGroup]:
        """By thread. No op is called in `new_group`, so only the stacks show such a wait."""
        known, found = self._new_groups, {}
        for ident, stack in frames.of_other_threads().items():
            if group := c10d.group_in_the_making(stack):
                is_known = ident in known and known[ident].group == group
                seen = InNewGroup(group, time.monotonic(), str(source_in(stack)))
                found[ident] = known[ident] if is_known else seen
        self._new_groups = found
        return found

    def _any_wait(
        self, thread: threading.Thread, wait: Wait | StockWait, timeout: float
    ) -> Blocked:
        # A thread that waits while the steps go on, as to save a checkpoint, holds nothing up.
        since = max(wait.since, self.moved) if self._is_beside_the_steps(thread) else wait.since
        line = None if wait.position is None else wait.ledger.line(wait.position)
        is_checked = wait.ledger.name in self._checked
        blocked: Blocked = {
            "ledger": wait.ledger.name,
            "group": wait.group,
            "position": wait.position,
            "noun": noun_for(line.entry) if line else "collective",
            "what": self._describe(wait.ledger, wait.position),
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
        if on == "host" and blocked["noun"] == "message":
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
