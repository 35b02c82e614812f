"""Decides from all ranks' statuses whether a wait can still end, and who is at fault."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from comms.agreement.mismatch import DUMP_HINT, SKIP_ADVICE
from comms.agreement.readings import Readings
from comms.agreement.status import Blocked
from comms.agreement.wait_text import show_stacks, show_waits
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
    stuck: list[int] = field(default_factory=list)  # Their waits inside PyTorch are to be broken.
    shown: list[int] = field(default_factory=list)  # the ranks whose stacks belong in the text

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


def stuck_proposals(readings: Readings) -> set[str]:
    """Proposals that cannot be answered, because the ranks that wait on them hold up the others."""
    return {readings.waits[rank].get("proposal", "") for rank in readings.deadlocked()} - {""}


def diagnose(readings: Readings) -> Verdict | None:
    causes = _Causes(readings)
    waits = {(w["ledger"], w["position"], "broken" in w): r for r, w in readings.waits.items()}
    for find in (causes.dead, causes.failed, causes.skipped, causes.uncompiled, causes.gone):
        for rank in waits.values():
            if verdict := find(rank, readings.waits[rank]):
                return verdict
    if verdict := causes.deadlock():
        return verdict
    late = [wait for wait in readings.waits.values() if "overdue" in wait]
    return causes.stalled(late[0]) if late else None


def _ends_by_itself(circle: list[Blocked]) -> bool:
    """Whether a wait on a side group will soon time out, and so free the ranks that wait longer.

    A timeout inside PyTorch is the script's own to catch, whatever the other ranks wait for.
    """
    longest = max(wait["timeout"] for wait in circle)
    return any(
        wait["timeout"] <= _SHORT_TIMEOUT and (wait["timeout"] < longest or "stock" in wait)
        for wait in circle
        if scope_of(wait["ledger"]) and wait["group"] != _DEFAULT_GROUP
    )


class _Causes:
    """Each method looks for one cause, and gives its verdict."""

    def __init__(self, readings: Readings) -> None:
        self._readings, self._now, self._waits = readings, readings.now, readings.waits
        self._seen_dead = {rank for status in self._now.values() for rank in status.get("dead", [])}
        self._is_any_broken = any("broken" in wait for wait in self._waits.values())

    def dead(self, waiter: int, wait: Blocked) -> Verdict | None:
        readings, members = self._readings, self._members(wait)
        silent = [r for r in members if r not in readings.beating and not readings.has_left(r)]
        dead = [r for r in silent if r in self._seen_dead or is_dead(self._now[r]["process"])]
        if not dead and self._is_any_broken and not any(map(readings.has_left, members)):
            dead = silent
        # The whole group is stuck, also a rank whose wait is too young to be in the readings.
        return replace(self._blame(dead, "died", wait), stuck=members) if dead else None

    def failed(self, waiter: int, wait: Blocked) -> Verdict | None:
        # Ranks that all survive the same failure, as under suppress_errors, are still in step.
        own = self._now[waiter].get("failed_passes", 0)
        for rank in self._behind(wait) if "stock" not in wait else ():
            status = self._now[rank]
            if "failure" in status and status.get("failed_passes", 0) > own:
                return self._blame([rank], f"failed: {status['failure']}", wait)
        return None

    def skipped(self, waiter: int, wait: Blocked) -> Verdict | None:
        """A peer has started a collective that an exception made the waiter skip."""
        if "skipped" not in wait:
            return None
        reached = {
            r: self._now[r]["reached"].get(wait["ledger"], (0, "")) for r in self._behind(wait)
        }
        rows = {rank: last for rank, (count, last) in reached.items() if count > wait["skipped"]}
        return self._disagreement(wait, rows, SKIP_ADVICE) if rows else None

    def uncompiled(self, waiter: int, wait: Blocked) -> Verdict | None:
        """A peer is inside a plain collective on this group, and the waiter never issued it."""
        issued, unfinished = self._now[waiter].get("plain", {}).get(wait["group"], (0, None))
        if unfinished or wait["position"] is None or "stock" in wait:
            return None
        rows = {}
        for rank in set(self._behind(wait)) & self._readings.beating:
            plain = self._now[rank].get("plain", {})
            count, what = plain.get(wait["group"], (0, None))
            if what and count > issued and plain == self._readings.before[rank].get("plain"):
                rows[rank] = what
        if not rows:
            return None
        advice = (
            "Only one side runs hooked code here. Either that side has skipped a plain collective, "
            f"or {name_ranks(rows)} fell back to eager, and TORCH_LOGS=recompiles,graph_breaks "
            "shows why. A DDP or FSDP2 model must be attached on all ranks or on none."
        )
        return self._disagreement(wait, rows, advice)

    def gone(self, waiter: int, wait: Blocked) -> Verdict | None:
        # A rank that has closed its job may go on with plain PyTorch. Gloo tells when it exits.
        if wait.get("stock") == "host":
            return None
        ranks = self._members(wait) if "broken" in wait else self._behind(wait)
        # One that failed may have started this collective, and not taken its later steps.
        failed = [rank for rank in self._members(wait) if self._now[rank].get("left")]
        gone = [rank for rank in ranks if self._readings.has_left(rank)] or failed
        if not gone:
            return None
        if reason := self._now[gone[0]]["left"]:
            return self._blame(gone, f"failed: {reason}", wait)
        if wait["may_be_skipped"]:
            rows = dict.fromkeys(gone, "finished without it")
            verdict = self._disagreement(wait, rows, DUMP_HINT)
        else:
            verdict = self._blame(gone, "exited", wait)
        return replace(verdict, only_for=scope_of(wait["ledger"]))

    def deadlock(self) -> Verdict | None:
        readings = self._readings
        stuck = readings.deadlocked()
        if not stuck or _ends_by_itself(circle := [self._waits[rank] for rank in stuck]):
            return None
        has_messages = any(wait["noun"] == "message" for wait in circle)
        calls = "sends, receives and collectives" if has_messages else "groups' collectives"
        title = f"ranks disagree on the order of their {calls}, and wait for each other"
        lines = [title, show_waits(readings, stuck), *show_stacks(readings, stuck)]
        if any("/plain/" not in wait["ledger"] for wait in circle):
            lines.append(DUMP_HINT)
        # Whole groups, so that a rank's error does not depend on whether it is waiting yet.
        members = sorted({rank for wait in circle for rank in readings.members(wait)})
        return Verdict(True, members, "\n".join(lines), stuck=members, shown=stuck)

    def stalled(self, wait: Blocked) -> Verdict:
        readings = self._readings
        members = readings.members(wait)
        silent = [rank for rank in members if rank not in readings.beating]
        _, absent = readings.follow(readings.behind(wait))
        idle = [rank for rank in members if rank not in self._waits]
        ranks = sorted({*silent, *absent}) or self._behind(wait) or idle or members
        what = f"stalled: no answer in {wait['timeout']:g} s"
        if unheard := [rank for rank in ranks if rank not in self._now]:
            what += f". Hooks have never run on {name_ranks(unheard)}"
        verdict = self._blame(ranks, what, wait)
        text = "\n".join([verdict.text, *show_stacks(readings, ranks)])
        shown = [rank for rank in ranks if rank in readings.beating]
        return Verdict(False, ranks, text, scope_of(wait["ledger"]), shown=shown)

    def _members(self, wait: Blocked) -> list[int]:
        return [rank for rank in self._readings.members(wait) if rank in self._now]

    def _behind(self, wait: Blocked) -> list[int]:
        return [rank for rank in self._readings.behind(wait) if rank in self._now]

    def _waiting_on(self, wait: Blocked) -> list[int]:
        return [rank for rank, each in self._waits.items() if each["ledger"] == wait["ledger"]]

    def _blame(self, ranks: list[int], what: str, wait: Blocked) -> Verdict:
        stuck = self._waiting_on(wait)
        waiters, _ = self._readings.follow(stuck)
        rows = show_waits(self._readings, waiters, [r for r in ranks if r not in waiters])
        return Verdict(False, ranks, f"{name_ranks(ranks)} {what}\n{rows}", stuck=stuck)

    def _disagreement(self, wait: Blocked, rows: dict[int, str], advice: str) -> Verdict:
        waiting = {rank: self._waits[rank]["what"] for rank in self._waiting_on(wait)}
        text = f"ranks disagree on what comes next\n{by_rank(waiting | rows)}\n{advice}"
        return Verdict(True, self._readings.members(wait), text)
