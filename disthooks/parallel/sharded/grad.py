"""The `.grad` attribute of sharded parameters, and of the whole weights that are gathered."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from comms import compat
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded import no_sync
from disthooks.parallel.sharded.directory import is_sharded

stock: Any = Tensor.grad


def _get(tensor: Tensor) -> Any:
    with dtensors.without_overrides():
        gradient = stock.__get__(tensor)
    if type(gradient) is Tensor and is_sharded(tensor):
        raise RuntimeError(
            "a sharded parameter has a plain gradient, which nothing has averaged. If an autograd "
            "function has computed it, give that function weight.full_tensor()"
        )
    # Dynamo reads the gradients of a graph's arguments, and one rank may compile alone.
    if no_sync.has_unsent(tensor) and tracing.compilation() is None:
        no_sync.send_unsent(tensor, gradient)
    return gradient


def _set(tensor: Tensor, gradient: Tensor | None) -> None:
    with dtensors.without_overrides():
        if isinstance(tensor, Gathered) or (
            not tensor.is_leaf and isinstance(tensor, nn.Parameter)
        ):
            raise RuntimeError(
                "the script sets the grad of a sharded weight that a forward pass has gathered, so "
                "it would reach only that copy. Return the gradient from the autograd function, or "
                "set the grad of what model.parameters() gives"
            )
        stock.__set__(tensor, gradient)
    if no_sync.has_unsent(tensor):
        no_sync.drop_unsent(tensor)


def _delete(tensor: Tensor) -> None:
    _set(tensor, None)


for _function in (_get, _set, _delete):
    compat.never_compile_alone(_function, nor_callees=True)


class Gathered(Tensor):
    """A whole weight, whose `grad` cannot be set."""

    __slots__ = ()
    __torch_function__ = nn.Parameter.__torch_function__  # Results are plain tensors.
    grad = property(stock.__get__, _set, stock.__delete__)


def install() -> None:
    """Under tensor parallelism, a gathered weight is a DTensor too."""
    DTensor.grad = property(_get, _set, _delete)  # type: ignore[assignment]
