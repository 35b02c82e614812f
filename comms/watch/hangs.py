"""Says once who is behind a long wait. The job goes on, unless the monitors reach a verdict."""

import threading
from time import monotonic
from typing import Any

from comms.agreement import monitor
from comms.agreement.diagnosis import Verdict
from comms.agreement.ledger import members_of
from comms.agreement.readings import Readings
from comms.agreement.status import Blocked, is_long
from comms.agreement.wait_text import place_of
from comms.job import state
from comms.job.job import Attachment, Job
from comms.text import log, name_ranks, optional
from comms.watch import profile
from comms.watch.hang_text import BUSY, COMPILING, LongWait, explain, long_waiters

_NEAR_TIMEOUT = 0.9  # of the timeout. Any wait is reported by then, while it still can be.
_LONGER = 2.0  # times its longest so far, for a known pause to be reported again
_MOST_PAUSES, _MOST_PLACES = 64, 256
_SILENT_TICKS = 20  # after which the monitor counts as stuck in a request to the store
_GOES_ON = "The job goes on waiting."


class Hangs(Attachment):
    """Whichever waiting rank reads all statuses does the reporting, so none has to be well."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._open: dict[str, tuple[float, str]] = {}  # findings: this rank's wait, and their text
        self._told_alone: set[str] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._stand_in, name="disthooks-hangs", daemon=True)
        if job.monitor:
            job.monitor.on_readings = self._examine
            self._thread.start()

    def _examine(self, readings: Readings, is_last: bool) -> bool:
        with optional("explaining a long wait"):
            if self.job.rank not in (long := long_waiters(readings)):
                return False
            if not (found := explain(readings, long)):
                return False
            if found.cause == COMPILING and found.seconds < _NEAR_TIMEOUT * found.timeout:
                return False
            # A silent rank is given all of the inquiry's readings, as it may only hold the GIL.
            if not (found.is_complete or is_last):
                return True
            self._report(found, readings, long)
        return False

    def _report(self, found: LongWait, readings: Readings, long: list[int]) -> None:
        """The store lists the job's pauses: where, how long at most, and the latest wait there."""
        assert self.job.monitor
        store, rank = self.job.monitor.store, self.job.rank
        waits = {f"{each} {readings.waits[each]['since']}": each for each in long}
        known: list[dict[str, Any]] = (before := store.read("pauses")) or []
        # Within one wait, a rank that wakes up is no news, but one that freezes is.
        same = (each for each in known if found.cause in (each["cause"], BUSY))
        pause = next((each for each in same if each["wait"] in waits), None)
        if is_new := pause is None:
            pause = next((each for each in known if found.places & {*each["places"]}), None)
        others = [each for each in known if each is not pause][1 - _MOST_PAUSES :]
        first = {"key": f"pause {min(found.places)}", "cause": found.cause, "seconds": 0}
        pause = dict(pause or first)
        if is_new:
            pause["wait"] = next(key for key, each in waits.items() if each == rank)
            pause["due"] = min(_LONGER * pause["seconds"], _NEAR_TIMEOUT * found.timeout)
        pause["places"] = sorted(found.places.union(pause.get("places", ())))[:_MOST_PLACES]
        pause["seconds"] = max(pause["seconds"], found.seconds)
        if is_due := pause["due"] is not None and found.seconds >= pause["due"]:
            pause["due"] = None
        if store.swap("pauses", before, [*others, pause]) != [*others, pause]:
            return
        if is_new or is_due:  # A kill during a known pause must leave it in the profile too.
            self._keep(pause["key"], readings.waits[rank], found.text)
        if is_due:
            self.job.monitor.announcer.say(f"{found.text}\n{_GOES_ON}")

    def _keep(self, key: str, wait: Blocked, text: str) -> None:
        self._open[key] = wait["since"], text
        profile.keep_finding(self.job, key, "hang", text)

    def _own_waits(self) -> list[Blocked]:
        waits = self.job.reporter.waits
        return waits.blocked(waits.standstills())

    def _note_ends(self) -> None:
        waits = {each["since"] for each in self._own_waits()}
        for key, (since, text) in self._open.copy().items():
            if since not in waits and not self.job.verdict:
                self._open.pop(key, None)
                ended = f"This wait ended after about {monotonic() - since:.0f} s."
                profile.keep_finding(self.job, key, "pause", f"{text}\n{ended}")

    def _stand_in(self) -> None:
        """A thread of its own, since a store that hangs holds up the monitor's."""
        assert self.job.monitor
        while not self._closed.wait(2 * monitor.TICK) and not self.job.verdict:
            with optional("explaining a long wait"):
                if self._open:
                    self._note_ends()
                is_stuck = monotonic() - self.job.monitor.ticked > _SILENT_TICKS * monitor.TICK
                if is_stuck or self.job.monitor.has_stopped:
                    self._report_alone()

    def _report_alone(self) -> None:
        job = self.job
        assert job.monitor
        wait = next(filter(is_long, self._own_waits()), None)
        if wait is None or "only_started" in wait:
            return
        waited = f"rank {job.rank} has waited {wait['seconds']:.0f} s in {wait['what']}"
        dead = sorted({*job.monitor.same_host.dead()} & {*members_of(wait["ledger"])})
        if dead and wait.get("stock") == "device":
            text = f"{name_ranks(dead)} died or exited\n  {waited}"
            job.accept(Verdict(False, dead, text, stuck=[job.rank]))
        elif (place := place_of(wait)) not in self._told_alone:
            self._told_alone.add(place)
            why = "The other ranks cannot be asked, since the job's store does not answer."
            if job.monitor.on_rank_zero:
                why += " Rank 0 hosts it, and so is dead, frozen or out of reach."
            self._keep(f"alone {place}", wait, f"{waited}\n{why}")
            log.warning("disthooks: %s\n%s\n%s", waited, why, _GOES_ON)

    def finish(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(timeout=2)
        if self._open and not self.job.reporter.left:
            self._note_ends()


state.FROM_THE_START.append(Hangs)
