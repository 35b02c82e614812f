"""Lays a bucket's tensors side by side in one buffer, and takes results out of one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from comms.shapes import gathered_shape
from comms.transport.base import Gatherer, Outcome, then

ALIGN = 16  # values, so that each result starts on the 16 bytes that Inductor assumes


def side_by_side(inputs: Sequence[Tensor], rows: int) -> Tensor:
    """A copy of the inputs, each cut into `rows` rows and padded to `ALIGN` columns."""
    pieces = []
    padding = inputs[0].new_zeros(rows, ALIGN)
    for value in inputs:
        width = value.numel() // rows
        pieces.append(value.view(rows, width))
        if width % ALIGN:
            pieces.append(padding[:, : -width % ALIGN])
    return torch.cat(pieces, dim=1)


def pack(inputs: Sequence[Tensor], rows: int, donated: int = 0) -> Tensor:
    """Like `side_by_side`. A lone input is not padded, and not copied if it is donated."""
    if len(inputs) > 1:
        return side_by_side(inputs, rows)
    cut = inputs[0].view(rows, inputs[0].numel() // rows)
    return cut if donated else cut.clone()


def all_gather_packed(wire: Gatherer, inputs: Sequence[Tensor], tag: int) -> Outcome:
    shapes = [gathered_shape(value, wire.size) for value in inputs]
    mine = pack(inputs, 1).view(-1)
    gathered = wire.all_gather_into(mine.new_empty(wire.size, len(mine)), mine, tag)
    return then(gathered, lambda rows: _ungather(rows[0], shapes))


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
        offset += numel + -numel % ALIGN
    return results
