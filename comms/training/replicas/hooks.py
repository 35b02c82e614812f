"""Our autograd hooks on the parameters of a replicated model."""

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.training.replicas.gradient import by_parameter

_MARKER = "_disthooks"


@dataclass(unsafe_hash=True)
class GradientHook:
    """The first tensor hook of a parameter. It tells the parameter's state of each gradient."""

    key: int  # the parameter's id
    if_unknown: Callable[[set[int]], None] | None = field(default=None, compare=False)

    @compat.without_dynamo
    def __call__(self, gradient: Tensor | None) -> None:
        state = by_parameter.get(self.key)
        if state is None and self.if_unknown:
            self.if_unknown({self.key})
        if state is None or gradient is None or state.ddp():
            return
        if autograd.backward_id() >= 0 and not autograd.is_accumulating():
            return
        backward = state.replica.backward_pass()
        if gradient.is_sparse:
            raise TypeError(f"data_parallel cannot average the sparse gradient of {state.names[0]}")
        if autograd.gradient_is_read_at_once(state.parameter):
            autograd.keep_accumulation_hook_first(state.parameter, _on_accumulated)
        state.on_gradient(gradient, backward.number)


@compat.without_dynamo
def _on_accumulated(parameter: Tensor) -> None:
    if (state := by_parameter.get(id(parameter))) and not state.ddp():
        state.replica.average_now(state)


class _SwapMarker:
    """An attribute of a parameter. `swap_tensors` drops it when it disconnects the hooks."""

    def __init__(self, key: int) -> None:
        self.key = key
        weakref.finalize(self, connect, key).atexit = False

    def __reduce__(self) -> Any:
        return collections.OrderedDict, ()  # `torch.load` accepts this without our package.


def connect(key: int) -> None:
    """Gives the parameter with this id our tensor hook, now and after each `swap_tensors`."""
    if (state := by_parameter.get(key)) and not state.parameter.is_inference():
        autograd.keep_hook_first(state.parameter, GradientHook(key))
        if getattr(vars(state.parameter).get(_MARKER), "key", None) != key:
            vars(state.parameter)[_MARKER] = _SwapMarker(key)
