"""Refuses to train a parameter that joined a model after `data_parallel`."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from comms.compat import autograd
from comms.training.replicas.hooks import GradientHook
from comms.training.replicas.replica import Replica

replicas: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()  # by model's id


def refuse(trained: set[int], unsharded: Iterable[tuple[str, Tensor]] = ()) -> None:
    """Raises if one of the parameters with these ids is in a model, but is not averaged.

    `unsharded` has the named parameters that have joined sharded models.
    """
    for late in (*(each.late_parameters().items() for each in replicas.values()), list(unsharded)):
        if any(id(parameter) in trained for _, parameter in late):
            raise RuntimeError(
                f"{', '.join(name for name, _ in late)} joined the model after data_parallel, and "
                "would not be averaged. Repeat the call of data_parallel, then make the optimizer"
            )


def refuse_in_backward(replica: Replica) -> None:
    """Has the backward pass run `refuse`. A hand-written update has no optimizer that would."""
    for parameter in replica.late_parameters().values():
        autograd.keep_hook_first(parameter, GradientHook(id(parameter), refuse))
