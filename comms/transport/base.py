"""What all transports have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(slots=True)
class Queued:
    """Work on another stream, which ends with `event`."""

    event: Any
    device: torch.device  # It need not be the current one.
    buffers: object  # Memory that it uses must not go back to this stream's allocator before then.

    def wait(self) -> None:
        self.event.wait(torch.get_device_module(self.device).current_stream(self.device))
        self.buffers = None


@dataclass(slots=True)
class Transfer:
    """A collective in flight. Once `work` is done, `finish` gives the results."""

    work: Any  # a `dist.Work`, or `Queued`
    finish: "Callable[[], Outcome]"
    continues: bool = False  # `finish` communicates again, and may give another Transfer


Outcome = list[Tensor] | Transfer
Step = Callable[[list[Tensor]], Outcome]


def then(outcome: Outcome, step: Step) -> Outcome:
    """Apply `step` to the results of a one-part transfer, now or when they arrive."""
    if isinstance(outcome, list):
        return step(outcome)
    finish = outcome.finish
    return Transfer(outcome.work, lambda: step(finish()))  # type: ignore[arg-type]


def finally_(outcome: Outcome, step: Callable[[list[Tensor]], list[Tensor]]) -> Outcome:
    """Apply `step` to the results, however many parts the transfer has."""
    if isinstance(outcome, list):
        return step(outcome)
    finish = outcome.finish
    return Transfer(outcome.work, lambda: finally_(finish(), step), outcome.continues)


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

    def chain(self, first: Outcome, second: Step, device: torch.device) -> Outcome:
        """`then`, for a step that communicates again. All ranks issue it in the same order."""
