"""The vote that precedes a collective's first run, at a constant cost for each rank."""

from comms.agreement.ledger import Ledger, Line
from comms.agreement.plan import digest
from comms.agreement.store import JobStore


class Ballots:
    """Votes for one ledger.

    A vote is one atomic addition of `hash << count_bits | 1` to the position's counter. The low
    bits count the voters, and all agree if the high bits hold that many times one's own hash.
    Ranks that run a new graph ask for votes; the others answer from their history.
    """

    def __init__(self, store: JobStore, ledger: Ledger, rank: int) -> None:
        self._store = store
        self._ledger = ledger
        self._rank = rank
        self._count_bits = len(ledger.members).bit_length()
        self._modulus = 1 << (62 - 2 * self._count_bits)  # so that the sum fits in 63 bits
        self._needed: list[tuple[int, int]] = []
        self.restart()

    def restart(self) -> None:
        """Vote afresh, in a new epoch."""
        self._cast: dict[int, int] = {}
        self._requests_read = 0
        self._requested: list[tuple[int, int]] = []
        self._ledger.to_verify.extend(self._needed)
        self._needed = []

    def poll(self, news: bool = True) -> int | None:
        """Vote, answer and count. Returns a position at which the ranks disagree.

        Without `news` or a vote to cast, this leaves the store alone.
        """
        ledger, requests = self._ledger, f"requests/{self._ledger.name}"
        asks = False
        while ledger.to_verify:
            span, asks = ledger.to_verify.popleft(), True
            self._needed.append(span)
            if self._vote(*span):
                self._store.write(f"{requests}/{self._store.add(requests, 1)}", span)
                self._store.ring()
        while news and (span := self._store.read(f"{requests}/{self._requests_read + 1}")):
            self._requests_read += 1
            self._requested.append(span)
        announced = ledger.head[0]
        for first, stop in self._requested:
            self._vote(first, stop)
        self._requested = [span for span in self._requested if span[1] > announced]
        return self._count() if news or asks else None

    def _vote(self, first: int, stop: int) -> bool:
        """True if this rank was the first to vote on any of these."""
        opened = completed = False
        for line in self._ledger.lines(first, stop):
            if line.position not in self._cast:
                self._cast[line.position] = line.hash
                value = (line.hash + self._balance(line)) % self._modulus
                ballot = value << self._count_bits | 1
                tally = self._store.add(self._key(line.position), ballot)
                opened |= tally == ballot
                completed |= tally % (1 << self._count_bits) == len(self._ledger.members)
        if completed:
            self._store.ring()
        return opened

    def _count(self) -> int | None:
        ledger, voters = self._ledger, len(self._ledger.members)
        self._needed.sort()
        while self._needed:
            first, stop = self._needed[0]
            for position in range(max(first, ledger.verified), stop):
                tally = self._store.add(self._key(position), 0)
                total, count = divmod(tally, 1 << self._count_bits)
                if count < voters:
                    return None
                if (total - voters * self._cast[position]) % self._modulus:
                    return position
                ledger.verified = position + 1
            self._needed.pop(0)
        return None

    def _balance(self, line: Line) -> int:
        """For an all-to-all: cancels out over the ranks if each expects what the others send."""
        members, me = self._ledger.members, self._rank
        received, sent = line.entry.splits[: len(members)], line.entry.splits[len(members) :]
        outgoing = sum(digest(me, peer, n) for peer, n in zip(members, sent, strict=False))
        incoming = sum(digest(peer, me, n) for peer, n in zip(members, received, strict=False))
        return outgoing - incoming

    def _key(self, position: int) -> str:
        return f"vote/{self._ledger.name}/{position}"
