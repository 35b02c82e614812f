"""What all transports have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(slots=True)
class Transfer:
    """One step of a collective, in flight.

    Once `work` is done, `finish` gives the results, or starts the next step and gives that.
    """

    work: Any  # a `dist.Work`, or anything with its `wait`
    finish: "Callable[[], Outcome]"
    continues_on: torch.device | None = None  # set while a later step has yet to communicate


Outcome = list[Tensor] | Transfer
Step = Callable[[list[Tensor]], Outcome]


def then(outcome: Outcome, step: Step, communicates_on: torch.device | None = None) -> Outcome:
    """Apply `step` to the results, now or when they arrive. A collective may have any number.

    A step that communicates must name its device. The communicator then sees to it that all ranks
    issue that step at the same place among their collectives.
    """
    if isinstance(outcome, list):
        return step(outcome)
    finish, device = outcome.finish, communicates_on or outcome.continues_on
    return Transfer(outcome.work, lambda: then(finish(), step, communicates_on), device)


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


class Wire(Transport, Protocol):
    """A transport that can carry another's bytes, between buffers that the caller provides.

    Both buffers belong to the collective until it is done. Its one result is `output`.
    """

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        """`value` may be this rank's own cut of `output`."""

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        """Both are uint8, and the counts are of their rows."""
