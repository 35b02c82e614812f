"""Lets ranks agree on how to group their next collectives, before any of them is announced.

Ranks that run the same program may group its collectives differently, because their graphs differ.
So a rank proposes each new grouping, or form, to its group. After a refusal it uses a form that all
ranks share, for the rest of the job. The vote on each collective still follows.
"""

from typing import Any

from comms.agreement.ledger import Ledger
from comms.agreement.proposal import GRADIENTS, NEXT_BUCKET, PROGRAM, Proposal
from comms.agreement.store import JobStore

_KEPT = 64  # A job may propose in every step, so the store holds only the latest proposals.


def refuse(store: JobStore, key: str) -> None:
    _settle(store, key, False)


def _settle(store: JobStore, key: str, answer: Any) -> None:
    store.swap(f"{key}/answer", None, answer)
    store.notify()


class Negotiator:
    """Sends this rank's proposals and answers those of others, on the monitor's thread.

    The first answer that any rank writes holds for all. A rank that has passed the position without
    a proposal cannot change its form any more, so it answers for the whole group.
    """

    def __init__(self, store: JobStore, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._requests = f"proposals/{ledger.name}"
        self._requests_read = 0
        self._asked: list[Proposal] = []
        self._cast: dict[str, int | None] = {}

    def poll(self, store_changed: bool) -> None:
        # Our own proposals come first, since the model's thread moves on once it has an answer.
        for proposal in list(proposals := self._ledger.forms.proposals):
            due, proposal.sent = store_changed or not proposal.sent, True
            if due and (answer := self._send(proposal)) is not None:
                proposal.answer = answer
                proposals.remove(proposal)
        while store_changed and (
            request := self._store.read(self._request_key(self._requests_read + 1))
        ):
            if request[0] <= self._requests_read:
                break
            self._requests_read += 1
            if request[0] == self._requests_read:  # Otherwise it is old, and overwritten.
                self._asked.append(Proposal(*request[1:]))
        self._asked = [proposal for proposal in self._asked if not self._answer(proposal)]

    def _request_key(self, number: int) -> str:
        return f"{self._requests}/{number % (_KEPT // 2)}"

    def _send(self, mine: Proposal) -> Any:
        store, key = self._store, mine.key(self._ledger.name)
        if key not in self._cast:
            self._cast[key] = mine.digest
            if mine.digest is None or store.swap(key, None, mine.digest) != mine.digest:
                refuse(store, key)
            elif (count := store.add(f"{key}/count", 1)) == len(self._ledger.members):
                _settle(store, key, True)
            elif count == 1:
                number = store.add(self._requests, 1)
                request = [number, mine.topic, mine.position, mine.digest, mine.round]
                store.write(self._request_key(number), request)
                store.notify()
            if len(self._cast) > _KEPT:
                del self._cast[oldest := next(iter(self._cast))]
                for suffix in ("", "/count", "/answer"):
                    store.delete(oldest + suffix)
        # After a refused graph, the next graph proposes another digest at the same position.
        return store.read(f"{key}/answer") if self._cast[key] == mine.digest else False

    def _answer(self, theirs: Proposal) -> bool:
        """Answers a peer's proposal. Returns False if this rank has not reached its position."""
        ledger, key = self._ledger, theirs.key(self._ledger.name)
        if key in self._cast:
            return True
        passed = ledger.head[0] > theirs.position  # Read first: a form is noted before it runs.
        answer: Any
        if theirs.topic == PROGRAM:
            answer = ledger.forms.regrouped_until > theirs.position
        elif theirs.topic == GRADIENTS:
            answer = (theirs.position, theirs.digest) in list(ledger.forms.gradients)
            passed |= Proposal(NEXT_BUCKET, theirs.position, None).key(ledger.name) in self._cast
        else:
            line = ledger.line(theirs.position)
            answer = line.entry.to_json() if line else False
        if answer or passed:
            _settle(self._store, key, answer)
        return bool(answer or passed)
