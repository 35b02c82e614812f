"""Who waits for whom, from two readings of all ranks' statuses."""

from collections.abc import Iterable

from comms.agreement.ledger import members_of
from comms.agreement.status import Blocked, Status

# Seconds after which a wait that we only watch can be part of a deadlock. It may be a long transfer
# that needs no absent rank, as a broadcast can be.
STOCK_PATIENCE = 10.0


class Readings:
    """The two are taken a second or more apart, since either alone may be out of date."""

    def __init__(self, now: dict[int, Status], before: dict[int, Status]) -> None:
        self.now, self.before = now, before
        self._found_behind: dict[object, list[int]] = {}
        self._members: dict[str, list[int]] = {}
        self.beating = {r for r in now if r in before and now[r]["beat"] != before[r]["beat"]}
        # For each rank that is blocked, the waits that were there in both readings.
        self.all_waits = {r: waits for r in sorted(self.beating) if (waits := self._lasting(r))}
        chosen = ((rank, self._choose(waits)) for rank, waits in self.all_waits.items())
        self.waits = {rank: wait for rank, wait in chosen if wait}

    def _lasting(self, rank: int) -> list[Blocked]:
        earlier = self.before[rank].get("blocked", [])
        began, proposals = {w["since"] for w in earlier}, {w.get("proposal") for w in earlier}
        return [
            wait
            for wait in self.now[rank].get("blocked", [])
            if wait["since"] in began
            or (wait.get("proposal") in proposals and self._is_still(rank))
        ]

    def _is_still(self, rank: int) -> bool:
        now, before = self.now[rank], self.before[rank]
        return all(now.get(counts) == before.get(counts) for counts in ("reached", "unchecked"))

    def _choose(self, waits: list[Blocked]) -> Blocked | None:
        """A wait whose peers have all come is often just queued behind one whose peers have not."""
        telling = (w for w in waits if "overdue" in w or "broken" in w or self.behind(w))
        return next(telling, None) or next((w for w in waits if "only_started" not in w), None)

    def members(self, wait: Blocked) -> list[int]:
        if (ledger := wait["ledger"]) not in self._members:
            self._members[ledger] = members_of(ledger)
        return self._members[ledger]

    def behind(self, wait: Blocked) -> list[int]:
        """The ranks that have not reached the awaited collective. Most ranks await the same."""
        key = (wait["ledger"], wait["position"], wait.get("proposal"), wait.get("stock"))
        if key not in self._found_behind:
            self._found_behind[key] = self._find_behind(wait)
        return self._found_behind[key]

    def _find_behind(self, wait: Blocked) -> list[int]:
        members, ledger = self.members(wait), wait["ledger"]
        if (position := wait["position"]) is None:
            live = (rank for rank in members if rank in self.beating)
            waits = ((rank, each) for rank in live for each in self.now[rank].get("blocked", ()))
            present = {rank for rank, each in waits if each["ledger"] == ledger}
            return [rank for rank in members if rank not in present]
        count = self.arrived if wait.get("stock") == "device" else self.started
        behind = [rank for rank in members if count(rank, ledger) <= position]
        if proposal := wait.get("proposal"):
            waits = ((r, each) for r in behind for each in self.all_waits.get(r, ()))
            with_it = {rank for rank, each in waits if each.get("proposal") == proposal}
            return [rank for rank in behind if rank not in with_it]
        return behind

    def started(self, rank: int, ledger: str) -> int:
        if not (status := self.now.get(rank)):
            return 0
        checked, _ = status["reached"].get(ledger, (0, ""))
        return checked or status.get("unchecked", {}).get(ledger, 0)

    def arrived(self, rank: int, ledger: str) -> int:
        """How many of the calls that its host has started its GPU has started too."""
        held_back = self.now[rank].get("arrived", {}) if rank in self.now else {}
        return held_back.get(ledger, self.started(rank, ledger))

    def has_left(self, rank: int) -> bool:
        return rank in self.now and "left" in self.now[rank]

    def follow(self, waiters: Iterable[int]) -> tuple[list[int], list[int]]:
        """Follows chains of waiting. Gives the ranks on them that wait, and those that do not."""
        found, seen = list(waiters), set[int]()
        known = set(found)
        for rank in found:  # The list grows on the way.
            if rank in self.waits and id(behind := self.behind(self.waits[rank])) not in seen:
                seen.add(id(behind))
                found += [each for each in behind if each not in known]
                known.update(behind)
        return sorted(known & self.waits.keys()), sorted(known - self.waits.keys())

    def circle(self, waiters: Iterable[int]) -> list[int]:
        """Those of the ranks that each wait for another of them."""
        return self._circle({rank: set(self.behind(self.waits[rank])) for rank in waiters})

    def deadlocked(self) -> list[int]:
        """Ranks in a circle that nothing else can end."""
        stuck, watched = {}, set()
        for rank, wait in self.waits.items():
            may_end = wait["position"] is None or "other_threads" in wait or "broken" in wait
            if may_end or not self._is_still(rank):
                continue
            if "stock" not in wait:
                stuck[rank] = set(self.behind(wait))
            elif "uncertain" not in wait and wait["seconds"] >= STOCK_PATIENCE:
                stuck[rank] = {peer for each in self.all_waits[rank] for peer in self.behind(each)}
                watched.add(rank)
        # Any one absent rank may be all that a watched wait needs, so each of them must be stuck.
        while free := [
            rank
            for rank, on in stuck.items()
            if not on & stuck.keys() or (rank in watched and not on <= stuck.keys())
        ]:
            stuck = {rank: stuck[rank] for rank in stuck.keys() - free}
        return self._circle(stuck)

    def _circle(self, stuck: dict[int, set[int]]) -> list[int]:
        while True:
            awaited = set().union(*stuck.values())
            circle = {r: on for r, on in stuck.items() if r in awaited and on & stuck.keys()}
            if len(circle) == len(stuck):
                return sorted(stuck)
            stuck = circle
