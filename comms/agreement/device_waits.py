"""Finds the collective at which a GPU stands still. The host, which runs ahead, does not know.

The model's thread notes each start of a collective, and records an event behind each wait. The
monitor queries those events only once no call has come for some seconds.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import torch

from comms import compat
from comms.agreement.wait import StockWait
from comms.text import warn_of_failure

QUIET_SECONDS = 2.0
_MARKS = 2048  # on each stream. CUDA's queue of launches stops the host before it is further ahead.
_LOOK_BACK = 32  # marks ahead of the stuck one, whose calls may be what it really waits for

_Mark = tuple[StockWait, Any]  # with its event, or with None for a start


@dataclass
class Standstill:
    awaited: list[StockWait] = field(default_factory=list)  # by a stream that has not got past it
    started: list[StockWait] = field(default_factory=list)  # earlier, and perhaps long finished
    # By ledger: the first collective that the host has queued behind such a wait.
    arrived: dict[str, int] = field(default_factory=dict)


class DeviceWaits:
    """The latest collectives on the streams of one type of device."""

    def __init__(self, device: str) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._streams: dict[Any, deque[_Mark]] = {}
        self._changed = self._drained = monotonic()
        self._stuck: list[int] = []  # the ids of the events that were first in line at last look
        self._works = True

    def started(self, call: StockWait) -> None:
        self._mark(call, is_wait=False)

    def waited(self, call: StockWait) -> None:
        """The current stream has been told to wait for the call."""
        self._mark(call, is_wait=True)

    def _mark(self, call: StockWait, is_wait: bool) -> None:
        if not self._works or compat.is_recording(self._device):
            return
        try:
            stream, self._changed = self._module.current_stream(), monotonic()
            if (marks := self._streams.get(stream)) is None:
                marks = self._streams[stream] = deque(maxlen=_MARKS)
            marks.append((call, stream.record_event() if is_wait else None))
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._works = False
        warn_of_failure(f"watching for a hang on {self._device}", error)

    def standstill(self) -> Standstill:
        """For any thread. It is empty unless a stream has stood at one wait for some seconds."""
        changed = self._changed
        if changed == self._drained or monotonic() - changed < QUIET_SECONDS or not self._works:
            return Standstill()
        try:
            found, stuck = self._look(changed)
        except Exception as error:
            self._give_up(error)
            return Standstill()
        before, self._stuck = self._stuck, stuck
        if not stuck:
            self._drained = changed
        elif before and before != stuck and self._changed == changed:
            self._changed = monotonic()  # It is working through its queue.
            return Standstill()
        return found

    def _look(self, since: float) -> tuple[Standstill, list[int]]:
        found, stuck = Standstill(), []
        for stream, marks in [(each, list(own)) for each, own in self._streams.copy().items()]:
            compat.allow_event_queries(self._device, stream)
            if (first := _first_unpassed(marks)) is None:
                continue
            call, event = marks[first]
            stuck.append(id(event))
            # While a side stream waits, the host may still start the peer's collective on another.
            is_certain = call.is_certain and stream == self._module.default_stream()
            found.awaited.append(replace(call, since=since, is_certain=is_certain))
            earlier = (c for c, event in marks[max(first - _LOOK_BACK, 0) : first] if event is None)
            latest = {each.ledger: each for each in earlier}.values()
            found.started += [replace(each, since=since, is_certain=False) for each in latest]
            for later, event in marks[first + 1 :]:
                if event is None and (position := later.position) is not None:
                    name = later.ledger.name
                    found.arrived[name] = min(found.arrived.get(name, position), position)
        return found, stuck


def _first_unpassed(marks: list[_Mark]) -> int | None:
    first = None
    for index in reversed(range(len(marks))):
        if (event := marks[index][1]) is not None:
            if event.query():
                break
            first = index
    return first
