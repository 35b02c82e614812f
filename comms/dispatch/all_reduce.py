"""`comms.all_reduce`, and its quick path through shared memory."""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from comms import compat
from comms.agreement.plan import Plan
from comms.dispatch.eager import CallOptions, EagerCall, call_for
from comms.job import state
from comms.transport.shared_memory import SharedMemory
from comms.watch import profile
from comms.watch.source import caller

_profiler = compat.profiler
_MOST_QUICK_PATHS = 1024
QuickPath = Callable[[Tensor], Tensor | None]  # None if this call must take the usual path
_quick_paths: dict[object, QuickPath] = {}


class _ForgetQuickPaths(state.Attachment):
    def close(self) -> None:
        _quick_paths.clear()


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
    if _profiler._is_profiler_enabled:
        with compat.profiled("comms::all_reduce", [x]):
            return _by_the_usual_path(x.contiguous(), op, group, codec, None)
    key = (x.dtype, x.numel(), x.is_cpu, op, id(group), codec)
    if (quick := _quick_paths.get(key)) and (total := quick(x.contiguous())) is not None:
        return total
    return _by_the_usual_path(x.contiguous(), op, group, codec, key)


_all_reduce_outside_graph: Any = compat.without_dynamo(all_reduce)


def _by_the_usual_path(
    x: Tensor, op: str, group: dist.ProcessGroup | None, codec: str | None, key: object
) -> Tensor:
    call = call_for(
        x, op, group, codec, (), CallOptions(source=caller()) if profile.is_wanted() else None
    )
    total = call.start([x]).result()[0]
    memory, communicator = call.bound.transports.get(x.dtype), call.communicator
    is_voted_on = call.plan.entries[0].value(x.numel()) in call.plan.seen
    if key and isinstance(memory, SharedMemory) and is_voted_on and not call.bound.site:
        if len(_quick_paths) >= _MOST_QUICK_PATHS:
            _quick_paths.clear()
        communicator.job.attachment(_ForgetQuickPaths)
        _quick_paths[key] = _quick_path(call, memory, x)
    return total


def _quick_path(call: EagerCall, memory: SharedMemory, example: Tensor) -> QuickPath:
    """Repeats a call with all its lookups done. They cost more than a small all-reduce does.

    Only the long waits are recorded, which shared memory times by itself.
    """
    communicator, groups = call.communicator, compat.groups
    job, ledger, recorder = communicator.job, communicator.ledger, communicator.recorder
    plan = Plan([replace(call.plan.entries[0], numel=example.numel())], call.plan.group)
    counted_at, uncounted = 0.0, 0

    def record(waited: float) -> None:
        recorder.steps.interval.blocked[recorder.group] += waited

    reduce = memory.bind_all_reduce(example.dtype, call.bound.spec.op, record)

    def repeat(x: Tensor) -> Tensor | None:
        nonlocal counted_at, uncounted
        is_unsettled = job.verdict or communicator.last_deferred or ledger.was_left()
        if is_unsettled or communicator.group() not in groups():
            return None
        communicator.position, uncounted = ledger.repeat(plan), uncounted + 1
        if (now := monotonic()) > counted_at + 1e-3:  # Steps so quick count together anyway.
            recorder.steps.interval.calls[recorder.group] += uncounted
            counted_at, uncounted = now, 0
            recorder.steps.communicates(call.plan)
        return reduce(x, ledger.head[1])

    return repeat


def _plain(x: Any) -> Tensor:
    if hasattr(x, "trigger_wait"):  # the result of a functional collective
        x = x.wait()
    if type(x) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"all_reduce takes a plain tensor, not {type(x).__name__}")
    return x.detach().resolve_conj().resolve_neg()
