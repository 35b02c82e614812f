"""Collectives through torch.distributed's own backends."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.shapes import as_bytes, carve, row_numel, scattered_shape
from comms.transport.base import Outcome, Transfer, then
from comms.transport.packing import ALIGN, all_gather_packed, pack

REDUCE_OPS = ("sum", "avg", "min", "max", "product", "band", "bor", "bxor")
_ALL_TO_ALL_OPTIONS = dist.AllToAllOptions()
LOCAL_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class _ThreadTraffic(threading.local):
    sent = 0  # the bytes that this thread has sent to other hosts


thread_traffic = _ThreadTraffic()


class Backend:
    """The transport that can carry anything: a process group, or a group of our own."""

    name, codec = "backend", None

    def __init__(
        self,
        backend: Any,
        gloo: bool,
        nccl: bool = False,
        is_far: Callable[[int], bool] = lambda peer: False,
    ) -> None:
        self.backend, self._is_far = backend, is_far
        self.rank, self.size = backend.rank(), backend.size()
        self._gloo, self._nccl = gloo, nccl
        # By peer, in bytes. The backend's own algorithms are counted as a ring.
        self.sent = [0] * self.size

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        shapes = [value.shape for value in inputs]
        rows, op = self._terms(inputs, 1, op, donated)
        options = dist.AllreduceOptions()
        options.reduceOp = _reduce_op(op)
        work = self.backend.allreduce([_real(rows, op)], options)
        self._count_ring(2 * rows.nbytes)
        return Transfer(work, lambda: carve(rows.view(-1), shapes, ALIGN))

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome:
        return all_gather_packed(self, inputs, tag)

    def reduce_scatter(
        self, inputs: Sequence[Tensor], op: str, tag: int, donated: int = 0
    ) -> Outcome:
        shapes = [scattered_shape(value, self.size) for value in inputs]
        if self.size == 1:  # Before 2.29.7, NCCL's average over one rank drops the last values.
            return carve(pack(inputs, 1)[0], shapes, ALIGN)
        if self._gloo:  # Its own reduce-scatter is an all-reduce: twice the bytes, and no deadline.
            ones = [1] * self.size
            return then(
                self.all_to_all(pack(inputs, self.size, donated), ones, ones, tag, donated=1),
                lambda parts: carve(_reduce_rows(parts[0], op), shapes, ALIGN),
            )
        rows, op = self._terms(inputs, self.size, op, donated)
        flat = rows.new_empty(rows.shape[1])
        output, value = _real(flat, op).view(-1), _real(rows, op).view(-1)
        work = compat.reduce_scatter_into(self.backend, output, value, _reduce_op(op))
        self._count_ring(rows.nbytes)
        return _sending(rows, work, lambda: carve(flat, shapes, ALIGN))

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        output = value.new_empty(sum(received), *value.shape[1:])
        row = row_numel(value) * value.itemsize
        arriving, leaving = ([count * row for count in counts] for counts in (received, sent))
        mine = as_bytes(value if donated else value.clone())
        return then(
            self.all_to_all_into(as_bytes(output), mine, arriving, leaving, tag), lambda _: [output]
        )

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        work = compat.all_gather_into(self.backend, as_bytes(output), as_bytes(value))
        self._count_ring(output.nbytes)
        return _sending(value, work, lambda: [output])

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        work = self.backend.alltoall_base(output, value, received, sent, _ALL_TO_ALL_OPTIONS)
        row = row_numel(value)
        for peer, count in enumerate(sent):
            self._count(peer, count * row)
        return _sending(value, work, lambda: [output])

    def broadcast(self, value: Tensor, root: int, tag: int) -> Outcome:
        options = dist.BroadcastOptions()
        options.rootRank = root
        if root == self.rank:
            self._count(self.rank - 1, value.nbytes)
        return Transfer(self.backend.broadcast([value], options), lambda: [value])

    def reduce_shares(
        self, run: Sequence[Tensor], counts: Sequence[int], op: str, tag: int
    ) -> Outcome:
        flat, mine = torch.cat([each.view(-1) for each in run]), counts[self.rank]
        if len(set(counts)) == 1:
            return self.reduce_scatter([flat], op, tag, donated=1)
        return then(
            self.all_to_all(flat, [mine] * self.size, counts, tag, donated=1),
            lambda terms: [_reduce_rows(terms[0].view(self.size, mine), op)],
        )

    def gather_shares(
        self, run: Sequence[Tensor], mine: Tensor, counts: Sequence[int], tag: int
    ) -> Outcome:
        targets = [each.view(-1) for each in run]
        flat = targets[0] if len(run) == 1 else mine.new_empty(sum(counts))

        def spread(_: list[Tensor]) -> Outcome:
            if len(run) > 1:
                torch.split_with_sizes_copy(flat, [len(each) for each in targets], out=targets)
            return list(run)

        lengths = [count * mine.itemsize for count in counts]
        return then(self._gather(flat, mine, lengths, tag), spread)

    def _gather(self, output: Tensor, mine: Tensor, lengths: Sequence[int], tag: int) -> Outcome:
        """An all-gather in which each rank gives its own number of bytes."""
        if len(set(lengths)) == 1:
            return self.all_gather_into(output, mine, tag)
        copies, leaving = as_bytes(mine).repeat(self.size), [mine.nbytes] * self.size
        return self.all_to_all_into(as_bytes(output), copies, lengths, leaving, tag)

    def uncounted(self) -> "Backend":
        """The same link, for messages that are not the job's own."""
        return Backend(self.backend, self._gloo, self._nccl)

    def _count_ring(self, nbytes: int) -> None:
        self._count(self.rank - 1, nbytes * (self.size - 1) // self.size)

    def _count(self, peer: int, nbytes: int) -> None:
        self.sent[peer] += nbytes
        if self._is_far(peer):
            thread_traffic.sent += nbytes

    def _terms(
        self, inputs: Sequence[Tensor], rows: int, op: str, donated: int
    ) -> tuple[Tensor, str]:
        """A buffer for the backend to reduce, and the op to reduce it with.

        An average is divided here and then summed in two cases: NCCL's own cannot use NVLink SHARP,
        and any other backend's could overflow in float16.
        """
        first = inputs[0]
        divides = op == "avg" and (
            first.is_floating_point() if self._nccl else first.dtype == torch.float16
        )
        if len(inputs) == 1 and divides and not donated:  # Dividing makes the copy.
            return first.view(rows, first.numel() // rows) / self.size, "sum"
        terms = pack(inputs, rows, donated)
        return (terms.div_(self.size), "sum") if divides else (terms, op)


def objects_from_all(item: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    items = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group=group)
    return items


def _sending(value: Tensor, work: Any, results: Callable[[], list[Tensor]]) -> Transfer:
    """A step that keeps its input alive for as long as the step, or one built on it, is kept.

    NCCL releases an input at the first wait. If a side stream does that wait, the stream that
    allocated the input could otherwise reuse its memory while NCCL still reads it.
    """

    def finish(kept: Tensor = value) -> list[Tensor]:
        return results()

    return Transfer(work, finish)


def _reduce_op(op: str) -> Any:
    return getattr(dist.ReduceOp, op.upper())


def require_reducible(value: Tensor, op: str) -> None:
    if value.is_complex() and op not in ("sum", "avg"):
        raise ValueError(f"complex values can be reduced by 'sum' and 'avg', not by {op!r}")


def _real(value: Tensor, op: str) -> Tensor:
    require_reducible(value, op)
    return torch.view_as_real(value) if value.is_complex() else value


def _reduce_rows(rows: Tensor, op: str) -> Tensor:
    if op == "avg":
        return rows.mean(0)
    if op == "sum" and rows.is_floating_point():
        return rows.sum(0)  # accumulates 16-bit floats in fp32
    return functools.reduce(LOCAL_REDUCTIONS[op], rows.unbind())
