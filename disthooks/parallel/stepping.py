"""Has the replicas check their gradients whenever an optimizer is about to use them."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from comms import compat
from comms.compat import autograd
from comms.dispatch.step_guard import follow_closure
from comms.training.replica import check_gradients
from disthooks.compat.hooks import Traced


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_on_step)


def _on_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() and _checks_ahead_of_graph():
        return None
    return _check(optimizer, args, kwargs)


compat.never_compile_alone(_on_step, nor_callees=True)


@torch.compiler.assume_constant_result
def _checks_ahead_of_graph() -> bool:
    """Dynamo runs this as it traces `_on_step`. PyTorch's own optimizers break the graph anyway."""
    optimizer = Traced("optimizer")
    if optimizer.may_break_graph():
        return False
    if optimizer.can_call_ahead():
        optimizer.call_ahead(check_gradients)
    return True


@compat.without_dynamo
def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Returns the arguments for `step`, if it has a closure that computes the gradients."""
    # An optimizer inside another, as in ZeroRedundancyOptimizer, may have nothing on some ranks.
    if autograd.is_in_inner_step():
        return None
    with_closure = follow_closure(args, kwargs, lambda: check_gradients(optimizer))
    if not with_closure:
        check_gradients(optimizer)
    return with_closure
