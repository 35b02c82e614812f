"""Times a GPU's stream without ever waiting for it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from comms import compat
from comms.text import warn_once

OnSeconds = Callable[[list[float]], None]


class DeviceClock:
    """For the model's thread alone: a query from another would spoil a CUDA graph's recording."""

    def __init__(self, device: str) -> None:
        self._device, self._works = device, True
        self._unread: deque[tuple[Sequence[Any], OnSeconds]] = deque(maxlen=8192)

    def mark(self) -> Any:
        """A point in the current stream, or None where there can be none."""
        if not self._works or compat.is_recording(self._device):
            return None
        (event := torch.get_device_module(self._device).Event(enable_timing=True)).record()
        return event

    def when_passed(self, marks: Sequence[Any], reader: OnSeconds) -> None:
        """Now or in a later call, `reader` gets each mark's seconds since the first, in turn."""
        if any(mark is None for mark in marks):
            return
        unread = self._unread
        unread.append((marks, reader))
        try:
            while unread and all(mark.query() for mark in unread[0][0]):
                marks, reader = unread.popleft()
                reader([0.0, *(marks[0].elapsed_time(mark) / 1e3 for mark in marks[1:])])
        except RuntimeError as error:
            self._works = False
            unread.clear()
            warn_once(f"collectives on {self._device} are no longer timed: {error}")
