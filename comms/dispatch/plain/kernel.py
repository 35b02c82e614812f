"""The kernel on c10d's ops. It watches every plain collective, and checks and carries some.

| The call is | Watched | Checked | Carried |
|---|---|---|---|
| Named by an adapter | Yes | Yes | On Gloo, or with a codec |
| Any other collective, under `run` | Yes | Yes | On Gloo with CPU tensors |
| Any other collective; a send or a receive | Yes | No | No |

Without `run`, ranks may begin their jobs at different collectives, and so cannot count them alike.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from comms import compat
from comms.agreement.plan import BETWEEN_TWO
from comms.agreement.reporter import PlainProgress
from comms.compat import c10d
from comms.dispatch import named
from comms.dispatch.communicator import Pending, retire_disused
from comms.dispatch.eager import CallOptions, EagerCall, call_for
from comms.dispatch.plain import layout
from comms.dispatch.plain.arguments import OPS, PlainCall, reader
from comms.dispatch.plain.stock import StockCalls
from comms.dispatch.plain.work import CarriedWork, FutureQueue
from comms.dispatch.quick_path import MOST_KEPT, QuickPath, quick_path
from comms.dispatch.worker import this_thread
from comms.job import state
from comms.job.job import GroupTable, Job
from comms.source import Source, caller
from comms.watch.recorder import Timer
from comms.watch.steps import Steps
from comms.watch.unhooked import UnhookedModels

_groups, _profiler = compat.groups, compat.profiler
# A monitored barrier has errors of its own, which name the ranks that did not come.
_UNCHECKED = (*BETWEEN_TWO, "monitored_barrier")


class Kernel(GroupTable[tuple[str, bool], "GroupWatcher"]):
    """Has a watcher for each group's name and type of device. It lasts as long as the job."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.route: str | None = None  # of unnamed collectives. `run` sets it, on all ranks.
        self.has_seen_any, self._group_count = False, 0
        self._unhooked = job.attachment(UnhookedModels)
        self._issued = compat.collectives_issued()
        for (name, device), count in self._issued.items():
            if device == "cpu":
                job.reporter.plain[name] = PlainProgress(count)
        self.close = c10d.intercept(OPS, reader, self._handle).close  # type: ignore[method-assign]

    def _handle(self, call: PlainCall, stock: c10d.Stock) -> Any:
        group = c10d.unbox_group(call.boxed_group)
        if not (call.inputs or call.outputs) or (example := call.example).is_meta:
            return stock()
        if len(groups := _groups()) < self._group_count:
            retire_disused(self.job)
            self.forget_destroyed_groups()
        self._group_count = len(groups)
        watcher = self.items.get(key := (groups.get(group, ""), example.is_cpu))
        if not watcher or watcher.group() is not group:
            if not self._can_watch(group):
                return stock()
            issued = self._issued.pop((key[0], device := example.device.type), 0)
            stock_calls = StockCalls(self.job, group, device, issued, under_run=bool(self.route))
            watcher = self.items[key] = GroupWatcher(self.job, group, example, stock_calls)
        self.has_seen_any = True
        buffers = named.expected.buffers
        if buffers and call.lists == "single" and (buffer := buffers.pop((call.kind, group), None)):
            return watcher.run_named(call, stock, buffer)
        if key[0] in self._unhooked.by_group and call.kind == "all_reduce":
            self._unhooked.all_reduces(key[0])
        if self.route and watcher.can_check and call.kind not in _UNCHECKED:
            return watcher.run_checked(call, stock, self.route)
        return watcher.stock_calls.run(call, stock, caller())

    def _can_watch(self, group: dist.ProcessGroup) -> bool:
        if group.size() > 1 and group not in _groups():
            self.job.attachment(Steps).missed.add("process groups that PyTorch does not list")
        return group in _groups() and group.size() > 1 and dist.get_backend(group) != "fake"


class GroupWatcher:
    """Runs the plain calls of one group on one type of device."""

    def __init__(
        self, job: Job, group: dist.ProcessGroup, example: torch.Tensor, stock_calls: StockCalls
    ) -> None:
        device = example.device.type
        self.group, self.can_check = weakref.ref(group), job.can_check(group)
        self._rank, self._size = group.rank(), group.size()
        self.stock_calls = stock_calls
        self._carries = example.is_cpu and compat.is_gloo(group, device)
        self._futures = FutureQueue()
        self._quick_paths: dict[object, QuickPath] = {}

    def run_checked(self, call: PlainCall, stock: c10d.Stock, route: str) -> Any:
        source, kind = caller(), call.kind
        op = call.op_name()
        x, key = call.example, None
        if kind == "all_reduce" and len(call.inputs) == 1 and _is_dense(x):
            quick = self._quick_paths.get(key := (x.dtype, x.numel(), op, source))
            if quick and not _profiler._is_profiler_enabled and quick(x) is not None:
                self.stock_calls.progress.issued += 1
                return self._work(call, source) if call.asynchronous else c10d.FINISHED
        sizes = layout.sizes_to_compare(call, self._size)
        carries = self._carries and layout.can_carry(call, op, sizes, self._rank, self._size)
        route = route if carries else "backend"
        parts = layout.parts_to_compare(call)
        options = CallOptions(kind, route, True, source, (), True, call.peer, not op, parts)
        eager = call_for(call.example, op, self.group(), None, (), options)
        if not carries:
            return self.stock_calls.run(call, stock, source, eager, sizes)
        if key and key not in self._quick_paths and (quick := quick_path(eager, x, in_place=True)):
            if len(self._quick_paths) >= MOST_KEPT:
                self._quick_paths.clear()
            self._quick_paths[key] = quick
        with compat.profiled(f"comms::{kind}", call.inputs), c10d.without_autocast():
            if call.example.is_inference() or any(map(torch.is_inference, call.outputs)):
                with torch.inference_mode():  # Gloo writes to such a tensor in any mode.
                    return self._carry(call, eager, sizes, source)
            return self._carry(call, eager, sizes, source)

    def _carry(
        self, call: PlainCall, eager: EagerCall, sizes: tuple[int, ...], source: Source
    ) -> Any:
        """Even a blocking call starts as an asynchronous one, and so never waits in shared memory.

        Meanwhile, another thread or a signal's handler may start the group's next collective.
        """
        tensors = layout.FlatTensors(call, sizes, self._rank, self._size)
        communicator, on_end = eager.communicator, self.stock_calls.issue(call.kind, source)
        # Gloo's barrier ends after all that was started before it.
        earlier = list(communicator.unawaited) if call.kind == "barrier" else []

        def deliver(results: list[torch.Tensor], kept: object = self.group()) -> list[torch.Tensor]:
            """`kept` holds the group, which the script may destroy before our links are made."""
            on_end()
            return tensors.deliver(results)

        keeps_inputs = call.kind != "reduce_scatter"  # Gloo copies those as that call starts.
        arguments = (tensors.inputs, keeps_inputs, True, tensors.into, tensors.splits, sizes)
        pending = eager.start(*arguments, in_background=deliver if call.asynchronous else None)
        if not call.asynchronous:
            try:
                deliver(_finish_all([*earlier, pending], call.timeout))
            except BaseException:  # as from a signal's handler. Peers still need its later steps.
                communicator.orphans.append(pending)
                raise
            return c10d.FINISHED
        timer, pending.timer = pending.timer, None
        finish = None
        if earlier or not isinstance(pending.outcome, list):
            pendings = [*earlier, communicator.leave(pending)]
            finish = functools.partial(_finish_all, pendings, call.timeout)
        return self._work(call, source, finish, timer)

    def _work(
        self,
        call: PlainCall,
        source: Source,
        finish: Callable[[], object] | None = None,
        timer: Timer | None = None,
    ) -> Any:
        outputs = [] if call.kind == "barrier" else call.outputs
        work = CarriedWork(outputs, finish, timer, self._futures)
        if source.library == "Join":  # DDP reads its result in C++, as only a future's work allows.
            return c10d.work_from_future(work.future()).boxed()
        return c10d.box_work(work)

    def run_named(self, call: PlainCall, stock: c10d.Stock, buffer: named.NamedBuffer) -> Any:
        (value,), (output,), group = call.inputs, call.outputs, self.group()
        op = call.op_name()
        first = buffer.shares(output, value)[0]
        if not (first.codec or self._carries):
            eager = buffer.call(first, op, value, group)
            return self.stock_calls.run(call, stock, None, eager, (value.numel(),))
        op, factor = ("sum", buffer.premultiplier) if op == "premul_sum" else (op, 1.0)
        with compat.profiled(f"comms::{call.kind}", [value]), c10d.without_autocast():
            parts = buffer.parts(op, output.data, value.data, group)
            started = [part.start(call.kind == "all_gather") for part in parts]

            def finish() -> None:
                for part, pending in zip(parts, started, strict=True):
                    part.finish(pending)
                if factor != 1:
                    output.mul_(factor)

            if call.asynchronous:  # `naming` demands a wait, and the decoding is done there.
                return c10d.box_work(CarriedWork([output], finish))
            finish()
        return c10d.FINISHED


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_contiguous()


def _finish_all(pendings: list[Pending], timeout: int) -> list[torch.Tensor]:
    """Gives the results of the last. `timeout` is that of a `PlainCall`."""
    this_thread.timeout = timeout / 1e3
    try:
        return [each.result() for each in pendings][-1]
    finally:
        this_thread.timeout = 0.0


state.FROM_THE_START.append(Kernel)
