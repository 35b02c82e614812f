"""One rank of one benchmark row. Rank 0 writes its figures as JSON, with times in seconds."""

import json
import os
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import comms

_SAMPLE_SECONDS = 0.05


def interleaved(
    world: comms.World, steps: dict[str, Callable[[], Any]], rounds: int
) -> dict[str, list[float]]:
    """Each round times every variant, in a new order. A sample is the slowest rank's."""

    def sample(step: Callable[[], Any], repeats: int) -> float:
        dist.barrier()
        step()  # Refills the caches after the previous variant.
        started = now(world)
        for _ in range(repeats):
            step()
        elapsed = torch.tensor((now(world) - started) / repeats, device=world.device)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return float(elapsed)

    repeats = {name: max(2, int(_SAMPLE_SECONDS / sample(step, 3))) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in random.Random(number).sample(list(steps), len(steps)):
            samples[name].append(sample(steps[name], repeats[name]))
    return samples


def now(world: comms.World) -> float:
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def time_workload(name: str, codec: str | None, width: int | None, rounds: int) -> dict[str, Any]:
    from bench import watching, workloads

    world = comms.init_comms()
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # The variants share their Python code.
    steps = (workloads.WORKLOADS | watching.WORKLOADS)[name](
        world, codec, *([width] if width else [])
    )
    results = {
        variant: torch.cat([_local(t).flatten() for t in step()]) for variant, step in steps.items()
    }
    exact = results[next((v for v in steps if v not in ("floor", "disthooks")), "floor")]
    errors = {
        v: float((r - exact).norm() / exact.norm()) for v, r in results.items() if v != "floor"
    }
    for variant, error in errors.items():
        lossy = re.search("fp16|int8|auto", variant) or (codec and "disthooks" in variant)
        most = 1e-4 if not lossy else 0.15 if codec == "int4" else 0.03
        if not error <= (1 if "PowerSGD" in variant else most):
            raise SystemExit(f"{variant} computes other values: relative error {error:.2g}")
    del results, exact
    return {"samples": interleaved(world, steps, rounds), "errors": errors}


def time_all_reduce(rounds: int) -> dict[str, Any]:
    """Runs under mpiexec. MPICH writes into one reused buffer; ours returns a new tensor."""
    from mpi4py import MPI

    mpi = MPI.COMM_WORLD
    os.environ.update(RANK=str(mpi.rank), WORLD_SIZE=str(mpi.size))
    world = comms.init_comms(backend="gloo")

    def at_size(nbytes: int) -> dict[str, list[float]]:
        value = torch.randn(nbytes // 4)
        source, total = value.numpy(), torch.empty_like(value).numpy()
        mpi.Allreduce(source, total)
        torch.testing.assert_close(comms.all_reduce(value), torch.from_numpy(total))
        steps = {
            "MPICH": lambda: mpi.Allreduce(source, total),
            "disthooks": lambda: comms.all_reduce(value),
        }
        return interleaved(world, steps, rounds)

    return {str(nbytes): at_size(nbytes) for nbytes in (1024 << shift for shift in range(0, 17, 2))}


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    if job["workload"] == "all_reduce":
        result = time_all_reduce(job["rounds"])
    elif job["workload"] == "bytes":
        from bench.traffic import count_bytes

        result = count_bytes()
    elif job["workload"] == "memory":
        from bench.peaks import measure_peaks

        result = measure_peaks(job["width"] or 384)
    else:
        result = time_workload(job["workload"], job["codec"], job["width"], job["rounds"])
    if dist.get_rank() == 0:
        Path(job["output"]).write_text(json.dumps(result))
    dist.barrier()


if __name__ == "__main__":
    main()
