"""The background thread that votes, audits and watches for this rank."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from comms.agreement import mismatch
from comms.agreement.announcer import Announcer
from comms.agreement.diagnosis import Verdict, diagnose, stuck_proposals
from comms.agreement.forms import Negotiator, refuse
from comms.agreement.ledger import Ledger, members_of
from comms.agreement.neighbours import Audit, LocalProcesses
from comms.agreement.readings import Readings
from comms.agreement.reporter import Reporter
from comms.agreement.status import Status, is_long
from comms.agreement.store import JobStore
from comms.agreement.votes import Ballots
from comms.polling import spacing, wait_briefly
from comms.text import log, name_ranks, warn_once

TICK = 0.5  # seconds between statuses
_READINGS_APART = 2.2  # ticks, so that every live rank's status has changed
_MOST_READINGS = 5  # of one inquiry, after its first
_STORE_CLOSES = "rank 0 hosted it, and has finished"
_WITHOUT_MONITORS = (
    "The job goes on. Ranks are still checked on Gloo with CPU tensors, but no longer on other "
    "backends. Late ranks and drift are no longer looked for, and a hang names no absent rank"
)


@dataclass
class _Inquiry:
    first: dict[int, Status]
    read_at: float
    readings_left: int = _MOST_READINGS


class Monitor:
    """A thread that casts this rank's votes, publishes its status, and watches its neighbours.

    A tick costs two calls to the store: it looks for a notification, and writes the status. All
    else happens after a notification, or at intervals that grow with the job.
    """

    def __init__(
        self, store: dist.Store, reporter: Reporter, size: int, on_rank_zero: bool
    ) -> None:
        self._wanted: Callable[[], bool] = lambda: True
        self._stopping = False
        self.store = JobStore(store, self._is_running, not on_rank_zero)
        self.verdict: Verdict | None = None
        self.on_verdict: Callable[[Verdict], None] = lambda verdict: None
        self.on_tick: Callable[[], None] = lambda: None
        self.on_notified: Callable[[], None] = lambda: None
        self.on_neighbours: Callable[[dict[int, Status]], None] = lambda neighbours: None
        # Gets readings that gave no verdict, and whether they are the inquiry's last. It returns
        # True if it wants another, with stacks.
        self.on_readings: Callable[[Readings, bool], bool] = lambda readings, is_last: False
        self.announcer = Announcer(self.store, reporter.rank)
        self.ticked = time.monotonic()  # It stands still while a request to the store hangs.
        self._notices = 0  # verdicts for single groups that this rank has read
        self.has_stopped = False  # No vote, answer or diagnosis will come any more.
        self.on_rank_zero = on_rank_zero  # The store seems to live in that rank's process.
        self._reporter = reporter
        self._rank, self._size = reporter.rank, size
        self._ballots: dict[str, Ballots] = {}
        self._negotiators: dict[str, Negotiator] = {}
        self.same_host = LocalProcesses(self.store, reporter.rank, reporter.process)
        self._audit = Audit(self.store, reporter.rank)
        self._stop_reason = ""  # why a peer has told all monitors to stop
        self._store_closes_by = 0.0
        self._asked = self._next_look = self._next_audit = self._last_inquiry = 0.0
        self._stacks_wanted = 0.0
        self._suspected: tuple[str, str] | None = None
        self._inquiry: _Inquiry | None = None
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self.store.publish(self._rank, reporter.status())
        self.store.notify()

    def start(self, wanted: Callable[[], bool]) -> None:
        """Run until `stop`, or until `wanted` says that the process group is gone."""
        self._wanted = wanted
        if self.has_stopped:
            return
        self._thread = threading.Thread(target=self._run, name="disthooks-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread:
            self._thread.join(timeout=8)
        # Rank 0 is keeping its store open for us. The script's next group must not connect to it.
        if (seconds := self._store_closes_by - time.monotonic()) > 0:
            wait_briefly(lambda: not self.store.has_server(), seconds)

    def nudge(self) -> None:
        """Wakes the monitor, because this rank has a vote to cast or a proposal to make."""
        self._asked = time.monotonic()
        self._wake.set()

    def hurry(self) -> None:
        """Has the monitor poll sooner, as a waiting thread's peer may need this rank's vote."""
        if time.monotonic() >= self._next_look:
            self._wake.set()

    def suspect(self, name: str, evidence: str) -> None:
        """Raise the alarm about a mismatch that a transport has seen."""
        self._suspected = (name, evidence)
        self._wake.set()

    def lose_store(self, cause: object) -> None:
        self.store.is_lost = self.has_stopped = True
        # A rank 0 that has finished takes its store along. That matters only if the job goes on.
        heads = self._reporter.heads()
        while self.on_rank_zero and self._is_running() and self._reporter.heads() == heads:
            time.sleep(TICK / 10)
        if self._is_running():
            first_line = str(cause).partition("\n")[0]
            warn_once(f"the job's store is gone ({first_line}). {_WITHOUT_MONITORS}")

    def _is_running(self) -> bool:
        return not self._stopping and self._wanted()

    def _run(self) -> None:
        next_tick = 0.0
        try:
            while self._is_running() and not self._stop_reason:
                self.poll()
                if time.monotonic() >= next_tick:
                    self.tick()
                    self.on_tick()
                    self.announcer.tick(4 * TICK)
                    next_tick = time.monotonic() + TICK
                self._wake.wait(max(next_tick - time.monotonic(), 0))
                self._wake.clear()
            if self._stop_reason == _STORE_CLOSES:
                self.store.add("closed", 1)
                self.lose_store(_STORE_CLOSES)
            elif not self._stop_reason:
                self._finish()
        except dist.DistError as error:
            self.lose_store(error)
        except Exception:
            log.warning("disthooks: the monitor failed. %s", _WITHOUT_MONITORS, exc_info=True)
            with contextlib.suppress(dist.DistError):  # The others must not wait for its votes.
                self._stop_all("a monitor has failed")
        finally:
            self.has_stopped = True
            self.announcer.close()

    def _stop_all(self, reason: str) -> None:
        self.store.pin("stop", reason)
        self.store.notify()

    def poll(self) -> None:
        """Casts and counts votes, and looks for an alarm. A waiting rank needs these promptly."""
        inquiries, stack_requests = self.store.inquiries, self.store.stack_requests
        notified, now = self.store.was_notified(), time.monotonic()
        self._next_look = now + min(spacing(self._size), (now - self._asked) / 2)
        if self.store.inquiries != inquiries:
            self._last_inquiry = now
        if self.store.stack_requests != stack_requests:
            self._stacks_wanted = now
        if notified:
            self._read_changes()
        if self.verdict:
            return
        for name, ledger in list(self._reporter.ledgers.items()):
            unread = notified or name not in self._ballots
            if name not in self._ballots:
                self._ballots[name] = Ballots(self.store, ledger, self._rank)
            if name not in self._negotiators:
                self._negotiators[name] = Negotiator(self.store, ledger)
            self._negotiators[name].poll(unread)
            if (position := self._ballots[name].poll(unread)) is not None:
                self._suspected = (name, f"they differ at or before collective {position}")
        if notified or self._suspected:
            self._handle_alarm()

    def _read_changes(self) -> None:
        if self.store.follow():
            for ballots in self._ballots.values():
                ballots.restart()
            self._negotiators.clear()
            self._notices = 0
            self.store.publish(self._rank, self._reporter.status())
        self.same_host.refresh()
        self._stop_reason = self.store.read("stop") or ""
        if self._stop_reason == _STORE_CLOSES and self._rank:
            self._store_closes_by = time.monotonic() + 1.2 * TICK
        while notice := self.store.read(f"notice/{self._notices + 1}"):
            self._notices += 1
            self.on_verdict(Verdict(**notice))
        self.on_notified()

    def tick(self) -> None:
        now = self.ticked = time.monotonic()
        lately = now - 2 * _READINGS_APART * TICK
        in_question = self._last_inquiry > lately
        status = self._reporter.status(in_question, with_stack=self._stacks_wanted > lately)
        if "blocked" in status or in_question:
            status["dead"], status["inquiries"] = self.same_host.dead(), self.store.inquiries
        self.store.publish(self._rank, status)
        if self.verdict:
            return
        if now >= self._next_audit:
            self._next_audit = now + spacing(self._size)
            ledgers = list(self._reporter.ledgers.values())
            if found := self._audit.run(ledgers, neighbours := self._audit.neighbours(ledgers)):
                self.suspect(*found)
            self.on_neighbours(neighbours)
        self._investigate(status)

    def _investigate(self, status: Status) -> None:
        """Diagnoses a wait, from readings of all statuses. One rank a second may begin that."""
        now, inquiry = time.monotonic(), self._inquiry
        if "blocked" not in status:
            self._inquiry = None
        elif inquiry is None:
            # Only a rank that has waited for long reports that, so it goes first.
            ticks = 1 if any(map(is_long, status["blocked"])) else 2
            if now - self._last_inquiry >= ticks * TICK and self.store.begin_inquiry():
                self._inquiry, self._last_inquiry = _Inquiry(self._all_statuses(), now), now
        elif now - inquiry.read_at >= _READINGS_APART * TICK:
            inquiry.read_at, inquiry.readings_left = now, inquiry.readings_left - 1
            readings = Readings(self._all_statuses(), inquiry.first)
            if self._judge(readings, inquiry) and inquiry.readings_left:
                self.store.ask_for_stacks()
            else:
                self._inquiry = None

    def _judge(self, readings: Readings, inquiry: _Inquiry) -> bool:
        """Acts on what the readings show. True if that must wait for a reading with stacks."""
        if stuck := stuck_proposals(readings):
            for proposal in stuck:
                refuse(self.store, proposal)
            return False
        if not (verdict := diagnose(readings)):
            return self.on_readings(readings, not inquiry.readings_left)
        has_asked = inquiry.readings_left < _MOST_READINGS - 1
        if not (has_asked or all("stack" in readings.now[rank] for rank in verdict.shown)):
            return True
        if verdict.only_for:
            self.store.write(f"notice/{self.store.add('notices', 1)}", verdict.to_json())
            self.store.notify()
        else:
            self.store.swap("alarm", None, {"verdict": verdict.to_json()})
            self.store.notify()
            self._handle_alarm()
        return False

    def _all_statuses(self) -> dict[int, Status]:
        return self.store.statuses(range(self._size))

    def _handle_alarm(self) -> None:
        if self._suspected:
            name, evidence = self._suspected
            mine = {"ledger": name, "evidence": evidence, "by": self._rank}
            alarm = self.store.swap("alarm", None, mine)
            self.store.notify()
        else:
            alarm = self.store.read("alarm")
        if not isinstance(alarm, dict):
            return
        verdict = Verdict(**alarm["verdict"]) if "verdict" in alarm else self._compare(alarm)
        self.store.pin("alarm", {"verdict": verdict.to_json()})
        # The store dies with its host, so the host raises only once the others know.
        self.store.add("informed", 1)
        if self.on_rank_zero and self._rank == 0:
            wait_briefly(lambda: self.store.add("informed", 0) >= self._size, 2 * TICK)
        self.verdict = verdict
        self.on_verdict(verdict)

    def _compare(self, alarm: dict[str, Any]) -> Verdict:
        """Finds the first mismatch. The rank that raised the alarm reads all members' reports."""
        members, store = members_of(alarm["ledger"]), self.store
        text, is_member = None, self._rank in members
        if is_member:
            ledger = self._reporter.ledgers.get(alarm["ledger"]) or Ledger(alarm["ledger"])
            reports = store.ask("reports", members, self._rank, mismatch.report(ledger))
        if is_member and alarm["by"] == self._rank:
            wait_briefly(reports.is_answered, 4 * TICK)
            text = mismatch.explain(reports.answers(), self._reporter.titles())
        elif wait_briefly(lambda: "verdict" in (store.read("alarm") or {}), 8 * TICK, TICK):
            return Verdict(**store.read("alarm")["verdict"])
        vague = f"{name_ranks(members)} disagree on their collectives: {alarm['evidence']}"
        return Verdict(True, members, text or f"{vague}\n{mismatch.DUMP_HINT}")

    def _finish(self) -> None:
        """Runs a last tick, so that a mismatch in the job's last steps is still found."""
        self._reporter.left, self._next_audit = self._reporter.left or "", 0.0
        self.poll()
        self.tick()
        self.poll()
        self.announcer.tick(0)
        self.store.add("closed", 1)
        # PyTorch prints a stack trace on each rank that asks a store which has gone.
        if self.on_rank_zero and self._rank == 0:
            self._stop_all(_STORE_CLOSES)
            deadline = time.monotonic() + 3 * TICK
            while self.store.add("closed", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.005)
