"""Gives a sharded model the buffers of its group's first rank, at the calls where DDP would."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from comms import compat
from comms.compat import autograd
from comms.training.buffers import Buffers
from disthooks.compat import tracing
from disthooks.compat.hooks import Traced
from disthooks.parallel import broadcast, forward


def share(model: nn.Module, group: dist.ProcessGroup, ignored: Collection[str], label: str) -> None:
    for module in model.modules():  # An earlier call may have sharded a part of the model.
        vars(module).pop("_shared_buffers", None)
    has_buffers = any(name not in ignored for name, _ in model.named_buffers())
    if has_buffers and not broadcast.is_alone(group):
        vars(model)["_shared_buffers"] = Buffers(model, ignored, group.group_name, label)
    vars(model).update(no_sync=functools.partial(_no_sync, model), require_backward_grad_sync=True)


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """It counts only for buffers. Local gradients would take the memory that sharding saves."""
    syncs, model.require_backward_grad_sync = model.require_backward_grad_sync, False
    try:
        yield
    finally:
        model.require_backward_grad_sync = syncs


def before_call(model: Any, has_gradients: bool, syncs: bool | None = None) -> None:
    """`syncs` is None unless compiled code has set the model's flag by itself."""
    if not autograd.is_in_backward():  # There, a checkpoint repeats the call.
        syncs = model.require_backward_grad_sync if syncs is None else syncs
        with tracing.unobserved():
            model._shared_buffers.before_training(has_gradients and bool(syncs))


compat.never_compile_alone(before_call, nor_callees=True)


def before_traced_call(model: Any) -> None:
    previous = _call_ahead_of_graph(torch.is_grad_enabled())
    if previous or (previous is None and model.require_backward_grad_sync):
        forward.broadcast_in_graph(model, model._shared_buffers)


@torch.compiler.assume_constant_result
def _call_ahead_of_graph(has_gradients: bool) -> bool | None:
    """Dynamo runs this as it traces `before_traced_call`."""
    return forward.call_ahead(Traced("model"), before_call, has_gradients)
