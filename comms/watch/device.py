"""Times a GPU's stream without ever waiting for it."""

from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import torch

from comms import compat
from comms.text import warn_once

OnTimes = Callable[[list[float]], None]
_ANCHOR_SECONDS = 1.0  # Two events' distance is a float32, which is exact only while it is short.


class Mark(NamedTuple):
    event: Any
    recorded: float  # by the host's clock. The GPU passes it then or later.


class DeviceClock:
    """For the model's thread alone: a query from another would spoil a CUDA graph's recording.

    All marks are timed from one anchor event, whose time on the host's clock is known within
    bounds: the GPU passes each mark after it was recorded, and before it is read.
    """

    def __init__(self, device: str) -> None:
        self._device, self._works = device, True
        self._unread: deque[tuple[Sequence[Mark], OnTimes]] = deque(maxlen=8192)
        self._anchor: tuple[Any, float] | None = None  # an event that has passed, and when

    def mark(self) -> Mark | None:
        """A point in the current stream, or None where there can be none."""
        if not self._works or compat.is_recording(self._device):
            return None
        now, event = monotonic(), torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return Mark(event, now)

    def when_passed(self, marks: Sequence[Any], reader: OnTimes) -> None:
        """Now or in a later call, `reader` gets the host's time at which the GPU passed each."""
        if any(mark is None for mark in marks):
            return
        unread = self._unread
        unread.append((marks, reader))
        try:
            while unread and all(mark.event.query() for mark in unread[0][0]):
                marks, reader = unread.popleft()
                reader(self._times_of(marks))
        except RuntimeError as error:
            self._works = False
            unread.clear()
            warn_once(f"collectives on {self._device} are no longer timed: {error}")

    def _times_of(self, marks: Sequence[Mark]) -> list[float]:
        anchor, time = self._anchor or marks[0]
        offsets = [anchor.elapsed_time(mark.event) / 1e3 for mark in marks]
        earliest = max(mark.recorded - offset for mark, offset in zip(marks, offsets, strict=True))
        time = min(max(time, earliest), monotonic() - max(offsets))
        is_far = offsets[-1] > _ANCHOR_SECONDS
        self._anchor = (marks[-1].event, time + offsets[-1]) if is_far else (anchor, time)
        return [time + offset for offset in offsets]
