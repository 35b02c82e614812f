"""Waits with a deadline, for things that can only be looked at."""

import time
from collections.abc import Callable, Iterator


def wait_briefly(condition: Callable[[], bool], timeout: float) -> bool:
    return any(condition() for _ in polls(timeout))


def polls(timeout: float) -> Iterator[None]:
    """Yields at once, then at growing intervals until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(max(waited / 4, 0.001), 0.1))
        yield
