"""Makes a model one of a group's replicas."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn

from comms import compat
from comms.text import warn_once
from comms.training.buffers import buffers_of
from comms.training.replicas import hooks
from comms.training.replicas.gradient import GradientState, by_parameter
from comms.training.replicas.replica import Replica
from disthooks.compat.hooks import add_hidden_pre_hook
from disthooks.parallel import broadcast, forward, late, naming


def replicate(model: nn.Module, group: dist.ProcessGroup, ignored: set[str]) -> None:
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
    for inner in map(forward.replica_of, model.modules()):
        if inner and inner.group_name == group.group_name:
            inner.buffers = None
    suffix = naming.suffix_of(model, group.group_name)
    buffers = buffers_of(model, ignored, group, suffix)
    replica = late.replicas[id(model)] = Replica(model, group.group_name, ignored, suffix, buffers)
    _take_parameters(replica, ignored)
    add_hidden_pre_hook(model, forward.on_call)
    forward.add_no_sync(model, replica)


def _take_parameters(replica: Replica, ignored: set[str]) -> None:
    """Gives the replica its model's parameters, also those that an earlier replica has."""
    names = naming.all_names(replica.model)
    for parameter in replica.model.parameters():
        key, earlier = id(parameter), by_parameter.get(id(parameter))
        # As under DDP, a tied parameter is ignored only if all of its names are.
        averaged = not ignored.issuperset(names[key])
        if earlier and (averaged or earlier.replica.model is replica.model):
            del earlier.replica.gradients[key], by_parameter[key]
        if averaged and (parameter.is_floating_point() or parameter.is_complex()):
            state = GradientState(names[key], parameter, replica)
            if earlier:
                state.carried = earlier.carried
            replica.gradients[key] = by_parameter[key] = state
            hooks.connect(key)


def leave_to_ddp(ddp: Any, module: nn.Module) -> None:
    """Stops averaging the gradients that `ddp` will average over the same ranks."""
    ranks = sorted(dist.get_process_group_ranks(ddp.process_group))
    for name, parameter in module.named_parameters():
        state = by_parameter.get(id(parameter))
        if state and parameter.requires_grad and name not in ddp.parameters_to_ignore:
            ours = compat.group_named(state.replica.group_name)
            if ranks == sorted(dist.get_process_group_ranks(ours)):
                state.ddp = state.replica.ddp = weakref.ref(ddp)
                warn_once(
                    "DistributedDataParallel has wrapped a data_parallel model, and averages its "
                    "gradients from now on, outside the graphs. For the passes to see them, leave "
                    "DDP out"
                )
