"""An all-to-all over Gloo that uses both directions of a link at once.

Gloo sends a message only once the receiver has asked for it. In Gloo's own all-to-all, the rank
that comes last sends before it asks, so its request queues behind its data. The two directions
then take turns, and a large message takes twice as long as it need.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_OPTIONS = dist.AllToAllOptions()
_unfinished: set["Exchange"] = set()  # Gloo abandons a message whose handle is dropped.


class Exchange:
    """Has the `wait` of a `dist.Work`. Both lists have a contiguous CPU tensor for each rank."""

    def __init__(self, gloo: Any, arriving: Sequence[Tensor], leaving: Sequence[Tensor]) -> None:
        rank, size = gloo.rank(), gloo.size()
        peers = [(rank + step) % size for step in range(1, size)]
        self._messages: list[dist.Work] = []
        self._failure: RuntimeError | None = None
        try:
            self._messages += [gloo.recv([arriving[p]], p, 0) for p in peers if arriving[p].nbytes]
            self._messages += [gloo.send([leaving[p]], p, 0) for p in peers if leaving[p].nbytes]
        except RuntimeError as error:  # A lost peer is for whoever waits to explain.
            self._failure = error
        # A wait for a message cannot time out without closing the link. One for a collective can,
        # and this one travels behind the messages.
        marks = torch.zeros(2, size, dtype=torch.uint8, device="cpu")
        self._fence = gloo.alltoall_base(marks[0], marks[1], [], [], _OPTIONS)
        _unfinished.difference_update([each for each in _unfinished.copy() if each.is_completed()])
        _unfinished.add(self)
        if arriving[rank].data_ptr() != leaving[rank].data_ptr():
            arriving[rank].copy_(leaving[rank])

    def is_completed(self) -> bool:
        return bool(self._failure or self._fence.is_completed())

    def wait(self, timeout: timedelta) -> bool:
        if self._failure:
            raise self._failure
        self._fence.wait(timeout)
        while self._messages:
            self._messages.pop().wait()
        _unfinished.discard(self)
        return True
