"""Runs an optimizer's ops on lists of shards directly, without DTensor's work for each tensor."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from comms import compat
from disthooks.compat import dtensors
from disthooks.parallel.sharded.directory import is_on_our_mesh


def is_local(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether it updates a list value by value, from lists that are sharded alike and scalars."""
    if function not in dtensors.LIST_UPDATES or torch.is_grad_enabled() or not args or not args[0]:
        return False
    if not is_on_our_mesh(args[0][0]) or dtensors.is_traced(args[0][0]):
        return False
    cuts = list(map(dtensors.cut_of, args[0]))
    if None in cuts or any(each.is_partial() for cut in cuts for each in cut[1]):
        return False
    for item in (*args[1:], *kwargs.values()):
        if isinstance(item, list | tuple) and item and isinstance(item[0], DTensor):
            if list(map(dtensors.cut_of, item)) != cuts:
                return False
        elif not all(map(_is_scalar, item if isinstance(item, list | tuple) else [item])):
            return False
    return True


def _is_scalar(item: object) -> bool:
    if isinstance(item, DTensor) and not all(each.is_replicate() for each in item.placements):
        return False
    return not isinstance(item, torch.Tensor) or item.dim() == 0


def run(function: Any, args: Any, kwargs: Any) -> Any:
    function(*map(_local, args), **{name: _local(each) for name, each in kwargs.items()})
    torch.autograd.graph.increment_version(args[0])
    return None if function.__name__.startswith("_fused") else args[0]


def _local(item: Any) -> Any:
    is_list = isinstance(item, list | tuple)
    return list(map(compat.local_part, item)) if is_list else compat.local_part(item)
