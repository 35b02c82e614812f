"""Lets ranks settle on a form for their next collectives, before any of them is announced.

Ranks that run the same program may still group its collectives differently, because their graphs
differ. So on a graph's first run, a rank that has regrouped them proposes its form. If the group
refuses it, the rank falls back to one that all share. The vote on each collective still follows.
"""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from comms.agreement.board import Board

if TYPE_CHECKING:
    from comms.agreement.ledger import Ledger

# What a proposal is about.
PROGRAM = "program"  # how a graph has merged, bucketed and ordered the program's own collectives
GRADIENTS = "gradients"  # the buckets in which a backward graph averages gradients
LEFTOVERS = "leftovers"  # the next bucket of those that are averaged when the backward pass ends
_KEPT = 64  # A job may propose in every step, so the store holds only the latest proposals.


@dataclass
class Proposal:
    topic: str
    position: int
    digest: int | None  # None refuses whatever the others propose
    round: int = 0
    # True or False. For leftovers, it may be the entry that a peer has already announced.
    answer: Any = None

    def key(self, ledger: str) -> str:
        return f"form/{ledger}/{self.topic}/{self.position}/{self.round}"


class Forms:
    """What one ledger's thread has proposed, and the forms that it has taken on."""

    def __init__(self) -> None:
        self.proposals: deque[Proposal] = deque()
        self.regrouped_until = 0  # the position behind the last collective in a regrouped form
        self.gradients: deque[tuple[int, int]] = deque(maxlen=1024)  # positions and digests


def refuse(board: Board, key: str) -> None:
    board.swap(f"{key}/answer", None, False)


class Negotiator:
    """The monitor's side. The first answer that any rank writes holds for all.

    A rank that has gone past the position without a proposal is bound to its form, and so answers
    at once for the whole group.
    """

    def __init__(self, board: Board, ledger: "Ledger") -> None:
        self._board, self._ledger = board, ledger
        self._requests = f"proposals/{ledger.name}"
        self._requests_read = 0
        self._asked: list[Proposal] = []
        self._cast: dict[str, int | None] = {}

    def poll(self) -> None:
        # First, since the ledger's thread may move on as soon as it has an answer.
        for proposal in list(proposals := self._ledger.forms.proposals):
            if (answer := self._put(proposal)) is not None:
                proposal.answer = answer
                proposals.remove(proposal)
        while request := self._board.read(self._request_key(self._requests_read + 1)):
            if request[0] <= self._requests_read:
                break
            self._requests_read += 1
            if request[0] == self._requests_read:  # Or it was overwritten, long after its answer.
                self._asked.append(Proposal(*request[1:]))
        self._asked = [proposal for proposal in self._asked if not self._answer(proposal)]

    def _request_key(self, number: int) -> str:
        return f"{self._requests}/{number % (_KEPT // 2)}"

    def _put(self, mine: Proposal) -> Any:
        board, key = self._board, mine.key(self._ledger.name)
        if key not in self._cast:
            self._cast[key] = mine.digest
            if mine.digest is None or board.swap(key, None, mine.digest) != mine.digest:
                refuse(board, key)
            elif (count := board.add(f"{key}/count", 1)) == len(self._ledger.members):
                board.swap(f"{key}/answer", None, True)
            elif count == 1:
                number = board.add(self._requests, 1)
                request = [number, mine.topic, mine.position, mine.digest, mine.round]
                board.write(self._request_key(number), request)
            if len(self._cast) > _KEPT:
                del self._cast[oldest := next(iter(self._cast))]
                for suffix in ("", "/count", "/answer"):
                    board.delete(oldest + suffix)
        # A graph whose gradients all stay behind leaves the next one at the same position.
        return board.read(f"{key}/answer") if self._cast[key] == mine.digest else False

    def _answer(self, theirs: Proposal) -> bool:
        """False while this rank has not got that far."""
        ledger, key = self._ledger, theirs.key(self._ledger.name)
        if key in self._cast:
            return True
        passed = ledger.head[0] > theirs.position  # Read first: a form is noted before that.
        answer: Any
        if theirs.topic == PROGRAM:
            answer = ledger.forms.regrouped_until > theirs.position
        elif theirs.topic == GRADIENTS:
            answer = (theirs.position, theirs.digest) in list(ledger.forms.gradients)
            passed |= Proposal(LEFTOVERS, theirs.position, None).key(ledger.name) in self._cast
        else:
            line = ledger.line(theirs.position)
            answer = line.entry.to_json() if line else False
        if answer or passed:
            self._board.swap(f"{key}/answer", None, answer)
        return bool(answer or passed)
