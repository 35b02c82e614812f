"""Starts a collective from its spec."""

import functools
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from torch import Tensor

from comms import compat
from comms.dispatch.communicator import communicator_for
from comms.dispatch.timing.profile import Profile
from comms.job import state
from comms.spec import Spec, parse_spec
from comms.transport.base import Outcome, Transport
from comms.transport.choice import choose
from comms.transport.compressed import Compressed
from comms.transport.hierarchical import Hierarchical
from comms.transport.shared_memory import SharedMemory

_groups = compat.groups
_LONGEST_LOG = 4096
T = TypeVar("T")


class BoundSpec:
    """A spec together with its group's communicator in this job, and so ready to start."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.communicator = communicator_for(spec.group, spec.device)
        self.group = self.communicator.group
        self.communicator.ledger.replayed |= bool(spec.recorded)
        if (size := compat.group_named(spec.group).size()) != spec.size:
            raise RuntimeError(
                f"this program was made for a group of {spec.size} ranks, "
                f"but group {spec.group!r} has {size}"
            )
        self.transports: dict[object, Transport] = {}  # by dtype
        self.line = ""  # of the script, where a profile wants it and the plan does not say

    def admit(self) -> None:
        """Takes the collective's place in the group's order, and returns once it may start."""
        spec, communicator = self.spec, self.communicator
        if communicator.job.verdict:
            communicator.job.raise_verdict()
        if communicator.orphans:
            communicator.finish_orphans()
        if spec.tag:
            ledger = communicator.ledger
            communicator.position = position = ledger.cursor
            ledger.cursor = position + 1
            if position < ledger.gate:
                communicator.await_vote(position)
        else:
            communicator.position = None
            if communicator.meter:
                communicator.pace.communicates(self)

    def _transport_for(self, inputs: list[Tensor]) -> Any:
        self.admit()
        spec, communicator = self.spec, self.communicator
        transport = self.transports.get(inputs[0].dtype)
        if not transport:
            transport = choose(spec, communicator.links, inputs)
            if not spec.codec:
                self.transports[inputs[0].dtype] = transport
        if communicator.meter:
            communicator.meter.transport = transport
        if type(transport) is not SharedMemory:
            whole = sum(value.nbytes for value in inputs)
            communicator.carried += whole * spec.size if spec.kind == "all_gather" else whole
        return transport

    def measured(self, inputs: list[Tensor], begin: Callable[[], T]) -> T:
        """Runs `begin`, which admits and starts the collective, for any profile to see."""
        meter = self.communicator.meter
        return meter.start(self.spec, self.line, inputs, begin) if meter else begin()

    def gather_into(self, output: Tensor, value: Tensor) -> Outcome:
        def begin() -> Outcome:
            return self._transport_for([value]).all_gather_into(output, value, self.spec.tag)

        return self.measured([value], begin)

    def gather_pieces(self, targets: Sequence[Tensor], inputs: list[Tensor]) -> Outcome:
        """A transport that decodes may write the results to `targets`, and then gives those."""

        def begin() -> Outcome:
            transport = self._transport_for(inputs)
            if isinstance(transport, Compressed | Hierarchical):
                return transport.all_gather(inputs, self.spec.tag, targets)
            return transport.all_gather(inputs, self.spec.tag)

        return self.measured(inputs, begin)

    def start(self, inputs: list[Tensor], splits: Sequence[int], donated: int = 0) -> Outcome:
        """`inputs` must be contiguous."""
        communicator = self.communicator
        if not (meter := communicator.meter):
            return self._start(inputs, splits, donated)
        dtype = inputs[0].dtype
        if len(inputs) > 1 or type(self.transports.get(dtype)) is not SharedMemory:
            return self.measured(inputs, functools.partial(self._start, inputs, splits, donated))
        # A decode step leaves the processor's caches cold, and the meter's own code would cost it
        # 3%. So these figures go into a flat list, from here.
        (plan, index), began = communicator.ledger.upcoming(), monotonic()
        outcome = self._start(inputs, splits, donated)
        meter.log += (
            self.spec, dtype, self.line, plan, index,
            next(meter.numbers), communicator.pace.step, inputs[0].nbytes, began, monotonic(),
        )  # fmt: skip
        if len(meter.log) > _LONGEST_LOG:
            communicator.job.attachment(Profile).add_up()
        return outcome

    def _start(self, inputs: list[Tensor], splits: Sequence[int], donated: int) -> Outcome:
        transport, spec = self._transport_for(inputs), self.spec
        kind = spec.kind
        if kind == "all_reduce":
            return transport.all_reduce(inputs, spec.op, spec.tag, donated or spec.donated)
        if kind == "all_gather":
            return transport.all_gather(inputs, spec.tag)
        if kind == "reduce_scatter":
            if any(not value.dim() or len(value) % spec.size for value in inputs):
                raise ValueError(f"reduce_scatter needs a length that {spec.size} ranks divide")
            return transport.reduce_scatter(inputs, spec.op, spec.tag)
        received, sent = splits[: spec.size], splits[spec.size :]
        if len(sent) != spec.size or sum(sent) != len(inputs[0]) or min(splits) < 0:
            raise ValueError(
                f"all_to_all cannot cut {len(inputs[0])} rows into {list(sent)} "
                f"and receive {list(received)}"
            )
        return transport.all_to_all(inputs[0], received, sent, spec.tag, spec.donated)


def bind(spec: str) -> BoundSpec:
    job = state.latest
    bound = job and job.bound.get(spec)
    if not bound or bound.group() not in _groups():
        bound = state.current().bound[spec] = BoundSpec(parse_spec(spec))
    return bound
