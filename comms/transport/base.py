"""What all transports have in common."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(slots=True)
class Transfer:
    """A collective in flight. Once `work` is done, `finish` gives the results."""

    work: dist.Work | None
    finish: "Callable[[], Outcome]"
    continues: bool = False  # `finish` communicates again, and may give another Transfer


Outcome = list[Tensor] | Transfer


def then(
    outcome: Outcome, step: Callable[[list[Tensor]], Outcome], continues: bool = False
) -> Outcome:
    """Apply `step` to the results of a one-part transfer, now or when they arrive."""
    if isinstance(outcome, list):
        return step(outcome)
    finish = outcome.finish
    return Transfer(outcome.work, lambda: step(finish()), continues)  # type: ignore[arg-type]


class Transport(Protocol):
    """Takes contiguous inputs of one dtype, and is done with all but donated ones on return."""

    rank: int
    size: int

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome: ...

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome: ...

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome: ...

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome: ...


def gathered_shape(value: Tensor, size: int) -> tuple[int, ...]:
    return (value.shape[0] * size, *value.shape[1:]) if value.dim() else (size,)


def scattered_shape(value: Tensor, size: int) -> tuple[int, ...]:
    return (value.shape[0] // size, *value.shape[1:])


def row_numel(value: Tensor) -> int:
    return math.prod(value.shape[1:])


def carve(flat: Tensor, shapes: Sequence[Sequence[int]], multiple: int) -> list[Tensor]:
    """Tensors of these shapes, from a buffer in which each is padded to a `multiple` of values."""
    pieces, offset = [], 0
    for shape in shapes:
        numel = math.prod(shape)
        # `.data` gives each piece its own version counter, as separate results have.
        pieces.append(flat[offset : offset + numel].view(shape).data)
        offset += numel + -numel % multiple
    return pieces


def ungather(
    rows: Tensor, shapes: Sequence[Sequence[int]], multiple: int, dtype: torch.dtype
) -> list[Tensor]:
    """The all-gather results of these shapes, from one row of padded inputs for each rank."""
    results, offset = [], 0
    for shape in shapes:
        numel = math.prod(shape) // len(rows)
        result = rows.new_empty(shape, dtype=dtype)
        result.view(len(rows), numel).copy_(rows[:, offset : offset + numel])
        results.append(result)
        offset += numel + -numel % multiple
    return results
