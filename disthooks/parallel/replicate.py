"""The replicated form of `data_parallel`: every rank holds the whole model."""

import torch.distributed as dist
from torch import nn

from comms.training.replica import Replica, by_parameter
from disthooks.parallel import broadcast


def replicate(model: nn.Module, group: dist.ProcessGroup) -> None:
    for name, parameter in model.named_parameters():
        earlier = by_parameter.get(id(parameter))
        if earlier and earlier.replica.group_name != group.group_name:
            raise ValueError(f"data_parallel was already applied to {name}, with another group")
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{name} has no values yet; initialize the model before data_parallel")
        broadcast.require_whole(name, tensor, group)
    broadcast.require_alike(tensors, group)
    for tensor in tensors.values():
        broadcast.copy_from_first(tensor, group)
    vars(model).update(no_sync=Replica(model, group), require_backward_grad_sync=True)
