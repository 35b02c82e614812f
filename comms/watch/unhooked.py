"""Follows the DDP models that have no hook of ours, from the all-reduces that we see them make."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.job.job import Attachment, Job
from comms.watch import profile
from comms.watch.drift import WeightWatch


class UnhookedModel:
    """Whoever makes one keeps it for as long as the model lives."""

    def __init__(self, watch: WeightWatch, compares: Callable[[], bool]) -> None:
        self.watch, self.compares = watch, compares
        # By name: the parameters whose gradients autograd has finished since the last sum.
        self.ready = weakref.WeakValueDictionary[str, Tensor]()

    def follow_gradients(self) -> None:
        """The buckets' layout is hidden in C++, so a profile reads each parameter's own `.grad`."""
        for name, parameter in self.watch.parameters().items() if profile.is_wanted() else ():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_noting(self.ready, name))


def _noting(ready: Any, name: str) -> Callable[[Tensor], None]:
    return compat.without_dynamo(lambda parameter: ready.__setitem__(name, parameter))


class UnhookedModels(Attachment):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.by_group: dict[str, weakref.WeakSet[UnhookedModel]] = {}
        self._all_reduces, self._backward = Counter[str](), dict[str, int]()

    def add(self, group_name: str, model: UnhookedModel) -> None:
        self.by_group.setdefault(group_name, weakref.WeakSet()).add(model)
        model.follow_gradients()

    def all_reduces(self, group_name: str) -> None:
        """A rank that has joined goes on counting, so its passes never match its peers' again."""
        self._all_reduces[group_name] += 1
        if (backward := autograd.backward_id()) > self._backward.get(group_name, -1):
            self._backward[group_name] = backward
            for model in list(self.by_group[group_name]):
                model.watch.backward_passed(model.compares, self._all_reduces[group_name])

    def take_gradients(self, group_name: str) -> dict[str, Tensor]:
        """Those that became ready since the last call. None of them has been averaged yet."""
        found: dict[str, Tensor] = {}
        for model in self.by_group.get(group_name, ()) if autograd.is_in_backward() else ():
            grads = ((name, parameter.grad) for name, parameter in model.ready.items())
            found |= {n: compat.local_part(g) for n, g in grads if g is not None}
            model.ready.clear()
        return found
