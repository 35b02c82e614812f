"""The cases of the rows that use disthooks from code, beside stock PyTorch."""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import comms
from bench import peaks, traffic, watching, whole_step, workloads
from bench.case import Case, checked_error, reference, values


class StockWorld:
    """What the workloads read from a `comms.World`, for a team that starts no job."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = init_device_mesh(self.device.type, (self.size,), mesh_dim_names=("dp",))
        self.group = self.mesh.get_group


def cases(job: dict[str, Any]) -> Iterator[Case]:
    if job["workload"] == "bytes":
        yield Case("", {}, traffic.count_bytes())
    elif job["workload"] == "memory":
        yield Case("", {}, peaks.measure_peaks(job["width"] or 384))
    else:
        yield _workload(job)


def _workload(job: dict[str, Any]) -> Case:
    """This team's variants and a floor of its own, with their errors as the facts."""
    is_stock, codec, width = job["team"] == "stock", job["codec"], job["width"]
    world = StockWorld() if is_stock else comms.init_comms()
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # The variants share their Python code.
    workload = (workloads.WORKLOADS | watching.WORKLOADS | whole_step.WORKLOADS)[job["workload"]]
    steps = {
        name: make()
        for name, make in workload(world, codec, *([width] if width else [])).items()
        if name == "floor" or name.startswith("disthooks") != is_stock
    }
    results = {name: values(step) for name, step in steps.items()}
    first = next((name for name in steps if name not in ("floor", "disthooks")), "floor")
    exact, errors = reference(job["scratch"], job["workload"], results[first]), {}
    for name in steps.keys() - {"floor"}:
        lossy = re.search("fp16|int8|auto", name) or (codec and "disthooks" in name)
        most = 1e-4 if not lossy else 0.15 if codec == "int4" else 0.03
        errors[name] = checked_error(name, results[name], exact, 1 if "PowerSGD" in name else most)
    return Case("", steps, errors)
