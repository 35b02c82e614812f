"""What a rank asks its group before it regroups collectives. `forms.py` finds the answer."""

from collections import deque
from dataclasses import dataclass
from typing import Any

# What a proposal is about.
PROGRAM = "program"  # how a graph has merged, bucketed and ordered the program's own collectives
GRADIENTS = "gradients"  # the buckets in which a backward graph averages gradients
NEXT_BUCKET = "next_bucket"  # the next bucket of gradients that are averaged outside a graph


@dataclass
class Proposal:
    topic: str
    position: int
    digest: int | None  # None refuses whatever the others propose
    round: int = 0
    # True or False. For NEXT_BUCKET, it may be the entry that a peer has already announced.
    answer: Any = None
    sent: bool = False  # The monitor has written it to the store.

    def key(self, ledger: str) -> str:
        return f"form/{ledger}/{self.topic}/{self.position}/{self.round}"


class Forms:
    """What one ledger's thread has proposed, and the forms that it has taken on."""

    def __init__(self) -> None:
        self.proposals: deque[Proposal] = deque()
        self.regrouped_until = 0  # the position after the last collective in a regrouped form
        self.gradients: deque[tuple[int, int]] = deque(maxlen=1024)  # positions and digests
