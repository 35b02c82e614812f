"""Corrects two ways to read a DTensor outside the model, on the meshes of sharded models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

import comms
from comms import compat
from disthooks.compat import dtensors
from disthooks.parallel.sharded.directory import is_on_our_mesh

_stock_full_tensor = DTensor.full_tensor


def install() -> None:
    DTensor.full_tensor = full_tensor  # type: ignore[assignment]
    dtensors.override(["_local_scalar_dense"], _item)


def full_tensor(tensor: DTensor, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """Averages the gradient over the ranks. DTensor would assume that they all have one batch."""
    if grad_placements is None and tensor.requires_grad and is_on_our_mesh(tensor):
        whole = [Replicate()] * tensor.device_mesh.ndim
        grad_placements = [Partial("avg"), *whole[1:]]
        if any(each.is_partial() for each in tensor.placements):  # An average cannot become those.
            tensor = tensor.redistribute(placements=whole)
    return _stock_full_tensor(tensor, grad_placements=grad_placements)


def _item(stock: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
    """Completes a sum or a norm over the shards. DTensor would give this rank's part of it."""
    (tensor,) = args
    if not is_on_our_mesh(tensor) or all(each.is_replicate() for each in tensor.placements):
        return stock()
    require_all_ranks(tensor)
    return tensor.detach().full_tensor().item()


def require_all_ranks(tensor: DTensor) -> None:
    """DTensor's collectives are not checked. This one is, so a rank that reads alone is named."""
    if not dtensors.is_traced(tensor):
        token = compat.local_part(tensor).new_zeros(1, dtype=torch.float32)
        comms.all_reduce(token, group=tensor.device_mesh.get_group(0))
