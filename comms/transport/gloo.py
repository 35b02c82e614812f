"""Collectives of CPU tensors over a Gloo group of our own. They compare the ranks' tags first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from comms.codecs import buffers
from comms.shapes import as_bytes, carve
from comms.transport.backend import LOCAL_REDUCTIONS, Backend, require_reducible
from comms.transport.base import Outcome, Transfer, then
from comms.transport.exchange import Exchange
from comms.transport.packing import ALIGN, pack

# Above two ranks, a one-hop all-reduce sends more bytes than a two-hop one. It is still used up to
# this excess, which at 1 Gbit/s takes about as long as the second hop.
_SPARE_BYTES = 64 << 10
# Gloo's own all-reduce needs no room for the other ranks' terms. From this size on, comparing
# headers before it starts adds well under 1% to its time.
_RING_BYTES = 16 << 20


class Gloo(Backend):
    def __init__(
        self, backend: Any, is_far: Callable[[int], bool], later: "Callable[[], Gloo]"
    ) -> None:
        """`later` gives the link for an all-reduce's second step. `then` says why."""
        super().__init__(backend, gloo=True, is_far=is_far)
        self._later = later

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        # Unchecked ranks need no headers. But Gloo's own float16 average loses the smallest values.
        if not tag and (inputs[0].dtype, op) != (torch.float16, "avg"):
            return super().all_reduce(inputs, op, tag, donated)
        require_reducible(inputs[0], op)
        shapes, values = [value.shape for value in inputs], pack(inputs, 1, donated).data.view(-1)
        size, nbytes = self.size, values.nbytes

        def ring(_: list[Tensor]) -> Outcome:
            return Backend.all_reduce(self._later(), [values], op, tag, donated=1)

        def share(mine: list[Tensor]) -> Outcome:
            return self._later().gather_shares([values], mine[0], counts, tag)

        if nbytes >= _RING_BYTES:
            reduced = then(self.compare_tags(tag), ring, values.device)
        elif nbytes * (size - 1) * (size - 2) // size <= _SPARE_BYTES:
            reduced = self._reduce([values] * size, op, tag)
        else:
            counts = [len(each) for each in values.tensor_split(size)]
            reduced = then(self._reduce(values.split(counts), op, tag), share, values.device)
        return then(reduced, lambda _: carve(values, shapes, ALIGN))

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        return self._gather(output, value, [value.nbytes] * self.size, tag)

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        return self._move(output, output.split([*received]), value.split([*sent]), tag)

    def broadcast(self, value: Tensor, root: int, tag: int) -> Outcome:
        """Sends from the root to each peer. Many or large messages take Gloo's tree instead."""
        if self.size > 3 and value.nbytes * (self.size - 3) > _SPARE_BYTES:
            return then(
                self.compare_tags(tag),
                lambda _: Backend.broadcast(self._later(), value, root, tag),
                value.device,
            )
        arriving = [value if peer == root else value[:0] for peer in range(self.size)]
        return self._move(value, arriving, [arriving[self.rank]] * self.size, tag)

    def compare_tags(self, tag: int) -> Transfer:
        """A collective that carries nothing."""
        nothing = [torch.empty(0, device="cpu")] * self.size
        return Transfer(self._exchange(nothing, nothing, tag), list)

    def _gather(self, output: Tensor, mine: Tensor, lengths: Sequence[int], tag: int) -> Outcome:
        rooms = as_bytes(output).split([*lengths])
        return self._move(output, rooms, [as_bytes(mine)] * self.size, tag)

    def _move(
        self, output: Tensor, arriving: Sequence[Tensor], leaving: Sequence[Tensor], tag: int
    ) -> Transfer:
        work, own = self._exchange(arriving, leaving, tag), arriving[self.rank]
        if own.data_ptr() != (mine := leaving[self.rank]).data_ptr() and own.nbytes == mine.nbytes:
            own.copy_(mine)
        return Transfer(work, lambda: [output])

    def _reduce(self, shares: Sequence[Tensor], op: str, tag: int) -> Transfer:
        """Sends each rank its share. The result is the reduction of this rank's, in its place."""
        own = shares[self.rank]
        terms = [
            own if rank == self.rank else buffers.take(own.nbytes).view(own.dtype)
            for rank in range(self.size)
        ]
        return Transfer(self._exchange(terms, shares, tag), lambda: _combine(terms, op, own))

    def _exchange(
        self, arriving: Sequence[Tensor], leaving: Sequence[Tensor], tag: int
    ) -> Exchange:
        for peer, message in enumerate(leaving):
            self._count(peer, message.nbytes)
        return Exchange(self.backend, arriving, leaving, tag)


def _combine(terms: list[Tensor], op: str, result: Tensor) -> list[Tensor]:
    """Reduces the terms in rank order, so all ranks get the same bits. Overwrites the first."""
    total, combine = terms[0], LOCAL_REDUCTIONS["sum" if op == "avg" else op]
    if total.dtype in (torch.float16, torch.bfloat16) and (len(terms) > 2 or op == "avg"):
        total = total.float()
    for term in terms[1:-1]:
        combine(total, term, out=total)
    if op == "avg":
        total = combine(total, terms[-1], out=total) if len(terms) > 1 else total
        torch.div(total, len(terms), out=result)
    elif len(terms) > 1:
        combine(total, terms[-1], out=result)
    return [result]
