"""FBGEMM's custom all-reduce: the CUDA side of the same-host path. Off unless asked for."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from comms import fbgemm
from comms.agreement.status import host_identity
from comms.text import warn_once
from comms.transport.backend import Backend, objects_from_all
from comms.transport.base import Outcome

_MAX_NUMEL = 50 * 1024 * 1024  # the size of its buffer
_ONE_SHOT_NUMEL = 256 * 1024  # beyond this, reading every peer's whole buffer costs more
# FBGEMM keeps one state a process and never frees it, so it can serve only one world.
_served: dist.ProcessGroup | None = None
_tried = False
_buffers: list[Tensor] = []


def why_not(dtype: torch.dtype, op: str, numel: int, ranks: int) -> str | None:
    if dtype != torch.bfloat16 or op != "sum":
        return "it takes only bfloat16 sums"
    if ranks not in (2, 4, 8):
        return "it takes only 2, 4 or 8 ranks"
    if not 0 < numel < _MAX_NUMEL or numel % (8 * ranks):
        return f"it takes only multiples of {8 * ranks} values, below {_MAX_NUMEL}"
    return None


def kernel_name(numel: int, ranks: int) -> str:
    """Above two ranks, one-shot sums in an order that depends on the rank."""
    one_shot = ranks == 2 and numel % 256 == 0 and numel <= _ONE_SHOT_NUMEL
    return "one_shot_car_allreduce" if one_shot else "two_shot_car_allreduce"


def _sum(value: Tensor, ranks: int) -> Tensor:
    if value.data_ptr() % 16:  # It loads 16 bytes at a time.
        value = value.clone()
    result = torch.empty_like(value)
    getattr(fbgemm.custom_all_reduce_kernels(), kernel_name(value.numel(), ranks))(result, value)
    return result


class CustomAllReduce(Backend):
    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        reason = why_not(inputs[0].dtype, op, inputs[0].numel(), self.size)
        if len(inputs) > 1:
            reason = "it takes no buckets"
        elif torch.cuda.is_current_stream_capturing():
            reason = "a CUDA graph would replay its barrier's flag unchanged"
        if reason:
            _decline(reason)
            return super().all_reduce(inputs, op, tag, donated)
        return [_sum(inputs[0], self.size)]


def wrap(backend: Backend, members: Sequence[int]) -> Backend:
    if _served is None or _served is not dist.group.WORLD:
        return backend
    if len(members) != _served.size():
        _decline("it serves only groups of the whole world")
        return backend
    return CustomAllReduce(backend.backend, gloo=False)


def set_up_if_asked(device: torch.device) -> None:
    """All ranks call this together. It is used only if, on all of them, it matches NCCL."""
    global _served, _tried
    if os.environ.get("DISTHOOKS_FBGEMM_ALL_REDUCE") != "1":
        return
    size = dist.get_world_size()
    if device.type != "cuda" or "nccl" not in dist.get_backend():
        return _decline("it needs NCCL and a GPU for each rank")
    if reason := why_not(torch.bfloat16, "sum", 256, size):
        return _decline(reason)
    if _tried:
        return _decline("it can be set up only once in a process")
    _tried = True
    kernels = fbgemm.custom_all_reduce_kernels()
    places = objects_from_all((host_identity(), device.index))
    peers = [index for _, index in places if index != device.index]
    near = len({host for host, _ in places}) == 1 and len(peers) == size - 1
    reachable = near and all(torch.cuda.can_device_access_peer(device.index, p) for p in peers)
    if not all(objects_from_all(reachable)):
        return _decline("it needs one host whose GPUs can reach each other's memory")
    buffer, barrier = kernels.car_tensor(), kernels.car_tensor().zero_()
    _buffers.extend([buffer, barrier])
    handles = objects_from_all((kernels.car_ipc_handle(barrier), kernels.car_ipc_handle(buffer)))
    barriers, buffers = (list(column) for column in zip(*handles, strict=True))
    kernels.car_init(dist.get_rank(), size, barrier, barriers, buffer, buffers)
    torch.cuda.synchronize()
    dist.barrier()
    if not all(objects_from_all(all([_matches_nccl(n, device) for n in (1024, 1024 + 8 * size)]))):  # noqa: C419
        return _decline("its result differs from NCCL's")
    _served = dist.group.WORLD


def _matches_nccl(numel: int, device: torch.device) -> bool:
    # Small whole numbers, whose sums bfloat16 holds exactly in any order.
    value = ((torch.arange(numel, device=device) + 3 * dist.get_rank()) % 17).bfloat16()
    ours = _sum(value, dist.get_world_size())
    dist.all_reduce(value)
    return torch.equal(ours, value)


def _decline(reason: str) -> None:
    warn_once(f"FBGEMM's custom all-reduce leaves some work to the backend: {reason}")
