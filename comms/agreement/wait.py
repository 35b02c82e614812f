"""A wait for other ranks, as the waiting thread tells the monitor of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from comms.agreement.ledger import Ledger


@dataclass
class Wait:
    """A wait in our own code, which has a deadline and raises what the monitors find."""

    ledger: Ledger
    group: str
    position: int | None
    timeout: float
    proposal: str = ""
    since: float = field(default_factory=time.monotonic)
    overdue: bool = False
    broken: str = ""
    # Set on a thread of our own, in place of a deadline and a report. It raises to end the wait.
    in_background: Callable[[], None] | None = None


@dataclass(slots=True)
class StockWait:
    """A wait that we only watch: a thread's inside PyTorch, or a stream's on a GPU."""

    ledger: Ledger
    group: str
    position: int | None
    is_certain: bool  # It cannot end until an absent rank comes, or the group's timeout passes.
    counts_match: bool = True  # Its peers give their part of the call the same position.
    since: float = 0.0  # It is set on the copies that the monitor makes.
