"""The optimizer pre-hook of `data_parallel`, which checks the gradients that a step uses."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from comms import compat
from comms.compat import autograd
from comms.dispatch.step_guard import follow_closure
from comms.training.replicas import stateful
from comms.training.replicas.comparing import check_gradients
from comms.training.replicas.gradient import by_parameter
from disthooks.compat.hooks import Traced
from disthooks.parallel import late
from disthooks.parallel.sharded import directory


def on_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() and _checks_ahead_of_graph():
        return None
    return _check_now_or_after_closure(optimizer, args, kwargs)


compat.never_compile_alone(on_step, nor_callees=True)


@torch.compiler.assume_constant_result
def _checks_ahead_of_graph() -> bool:
    """Moves the check ahead of a graph that must not break. Dynamo runs this in `on_step`.

    Elsewhere the check breaks the graph, as PyTorch's own optimizers do anyway.
    """
    optimizer = Traced("optimizer")
    if optimizer.may_break_graph():
        return False
    if optimizer.can_call_ahead():
        optimizer.call_ahead(check_step)
    return True


@compat.without_dynamo
def _check_now_or_after_closure(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Returns the arguments for `step`, if it has a closure that computes the gradients."""
    # An optimizer inside another, as in ZeroRedundancyOptimizer, may have nothing on some ranks.
    if autograd.is_in_inner_step():
        return None
    with_closure = follow_closure(args, kwargs, lambda: check_step(optimizer))
    if not with_closure:
        check_step(optimizer)
    return with_closure


@compat.without_dynamo
def check_step(optimizer: Optimizer) -> None:
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if others := [p for p in stepped if p.grad is not None and id(p) not in by_parameter]:
        all_sharded = all(map(directory.is_sharded, others))
        late.refuse(set(map(id, others)), () if all_sharded else directory.unsharded())
    check_gradients(stepped)
    stateful.before_step(optimizer)
