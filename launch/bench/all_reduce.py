"""One all-reduce at several sizes. `comms.all_reduce` returns a new tensor; the others do not."""

import importlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import comms
from bench.case import Case

_KIB = {"all_reduce": [4**n for n in range(9)], "deepspeed": [1, 16, 256, 4096, 65536]}

Bind = Callable[[Tensor], tuple[Callable[[], Any], Tensor | None]]  # the call, and its output


def _mpich() -> Bind:
    from mpi4py import MPI

    os.environ["RANK"] = str(MPI.COMM_WORLD.rank)

    def bind(value: Tensor) -> tuple[Callable[[], Any], Tensor]:
        total = torch.empty_like(value)
        return partial(MPI.COMM_WORLD.Allreduce, value.numpy(), total.numpy()), total

    return bind


def _deepspeed() -> Bind:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
    library = importlib.import_module("deepspeed.ops.op_builder").ShareMemCommBuilder().load()
    dist.init_process_group("gloo")
    library.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # DeepSpeed never removes its shared memory.
    owner = "{}_{MASTER_ADDR}_{MASTER_PORT}_{RANK}".format(os.getuid(), **os.environ)
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{owner}").unlink()
    return lambda value: (partial(torch.ops.deepspeed.inference_all_reduce_.default, value), value)


def _library() -> Bind:
    comms.init_comms(backend="gloo")
    return lambda value: (partial(comms.all_reduce, value), None)


def _script() -> Bind:
    dist.init_process_group("gloo")
    return lambda value: (partial(dist.all_reduce, value), value)


_TEAMS = {
    "MPICH": ("MPICH", _mpich),
    "DeepSpeed": ("DeepSpeed", _deepspeed),
    "library": ("comms.all_reduce", _library),
    "run": ("dist.all_reduce under run", _script),
}


def cases(job: dict[str, Any]) -> Iterator[Case]:
    variant, start = _TEAMS[job["team"]]
    bind = start()
    for kib in _KIB[job["workload"]]:
        unit = torch.randn(kib * 256, generator=torch.Generator().manual_seed(0))
        value = unit * (int(os.environ["RANK"]) + 1)
        step, output = bind(value)
        returned = step()
        total = returned if output is None else output
        torch.testing.assert_close(total, unit * sum(range(job["ranks"] + 1)))
        del unit, returned, total
        value.zero_()  # Repeated sums in place would overflow.
        yield Case(str(kib), {variant: step})
