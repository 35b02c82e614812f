"""Chooses the backend, and this rank's device."""

import socket
from typing import Any

import torch
import torch.distributed as dist

from comms.text import warn_once

# Spelled by device: beside a plain "gloo", some versions of DeviceMesh make an NCCL group.
_GLOO_ON_GPUS = "cpu:gloo,cuda:gloo"


def available_backend(backend: str | None) -> str:
    if backend is None:
        return "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    for name in (part.split(":")[-1] for part in backend.lower().split(",")):
        # Asking is what registers the backends that PyTorch loads on demand, such as "nccl2".
        if not dist.is_backend_available(name) or name not in dist.Backend.backend_list:
            raise ValueError(f"torch {torch.__version__} has no backend {name!r}; try 'gloo'")
        if name.startswith(("nccl", "xccl")) and _device_type(name) == "cpu":
            raise ValueError(f"the backend {name!r} needs a GPU, and none is visible; try 'gloo'")
    return backend.lower()


def _device_type(backend: str) -> str:
    """The first kind of accelerator that the backend serves and this host has, or else "cpu"."""
    if backend in ("gloo", "fake"):
        return "cpu"
    if ":" in backend:
        served = [part.split(":")[0] for part in backend.split(",")]
    else:
        served = dist.Backend.backend_capability.get(backend, ["cuda"])
    kinds = (kind for kind in served if kind != "cpu" and hasattr(torch, kind))
    return next((kind for kind in kinds if getattr(torch, kind).is_available()), "cpu")


def guess_local_rank(backend: str, rank: int) -> int:
    kind = _device_type(backend)
    gpus = (torch.cuda if kind == "cpu" else getattr(torch, kind)).device_count()
    return rank % gpus if gpus else rank


def select(backend: str, local_rank: int, adopting: bool) -> torch.device:
    """Chooses this rank's device, and makes it the current one."""
    if (kind := _device_type(backend)) == "cpu":
        return torch.device("cpu")
    gpus: Any = getattr(torch, kind)
    count = gpus.device_count()
    if adopting and (bound := getattr(dist.group.WORLD, "bound_device_id", None)):
        index = bound.index
    elif adopting and gpus.is_initialized():
        index = gpus.current_device()
        if index == 0 and 0 < local_rank < count:
            warn_once(
                f"local rank {local_rank} stays on {kind}:0, its current device. If that is not "
                f"meant, call torch.{kind}.set_device before init_comms"
            )
    elif local_rank < count or count == 1 or not adopting:
        # A scheduler may show each rank only its own GPU. Ranks that share find out as they meet.
        index = local_rank % count
    else:
        raise RuntimeError(f"local rank {local_rank} needs its own GPU, but the host has {count}")
    gpus.set_device(index)
    return torch.device(kind, index)


def identity(backend: str, device: torch.device) -> str:
    """A name for the GPU that all processes share, if the backend needs a GPU for each rank."""
    if "nccl" not in backend:
        return ""
    return f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}"


def backend_for_shared_gpus(sharers: str, may_choose: bool, rank: int) -> str:
    problem = f"{sharers} share a GPU, which NCCL refuses"
    if not may_choose:
        raise RuntimeError(
            f"{problem}. Start one rank for each GPU, or leave out backend= to fall back to Gloo"
        )
    if rank == 0:
        warn_once(f"{problem}. So Gloo carries the job's collectives, through the host and slowly")
    return _GLOO_ON_GPUS
