"""Starts all ranks of a group from the same weights and buffers."""

import functools
import hashlib

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from comms import RankMismatchError, compat
from comms.shapes import as_bytes
from comms.text import by_rank
from comms.training.buffers import is_alone
from comms.transport.backend import objects_from_all


@torch.no_grad()
def require_whole(name: str, tensor: Tensor, group: dist.ProcessGroup) -> None:
    """Raises unless each rank of the group holds the same part of the tensor."""
    if not isinstance(tensor, DTensor):
        return
    ranks, members = tensor.device_mesh.mesh, dist.get_process_group_ranks(group)
    places = torch.isin(ranks, torch.tensor(members, device=ranks.device)).nonzero()
    sharded = [dim for dim, each in enumerate(tensor.placements) if not each.is_replicate()]
    if any(len(places[:, dim].unique()) > 1 for dim in sharded):
        raise ValueError(
            f"{name} is sharded across the ranks that data_parallel would average it over. "
            "Pass the group of the ranks that hold the same shard, like group=world.group('dp')"
        )


def require_alike(tensors: dict[str, Tensor], group: dist.ProcessGroup) -> None:
    """Raises unless all ranks have the same shapes. A broadcast would abort the process."""
    if is_alone(group):
        return
    local = {name: compat.local_part(tensor) for name, tensor in tensors.items()}
    lines = [f"{n} {t.dtype} {list(t.shape)}{' on meta' * t.is_meta}" for n, t in local.items()]
    from_all = functools.partial(objects_from_all, group=group)
    if len(set(from_all(hashlib.sha256(repr(lines).encode()).digest()))) > 1:
        models = [[*model, "nothing more"] for model in from_all(lines)]
        first = next(row for row in zip(*models, strict=False) if len(set(row)) > 1)
        table = by_rank(dict(zip(dist.get_process_group_ranks(group), first, strict=True)))
        raise RankMismatchError(f"ranks gave data_parallel different models\n{table}")


@torch.no_grad()
def copy_from_first(tensor: Tensor, group: dist.ProcessGroup) -> None:
    if is_alone(group) or tensor.is_meta:
        return
    local = compat.local_part(tensor)
    dense = local.resolve_conj().resolve_neg().contiguous()
    dist.broadcast(as_bytes(dense), group=group, group_src=0)
    local.copy_(dense)
