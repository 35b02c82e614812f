"""The private interfaces of `GradScaler`: its scale, and whether it has found an overflow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from comms.compat import autograd

Listener = Callable[[GradScaler, Optimizer, Tensor], None]


def newest() -> GradScaler | None:
    """Of the scalers that have scaled a loss and still exist, the one that began last."""
    return next(reversed(list(autograd._grad_scalers)), None)


def scale_of(scaler: Any) -> Tensor:
    """The scale, on its device. `update` changes it in place."""
    return scaler._scale


def is_stepping(optimizer: Optimizer) -> bool:
    """In an optimizer's hook: whether a scaler has a say in this step."""
    known = (each._per_optimizer_states for each in autograd._grad_scalers)
    return getattr(optimizer, "found_inf", None) is not None or any(
        id(optimizer) in each for each in known
    )


@functools.cache
def on_overflow_check(listener: Listener) -> None:
    """Calls `listener` once a scaler has checked an optimizer's gradients, perhaps twice.

    Its last argument is a boolean tensor, which says whether the step is skipped.
    """

    def and_report(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = stock(scaler, optimizer, *args, **kwargs)
            if scaler.is_enabled():
                report(scaler, optimizer)
            return result

        return method

    @torch.compiler.disable
    def report(scaler: Any, optimizer: Optimizer) -> None:
        if found := scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]:
            flags = [each.to(scale_of(scaler).device).reshape(()) for each in found.values()]
            listener(scaler, optimizer, torch.stack(flags).any())

    for name in ("unscale_", "step"):
        setattr(GradScaler, name, and_report(getattr(GradScaler, name)))
