"""Repeats an all-reduce through shared memory, with all of its lookups done beforehand.

The layers that this skips cost more than a small all-reduce does. It keeps the ledger, and adds its
waits to the step's. A profile needs whole records, and so turns it off.
"""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from torch import Tensor

from comms import compat
from comms.agreement.plan import Plan
from comms.dispatch.eager import EagerCall
from comms.transport.shared_memory import SharedMemory

MOST_KEPT = 1024
QuickPath = Callable[[Tensor], Tensor | None]  # None if this call must take the usual path
_groups = compat.groups


def quick_path(call: EagerCall, example: Tensor, in_place: bool) -> QuickPath | None:
    """For contiguous tensors like `example`. None until `call` has run with one."""
    memory, entry = call.bound.transports.get(example.dtype), call.plan.entries[0]
    is_voted_on = entry.value(example.numel()) in call.plan.seen
    if call.bound.site or not (isinstance(memory, SharedMemory) and is_voted_on):
        return None
    plan = Plan([replace(entry, numel=example.numel())], call.plan.group)
    return (_in_place if in_place else _into_a_new_tensor)(call, memory, plan, example)


def _into_a_new_tensor(
    call: EagerCall, memory: SharedMemory, plan: Plan, example: Tensor
) -> QuickPath:
    """For `comms.all_reduce`. Only long waits count, which shared memory times by itself."""
    communicator = call.communicator
    job, ledger, recorder = communicator.job, communicator.ledger, communicator.recorder
    counted_at, uncounted = 0.0, 0

    def record(waited: float) -> None:
        recorder.steps.interval.blocked[recorder.ranks] += waited

    reduce = memory.bind_all_reduce(example.dtype, call.bound.spec.op, record)

    def repeat(x: Tensor) -> Tensor | None:
        nonlocal counted_at, uncounted
        is_unsettled = job.verdict or communicator.last_deferred or ledger.was_left()
        if is_unsettled or communicator.group() not in _groups():
            return None
        communicator.position, uncounted = ledger.repeat(plan), uncounted + 1
        if (now := monotonic()) > counted_at + 1e-3:  # Steps so quick count together anyway.
            recorder.steps.interval.calls[recorder.ranks] += uncounted
            counted_at, uncounted = now, 0
            recorder.steps.communicates(call.plan)
        return reduce(x, ledger.head[1])

    return repeat


def _in_place(call: EagerCall, memory: SharedMemory, plan: Plan, example: Tensor) -> QuickPath:
    """For a plain call. It must not block, and so runs only if its peers come at once."""
    communicator, op = call.communicator, call.bound.spec.op
    job, ledger, recorder = communicator.job, communicator.ledger, communicator.recorder
    steps = recorder.steps

    def repeat(x: Tensor) -> Tensor | None:
        with communicator.starting:
            is_busy = communicator.last_deferred or communicator.orphans
            if is_busy or job.verdict_on(ledger) or not steps.runs_on_this_thread():
                return None
            began = monotonic()
            if not memory.peers_arrive_soon():
                steps.interval.blocked[recorder.ranks] += monotonic() - began
                return None
            communicator.position = ledger.repeat(plan)
            steps.communicates(call.plan)
            memory.all_reduce([x], op, ledger.head[1], 1)
        recorder.write(None, 0, began)
        return x

    return repeat
