"""Collectives through torch.distributed's own backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.shapes import as_bytes, carve, gathered_shape, row_numel, scattered_shape
from comms.transport.base import Outcome, Transfer, then

REDUCE_OPS = ("sum", "avg", "min", "max", "product", "band", "bor", "bxor")
_ALIGN = 16  # values, so that each result starts on the 16 bytes that Inductor assumes
_ALL_TO_ALL_OPTIONS = dist.AllToAllOptions()
_LOCAL_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Backend:
    """The transport that can carry anything: a process group, or a Gloo group of our own."""

    def __init__(self, backend: Any, gloo: bool, nccl: bool = False) -> None:
        self.backend = backend
        self.rank, self.size = backend.rank(), backend.size()
        self._gloo, self._nccl = gloo, nccl

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        shapes = [value.shape for value in inputs]
        rows, op = self._terms(inputs, 1, op, donated)
        options = dist.AllreduceOptions()
        options.reduceOp = _reduce_op(op)
        work = self.backend.allreduce([_real(rows, op)], options)
        return Transfer(work, lambda: carve(rows.view(-1), shapes, _ALIGN))

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome:
        shapes = [gathered_shape(value, self.size) for value in inputs]
        mine = _pack(inputs, 1).view(-1)
        gathered = self.all_gather_into(mine.new_empty(self.size, len(mine)), mine, tag)
        return then(gathered, lambda rows: _ungather(rows[0], shapes))

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        shapes = [scattered_shape(value, self.size) for value in inputs]
        if self.size == 1:  # Before 2.29.7, NCCL's average over one rank drops the last values.
            return carve(_pack(inputs, 1)[0], shapes, _ALIGN)
        if self._gloo:  # Its own reduce-scatter is an all-reduce: twice the bytes, and no deadline.
            ones = [1] * self.size
            return then(
                self.all_to_all(_pack(inputs, self.size), ones, ones, tag, donated=1),
                lambda parts: carve(_reduce_rows(parts[0], op), shapes, _ALIGN),
            )
        rows, op = self._terms(inputs, self.size, op, donated=0)
        flat = rows.new_empty(rows.shape[1])
        output, value = _real(flat, op).view(-1), _real(rows, op).view(-1)
        work = compat.reduce_scatter_into(self.backend, output, value, _reduce_op(op))
        return Transfer(work, lambda: carve(flat, shapes, _ALIGN))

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
        return Transfer(work, lambda: [output])

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        work = self.backend.alltoall_base(output, value, received, sent, _ALL_TO_ALL_OPTIONS)
        return Transfer(work, lambda: [output])

    def _terms(
        self, inputs: Sequence[Tensor], rows: int, op: str, donated: int
    ) -> tuple[Tensor, str]:
        """A buffer for the backend to reduce, and the op to reduce it with.

        For NCCL, an average is divided here and then summed, since its own cannot use NVLink SHARP.
        """
        first = inputs[0]
        divides = self._nccl and op == "avg" and first.is_floating_point()
        if len(inputs) == 1 and (donated or divides):
            terms = first.view(rows, first.numel() // rows)
            if not donated:  # Dividing makes the copy.
                return terms / self.size, "sum"
        else:
            terms = _pack(inputs, rows)
        return (terms.div_(self.size), "sum") if divides else (terms, op)


def objects_from_all(item: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    items = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group=group)
    return items


def _reduce_op(op: str) -> Any:
    return getattr(dist.ReduceOp, op.upper())


def _real(value: Tensor, op: str) -> Tensor:
    if value.is_complex() and op not in ("sum", "avg"):
        raise ValueError(f"complex values can be reduced by 'sum' and 'avg', not by {op!r}")
    return torch.view_as_real(value) if value.is_complex() else value


def _pack(inputs: Sequence[Tensor], rows: int) -> Tensor:
    """A copy of the inputs side by side, each cut into `rows` rows."""
    if len(inputs) == 1:
        return inputs[0].view(rows, inputs[0].numel() // rows).clone()
    pieces = []
    padding = inputs[0].new_zeros(rows, _ALIGN)
    for value in inputs:
        width = value.numel() // rows
        pieces.append(value.view(rows, width))
        if width % _ALIGN:
            pieces.append(padding[:, : -width % _ALIGN])
    return torch.cat(pieces, dim=1)


def _ungather(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The all-gather results of these shapes, from one row of packed inputs for each rank."""
    if len(shapes) == 1:
        return [rows.view(shapes[0]).data]
    results, offset = [], 0
    for shape in shapes:
        result = rows.new_empty(shape)
        numel = result.numel() // len(rows)
        result.view(len(rows), numel).copy_(rows[:, offset : offset + numel])
        results.append(result)
        offset += numel + -numel % _ALIGN
    return results


def _reduce_rows(rows: Tensor, op: str) -> Tensor:
    if op == "avg":
        return rows.mean(0)
    if op == "sum" and rows.is_floating_point():
        return rows.sum(0)  # accumulates 16-bit floats in fp32
    return functools.reduce(_LOCAL_REDUCTIONS[op], rows.unbind())
