"""The time that this process has spent in codecs on the CPU, on any thread."""

import contextlib
from collections.abc import Iterator
from time import monotonic

seconds = 0.0


@contextlib.contextmanager
def running() -> Iterator[None]:
    global seconds
    began = monotonic()
    yield
    spent = monotonic() - began
    seconds += spent
