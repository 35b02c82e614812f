"""Tells a replica when its model is called, which is when DDP acts on `no_sync` and buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from comms import compat
from comms.compat import autograd
from comms.training.buffers import Buffers
from comms.training.replica import Replica
from disthooks.compat import tracing
from disthooks.compat.hooks import Traced, add_hidden_pre_hook


def watch(model: nn.Module) -> None:
    add_hidden_pre_hook(model, _on_call)


def _on_call(model: Any, args: object) -> None:
    if not is_dynamo_compiling():
        return begin(model, torch.is_grad_enabled(), None)
    previous = _begin_ahead_of_graph(torch.is_grad_enabled())
    if previous or (previous is None and model.require_backward_grad_sync):
        replica = model.no_sync
        if isinstance(replica, Replica) and replica.buffers is not None:
            broadcast_in_graph(model, replica.buffers)
    return None


def begin(model: Any, has_gradients: bool, syncs: bool | None) -> None:
    """`syncs` is None unless compiled code has set the model's flag by itself."""
    replica = vars(model).get("no_sync")
    if not isinstance(replica, Replica) or autograd.is_in_backward():  # A checkpoint recomputes.
        return
    if torch.compiler.is_compiling() or autograd.is_transformed():
        return
    syncs = bool(model.require_backward_grad_sync if syncs is None else syncs)
    if not replica.buffers:
        return replica.before_forward(has_gradients, syncs)
    with tracing.unobserved():
        return replica.before_forward(has_gradients, syncs)


compat.never_compile_alone(_on_call, nor_callees=True)
compat.never_compile_alone(begin, nor_callees=True)


@torch.compiler.assume_constant_result
def _begin_ahead_of_graph(has_gradients: bool) -> bool | None:
    """Dynamo runs this as it traces `_on_call`."""
    return call_ahead(Traced("model"), begin, has_gradients)


def call_ahead(model: Traced, function: Callable[..., None], has_gradients: bool) -> bool | None:
    """Has the graph's caller run `function`, with the arguments of `begin`.

    Returns whether the model's previous call in this graph leaves its buffers due for a broadcast,
    or None if its flag decides that.
    """
    if not model.can_call_ahead():
        return False
    *_, (had_gradients, synced) = (False, None), *model.calls_ahead()
    model.call_ahead(function, has_gradients, model.assigned("require_backward_grad_sync"))
    has_buffers = next(model.value.buffers(), None) is not None
    return had_gradients and has_buffers and not model.is_in_subgraph() and synced


def broadcast_in_graph(model: Any, shared: Buffers) -> None:
    """Between two calls of the model in one graph. The first may have changed the buffers."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for name, buffer in model.named_buffers():
        if name not in shared.ignored:
            by_dtype.setdefault(buffer.dtype, []).append(compat.local_part(buffer).data)
    for buffers in by_dtype.values():
        mine = torch.cat([each.flatten() for each in buffers])
        started = tracing.functional_ops.broadcast(mine, 0, shared.group_name)
        first_ranks = tracing.functional_ops.wait_tensor(started)
        pieces = first_ranks.split([each.numel() for each in buffers])
        for buffer, piece in zip(buffers, pieces, strict=True):
            buffer.copy_(piece.view(buffer.shape))
