"""The two ways in which other ranks make a step fail."""

from collections.abc import Iterable


class RankMismatchError(RuntimeError):
    """Ranks disagree on the collectives that they run."""


class PeerError(RuntimeError):
    """Other ranks died, stalled or failed. `ranks` lists them."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
