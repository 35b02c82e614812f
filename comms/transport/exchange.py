"""An all-to-all over Gloo in which no rank takes data that was meant for another collective.

Each rank sends each peer a header: the collective's tag, and the lengths that it sends and expects.
A short message travels right behind its header, into room that is the same for every collective.
A long one is sent under the tag, so messages that do not belong together never meet. Either way,
none is too long for its receiver, on which Gloo would abort the process.

It also uses both directions of a link at once. Gloo sends a message only once the receiver has
asked for it. In Gloo's own all-to-all, the rank that comes last sends before it asks, so its
request queues behind its data, and a large message takes twice as long as it need.
"""

import struct
from collections.abc import Sequence
from ctypes import memmove, string_at
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms.transport.base import HeadersDiffer

_OPTIONS = dist.AllToAllOptions()
_HEADER = struct.Struct("<3Q")
_SHORT_BYTES = 64 << 10  # for all peers together
_GLOO_TAGS = 2**31 - 1
_unfinished: set["Exchange"] = set()  # Gloo abandons a message whose handle is dropped.


class Exchange:
    """Has the `wait` of a `dist.Work`. Both lists have a contiguous CPU tensor for each rank.

    Of this rank's own two, it only compares the lengths.
    """

    def __init__(
        self, gloo: Any, arriving: Sequence[Tensor], leaving: Sequence[Tensor], tag: int
    ) -> None:
        rank, size = gloo.rank(), gloo.size()
        short, peers = _SHORT_BYTES // max(size - 1, 1), [*range(rank), *range(rank + 1, size)]
        self._messages: list[dist.Work] = []
        self._failure: Exception | None = None
        if arriving[rank].nbytes != leaving[rank].nbytes:
            self._failure = HeadersDiffer()
        try:
            for start, tensors in ((gloo.recv, arriving), (gloo.send, leaving)):
                for peer in peers[rank:] + peers[:rank]:  # Not all ranks begin with the same.
                    if (nbytes := tensors[peer].nbytes) > short:
                        work = start([tensors[peer]], peer, (tag + nbytes) % _GLOO_TAGS)
                        self._messages.append(work)
        except RuntimeError as error:  # A lost peer is for whoever waits to explain.
            self._failure = error
        rooms, lengths = [_HEADER.size + short] * size, [0] * size
        packed: list[bytes] = []
        rooms[rank], self._short = 0, short
        self._expected: list[tuple[bytes, Tensor]] = []
        for peer in peers:
            sent, received = leaving[peer].nbytes, arriving[peer].nbytes
            behind = string_at(leaving[peer].data_ptr(), sent) if 0 < sent <= short else b""
            packed += _HEADER.pack(tag, sent, received), behind
            lengths[peer] = _HEADER.size + len(behind)
            self._expected.append((_HEADER.pack(tag, received, sent), arriving[peer]))
        self._room = torch.empty(sum(rooms), dtype=torch.uint8, device="cpu")
        mine = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu")
        memmove(mine.data_ptr(), b"".join(packed), mine.nbytes)
        # A wait for a message cannot time out without closing the link. One for a collective can,
        # and this one travels behind the long messages.
        self._headers = gloo.alltoall_base(self._room, mine, rooms, lengths, _OPTIONS)
        if self._messages:
            _unfinished.difference_update([e for e in _unfinished.copy() if e.is_completed()])
            _unfinished.add(self)

    def is_completed(self) -> bool:
        return bool(self._failure or self._headers.is_completed())

    def wait(self, timeout: timedelta) -> bool:
        if self._failure:
            raise self._failure
        self._headers.wait(timeout)
        at = self._room.data_ptr()
        for header, target in self._expected:
            if string_at(at, _HEADER.size) != header:
                raise HeadersDiffer
            if 0 < target.nbytes <= self._short:
                memmove(target.data_ptr(), at + _HEADER.size, target.nbytes)
            at += _HEADER.size + self._short
        self._expected.clear()
        while self._messages:
            self._messages.pop().wait()
        _unfinished.discard(self)
        return True
