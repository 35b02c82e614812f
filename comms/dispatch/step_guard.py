"""Keeps an optimizer from stepping on values that ranks have not yet agreed on."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from comms import compat
from comms.job import state
from comms.job.job import Attachment, Job


class StepGuard(Attachment):
    """For a job that uses a backend like NCCL, whose collectives the host does not wait for."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._hook = register_optimizer_step_pre_hook(_before_step)

    def close(self) -> None:
        self._hook.remove()


@compat.without_dynamo
def _before_step(optimizer: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A step that has a closure runs the backward pass itself, after this hook."""
    _confirm()
    return follow_closure(args, named, _confirm)


def follow_closure(args: tuple[Any, ...], named: dict[str, Any], then: Callable[[], None]) -> Any:
    """The arguments of an optimizer's `step`, with a closure that ends by calling `then`.

    Gives None if the step has no closure. `args` starts with the optimizer.
    """
    closure = args[1] if args[1:] else named.get("closure")
    if not callable(closure):
        return None

    @functools.wraps(closure)
    def followed(*its_args: Any, **its_named: Any) -> Any:
        loss = closure(*its_args, **its_named)
        then()
        return loss

    if args[1:]:
        return (args[0], followed, *args[2:]), named
    return args, named | {"closure": followed}


@compat.without_dynamo
def _confirm() -> None:
    if (job := state.latest) and not job.is_inherited():
        for communicator in list(job.communicators.values()):
            communicator.confirm()
