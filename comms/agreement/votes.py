"""The vote that precedes a collective's first run, at a constant cost for each rank."""

import functools
import operator
from collections.abc import Sequence

from comms.agreement.ledger import Ledger
from comms.agreement.plan import digest
from comms.agreement.store import JobStore


class Tally:
    """The format of a counter in the store, to which each rank adds its ballot atomically.

    A ballot is `hash << count_bits | 1`. The low bits count the voters, and all agree if the high
    bits hold that many times one's own hash.
    """

    def __init__(self, voters: int) -> None:
        self._voters, self._count_bits = voters, voters.bit_length()
        self._modulus = 1 << (62 - 2 * self._count_bits)  # so that the sum fits in 63 bits

    def ballot(self, hashed: int) -> int:
        return (hashed % self._modulus) << self._count_bits | 1

    def is_complete(self, total: int) -> bool:
        return total % (1 << self._count_bits) >= self._voters

    def is_unanimous(self, total: int, hashed: int) -> bool:
        return ((total >> self._count_bits) - self._voters * hashed) % self._modulus == 0


def imbalance(members: Sequence[int], rank: int, splits: Sequence[int]) -> int:
    """A term for an all-to-all's ballot. The terms sum to 0 if all ranks' splits fit."""
    return sum(map(operator.mul, _weights(tuple(members), rank), splits)) if splits else 0


@functools.cache
def _weights(members: tuple[int, ...], rank: int) -> list[int]:
    return [-digest(peer, rank) for peer in members] + [digest(rank, peer) for peer in members]


class Ballots:
    """Votes for one ledger, with a `Tally` for each position.

    Ranks that run a new graph ask for votes; the others answer from their history.
    """

    def __init__(self, store: JobStore, ledger: Ledger, rank: int) -> None:
        self._store = store
        self._ledger = ledger
        self._rank = rank
        self._tally = Tally(len(ledger.members))
        self._needed: list[tuple[int, int]] = []
        self.restart()

    def restart(self) -> None:
        """Vote afresh, in a new epoch."""
        self._cast: dict[int, int] = {}
        self._requests_read = 0
        self._requested: list[tuple[int, int]] = []
        self._ledger.to_verify.extend(self._needed)
        self._needed = []

    def poll(self, notified: bool = True) -> int | None:
        """Vote, answer and count. Returns a position at which the ranks disagree.

        Unless this rank was `notified` or has a vote to cast, this makes no request.
        """
        ledger, requests = self._ledger, f"requests/{self._ledger.name}"
        asks = False
        while ledger.to_verify:
            span, asks = ledger.to_verify.popleft(), True
            self._needed.append(span)
            if self._vote(*span):
                self._store.write(f"{requests}/{self._store.add(requests, 1)}", span)
                self._store.notify()
        while notified and (span := self._store.read(f"{requests}/{self._requests_read + 1}")):
            self._requests_read += 1
            self._requested.append(span)
        announced = ledger.head[0]
        for first, stop in self._requested:
            self._vote(first, stop)
        self._requested = [span for span in self._requested if span[1] > announced]
        return self._count() if notified or asks else None

    def _vote(self, first: int, stop: int) -> bool:
        """Votes on a range of positions. True if this rank was the first to vote on any of them."""
        opened = completed = False
        for line in self._ledger.lines(first, stop):
            if line.position not in self._cast:
                self._cast[line.position] = line.hash
                balance = imbalance(self._ledger.members, self._rank, line.entry.splits)
                ballot = self._tally.ballot(line.hash + balance)
                total = self._store.add(self._key(line.position), ballot)
                opened |= total == ballot
                completed |= self._tally.is_complete(total)
        if completed:
            self._store.notify()
        return opened

    def _count(self) -> int | None:
        ledger = self._ledger
        self._needed.sort()
        while self._needed:
            first, stop = self._needed[0]
            for position in range(max(first, ledger.verified), stop):
                total = self._store.add(self._key(position), 0)
                if not self._tally.is_complete(total):
                    return None
                if not self._tally.is_unanimous(total, self._cast[position]):
                    return position
                ledger.verified = position + 1
            self._needed.pop(0)
        return None

    def _key(self, position: int) -> str:
        return f"vote/{self._ledger.name}/{position}"
