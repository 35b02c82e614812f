"""Decides from all ranks' statuses whether a wait can still end, and who is at fault."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from comms.agreement.ledger import members_of
from comms.agreement.mismatch import DUMP_HINT, SKIP_ADVICE
from comms.agreement.status import Blocked, Status
from comms.errors import PeerError, RankMismatchError
from comms.process import is_dead
from comms.text import by_rank, name_ranks

_SHORT_TIMEOUT = 60.0  # seconds. A script that gives a side group so little may expect a timeout.
_DEFAULT_GROUP = "0"  # PyTorch's name for it


@dataclass(frozen=True)
class Verdict:
    mismatch: bool
    ranks: list[int]  # the group that disagrees, or the peers at fault
    text: str
    only_for: str = ""  # the ledger that it ends, where the job's other groups may go on

    def error(self, rank: int) -> RuntimeError:
        if not self.mismatch:
            return PeerError(self.text, self.ranks)
        if rank in self.ranks:
            return RankMismatchError(self.text)
        return PeerError(f"{name_ranks(self.ranks)} stopped: {self.text}", self.ranks)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def scope_of(ledger: str) -> str:
    """The ledger's name if it can end alone, and "" if its end is the whole job's.

    It applies to a timeout, and to a wait for a rank that has ended normally. As in stock PyTorch,
    a script may catch those errors from a plain collective on CPUs, and go on with other groups.
    A graph cannot go on, since its other groups' collectives are left unstarted. Nor can a GPU,
    whose stream is held up by the stuck kernel.
    """
    return ledger if ledger.endswith("/plain/cpu") else ""


def stuck_proposals(now: dict[int, Status], before: dict[int, Status]) -> set[str]:
    """Proposals that cannot be answered, because the ranks that wait on them hold up the others."""
    readings = _Readings(now, before)
    return {readings.waits[rank].get("proposal", "") for rank in readings.cycle()} - {""}


def diagnose(now: dict[int, Status], before: dict[int, Status]) -> Verdict | None:
    """Compares two readings taken a second apart, since either alone may be out of date."""
    readings = _Readings(now, before)
    waits = {(w["ledger"], w["position"], "broken" in w): r for r, w in readings.waits.items()}
    for find in (
        readings.dead,
        readings.failed,
        readings.skipped,
        readings.uncompiled,
        readings.gone,
    ):
        for rank in waits.values():
            if verdict := find(rank, readings.waits[rank]):
                return verdict
    if verdict := readings.deadlock():
        return verdict
    late = [wait for wait in readings.waits.values() if "overdue" in wait]
    return readings.stalled(late[0]) if late else None


def _ends_by_itself(circle: list[Blocked]) -> bool:
    """Whether a wait on a side group will soon time out, and so free the ranks that wait longer."""
    longest = max(wait["timeout"] for wait in circle)
    return any(
        wait["timeout"] <= _SHORT_TIMEOUT and wait["timeout"] < longest
        for wait in circle
        if scope_of(wait["ledger"]) and wait["group"] != _DEFAULT_GROUP
    )


class _Readings:
    def __init__(self, now: dict[int, Status], before: dict[int, Status]) -> None:
        self.now, self.before = now, before
        self._found_behind: dict[object, list[int]] = {}
        self.beating = {r for r in now if r in before and now[r]["beat"] != before[r]["beat"]}
        self.seen_dead = {rank for status in now.values() for rank in status.get("dead", [])}
        self.waits = {
            rank: now[rank]["blocked"]
            for rank in sorted(self.beating)
            if "blocked" in now[rank]
            and "blocked" in before[rank]
            and now[rank]["reached"] == before[rank]["reached"]
            and now[rank]["blocked"].get("proposal") == before[rank]["blocked"].get("proposal")
        }

    def dead(self, waiter: int, wait: Blocked) -> Verdict | None:
        silent = [r for r in self._members(wait) if r not in self.beating and not self._left(r)]
        dead = [r for r in silent if r in self.seen_dead or is_dead(self.now[r]["process"])]
        lost = any("broken" in other for other in self.waits.values())
        if not dead and lost and not any(map(self._left, self._members(wait))):
            dead = silent
        return self._blame(dead, "died", wait) if dead else None

    def failed(self, waiter: int, wait: Blocked) -> Verdict | None:
        # Ranks that all survive the same failure, as under suppress_errors, are still in step.
        own = self.now[waiter].get("failed_passes", 0)
        for rank in self._behind(wait):
            status = self.now[rank]
            if "failure" in status and status.get("failed_passes", 0) > own:
                return self._blame([rank], f"failed: {status['failure']}", wait)
        return None

    def skipped(self, waiter: int, wait: Blocked) -> Verdict | None:
        """A peer has started a collective that an exception made the waiter skip."""
        if "skipped" not in wait:
            return None
        reached = {rank: self._reached(rank, wait["ledger"]) for rank in self._behind(wait)}
        rows = {rank: last for rank, (count, last) in reached.items() if count > wait["skipped"]}
        return self._disagreement(wait, rows, SKIP_ADVICE) if rows else None

    def uncompiled(self, waiter: int, wait: Blocked) -> Verdict | None:
        """A peer is inside a plain collective on this group, and the waiter never issued it."""
        issued, unfinished = self.now[waiter].get("plain", {}).get(wait["group"], (0, None))
        rows = {}
        for rank in set(self._behind(wait)) & self.beating:
            plain = self.now[rank].get("plain", {})
            count, what = plain.get(wait["group"], (0, None))
            if what and count > issued and plain == self.before[rank].get("plain"):
                rows[rank] = what
        if not rows or unfinished or wait["position"] is None:
            return None
        advice = (
            "Only one side runs hooked code here. Either that side has skipped a plain collective, "
            f"or {name_ranks(rows)} fell back to eager, and TORCH_LOGS=recompiles,graph_breaks "
            "shows why. A DDP or FSDP2 model must be attached on all ranks or on none."
        )
        return self._disagreement(wait, rows, advice)

    def gone(self, waiter: int, wait: Blocked) -> Verdict | None:
        ranks = self._members(wait) if "broken" in wait else self._behind(wait)
        # One that failed may have started this collective, and not taken its later steps.
        failed = [rank for rank in self._members(wait) if self.now[rank].get("left")]
        gone = [rank for rank in ranks if self._left(rank)] or failed
        if not gone:
            return None
        if reason := self.now[gone[0]]["left"]:
            return self._blame(gone, f"failed: {reason}", wait)
        if wait["may_be_skipped"]:
            rows = dict.fromkeys(gone, "finished without it")
            verdict = self._disagreement(wait, rows, DUMP_HINT)
        else:
            verdict = self._blame(gone, "exited", wait)
        return replace(verdict, only_for=scope_of(wait["ledger"]))

    def cycle(self) -> list[int]:
        """Ranks that each wait for another of them."""
        stuck = {
            rank: set(self._behind(wait))
            for rank, wait in self.waits.items()
            if wait["position"] is not None and "other_threads" not in wait
        }
        while True:
            awaited = set().union(*stuck.values())
            cycle = {r: on for r, on in stuck.items() if r in awaited and on & stuck.keys()}
            if cycle == stuck:
                return list(stuck)
            stuck = cycle

    def deadlock(self) -> Verdict | None:
        stuck = self.cycle()
        if not stuck or _ends_by_itself([self.waits[rank] for rank in stuck]):
            return None
        rows = {
            r: f"{self.waits[r]['what']}, with {name_ranks(members_of(self.waits[r]['ledger']))}"
            for r in stuck
        }
        title = "ranks disagree on the order of their groups' collectives, and wait for each other"
        # Whole groups, so that a rank's error does not depend on whether it is waiting yet.
        members = {rank for r in stuck for rank in members_of(self.waits[r]["ledger"])}
        return Verdict(True, sorted(members), f"{title}\n{by_rank(rows)}\n{DUMP_HINT}")

    def stalled(self, wait: Blocked) -> Verdict:
        members = members_of(wait["ledger"])
        culprits = {r for r in members if r not in self.beating} | set(self._behind(wait))
        for _ in members:  # A rank that is itself waiting passes the blame on.
            further = {r for c in culprits & self.waits.keys() for r in self._behind(self.waits[c])}
            if further <= culprits:
                break
            culprits |= further
        idle = [rank for rank in members if rank not in self.waits]
        ranks = sorted(culprits - self.waits.keys()) or self._behind(wait) or idle or members
        what = f"stalled: no answer in {wait['timeout']:g} s"
        if unheard := [rank for rank in ranks if rank not in self.now]:
            what += f". Hooks have never run on {name_ranks(unheard)}"
        return replace(self._blame(ranks, what, wait), only_for=scope_of(wait["ledger"]))

    def _members(self, wait: Blocked) -> list[int]:
        return [rank for rank in members_of(wait["ledger"]) if rank in self.now]

    def _behind(self, wait: Blocked) -> list[int]:
        """The ranks that have not reached the awaited collective. Most ranks await the same."""
        key = (wait["ledger"], wait["position"], wait.get("proposal"))
        if key not in self._found_behind:
            self._found_behind[key] = self._find_behind(wait)
        return self._found_behind[key]

    def _find_behind(self, wait: Blocked) -> list[int]:
        if (position := wait["position"]) is None:
            return [rank for rank in self._members(wait) if rank not in self.waits]
        behind = [r for r in self._members(wait) if self._reached(r, wait["ledger"])[0] <= position]
        if proposal := wait.get("proposal"):
            with_it = {r for r, other in self.waits.items() if other.get("proposal") == proposal}
            return [rank for rank in behind if rank not in with_it]
        return behind

    def _reached(self, rank: int, ledger: str) -> tuple[int, str]:
        return self.now[rank]["reached"].get(ledger, (0, "")) if rank in self.now else (0, "")

    def _left(self, rank: int) -> bool:
        return "left" in self.now[rank]

    def _blame(self, ranks: Iterable[int], what: str, wait: Blocked) -> Verdict:
        rows = {}
        for rank in members_of(wait["ledger"]):
            count, last = self._reached(rank, wait["ledger"])
            rows[rank] = f"{last}" if count else "none"
        text = f"{name_ranks(ranks)} {what}\nThe last collective that each rank reported:\n"
        return Verdict(False, sorted(ranks), text + by_rank(rows))

    def _disagreement(self, wait: Blocked, rows: dict[int, str], advice: str) -> Verdict:
        waiting = {r: w["what"] for r, w in self.waits.items() if w["ledger"] == wait["ledger"]}
        text = f"ranks disagree on what comes next\n{by_rank(waiting | rows)}\n{advice}"
        return Verdict(True, members_of(wait["ledger"]), text)
