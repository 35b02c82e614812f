"""`data_parallel`: has a model's gradients averaged, inside its backward graphs where it can."""

import functools
import hashlib
import sys
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from comms import RankMismatchError, compat
from comms.dispatch.eager import member_group
from comms.text import by_rank
from comms.training.replica import Replica, by_parameter
from comms.transport.backend import objects_from_all
from disthooks.compat import tracing

M = TypeVar("M", bound=nn.Module)


def data_parallel(model: M, group: dist.ProcessGroup | None = None) -> M:
    """Average the model's gradients over `group`, and return the same model.

    The group's first rank gives all others its weights and buffers. The model gains DDP's
    `no_sync()` and `require_backward_grad_sync`. Call this once the model is on its device, and
    before compiling it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"data_parallel takes an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("data_parallel takes the place of DDP: pass the model itself")
    if tracing.is_compiled(model):
        raise ValueError("the model is already compiled: use hooks.compile(data_parallel(model))")
    group = member_group(group)
    for name, parameter in model.named_parameters():
        earlier = by_parameter.get(id(parameter))
        if earlier and earlier.replica.group_name != group.group_name:
            raise ValueError(f"data_parallel was already applied to {name}, with another group")
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    _require_whole(model, tensors, group)
    _broadcast(tensors, group)
    vars(model).update(no_sync=Replica(model, group), require_backward_grad_sync=True)
    return model


def _require_whole(model: nn.Module, tensors: dict[str, Tensor], group: dist.ProcessGroup) -> None:
    """Each rank of the group must hold the same part of each tensor."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, module in model.named_modules(prefix="model") if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            example = next((name for name, _ in module.named_parameters(prefix=name)), name)
            raise ValueError(
                f"{example.removeprefix('model.')} is sharded by FSDP, which averages its own "
                "gradients: leave data_parallel out"
            )
    members = dist.get_process_group_ranks(group)
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet; initialize the model before data_parallel")
        if isinstance(tensor, DTensor) and _differs_among(tensor, members):
            raise ValueError(
                f"{name} is sharded across the ranks that data_parallel would average it over. "
                "Pass the group of the ranks that hold the same shard, like group=world.group('dp')"
            )


@torch.no_grad()
def _differs_among(tensor: DTensor, members: list[int]) -> bool:
    ranks = tensor.device_mesh.mesh
    places = torch.isin(ranks, torch.tensor(members, device=ranks.device)).nonzero()
    sharded = [dim for dim, each in enumerate(tensor.placements) if not each.is_replicate()]
    return any(len(places[:, dim].unique()) > 1 for dim in sharded)


@torch.no_grad()
def _broadcast(tensors: dict[str, Tensor], group: dist.ProcessGroup) -> None:
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return
    local = {name: compat.local_part(tensor) for name, tensor in tensors.items()}
    _require_alike([f"{name} {t.dtype} {list(t.shape)}" for name, t in local.items()], group)
    for tensor in local.values():
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)
        tensor.copy_(dense)


def _require_alike(lines: list[str], group: dist.ProcessGroup) -> None:
    """A broadcast between tensors of different sizes would abort the process."""
    from_all = functools.partial(objects_from_all, group=group)
    if len(set(from_all(hashlib.sha256(repr(lines).encode()).digest()))) > 1:
        models = [[*model, "nothing more"] for model in from_all(lines)]
        first = next(row for row in zip(*models, strict=False) if len(set(row)) > 1)
        table = by_rank(dict(zip(dist.get_process_group_ranks(group), first, strict=True)))
        raise RankMismatchError(f"ranks gave data_parallel different models\n{table}")
