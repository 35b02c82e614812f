"""Reads the Python frames of other threads safely.

Python 3.11 can start a garbage collection in the middle of `sys._current_frames`, `f_back` or
`f_locals`. If that frees a tensor, it releases the GIL, and the other thread may return from the
frame that is being read. The interpreter then writes to memory that has another use, or deadlocks.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_reading = threading.RLock()
# A child must inherit neither the lock nor a collector that is paused.
os.register_at_fork(
    before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release
)


def of_other_threads() -> dict[int, list[FrameType]]:
    """By thread, innermost first."""
    with _no_collection():
        return {ident: list(outward_from(frame)) for ident, frame in _innermost().items()}


def of_thread(thread: threading.Thread) -> list[FrameType]:
    """Innermost first. It is empty for this thread, and for one that has ended."""
    with _no_collection():
        return list(outward_from(_innermost().get(thread.ident or 0)))


def outward_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame of this thread, and those of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    with _no_collection():
        return dict(frame.f_locals)


def _innermost() -> dict[int, FrameType]:
    """Without this thread's. A frame that held itself would keep all others' values alive."""
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    return innermost


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses the collector by its threshold. `gc.enable` could undo a script's `gc.disable`."""
    with _reading:
        threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        try:
            yield
        finally:
            if not gc.get_threshold()[0]:  # Otherwise the script has set its own meanwhile.
                gc.set_threshold(threshold)
