"""Starts a collective from its spec."""

import functools
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from torch import Tensor

from comms import compat
from comms.dispatch.communicator import UNSTARTED, communicator_for
from comms.dispatch.worker import this_thread
from comms.job import state
from comms.spec import Spec, parse_spec
from comms.transport.base import HeadersDiffer, Outcome, Transfer, Transport
from comms.transport.choice import choose, first_memory
from comms.transport.compressed import Compressed
from comms.transport.hierarchical import Hierarchical
from comms.transport.shared_memory import SharedMemory
from comms.watch.profile import Profile

_groups = compat.groups
_LONGEST_LOG = 4096
_VOTE_SECONDS = 3.0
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
        self.transports: dict[object, Transport] = {}  # by `_key`
        self.line = ""  # of the script, where a profile wants it and the plan does not say

    def admit(self, asynchronous: bool) -> int:
        """Takes the collective's place in the group's order. Gives its tag once it may start.

        The tag is the ledger's hash, so it also differs if any earlier collective did. An
        `asynchronous` one does not wait for its vote, or only briefly where no tag is compared.
        """
        communicator = self.communicator
        if communicator.job.verdict:
            communicator.job.raise_verdict()
        if communicator.orphans:
            communicator.finish_orphans()
        if not self.spec.tag:
            communicator.position = None
            if communicator.meter:
                communicator.pace.communicates(self)
            return 0
        ledger = communicator.ledger
        communicator.position = position = ledger.cursor
        ledger.cursor = position + 1
        if position < ledger.gate and not (asynchronous and communicator.links.compares_tags):
            communicator.await_vote(position, _VOTE_SECONDS if asynchronous else math.inf)
        return ledger.hash_of(position)

    def _key(self, inputs: list[Tensor]) -> object:
        """All that the choice of a transport depends on."""
        if not self.spec.codec:
            return inputs[0].dtype
        return inputs[0].dtype, sum(value.nbytes for value in inputs) < self.spec.min_bytes

    def _transport_for(self, inputs: list[Tensor]) -> Any:
        spec, communicator = self.spec, self.communicator
        transport = self.transports.get(key := self._key(inputs))
        if not transport:
            transport = choose(spec, communicator.links, inputs)
            # On a GPU, a choice that is made while a CUDA graph is recorded need not last.
            if communicator.links.gloo or not spec.codec:
                self.transports[key] = transport
        if communicator.meter and not this_thread.worker:
            communicator.meter.transport = transport
        if type(transport) is not SharedMemory:
            whole = sum(value.nbytes for value in inputs)
            communicator.carried += whole * spec.size if spec.kind == "all_gather" else whole
        return transport

    def _must_defer(self, inputs: list[Tensor], asynchronous: bool) -> bool:
        """Whether a collective has to start on another thread, since it would block this one.

        Peers may need something else from this rank before they come to start theirs.
        """
        communicator = self.communicator
        # On a GPU, work that another thread queued later would miss the waits between streams.
        if not (asynchronous and communicator.links.compares_tags):
            if communicator.last_deferred:
                communicator.await_starter()
            return False
        transport = self.transports.get(key := self._key(inputs))
        if communicator.meter:
            communicator.meter.deferred_transport = functools.partial(self.transports.get, key)
        # With no transport yet, it has links to set up. It may not overtake a deferred one either.
        if not transport or communicator.starter_is_busy():
            return True
        if not (memory := first_memory(transport, self.spec.kind)):
            return False
        began, arrived = monotonic(), memory.peers_arrive_soon()
        communicator.waited(monotonic() - began)
        return not arrived

    def measured(self, inputs: list[Tensor], begin: Callable[[], T]) -> T:
        """Runs `begin`, which admits and starts the collective, for any profile to see."""
        meter = self.communicator.meter
        return meter.start(self.spec, self.line, inputs, begin) if meter else begin()

    def gather_into(self, output: Tensor, value: Tensor) -> Outcome:
        return self._gather([value], lambda to, tag: to.all_gather_into(output, value, tag))

    def gather_pieces(self, targets: Sequence[Tensor], inputs: list[Tensor]) -> Outcome:
        """A transport that decodes may write the results to `targets`, and then gives those."""

        def send(transport: Any, tag: int) -> Outcome:
            if isinstance(transport, Compressed | Hierarchical):
                return transport.all_gather(inputs, tag, targets)
            return transport.all_gather(inputs, tag)

        return self._gather(inputs, send)

    def _gather(self, inputs: list[Tensor], send: Callable[[Any, int], Outcome]) -> Outcome:
        """Asynchronously. The inputs belong to the collective until it is done."""

        def begin() -> Outcome:
            tag = self.admit(asynchronous=True)
            if not self._must_defer(inputs, asynchronous=True):
                return send(self._transport_for(inputs), tag)
            return Transfer(
                UNSTARTED, lambda: send(self._transport_for(inputs), tag), inputs[0].device
            )

        return self.measured(inputs, begin)

    def start(
        self,
        inputs: list[Tensor],
        splits: Sequence[int],
        donated: int = 0,
        asynchronous: bool = False,
    ) -> Outcome:
        """`inputs` must be contiguous. Unless it is `asynchronous`, it may wait for peers."""
        communicator, asynchronous = self.communicator, asynchronous or self.spec.asynchronous > 0
        if not (meter := communicator.meter):
            return self._start(inputs, splits, donated, asynchronous)
        dtype = inputs[0].dtype
        if asynchronous or len(inputs) > 1 or type(self.transports.get(dtype)) is not SharedMemory:
            return self.measured(inputs, lambda: self._start(inputs, splits, donated, asynchronous))
        # A decode step leaves the processor's caches cold, and the meter's own code would cost it
        # 3%. So these figures go into a flat list, from here.
        (plan, index), began = communicator.ledger.upcoming(), monotonic()
        outcome = self._start(inputs, splits, donated, False)
        meter.log += (
            self.spec, dtype, self.line, plan, index,
            next(meter.numbers), communicator.pace.step, inputs[0].nbytes, began, monotonic(),
        )  # fmt: skip
        if len(meter.log) > _LONGEST_LOG:
            communicator.job.attachment(Profile).add_up()
        return outcome

    def _start(
        self, inputs: list[Tensor], splits: Sequence[int], donated: int, asynchronous: bool
    ) -> Outcome:
        spec, tag = self.spec, self.admit(asynchronous)
        donated = donated or spec.donated
        if spec.kind != "all_reduce":
            _require_fit(spec, inputs, splits)
        may_wait = not asynchronous and not self.communicator.last_deferred
        if may_wait or not self._must_defer(inputs, asynchronous):
            return self._send(inputs, splits, donated, tag)
        own = [x if donated >> index & 1 else x.clone() for index, x in enumerate(inputs)]
        send = functools.partial(self._send, own, splits, (1 << len(own)) - 1, tag)
        return Transfer(UNSTARTED, send, inputs[0].device)

    def _send(self, inputs: list[Tensor], splits: Sequence[int], donated: int, tag: int) -> Outcome:
        transport, spec = self._transport_for(inputs), self.spec
        kind = spec.kind
        if kind == "all_reduce":
            return transport.all_reduce(inputs, spec.op, tag, donated)
        if kind == "all_gather":
            return transport.all_gather(inputs, tag)
        if kind == "reduce_scatter":
            return transport.reduce_scatter(inputs, spec.op, tag)
        received, sent = splits[: spec.size], splits[spec.size :]
        try:
            return transport.all_to_all(inputs[0], received, sent, tag, donated)
        except HeadersDiffer as error:  # Through shared memory, a codec decodes at once.
            self.communicator.fail(error, self.communicator.new_wait())


def _require_fit(spec: Spec, inputs: list[Tensor], splits: Sequence[int]) -> None:
    if spec.kind == "reduce_scatter":
        if any(not value.dim() or len(value) % spec.size for value in inputs):
            raise ValueError(f"reduce_scatter needs a length that {spec.size} ranks divide")
    elif spec.kind == "all_to_all":
        received, sent = splits[: spec.size], splits[spec.size :]
        if len(sent) != spec.size or sum(sent) != len(inputs[0]) or min(splits) < 0:
            raise ValueError(
                f"all_to_all cannot cut {len(inputs[0])} rows into {list(sent)} "
                f"and receive {list(received)}"
            )


def bind(spec: str) -> BoundSpec:
    job = state.latest
    bound = job and job.bound.get(spec)
    if not bound or bound.group() not in _groups():
        bound = state.current().bound[spec] = BoundSpec(parse_spec(spec))
    return bound
