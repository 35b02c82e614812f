"""Times the blocking collectives that a script leaves to PyTorch, such as `dist.barrier()`.

Ranks often meet in one of those first. Its wait would look like work, and hide a late rank.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.job import state
from comms.watch import profile
from comms.watch.device import DeviceClock
from comms.watch.lateness import Lateness
from comms.watch.meter import calling_line
from comms.watch.pace import Pace
from comms.watch.totals import Call

T = TypeVar("T")


class OwnCalls(state.Attachment):
    def __init__(self, job: state.Job) -> None:
        super().__init__(job)
        self.has_meter = False  # The call is part of one that the profile sees anyway.
        self._pace, self._lateness = job.attachment(Pace), job.attachment(Lateness)
        self._threads = (threading.main_thread(), threading.current_thread())
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._clocks = functools.cache(DeviceClock)
        _watch_groups()

    def time(
        self, group: dist.ProcessGroup, kind: str, tensors: list[Tensor], run: Callable[[], T]
    ) -> T:
        # A checkpoint's background thread does not block the step.
        in_step = threading.current_thread() in self._threads or autograd.is_in_backward()
        if not (in_step and group in compat.groups() and group.size() > 1):
            return run()
        pace, name = self._pace, state.ledger_name(group)
        lap, call = pace.lap, None if self.has_meter else self._call(name, group, kind, tensors)

        def took(seconds: float) -> None:
            pace.waited(name, lap, seconds)
            if call:
                call.started = call.awaited = call.ended = call.began + seconds
                self.job.attachment(profile.Profile).record(call)

        device = tensors[0].device.type if tensors else "cpu"
        if device in ("cpu", "meta") or compat.is_gloo(group, device):
            began, result = monotonic(), run()
            took(monotonic() - began)
        elif call or self._lateness.may_time_devices:
            before, result = (clock := self._clocks(device)).mark(), run()
            clock.when_passed([before, clock.mark()], lambda seconds: took(seconds[1]))
        else:
            result = run()
        return result

    def _call(
        self, name: str, group: dist.ProcessGroup, kind: str, tensors: list[Tensor]
    ) -> Call | None:
        if not self.job.has_attachment(profile.Profile):
            return None
        site = self.job.attachment(profile.Profile).site(
            f"{name}/script",
            group.group_name,
            kind=kind,
            op="",
            dtype=tensors[0].dtype if tensors else "",
            source=calling_line(),
            names=(),
            route="",
            pipeline=None,
        )
        nbytes = sum(each.numel() * each.itemsize for each in tensors)
        number, now = next(self._numbers[name]), monotonic()
        return Call(site, number, self._pace.step, nbytes, now, now, now, now)


@functools.cache
def _watch_groups() -> None:
    compat.around_blocking_collectives(_around)


def _around(group: Any, kind: str, tensors: list[Tensor], run: Callable[[], T]) -> T:
    job = state.latest
    if job and job.has_attachment(OwnCalls):
        return job.attachment(OwnCalls).time(group, kind, tensors, run)
    return run()
