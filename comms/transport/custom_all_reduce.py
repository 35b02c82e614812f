"""FBGEMM's custom all-reduce: the CUDA side of the same-host path. Off unless asked for."""

import torch
import torch.distributed as dist
from torch import Tensor

from comms import fbgemm
from comms.process import host_identity
from comms.spec import Spec
from comms.text import warn_once
from comms.transport.backend import Backend, objects_from_all
from comms.transport.base import Outcome

SWITCH = "DISTHOOKS_FBGEMM_ALL_REDUCE"
_MAX_NUMEL = 50 * 1024 * 1024  # the size of its buffer
_THREAD_NUMEL = 8  # values that one thread takes
_ONE_SHOT_NUMEL = 256 * 1024  # beyond this, reading every peer's whole buffer costs more
_UNRECORDABLE = "a CUDA graph would replay its barrier's flag unchanged"


def why_not(dtype: torch.dtype, op: str, numel: int, ranks: int) -> str | None:
    if dtype != torch.bfloat16 or op != "sum":
        return "it takes only bfloat16 sums"
    if ranks not in (2, 4, 8):
        return "it takes only 2, 4 or 8 ranks"
    if not 0 < numel < _MAX_NUMEL or numel % (_THREAD_NUMEL * ranks):
        return f"it takes only multiples of {_THREAD_NUMEL * ranks} values, below {_MAX_NUMEL}"
    return None


class Buffers:
    """The memory that this rank's peers read. All ranks make theirs together."""

    def __init__(self, device: torch.device) -> None:
        # The one-shot kernel takes whole warps: 32 threads on NVIDIA's GPUs, 64 on most of AMD's.
        self._warp = _THREAD_NUMEL * torch.cuda.get_device_properties(device).warp_size
        self._kernels = kernels = fbgemm.custom_all_reduce_kernels()
        self._ranks = dist.get_world_size()
        self._values, self._flags = kernels.car_tensor().zero_(), kernels.car_tensor().zero_()
        self._stream = torch.cuda.current_stream()
        mine = [kernels.car_ipc_handle(each) for each in (self._flags, self._values)]
        flags, values = map(list, zip(*objects_from_all(mine), strict=True))
        kernels.car_init(dist.get_rank(), self._ranks, self._flags, flags, self._values, values)
        torch.cuda.synchronize()
        dist.barrier()

    def sum(self, value: Tensor) -> Tensor:
        if (stream := torch.cuda.current_stream()) != self._stream:  # All calls share the buffer.
            stream.wait_stream(self._stream)
            self._stream = stream
        numel, result = value.numel(), torch.empty_like(value)
        # Above two ranks, one-shot sums in an order that depends on the rank.
        if self._ranks == 2 and numel % self._warp == 0 and numel <= _ONE_SHOT_NUMEL:
            # It lets peers read before all its blocks have copied the input, so copy that first.
            self._kernels.one_shot_car_allreduce(result, self._values[:numel].copy_(value.view(-1)))
            return result
        self._kernels.two_shot_car_allreduce(result, value)
        # Two-shot ends without a barrier, so the next call could overwrite what a peer still
        # reads. One-shot has one, and changes nothing when its input is the buffer itself.
        self._kernels.one_shot_car_allreduce(
            value.new_empty(self._warp), self._values[: self._warp]
        )
        return result

    def match_nccl(self) -> bool:
        """Whether each kernel that may be used gives NCCL's result, on every rank."""
        matches = []
        for numel in (4 * self._warp, 4 * self._warp + _THREAD_NUMEL * self._ranks):
            # Small whole numbers, whose sums bfloat16 holds exactly in any order.
            value = torch.arange(numel, device=self._values.device) + 3 * dist.get_rank()
            ours = self.sum(theirs := (value % 17).bfloat16())
            dist.all_reduce(theirs)
            matches.append(torch.equal(ours, theirs))
        return all(objects_from_all(all(matches)))


# FBGEMM keeps one state a process and never frees it, so it can serve only one job.
_buffers: Buffers | None = None


class CustomAllReduce(Backend):
    """The backend, except for the all-reduces that FBGEMM's kernels take."""

    def __init__(self, backend: Backend, buffers: Buffers) -> None:
        super().__init__(backend.backend, gloo=False, nccl=True)
        self._buffers = buffers

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        reason = why_not(inputs[0].dtype, op, inputs[0].numel(), self.size)
        if len(inputs) > 1:
            reason = "it takes no buckets"
        elif torch.cuda.is_current_stream_capturing():
            reason = _UNRECORDABLE
        if reason:
            _decline(reason)
            return super().all_reduce(inputs, op, tag, donated)
        return [self._buffers.sum(inputs[0])]


def serves(spec: Spec) -> bool:
    if spec.size != dist.get_world_size():
        _decline("it serves only groups of the whole world")
    elif spec.recorded:  # Even while it warms up, as a peer may be replaying by then.
        _decline(_UNRECORDABLE)
    else:
        return True
    return False


def set_up(device: torch.device) -> Buffers | None:
    """All ranks call this together. They get buffers only if, on all of them, it matches NCCL."""
    global _buffers
    if not (reason := _why_not_here(device)):
        _buffers = Buffers(device)
        if _buffers.match_nccl():
            return _buffers
    _decline(reason or "its result differs from NCCL's")
    return None


def _why_not_here(device: torch.device) -> str | None:
    size = dist.get_world_size()
    if device.type != "cuda" or "nccl" not in dist.get_backend_config():
        return "it needs NCCL and a GPU for each rank"
    if _buffers:
        return "it can be set up only once in a process"
    places = objects_from_all((host_identity(), device.index))
    peers = [index for _, index in places if index != device.index]
    near = len({host for host, _ in places}) == 1 and len(peers) == size - 1
    reachable = near and all(torch.cuda.can_device_access_peer(device.index, p) for p in peers)
    if not all(objects_from_all(reachable)):
        return "it needs one host whose GPUs can reach each other's memory"
    return why_not(torch.bfloat16, "sum", _THREAD_NUMEL * size, size)


def _decline(reason: str) -> None:
    warn_once(f"FBGEMM's custom all-reduce leaves some work to the backend: {reason}")
