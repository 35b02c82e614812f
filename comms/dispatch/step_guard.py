"""Keeps an optimizer from stepping on values that ranks have not yet agreed on."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from comms import compat
from comms.job import state


@functools.cache
def install() -> None:
    """For a process that uses a backend like NCCL, whose collectives the host does not wait for."""
    register_optimizer_step_pre_hook(_before_step)


@compat.without_dynamo
def _before_step(optimizer: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A step that has a closure runs the backward pass itself, after this hook."""
    _confirm()
    if callable(closure := named.get("closure")):
        return args, {**named, "closure": functools.partial(_confirm_after, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(_confirm_after, args[1]), *args[2:]), named
    return None


def _confirm_after(closure: Callable[..., Any], *args: Any, **named: Any) -> Any:
    loss = closure(*args, **named)
    _confirm()
    return loss


@compat.without_dynamo
def _confirm() -> None:
    if (job := state.latest) and not job.is_inherited():
        for communicator in list(job.communicators.values()):
            communicator.confirm()
