"""Confirms through the store that all ranks of a group have run the same collectives so far.

It is for backends that cannot carry the ledger's hash with the data, such as NCCL. Only the hosts
take part, so no device is synchronized.
"""

import time

from comms.agreement.ledger import Ledger
from comms.agreement.monitor import Monitor
from comms.agreement.votes import Tally, imbalance

# After this many seconds, the other ranks' monitors are asked to answer for them. Those ranks may
# never come to confirm the same collective.
_PATIENCE = 1.0
_LOOKS_A_SECOND = 20_000  # requests to the store, by all waiting ranks of a group together


class Confirmation:
    """One rank's question about the collectives below `position`."""

    def __init__(self, monitor: Monitor, ledger: Ledger, rank: int, position: int) -> None:
        self.differs = False
        self._monitor, self._ledger, self._position = monitor, ledger, position
        self._tally, self._hash = Tally(len(ledger.members)), ledger.hash_below(position)
        self._earlier, self._began = ledger.confirmed, time.monotonic()
        self.has_asked = False
        splits = list(ledger.splits_between(self._earlier, position))
        self._first = min((at for at, _ in splits), default=position - 1)
        balance = sum((at + 1) * imbalance(ledger.members, rank, each) for at, each in splits)
        self._ballot = self._tally.ballot(self._hash + balance)

    def is_settled(self) -> bool:
        """Whether the comparison is over. The first call casts this rank's ballot."""
        ledger, store = self._ledger, self._monitor.store
        ballot, self._ballot = self._ballot, 0
        if not ballot:
            time.sleep(len(ledger.members) / _LOOKS_A_SECOND)
        total = store.add(self._key(self._position), ballot)
        if self._tally.is_complete(total):
            self.differs = not self._tally.is_unanimous(total, self._hash)
            if ballot:  # The last rank to come knows that none reads the earlier key any more.
                store.delete(self._key(self._earlier))
            return True
        if not self.has_asked and time.monotonic() - self._began > _PATIENCE:
            self.has_asked = True
            ledger.to_verify.append((self._first, self._position))
            self._monitor.nudge()
        return self.has_asked and ledger.verified >= self._position

    def _key(self, position: int) -> str:
        return f"confirmed/{self._ledger.name}/{position}"
