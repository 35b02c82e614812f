"""Polling with a deadline."""

import time
from collections.abc import Callable, Iterator

_POLLS_A_SECOND = 250  # of one key in the store, by all ranks of a job together


def spacing(ranks: int) -> float:
    """The seconds that each of so many ranks leaves between its polls, to spare the store."""
    return ranks / _POLLS_A_SECOND


def pause(waited: float, longest: float = 0.0) -> None:
    """Sleeps for a share of the wait so far, up to a tenth of a second or to `longest`."""
    time.sleep(min(max(waited / 4, 0.0005), max(longest, 0.1)))


def wait_briefly(condition: Callable[[], bool], timeout: float, longest: float = 0.0) -> bool:
    return any(condition() for _ in polls(timeout, longest))


def polls(timeout: float, longest: float = 0.0) -> Iterator[None]:
    """Yields at once, then at growing intervals until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        pause(waited, longest)
        yield
