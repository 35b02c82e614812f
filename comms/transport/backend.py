"""Collectives through torch.distributed's own backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.transport.base import (
    Outcome,
    Transfer,
    carve,
    gathered_shape,
    row_numel,
    scattered_shape,
    then,
    ungather,
)

REDUCE_OPS = ("sum", "avg", "min", "max", "product", "band", "bor", "bxor")
_ALIGN = 16  # values, so that each result starts on the 16 bytes that Inductor assumes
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
    def __init__(self, backend: Any, gloo: bool) -> None:
        self.backend = backend
        self.rank, self.size = backend.rank(), backend.size()
        self._gloo = gloo

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        options = dist.AllreduceOptions()
        options.reduceOp = _reduce_op(op)
        if len(inputs) == 1:
            result = inputs[0] if donated else inputs[0].clone()
            return Transfer(self.backend.allreduce([_real(result, op)], options), lambda: [result])
        flat, shapes = _pack(inputs, 1).view(-1), [value.shape for value in inputs]
        work = self.backend.allreduce([_real(flat, op)], options)
        return Transfer(work, lambda: carve(flat, shapes, _ALIGN))

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome:
        shapes = [gathered_shape(value, self.size) for value in inputs]
        mine = _pack(inputs, 1).view(-1)
        rows = mine.new_empty(self.size, len(mine))
        work = compat.all_gather_into(self.backend, _bytes(rows), _bytes(mine))
        if len(inputs) == 1:
            return Transfer(work, lambda: [rows.view(shapes[0]).data])
        return Transfer(work, lambda: ungather(rows, shapes, _ALIGN, rows.dtype))

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        shapes = [scattered_shape(value, self.size) for value in inputs]
        rows = _pack(inputs, self.size)
        if self.size == 1:  # Before 2.29.7, NCCL's average over one rank drops the last values.
            return carve(rows[0], shapes, _ALIGN)
        if self._gloo:  # Its own reduce-scatter is an all-reduce: twice the bytes, and no deadline.
            ones = [1] * self.size
            return then(
                self._exchange(rows, ones, ones),
                lambda parts: carve(_reduce_rows(parts[0], op), shapes, _ALIGN),
            )
        flat = rows.new_empty(rows.shape[1])
        output, value = _real(flat, op).view(-1), _real(rows, op).view(-1)
        work = compat.reduce_scatter_into(self.backend, output, value, _reduce_op(op))
        return Transfer(work, lambda: carve(flat, shapes, _ALIGN))

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        return self._exchange(value if donated else value.clone(), received, sent)

    def _exchange(self, value: Tensor, received: Sequence[int], sent: Sequence[int]) -> Outcome:
        result = value.new_empty(sum(received), *value.shape[1:])
        row = row_numel(value) * value.itemsize
        sizes = [[count * row for count in counts] for counts in (received, sent)]
        options = dist.AllToAllOptions()
        work = self.backend.alltoall_base(_bytes(result), _bytes(value), *sizes, options)
        return Transfer(work, lambda: [result])


def objects_from_all(item: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    items = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group=group)
    return items


def _reduce_op(op: str) -> Any:
    return getattr(dist.ReduceOp, op.upper())


def _bytes(value: Tensor) -> Tensor:
    flat = value.view(-1)
    return (
        flat.view(torch.uint8)
        if len(flat) > 1
        else flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    )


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


def _reduce_rows(rows: Tensor, op: str) -> Tensor:
    if op == "avg":
        return rows.mean(0)
    if op == "sum" and rows.is_floating_point():
        return rows.sum(0)  # accumulates 16-bit floats in fp32
    return functools.reduce(_LOCAL_REDUCTIONS[op], rows.unbind())
