"""Tells the monitor of the waits that PyTorch does: on the host, or in a GPU's stream."""

import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

import torch.distributed as dist

from comms import compat
from comms.agreement.device_waits import DeviceWaits
from comms.agreement.ledger import Ledger
from comms.agreement.wait import StockWait, Wait
from comms.compat import autograd
from comms.dispatch import streams
from comms.dispatch.waiter import has_lost_a_peer
from comms.job import waiting
from comms.job.job import Job

T = TypeVar("T")
# On NCCL, a rank can finish these although some peer has not started them.
_MAY_END_EARLY = ("send", "broadcast", "permute", "reduce", "gather", "scatter")
_TIMED_OUT = re.compile("timed out|timeout|monitoredBarrier", re.IGNORECASE)


def waits_on_stream(group: dist.ProcessGroup, device: str) -> bool:
    """Whether a wait holds up the device's stream, and not the host."""
    is_real = dist.get_backend(group) != "fake"
    return streams.has_streams(device) and is_real and not compat.is_gloo(group, device)


class StockWaits:
    """Those of one group, on one type of device."""

    def __init__(
        self, job: Job, group: dist.ProcessGroup, device: str, under_run: bool = False
    ) -> None:
        """`under_run`, the error of a lost connection gives way to the one that names the rank."""
        self._job, self._group_name, self._under_run = job, group.group_name, under_run
        self._on_host, self._device = job.reporter.waits.on_host, None
        if waits_on_stream(group, device):
            self._device = job.reporter.waits.on_device.setdefault(device, DeviceWaits(device))
        self._ending: tuple[int, list[StockWait]] | None = None  # see `wait_after_backward`

    def call(self, ledger: Ledger, position: int | None, kind: str) -> StockWait:
        is_certain = not (self._device and kind in _MAY_END_EARLY)
        return StockWait(ledger, self._group_name, position, is_certain)

    def start(self, call: StockWait, start: Callable[[], T], blocks: bool = False) -> T:
        """A start that `blocks` waits for its peers. Any other may, as to connect to them."""
        if self._device:
            self._device.started(call)
        return self._block(call, blocks, start)

    def wait(self, call: StockWait, wait: Callable[..., T], *timeout: Any) -> T:
        """On a GPU, some waits block the host too: those with a timeout, and a barrier's."""
        result = self._block(call, not (self._device or any(timeout)), wait, *timeout)
        if self._device:
            self._device.waited(call)
        return result

    def has_waited(self, call: StockWait) -> None:
        """For a call that has waited within its start."""
        if self._device:
            self._device.waited(call)

    def _block(self, call: StockWait, is_sure: bool, run: Callable[..., T], *args: Any) -> T:
        """`is_sure` says that only the call's end or its group's timeout makes `run` return."""
        self._on_host[thread := get_ident()] = call, monotonic(), is_sure
        try:
            result = run(*args)
        except RuntimeError as error:
            self._on_host.pop(thread, None)
            self._explain(error, call)
            raise
        finally:
            self._on_host.pop(thread, None)
        if self._device and self._job.verdict:  # An abort ends a barrier as if all had come.
            self._raise_if_stuck(call)
        return result

    def _raise_if_stuck(self, call: StockWait) -> None:
        if (verdict := self._job.verdict) and self._job.rank in verdict.stuck:
            self._job.raise_verdict(call.ledger)

    def _explain(self, error: RuntimeError, call: StockWait) -> None:
        """Raises the cause of a wait's failure, if the monitors know it. Not for a timeout."""
        self._raise_if_stuck(call)
        if self._under_run and has_lost_a_peer(error) and not _TIMED_OUT.search(str(error)):
            position = call.position if call.counts_match else None
            wait = Wait(call.ledger, call.group, position, 600, broken=str(error)[:200])
            waiting.await_verdict(self._job, wait)

    def wait_after_backward(self, call: StockWait) -> None:
        """For a call whose future was asked for. DDP waits for those in C++, as the pass ends.

        So one callback goes ahead of DDP's, and one behind it. They stand for the latest such call.
        """
        if not autograd.is_in_backward_node():
            return
        if self._ending and self._ending[0] == autograd.backward_id():
            self._ending[1].append(call)
            return
        calls = [call]
        self._ending = autograd.backward_id(), calls
        autograd.after_backward(lambda: self._begin_last_wait(calls[-1]))

    def _begin_last_wait(self, call: StockWait) -> None:
        def end() -> None:
            self.has_waited(replace(call, is_certain=False))

        if not self._device:  # Autograd drops the callback even if DDP's own fails.
            self._on_host[thread := get_ident()] = call, monotonic(), False
            weakref.finalize(end, self._on_host.pop, thread, None)
        autograd.after_backward(end)
