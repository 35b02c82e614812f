"""Collectives through shared memory. They run at once: the CPU does the work either way."""

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, empty_like

from comms import native
from comms.shapes import gathered_shape, row_numel, scattered_shape
from comms.text import warn_once
from comms.transport import memory_file
from comms.transport.base import Outcome
from comms.transport.memory_file import Layout

_DTYPES = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int32, torch.int64, torch.int8, torch.uint8),
)
_OPS = ("sum", "avg", "min", "max", "product")
REDUCERS = {
    (dtype, op): index
    for index, (dtype, op) in enumerate(itertools.product(_DTYPES, _OPS))
    if dtype.is_floating_point or op != "avg"
}
_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL = range(4)  # as in shm.cpp


class Watcher(Protocol):
    def idle(self) -> None:
        """Called every 20 ms of a wait. Raises to end it."""

    def resume(self, waited: int) -> None:
        """Gets the nanoseconds of a long wait, or -1 if another rank's header differed."""


class SharedMemory:
    """The transport for ranks on one host: `native/shm.cpp`, over a file that all have mapped."""

    name, codec = "shared memory", None

    def __init__(self, memory: mmap.mmap, rank: int, layout: Layout, watcher: Watcher) -> None:
        self.rank, self.size = rank, layout.ranks
        self._memory = memory
        self._state = native.load("shm").open(memory, layout.slot_bytes, rank, layout.ranks)
        self._run = native.load("shm").run
        self._idle, self._resume = watcher.idle, watcher.resume

    def peers_arrive_soon(self) -> bool:
        """Commits this rank to one more collective, and waits up to 3 ms for all others to do so.

        If they do, the collective will not block on anything but its own work.
        """
        return bool(native.load("shm").arrive(self._state))

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        # Written out rather than through `_call`: a decode step does little else.
        if not donated:
            outputs = list(map(empty_like, inputs))
        elif donated + 1 == 1 << len(inputs):
            outputs = inputs
        else:
            outputs = [x if donated >> i & 1 else empty_like(x) for i, x in enumerate(inputs)]
        reducer = REDUCERS[inputs[0].dtype, op]
        if waited := self._run(self._state, _ALL_REDUCE, reducer, tag, self._idle, inputs, outputs):
            self._resume(waited)
        return outputs

    def bind_all_reduce(
        self, dtype: torch.dtype, op: str, on_long_wait: Callable[[float], None]
    ) -> Callable[[Tensor, int], Tensor]:
        """`all_reduce` of one tensor into a new one, with every lookup done beforehand."""
        run, state, reducer, idle = self._run, self._state, REDUCERS[dtype, op], self._idle

        def all_reduce(x: Tensor, tag: int) -> Tensor:
            total = empty_like(x)
            if waited := run(state, _ALL_REDUCE, reducer, tag, idle, [x], [total]):
                self._resume(waited)
                on_long_wait(waited / 1e9)
            return total

        return all_reduce

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome:
        outputs = [value.new_empty(gathered_shape(value, self.size)) for value in inputs]
        return self._call(_ALL_GATHER, 0, tag, inputs, outputs)

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        outputs = [value.new_empty(scattered_shape(value, self.size)) for value in inputs]
        return self._call(_REDUCE_SCATTER, REDUCERS[inputs[0].dtype, op], tag, inputs, outputs)

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        output = value.new_empty(sum(received), *value.shape[1:])
        return self.all_to_all_into(output, value, received, sent, tag)

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        return self._call(_ALL_GATHER, 0, tag, [value], [output])

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        row = row_numel(value) * value.itemsize
        lengths = ([count * row for count in counts] for counts in (sent, received))
        return self._call(_ALL_TO_ALL, 0, tag, [value], [output], *lengths)

    def broadcast(self, value: Tensor, root: int, tag: int) -> Outcome:
        counts = [len(value) * (rank == root) for rank in range(self.size)]
        return self.gather_shares([value], value[: counts[self.rank]], counts, tag)

    def reduce_shares(
        self, run: Sequence[Tensor], counts: Sequence[int], op: str, tag: int
    ) -> Outcome:
        mine = run[0].new_empty(counts[self.rank])
        reducer, lengths = REDUCERS[mine.dtype, op], [count * mine.itemsize for count in counts]
        return self._call(_REDUCE_SCATTER, reducer, tag, run, [mine], lengths)

    def gather_shares(
        self, run: Sequence[Tensor], mine: Tensor, counts: Sequence[int], tag: int
    ) -> Outcome:
        lengths = [count * mine.itemsize for count in counts]
        return self._call(_ALL_GATHER, 0, tag, [mine], list(run), lengths)

    def _call(
        self,
        kind: int,
        reducer: int,
        tag: int,
        inputs: Sequence[Tensor],
        outputs: list[Tensor],
        *lengths: list[int],
    ) -> list[Tensor]:
        waited = self._run(self._state, kind, reducer, tag, self._idle, inputs, outputs, *lengths)
        if waited:
            self._resume(waited)
        return outputs


def connect(
    on_all: Callable[[Callable[[], Any], Callable[[Any], bool]], bool],
    rank: int,
    layout: Layout,
    watcher: Watcher,
) -> SharedMemory | None:
    """The transport on every rank of the group, or None on every rank.

    `on_all` has the first rank make an offer, and tells whether all ranks have accepted it.
    """
    descriptors: list[int] = []
    joined: list[SharedMemory] = []

    def offer() -> Any:
        if layout.ranks > memory_file.MAX_RANKS or not hasattr(os, "memfd_create"):
            return None
        try:
            descriptor, details = memory_file.create(layout)
        except OSError as error:
            return _unavailable(error)
        descriptors.append(descriptor)
        return details

    def accept(details: Any) -> bool:
        if details and os.environ.get("DISTHOOKS_SAME_HOST") != "0":
            try:
                if memory := memory_file.join(details, layout):
                    joined.append(SharedMemory(memory, rank, layout, watcher))
            except OSError as error:
                _unavailable(error)
        return bool(joined)

    try:
        return joined[-1] if on_all(offer, accept) else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _unavailable(error: OSError) -> None:
    warn_once(f"the same-host path is off, and the backend carries on: {error}")
