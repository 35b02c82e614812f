"""Takes the norm of each gradient before it is averaged. Only a profiled job does this."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.job.job import Attachment, Job
from comms.text import warn_of_failure
from comms.watch.logged_steps import LoggedSteps
from comms.watch.non_finite import NonFinite
from comms.watch.norms import GradientSites, Norms
from comms.watch.outliers import Outliers
from comms.watch.readback import Readback
from comms.watch.steps import Steps
from comms.watch.totals import Site
from comms.watch.unhooked import UnhookedModels

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_AFTER_ALL_STEPS = 2**62


class Gradients(Attachment):
    """The norms of a GPU's tensors are read in a later call, once they have reached the host."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps, self._unhooked = job.attachment(Steps), job.attachment(UnhookedModels)
        self._sites, self._logged = GradientSites(), LoggedSteps()
        self._steps.on_optimizer.append(self._logged.after_optimizer)
        self._non_finite, self._outliers = NonFinite(job, self._sites), Outliers(job, self._sites)
        self.compare = self._outliers.compare  # type: ignore[method-assign]
        self._counts: dict[str, int] = {}  # of the sums on each group
        self._unread: deque[tuple[Norms, Readback]] = deque(maxlen=8192)
        self._works, self._ending = True, threading.Lock()

    def check(self, site: Site, group_name: str, inputs: Sequence[Tensor]) -> None:
        """Call it just before a sum starts, on the stream that starts it."""
        group = site.about["group"]
        self._counts[group] = self._counts.get(group, 0) + 1
        if not self._works:
            return
        try:
            if self._steps.runs_on_this_thread() and not compat.is_recording(inputs[0].device.type):
                with torch.no_grad():
                    self._measure_call(site, group_name, inputs)
                self._read()
        except Exception as error:
            self._works = False
            warn_of_failure("looking for bad gradients", error)

    def _measure_call(self, site: Site, group_name: str, inputs: Sequence[Tensor]) -> None:
        names, tensors, rows = site.about["names"], list(inputs), 1
        if not names and (ready := self._unhooked.take_gradients(group_name)):
            self._measure(site, tuple(ready), list(ready.values()))
            # A hook that casts the gradients can overflow, so its inputs are then measured too.
            if any(each.dtype == inputs[0].dtype for each in ready.values()):
                return
        elif len(inputs) == 1 and site.sizes and len(site.sizes) == len(names):
            rows = inputs[0].numel() // sum(site.sizes)
            tensors = list(inputs[0].view(rows, -1).split(site.sizes, 1))
        self._measure(site, names if len(names) == len(tensors) else (), tensors, rows)

    def _measure(
        self, site: Site, names: tuple[str, ...], tensors: list[Tensor], rows: int = 1
    ) -> None:
        tensors = [compat.sparse_values(each) if each.is_sparse else each for each in tensors]
        numel, dtypes = sum(map(Tensor.numel, tensors)), {each.dtype for each in tensors}
        if not dtypes.issubset(_DTYPES) or numel <= (not names):  # One value is a loss or a metric.
            return
        values = _norms_of(
            tensors, rows, torch.float64 if torch.float64 in dtypes else torch.float32
        )
        if values.is_cpu and math.inf in values.tolist():  # It may be the square that overflowed.
            values = _norms_of(tensors, rows, torch.float64)
        norms = Norms(
            site,
            names,
            numel,
            is_half=torch.float16 in dtypes,
            is_in_backward=autograd.is_in_backward(),
            scaler_steps=autograd.grad_scaler_steps(),
            step=self._steps.number,
            stretch=self._logged.add_sum(),
            counts=self._counts.copy(),
        )
        self._unread.append((norms, Readback(values)))

    def _read(self) -> None:
        while self._unread and (values := self._unread[0][1].tensor()) is not None:
            norms = self._unread[0][0]
            norms.values = values.tolist()
            self._sites.add(norms)
            self._non_finite.add(norms)
            self._outliers.add(norms)
            self._unread.popleft()  # Only now may a tick take its step for ended.

    def tick(self) -> None:
        if self._ending.acquire(blocking=False):
            try:
                step, unread = self._steps.number, self._unread.copy()
                self._have_read_all_before(unread[0][0].step if unread else step)
                self._non_finite.report_if_complete()
            finally:
                self._ending.release()

    def _have_read_all_before(self, step: int) -> None:
        self._non_finite.publish(step)
        self._outliers.publish(step)

    def finish(self) -> None:
        """A script may stop at its first NaN, before any tick. No tick runs after this."""
        if not self._ending.acquire(timeout=2):
            return
        self._read()
        self._have_read_all_before(_AFTER_ALL_STEPS)
        if (monitor := self.job.monitor) and self.job.is_monitored():
            with contextlib.suppress(dist.DistError):
                monitor.store.publish(self.job.rank, self.job.reporter.status())
                self._non_finite.await_the_others()
                self._outliers.await_the_others()
        self._non_finite.report_now()


def _norms_of(tensors: list[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    """With several `rows`, each tensor is some columns of a flat buffer."""
    if rows > 1:  # Along its rows such a view is dense, which is several times quicker.
        by_row = [torch.linalg.vector_norm(each, dim=1, dtype=dtype) for each in tensors]
        return torch.linalg.vector_norm(torch.stack(by_row), dim=1)
    return torch.stack(compat.norm_each(tensors, dtype))
