"""The same-host path and the codecs for code that is not compiled."""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from comms import compat
from comms.agreement.plan import Entry, Plan
from comms.codecs import codec_named, widths_to_agree_on
from comms.dispatch.bound import BoundSpec
from comms.dispatch.check import announce
from comms.dispatch.communicator import Pending
from comms.job import state
from comms.spec import Spec
from comms.transport.backend import REDUCE_OPS
from comms.transport.shared_memory import SharedMemory
from comms.watch.meter import calling_line

_groups, _profiler = compat.groups, compat.profiler
T = TypeVar("T")


class Way(NamedTuple):
    """What an eager call is, where it is not that of `all_reduce`."""

    kind: str = "all_reduce"
    route: str = "same_host"
    checked: bool = True
    source: str = ""  # who calls, for errors
    notes: tuple[str, ...] = ()  # which model it is of; ranks compare this


class Call:
    """One kind of eager collective. It goes through the same check as a compiled one."""

    def __init__(
        self,
        example: Tensor,
        op: str,
        group: dist.ProcessGroup | None,
        codec: str | None,
        names: tuple[str, ...],
        way: Way,
    ) -> None:
        if way.kind != "all_gather":
            _require_reduction(example, op, codec)
        codec = codec if codec and codec_named(codec).shrinks(example.dtype) else ""
        group = member_group(group)
        name, dtype = group.group_name, str(example.dtype).removeprefix("torch.")
        entry = Entry(way.kind, name, op, dtype, None, codec=codec, route=way.route, names=names)
        self._plan = Plan([replace(entry, source=way.source, notes=way.notes)], name)
        self._is_users = not (way.source or names)
        self._alone = group.size() == 1 and compat.has_fixed_members(group)
        tag = entry.tag if way.checked and not self._alone else 0
        spec = Spec(way.kind, name, group.size(), example.device.type, op, way.route, codec, 0, tag)
        self.bound = BoundSpec(spec)
        self.communicator = self.bound.communicator
        # By size, once all is settled.
        self._quick: dict[int, tuple[Plan, Callable[[Tensor, int], Tensor]]] = {}
        self._counted = 0.0
        self.tag = 0  # of the collective that is being carried

    def run(self, x: Tensor) -> Tensor:
        """For an all-reduce."""
        communicator, numel = self.communicator, x.numel()
        quick = self._quick.get(numel)
        # The layers that this skips cost more than a small all-reduce through shared memory.
        ledger = communicator.ledger
        if quick and not (
            communicator.job.verdict or communicator.last_deferred or ledger.was_left()
        ):
            communicator.position = ledger.repeat(quick[0])
            if (now := monotonic()) > self._counted + 1e-3:  # Steps so quick count together anyway.
                self._counted = now
                communicator.pace.communicates(self._plan)
            return quick[1](x, ledger.head[1])
        bound, result = self.bound, self.pending([x]).result()[0]
        transport = bound.transports.get(x.dtype)
        if (
            isinstance(transport, SharedMemory)
            and self._plan.entries[0].value(numel) in self._plan.seen
            and not communicator.meter
        ):
            entry = replace(self._plan.entries[0], numel=numel)
            quickly = transport.bind_all_reduce(x.dtype, bound.spec.op)
            self._quick[numel] = (Plan([entry], bound.spec.group), quickly)
        return result

    def pending(
        self, inputs: list[Tensor], overwrite: bool = False, asynchronous: bool = False
    ) -> Pending:
        if self._alone:
            return self.communicator.track([value.clone() for value in inputs])
        self._announce(inputs)
        donated = (1 << len(inputs)) - 1 if overwrite else 0
        return self.communicator.track(self.bound.start(inputs, (), donated, asynchronous))

    def gather_into(self, output: Tensor, value: Tensor) -> Pending:
        """For an exact all-gather. `value` may be this rank's own cut of `output`."""
        self._announce([value])
        return self.communicator.track(self.bound.gather_into(output, value))

    def gather_pieces(self, targets: list[Tensor], inputs: list[Tensor]) -> Pending:
        self._announce(inputs)
        return self.communicator.track(self.bound.gather_pieces(targets, inputs))

    def carry(self, inputs: list[Tensor], send: Callable[[], T]) -> T:
        """For a collective that the caller carries by itself, with `send`, which may read `tag`."""

        def begin() -> T:
            self.tag = self.bound.admit(asynchronous=True)
            if self.communicator.last_deferred:
                self.communicator.await_starter()
            own_calls.has_meter = True
            try:
                return send()
            finally:
                own_calls.has_meter = False

        own_calls = self.communicator.own_calls
        self._announce(inputs)
        return self.bound.measured(inputs, begin)

    def _announce(self, inputs: list[Tensor]) -> None:
        if not (spec := self.bound.spec).tag:
            return
        communicator, line = self.communicator, ""
        if communicator.meter and self._is_users:  # All their calls of one kind share this plan.
            self.bound.line = line = calling_line()
        communicator.pace.communicates(line or self._plan)
        widths = widths_to_agree_on(spec.kind, spec.codec, spec.size, (x.shape for x in inputs))
        announce(self._plan, communicator, (sum(value.numel() for value in inputs), *widths))


def _require_reduction(example: Tensor, op: str, codec: str | None) -> None:
    if op not in REDUCE_OPS:
        raise ValueError(f"there is no reduce op {op!r}; choose from {', '.join(REDUCE_OPS)}")
    if op == "avg" and not (example.is_floating_point() or example.is_complex()):
        raise ValueError(f"'avg' needs floats, not {example.dtype}")
    if codec is not None:
        codec_named(codec).require()
        if op not in ("sum", "avg"):
            raise ValueError(f"a codec applies to 'sum' and 'avg', not to {op!r}")


def member_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    state.current()
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup) or chosen not in _groups():
        raise ValueError(
            f"group must be a live process group of this rank, like world.group('dp'): {group!r}"
        )
    return chosen


def call_for(
    example: Tensor,
    op: str,
    group: dist.ProcessGroup | None,
    codec: str | None,
    names: tuple[str, ...] = (),
    way: Way | None = None,
) -> Call:
    key = (example.dtype, example.is_cpu, op, id(group), codec, names, way)
    job = state.latest
    call = job and job.bound.get(key)
    if not call or call.bound.group() not in _groups():
        call = state.current().bound[key] = Call(example, op, group, codec, names, way or Way())
    return call


def all_reduce(
    x: Tensor, op: str = "sum", group: dist.ProcessGroup | None = None, *, codec: str | None = None
) -> Tensor:
    """The reduction of `x` over the group, as a new tensor that does not track gradients.

    Within a host it goes through shared memory. `codec` is "int8", "int4", "bf16" or "auto"; it
    leaves integers and float64 exact.
    """
    if is_dynamo_compiling():
        return _all_reduce_outside_graph(x, op, group, codec=codec)
    if type(x) is not Tensor or x.requires_grad or x.is_neg() or x.is_conj():
        x = _plain(x)
    call = call_for(x, op, group, codec)
    if _profiler._is_profiler_enabled:
        with compat.profiled("comms::all_reduce", [x]):
            return call.run(x.contiguous())
    return call.run(x.contiguous())


_all_reduce_outside_graph: Any = compat.without_dynamo(all_reduce)


def _plain(x: Any) -> Tensor:
    if hasattr(x, "trigger_wait"):  # the result of a functional collective
        x = x.wait()
    if type(x) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"all_reduce takes a plain tensor, not {type(x).__name__}")
    return x.detach().resolve_conj().resolve_neg()
