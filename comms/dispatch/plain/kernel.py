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
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist

from comms import compat
from comms.agreement.reporter import PlainProgress
from comms.compat import c10d
from comms.dispatch import named
from comms.dispatch.communicator import Pending, recorder_for, retire_disused
from comms.dispatch.eager import CallOptions, EagerCall, call_for
from comms.dispatch.plain import layout
from comms.dispatch.plain.arguments import OPS, PlainCall, reader
from comms.dispatch.plain.work import CarriedWork, FutureQueue, StockWork
from comms.dispatch.quick_path import MOST_KEPT, QuickPath, quick_path
from comms.dispatch.worker import this_thread
from comms.job import state
from comms.job.job import GroupTable, Job
from comms.watch.recorder import Timer
from comms.watch.source import Source, caller
from comms.watch.steps import Steps
from comms.watch.totals import Site

_groups, _profiler = compat.groups, compat.profiler
_BETWEEN_TWO = ("send", "recv")
# A monitored barrier has errors of its own, which name the ranks that did not come.
_UNCHECKED = (*_BETWEEN_TWO, "monitored_barrier")


class Kernel(GroupTable[tuple[str, bool], "GroupWatcher"]):
    """Has a watcher for each group's name and type of device. It lasts as long as the job."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.route: str | None = None  # of unnamed collectives. `run` sets it, on all ranks.
        self.has_seen_any, self._group_count = False, 0
        for name, count in compat.gloo_counters().items():
            job.reporter.plain[name] = PlainProgress(count)
        self.close = c10d.intercept(OPS, reader, self._handle).close  # type: ignore[method-assign]

    def _handle(self, call: PlainCall, stock: c10d.Stock) -> Any:
        group = c10d.unbox_group(call.boxed_group)
        if not (call.inputs or call.outputs) or (example := call.example).is_meta:
            return stock()
        if len(groups := _groups()) < self._group_count:
            retire_disused(self.job)
        self._group_count = len(groups)
        watcher = self.items.get(key := (groups.get(group, ""), example.is_cpu))
        if not watcher or watcher.group() is not group:
            if not self._can_watch(group):
                return stock()
            watcher = self.items[key] = GroupWatcher(self.job, group, example)
        self.has_seen_any = True
        buffers = named.expected.buffers
        if buffers and call.lists == "single" and (buffer := buffers.pop((call.kind, group), None)):
            return watcher.run_named(call, stock, buffer)
        if self.route and watcher.can_check and call.kind not in _UNCHECKED:
            return watcher.run_checked(call, stock, self.route)
        return watcher.run_stock(call, stock, caller())

    def _can_watch(self, group: dist.ProcessGroup) -> bool:
        if group.size() > 1 and group not in _groups():
            self.job.attachment(Steps).missed.add("process groups that PyTorch does not list")
        return group in _groups() and group.size() > 1 and dist.get_backend(group) != "fake"


class GroupWatcher:
    """Runs the plain calls of one group on one type of device."""

    def __init__(self, job: Job, group: dist.ProcessGroup, example: torch.Tensor) -> None:
        device = example.device.type
        self.group, self.can_check = weakref.ref(group), job.can_check(group)
        self._rank, self._size = group.rank(), group.size()
        self._recorder = recorder_for(job, group, device, plain=True)
        self._is_gloo = compat.is_gloo(group, device)
        self._carries = self._is_gloo and example.is_cpu
        self._progress = job.reporter.plain.setdefault(group.group_name, PlainProgress())
        self._futures = FutureQueue()
        self._quick_paths: dict[object, QuickPath] = {}
        self._sites: dict[object, Site | None] = {}
        self._messages = Counter[tuple[int, ...]]()  # by sender and receiver

    def run_checked(self, call: PlainCall, stock: c10d.Stock, route: str) -> Any:
        source, kind = caller(), call.kind
        op = call.op_name()
        x, key = call.example, None
        if kind == "all_reduce" and len(call.inputs) == 1 and _is_dense(x):
            quick = self._quick_paths.get(key := (x.dtype, x.numel(), op, source))
            if quick and not _profiler._is_profiler_enabled and quick(x) is not None:
                self._progress.issued += 1
                return self._work(call, source) if call.asynchronous else c10d.FINISHED
        sizes = layout.sizes_to_compare(call, self._size)
        carries = self._carries and layout.can_carry(call, op, sizes, self._rank, self._size)
        route = route if carries else "backend"
        parts = layout.parts_to_compare(call)
        options = CallOptions(kind, route, True, source, (), True, call.peer, not op, parts)
        eager = call_for(call.example, op, self.group(), None, (), options)
        if not carries:
            return self.run_stock(call, stock, source, eager, sizes)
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
        communicator, on_end = eager.communicator, self._issue(call.kind, source)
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
            return self.run_stock(call, stock, None, eager, (value.numel(),))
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

    def run_stock(
        self,
        call: PlainCall,
        stock: c10d.Stock,
        source: Source | None,
        eager: EagerCall | None = None,
        sizes: tuple[int, ...] = (),
    ) -> Any:
        """PyTorch carries it. With `eager`, it is checked first. A named call has no source."""
        recorder, kind, site, nbytes = self._recorder, call.kind, None, 0
        checked_wait = on_end = timer = None
        if recorder.profile:
            nbytes = layout.nbytes_of(call.inputs)
            site = eager.bound.site if eager else self._site(call, source or Source())
        began, on_host = monotonic(), kind == "barrier" or not recorder.device_clock
        if call.asynchronous or not on_host:
            timer = recorder.begin(site, nbytes, self._number_of_message(call), on_host)
        if eager and not self._is_gloo:
            eager.check(sizes)  # A first use may wait for its vote.
        elif not eager and recorder.steps.runs_on_this_thread():
            recorder.steps.communicates(source)
        boxed = stock()
        if eager and self._is_gloo:  # A call that Gloo has refused is none of the job's.
            position = eager.check(sizes)
            checked_wait = functools.partial(eager.communicator.await_work, position=position)
        if source and self._is_gloo and kind not in _BETWEEN_TWO:
            on_end = self._issue(kind, source)
        if timer:
            timer.has_started()
        if call.asynchronous:
            work = c10d.unbox_work(boxed) if timer or checked_wait else None
            if work is not None and not (source and source.library == "Join"):
                return c10d.box_work(StockWork(work, timer, checked_wait, on_end))
            if timer and work is None:  # NCCL has one work for a batch, which no op returns.
                timer.has_untimed_wait()
        elif on_host:
            if boxed is not None and (work := c10d.unbox_work(boxed)) is not None:
                if checked_wait:
                    checked_wait(work)
                work.wait()
            recorder.write(site, nbytes, began)
        if on_end:
            on_end()
        if timer:
            timer.end()
        return boxed

    def _number_of_message(self, call: PlainCall) -> int | None:
        """The same at both ends of a send. None for a collective."""
        if call.kind not in _BETWEEN_TWO:
            return None
        peer = -1 if call.peer is None else call.peer  # A receive from any rank has no match.
        ends = (self._rank, peer)[:: 1 if call.kind == "send" else -1]
        self._messages[ends] += 1
        return hash((ends, self._messages[ends])) % 2**62

    def _site(self, call: PlainCall, source: Source) -> Site | None:
        if (key := (call.kind, call.example.dtype, source)) not in self._sites:
            self._sites[key] = self._recorder.site(
                kind=call.kind,
                op=call.op_name(),
                dtype=call.example.dtype,
                source=str(source),
                library=source.library,
                names=(),
                route="",
                pipeline=None,
            )
        return self._sites[key]

    def _issue(self, kind: str, source: Source) -> Callable[..., None]:
        """Tells the monitor of a plain collective, and returns `on_end`.

        Call that when the collective ends, or pass it the collective's future. It is no callback of
        the future, since Python code on Gloo's own thread can deadlock with the end of the group.
        """
        progress, this = self._progress, (kind, source)
        if self._recorder.steps.runs_on_this_thread():
            progress.issued, progress.unfinished, progress.future = progress.issued + 1, this, None

        def on_end(future: Any = None) -> None:
            if progress.unfinished is this:
                progress.unfinished, progress.future = future and this, future

        return on_end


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
