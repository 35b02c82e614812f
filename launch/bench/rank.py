"""One rank of one team. It takes the samples that `teams.py` asks for, in seconds."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client

import torch
import torch.distributed as dist


def sample(step: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The time of one step, and the calling thread's processor time in it."""
    step()  # Refills the caches after the previous variant, and lines up the ranks.
    started, cpu_started = _now(), time.thread_time()
    for _ in range(repeats):
        step()
    return (_now() - started) / repeats, (time.thread_time() - cpu_started) / repeats


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    with Client(job["address"]) as driver:
        driver.recv()
        for case in importlib.import_module(f"bench.{job['module']}").cases(job):
            driver.send({"title": case.title, "variants": list(case.steps), "facts": case.facts})
            while request := driver.recv():
                variant, repeats = request
                driver.send(sample(case.steps[variant], repeats))
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        driver.send(None)


if __name__ == "__main__":
    main()
