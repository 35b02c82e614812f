"""An all-to-all over Gloo in which no rank takes data that was meant for another collective.

Beside its data, each rank sends each peer a header of fixed size: the collective's tag, and the
lengths that it sends and expects. The data is sent under that tag too, so messages that do not
belong together never meet. Gloo would abort the process if one were too long.

It also uses both directions of a link at once. Gloo sends a message only once the receiver has
asked for it. In Gloo's own all-to-all, the rank that comes last sends before it asks, so its
request queues behind its data, and a large message takes twice as long as it need.
"""

from array import array
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms.transport.base import HeadersDiffer

_OPTIONS = dist.AllToAllOptions()
_GLOO_TAGS = 2**31 - 1
_unfinished: set["Exchange"] = set()  # Gloo abandons a message whose handle is dropped.


class Exchange:
    """Has the `wait` of a `dist.Work`. Both lists have a contiguous CPU tensor for each rank.

    This rank's own two are not used.
    """

    def __init__(
        self, gloo: Any, arriving: Sequence[Tensor], leaving: Sequence[Tensor], tag: int
    ) -> None:
        rank, size = gloo.rank(), gloo.size()
        peers = [(rank + step) % size for step in range(1, size)]
        self._messages: list[dist.Work] = []
        self._failure: RuntimeError | None = None
        try:
            for start, tensors in ((gloo.recv, arriving), (gloo.send, leaving)):
                for peer in peers:
                    if nbytes := tensors[peer].nbytes:
                        work = start([tensors[peer]], peer, (tag + nbytes) % _GLOO_TAGS)
                        self._messages.append(work)
        except RuntimeError as error:  # A lost peer is for whoever waits to explain.
            self._failure = error
        mine, self._expected, self._theirs = (array("q", bytes(24 * size)) for _ in range(3))
        for peer in peers:
            sent, received = leaving[peer].nbytes, arriving[peer].nbytes
            mine[3 * peer : 3 * peer + 3] = array("q", (tag, sent, received))
            self._expected[3 * peer : 3 * peer + 3] = array("q", (tag, received, sent))
        # A wait for a message cannot time out without closing the link. One for a collective can,
        # and this one travels behind the messages.
        self._headers = [torch.frombuffer(each, dtype=torch.int64) for each in (self._theirs, mine)]
        self._fence = gloo.alltoall_base(*self._headers, [], [], _OPTIONS)
        _unfinished.difference_update([each for each in _unfinished.copy() if each.is_completed()])
        _unfinished.add(self)

    def is_completed(self) -> bool:
        return bool(self._failure or self._fence.is_completed())

    def wait(self, timeout: timedelta) -> bool:
        if self._failure:
            raise self._failure
        self._fence.wait(timeout)
        if self._theirs != self._expected:
            raise HeadersDiffer
        while self._messages:
            self._messages.pop().wait()
        _unfinished.discard(self)
        return True
