"""The replicated form of `data_parallel`: every rank holds the whole model."""

from collections import Counter

import torch.distributed as dist
from torch import nn

from comms.job import state
from comms.training.buffers import Buffers
from comms.training.replica import Replica, by_parameter
from disthooks.parallel import broadcast, forward, stepping


def ignored_names(model: nn.Module) -> set[str]:
    """The parameters and buffers that each rank has for itself, by the list that DDP reads.

    DDP spells a parameter of the outermost module both with a dot in front and without.
    """
    listed = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return {name.removeprefix(".") for name in listed}


def replicate(model: nn.Module, group: dist.ProcessGroup) -> None:
    ignored = ignored_names(model)
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = {name: tensor for name, tensor in named if name not in ignored}
    for name, tensor in tensors.items():
        earlier = by_parameter.get(id(tensor))
        if earlier and earlier.replica.group_name != group.group_name:
            raise ValueError(f"data_parallel was already applied to {name}, with another group")
        if tensor.is_meta:
            raise ValueError(f"{name} has no values yet; initialize the model before data_parallel")
        broadcast.require_whole(name, tensor, group)
    broadcast.require_alike(tensors, group)
    for tensor in tensors.values():
        broadcast.copy_from_first(tensor, group)
    suffix, buffers = state.current().attachment(_Models).suffix(model, group), None
    if any(name in tensors for name, _ in model.named_buffers()) and not broadcast.is_alone(group):
        buffers = Buffers(model, ignored, group.group_name, f"the buffers{suffix}")
    forward.watch(model)
    stepping.watch()
    replica = Replica(model, group, ignored, suffix, buffers)
    vars(model).update(no_sync=replica, require_backward_grad_sync=True)


class _Models(state.Attachment):
    """Numbers each group's models, as two of one class have the same parameter names.

    `data_parallel` communicates, so all ranks of a group call it in the same order.
    """

    def __init__(self, job: state.Job) -> None:
        super().__init__(job)
        self._counts: Counter[str] = Counter()

    def suffix(self, model: nn.Module, group: dist.ProcessGroup) -> str:
        """The first model has none, and one that is given again keeps its own."""
        earlier = vars(model).get("no_sync")
        if isinstance(earlier, Replica) and earlier.group() is group:
            return earlier.suffix
        self._counts[group.group_name] += 1
        number = self._counts[group.group_name]
        return f" of model {number}" if number > 1 else ""
