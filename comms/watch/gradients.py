"""Takes the norm of each gradient before it is averaged. Only a profiled job does this."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.job.job import Attachment, Job
from comms.text import warn_of_failure
from comms.watch.non_finite import NonFinite
from comms.watch.norms import Norms
from comms.watch.outliers import Outliers
from comms.watch.readback import Readback
from comms.watch.steps import Steps
from comms.watch.totals import Site
from comms.watch.unhooked import UnhookedModels

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Gradients(Attachment):
    """The norms of a GPU's tensors are read in a later call, once they have reached the host."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps, self._unhooked = job.attachment(Steps), job.attachment(UnhookedModels)
        self._non_finite, self._outliers = job.attachment(NonFinite), job.attachment(Outliers)
        self._counts: dict[str, int] = {}  # of the sums on each group
        self._unread: deque[tuple[Norms, Readback]] = deque(maxlen=8192)
        self._works = True

    def check(self, site: Site, group_name: str, inputs: Sequence[Tensor]) -> None:
        """Call it just before a sum starts, on the stream that starts it."""
        about, counts = site.about, self._counts
        counts[about["group"]] = counts.get(about["group"], 0) + 1
        # A graph that only serves a model has no gradients, and little time to spare.
        may_train = about["pipeline"] is None or self._steps.has_optimizer
        if not (self._works and (may_train or autograd.is_in_backward())):
            return
        try:
            if self._steps.runs_on_this_thread() and not compat.is_recording(inputs[0].device.type):
                self._measure(site, group_name, inputs)
                self._read()
        except Exception as error:
            self._works = False
            warn_of_failure("looking for bad gradients", error)

    @torch.no_grad()
    def _measure(self, site: Site, group_name: str, inputs: Sequence[Tensor]) -> None:
        names, tensors, rows = site.about["names"], list(inputs), 1
        if not names and (ready := self._unhooked.take_gradients(group_name)):
            names, tensors = tuple(ready), list(ready.values())
        elif len(inputs) == 1 and site.sizes and len(site.sizes) == len(names):
            rows = inputs[0].numel() // sum(site.sizes)
            tensors = list(inputs[0].view(rows, -1).split(site.sizes, 1))
        if len(names) != len(tensors):
            names = ()
        if not all(each.dtype in _DTYPES and each.layout is torch.strided for each in tensors):
            return
        numel = sum(each.numel() for each in tensors)
        if numel <= (not names):  # A single value is a loss or a metric.
            return
        is_half = tensors[0].dtype == torch.float16
        norms = Norms(site, names, numel, is_half, self._steps.number, self._counts.copy())
        self._unread.append((norms, Readback(_norms_of(tensors, rows))))

    def _read(self) -> None:
        while self._unread and (values := self._unread[0][1].tensor()) is not None:
            norms = self._unread[0][0]
            norms.values = values.tolist()
            self._non_finite.add(norms)
            self._outliers.add(norms)
            self._unread.popleft()  # Only now may a tick take its step for ended.

    def tick(self) -> None:
        unread = self._unread.copy()
        step = unread[0][0].step if unread else self._steps.number
        self._non_finite.has_read_all_before(step)
        self._outliers.has_read_all_before(step)

    def close(self) -> None:
        self._read()


def _norms_of(tensors: list[Tensor], rows: int) -> Tensor:
    """With several `rows`, each tensor is some columns of a flat buffer."""
    dtype = torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32
    if rows > 1:  # Along its rows such a view is dense, which is several times quicker.
        by_row = [torch.linalg.vector_norm(each, dim=1, dtype=dtype) for each in tensors]
        return torch.linalg.vector_norm(torch.stack(by_row), dim=1)
    return torch.stack(compat.norm_each(tensors, dtype))
