"""The ranks that a monitor watches: those on its host, and its two neighbours in each group."""

from collections.abc import Sequence

from comms.agreement.ledger import Ledger
from comms.agreement.plan import digest
from comms.agreement.question import Question
from comms.agreement.status import Status
from comms.agreement.store import JobStore
from comms.process import is_dead


class LocalProcesses:
    """The job's processes on this host. A death can be seen for certain only from the same host."""

    def __init__(self, store: JobStore, rank: int, process: list[str]) -> None:
        self.processes = {rank: process}  # by rank
        self._question = Question(store.shared, f"host/{digest(process[0])}", ())
        if process[0]:
            self._question.answer(rank, process)

    def refresh(self) -> None:
        """Adds the ranks that have joined. Those of the job's earlier attempts are dead by now."""
        answers = self._question.answers().items()
        new = ((rank, each) for rank, each in answers if self.processes.get(rank) != each)
        self.processes = self.processes | {rank: each for rank, each in new if not is_dead(each)}

    def dead(self) -> list[int]:
        return [rank for rank, process in self.processes.items() if is_dead(process)]


class Audit:
    """Compares hashes with the ranks on either side. Around a ring, that compares everyone."""

    def __init__(self, store: JobStore, rank: int) -> None:
        self._store, self._rank = store, rank
        self._claims: dict[tuple[str, int], tuple[int, int]] = {}  # their heads, still to compare

    def neighbours(self, ledgers: Sequence[Ledger]) -> dict[int, Status]:
        peers = {peer for ledger in ledgers for peer in self._beside(ledger.members)}
        return self._store.statuses(sorted(peers))

    def run(self, ledgers: Sequence[Ledger], statuses: dict[int, Status]) -> tuple[str, str] | None:
        """The name of a ledger on which a neighbour differs, and the evidence."""
        pairs = [(ledger, peer) for ledger in ledgers for peer in self._beside(ledger.members)]
        for ledger, peer in pairs:
            if count := self._differs_within(ledger, peer, statuses.get(peer)):
                return ledger.name, f"they differ before collective {count}"
        return None

    def _differs_within(self, ledger: Ledger, peer: int, status: Status | None) -> int | None:
        key = (ledger.name, peer)
        latest = status["heads"].get(ledger.name) if status else None
        # A claim from ahead of this rank is kept until this rank gets there.
        for claim in (self._claims.pop(key, None), latest):
            if claim and claim[0] > ledger.head[0]:
                self._claims.setdefault(key, claim)
            elif claim and (line := ledger.line(claim[0] - 1)) and line.hash != claim[1]:
                return claim[0]
        return None

    def _beside(self, members: Sequence[int]) -> set[int]:
        index = members.index(self._rank)
        return {members[index - 1], members[(index + 1) % len(members)]}
