"""Watches the plain calls that PyTorch carries."""

import functools
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch.distributed as dist

from comms import compat
from comms.agreement.plan import BETWEEN_TWO
from comms.agreement.reporter import PlainProgress
from comms.agreement.wait import StockWait
from comms.compat import c10d
from comms.dispatch.communicator import recorder_for
from comms.dispatch.eager import EagerCall
from comms.dispatch.plain import layout
from comms.dispatch.plain.arguments import PlainCall
from comms.dispatch.plain.counting import CallCounter
from comms.dispatch.plain.work import StockWork
from comms.dispatch.stock_waits import StockWaits
from comms.job.job import Job
from comms.source import Source
from comms.watch.totals import Site


class StockCalls:
    """Those of one group, on one type of device."""

    def __init__(
        self, job: Job, group: dist.ProcessGroup, device: str, issued: int, under_run: bool
    ) -> None:
        """`issued` is how many collectives the group had run when the job began."""
        self._recorder = recorder_for(job, group, device, plain=True)
        self._is_gloo = compat.is_gloo(group, device)
        self._sites: dict[object, Site | None] = {}
        self.progress = job.reporter.plain.setdefault(group.group_name, PlainProgress())
        self._counter = CallCounter(job, group, device, issued)
        self._waits = StockWaits(job, group, device, under_run)

    def run(
        self,
        call: PlainCall,
        stock: c10d.Stock,
        source: Source | None,
        eager: EagerCall | None = None,
        sizes: tuple[int, ...] = (),
    ) -> Any:
        """With `eager`, it is checked first. A named call has no source."""
        recorder, kind, site, nbytes = self._recorder, call.kind, None, 0
        checked_wait = on_end = timer = None
        if recorder.profile:
            nbytes = layout.nbytes_of(call.inputs)
            site = eager.bound.site if eager else self._site(call, source or Source())
            recorder.check_gradients(site, call.inputs)
        began, on_host = monotonic(), not recorder.device_clock
        if call.asynchronous or not on_host:
            timer = recorder.begin(site, nbytes, self._counter.number_of_message(call))
        watched = self._take_place(call, source, eager, sizes)
        blocks = not call.asynchronous and (on_host or kind == "barrier")
        boxed = self._waits.start(watched, stock, blocks) if watched else stock()
        if eager and self._is_gloo:  # A call that Gloo has refused is none of the job's.
            position = eager.check(sizes)
            checked_wait = functools.partial(eager.communicator.await_work, position=position)
            watched = self._waits.call(eager.communicator.ledger, position, kind)
        if source and self._is_gloo and kind not in BETWEEN_TWO:
            on_end = self.issue(kind, source)
        if timer:
            timer.has_started()
        work = None if boxed is None else c10d.unbox_work(boxed)
        if work is not None and call.asynchronous:
            if (timer or checked_wait or watched) and not (source and source.library == "Join"):
                waits = (self._waits, watched) if watched else None
                if kind == "recv" and call.peer is None:
                    on_end = functools.partial(self._count_any_sender, [work], call.tag)
                return c10d.box_work(StockWork(work, timer, checked_wait, on_end, waits))
        elif call.asynchronous:  # NCCL has one work for a batch, which no op returns.
            if timer:
                timer.has_untimed_wait()
        else:
            self._wait_now(work, watched, checked_wait)
        if on_end:
            on_end()
        if timer:
            timer.end()
        elif on_host and not call.asynchronous:
            recorder.write(site, nbytes, began)
        return boxed

    def _wait_now(
        self,
        work: dist.Work | None,
        watched: StockWait | None,
        checked_wait: Callable[[dist.Work], None] | None,
    ) -> None:
        """For a blocking call. One that gives no work has waited within its start."""
        if work is None:
            return self._waits.has_waited(watched) if watched else None
        if checked_wait:
            checked_wait(work)
        if watched:
            self._waits.wait(watched, work.wait)
        else:
            work.wait()

    def _take_place(
        self,
        call: PlainCall,
        source: Source | None,
        eager: EagerCall | None,
        sizes: tuple[int, ...],
    ) -> StockWait | None:
        """Numbers the call ahead of its start. Gives None if the start is not to be watched."""
        steps = self._recorder.steps
        if eager and self._is_gloo:
            return None
        position: int | None
        if eager:  # A first use may wait for its vote.
            ledger, position = eager.communicator.ledger, eager.check(sizes)
        else:
            ledger, position = self._counter.count(call, source or Source())
        if steps.runs_on_this_thread():
            if not eager:
                steps.communicates(source)
        elif self._recorder.device_clock:
            return None
        watched = self._waits.call(ledger, position, call.kind)
        if call.timeout > 0:
            watched.is_certain = False
        if call.peer is None and call.kind == "recv":
            watched.counts_match = False
        return watched

    def _count_any_sender(self, uncounted: list[dist.Work], tag: int, future: Any = None) -> None:
        if uncounted and (sender := c10d.sender_of(uncounted[0])) is not None:
            uncounted.clear()
            self._counter.has_received(sender, tag)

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

    def issue(self, kind: str, source: Source) -> Callable[..., None]:
        """Tells the monitor of a plain collective on Gloo, whoever carries it. Returns `on_end`.

        Call that when the collective ends, or pass it the collective's future. It is no callback of
        the future, since Python code on Gloo's own thread can deadlock with the end of the group.
        """
        progress, this = self.progress, (kind, source)
        if self._recorder.steps.runs_on_this_thread():
            progress.issued, progress.unfinished, progress.future = progress.issued + 1, this, None

        def on_end(future: Any = None) -> None:
            if progress.unfinished is this:
                progress.unfinished, progress.future = future and this, future

        return on_end
