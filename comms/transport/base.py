"""What all transports have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from comms.codecs import Codec


class HeadersDiffer(Exception):
    """The ranks have met with different collectives. No value of theirs has been returned."""


@dataclass(slots=True)
class Transfer:
    """One step of a collective, in flight.

    Once `work` is done, `finish` gives the results, or starts the next step and gives that.
    `finish` must refer to every tensor that `work` uses, since that keeps their memory allocated.
    """

    work: Any  # a `dist.Work`, or anything with its `wait`
    finish: "Callable[[], Outcome]"
    continues_on: torch.device | None = None  # set while a later step has yet to communicate


Outcome = list[Tensor] | Transfer
Step = Callable[[list[Tensor]], Outcome]


def then(outcome: Outcome, step: Step, communicates_on: torch.device | None = None) -> Outcome:
    """Apply `step` to the results, now or when they arrive. A collective may have any number.

    A step that communicates must name its device. The communicator then queues it behind the later
    steps of earlier collectives. On Gloo, another thread takes it, so it must use a `later` link.
    """
    if isinstance(outcome, list):
        return step(outcome)
    finish, device = outcome.finish, communicates_on or outcome.continues_on
    return Transfer(outcome.work, lambda: then(finish(), step, communicates_on), device)


class NoWork:
    """The work of a step in which this rank waits for nothing."""

    def wait(self, timeout: object = None) -> None:
        pass

    def is_completed(self) -> bool:
        return True


def sit_out(results: list[Tensor]) -> Transfer:
    """A step in which this rank sends nothing, so that it has as many steps as its peers."""
    return Transfer(NoWork(), lambda: results)


class Transport(Protocol):
    """Takes contiguous inputs of one dtype, and is done with all but donated ones on return.

    All ranks of a collective must give the same `tag`. Shared memory and `Gloo` send it with the
    data, and raise `HeadersDiffer` if it differs.
    """

    rank: int
    size: int
    name: str  # as a profile gives it

    @property
    def codec(self) -> Codec | None: ...

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome: ...

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome: ...

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome: ...


class Gatherer(Protocol):
    """An all-gather into a given `output`. Both buffers are in use until it has ended."""

    size: int

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        """`value` may be this rank's own cut of `output`."""


class Wire(Transport, Gatherer, Protocol):
    """A transport that others can be built on: it also moves bytes, and shares of uneven size.

    A `run` is a list of tensors that is read or written as one row of values. `counts` cut that
    row into a share for each rank.
    """

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome: ...

    def all_to_all_into(
        self, output: Tensor, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int
    ) -> Outcome:
        """Like `all_gather_into`. Both are uint8, and the counts are of their rows."""

    def broadcast(self, value: Tensor, root: int, tag: int) -> Outcome:
        """Overwrites `value`, a flat tensor of bytes, with the root's."""

    def reduce_shares(
        self, run: Sequence[Tensor], counts: Sequence[int], op: str, tag: int
    ) -> Outcome:
        """Its one result is this rank's share of the reduction."""

    def gather_shares(
        self, run: Sequence[Tensor], mine: Tensor, counts: Sequence[int], tag: int
    ) -> Outcome:
        """Fills `run` with all ranks' shares."""
