"""Does what DDP does when its model is called: reads `no_sync`, and broadcasts the buffers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from comms import compat
from comms.compat import autograd
from comms.training.buffers import Buffers
from comms.training.replicas.replica import Replica
from disthooks.compat import tracing
from disthooks.compat.hooks import Traced
from disthooks.parallel import late


class NoSync:
    """The model's `no_sync` method. It also keeps the model's `Replica` alive, if there is one."""

    def __init__(self, model: nn.Module, replica: Replica | None) -> None:
        self._model: Any = model
        self.replica = replica

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Keep gradients local until the next step outside this block, which averages them all."""
        model = self._model
        syncs, model.require_backward_grad_sync = model.require_backward_grad_sync, False
        try:
            yield
        finally:
            model.require_backward_grad_sync = syncs

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle of a replicated model is a plain model, with local gradients."""
        if self.replica:
            return functools.partial, (contextlib.nullcontext,)
        return super().__reduce_ex__(protocol)


def add_no_sync(model: nn.Module, replica: Replica | None) -> None:
    vars(model).update(no_sync=NoSync(model, replica), require_backward_grad_sync=True)


def replica_of(model: object) -> Replica | None:
    no_sync = getattr(model, "no_sync", None)
    return no_sync.replica if isinstance(no_sync, NoSync) else None


def on_call(model: Any, args: object) -> None:
    """The forward pre-hook of a replicated model. A model that is only sharded calls it itself."""
    if not is_dynamo_compiling():
        return before_forward(model, torch.is_grad_enabled(), None)
    due = _call_ahead_of_graph(torch.is_grad_enabled())
    if due or (due is None and model.require_backward_grad_sync):
        replica = replica_of(model)
        _broadcast_in_graph(model, getattr(model, "_shared_buffers", None))
        _broadcast_in_graph(model, None if replica is None else replica.buffers)
    return None


def before_forward(model: Any, has_gradients: bool, syncs: bool | None) -> None:
    """`syncs` is the model's flag if compiled code has assigned to it, and otherwise None."""
    recomputes = autograd.is_in_backward()  # as a checkpoint does
    if recomputes or torch.compiler.is_compiling() or autograd.is_transformed():
        return
    syncs = bool(model.require_backward_grad_sync if syncs is None else syncs)
    if buffers := vars(model).get("_shared_buffers"):
        with tracing.unobserved():
            buffers.before_training(has_gradients and syncs)
    if replica := replica_of(model):
        if has_gradients and not replica.has_optimizer:
            late.refuse_in_backward(replica)
        with tracing.unobserved() if replica.buffers else contextlib.nullcontext():
            replica.before_forward(has_gradients, syncs)


for _function in (replica_of, on_call, before_forward):
    compat.never_compile_alone(_function, nor_callees=True)


@torch.compiler.assume_constant_result
def _call_ahead_of_graph(has_gradients: bool) -> bool | None:
    """Has the graph's caller run `before_forward`. Dynamo runs this as it traces `on_call`.

    Returns whether the model's previous call in this graph leaves its buffers due for a broadcast,
    or None if the model's flag decides that.
    """
    model = Traced("model")
    if not model.can_call_ahead():
        return False
    *_, (had_gradients, synced) = (False, None), *model.calls_ahead()
    model.call_ahead(before_forward, has_gradients, model.assigned("require_backward_grad_sync"))
    has_buffers = next(model.value.buffers(), None) is not None
    return had_gradients and has_buffers and not model.is_in_subgraph() and synced


def _broadcast_in_graph(model: Any, shared: Buffers | None) -> None:
    """Broadcasts the buffers between two calls of the model in one graph."""
    if shared is None:
        return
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
