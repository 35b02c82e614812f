"""`disthooks doctor`: what is installed, what works, and how to mend the rest."""

import importlib.metadata
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import comms
from comms import fbgemm, native
from comms.dispatch.communicator import communicator_for
from comms.transport import memory_file
from disthooks.dump.layout import table


def examine() -> int:
    """Returns 1 if anything is broken."""
    checks: list[tuple[str, Callable[[], str]]] = [
        (
            "disthooks",
            lambda: ", ".join(_installed("disthooks")) or "not installed; run from source",
        ),
        ("python", platform.python_version),
        ("torch", lambda: torch.__version__),
        ("FBGEMM", _fbgemm),
        ("compiler", _compiler),
        ("devices", _devices),
        (
            "backends",
            lambda: ", ".join(n for n in ("gloo", "nccl") if dist.is_backend_available(n)),
        ),
        ("shared memory", _shared_memory),
    ]
    world = None
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        world = comms.init_comms(timeout=60)
        checks += _transports(world)
    rows = []
    for name, check in checks:
        try:
            rows.append(("ok", name, check()))
        except (ImportError, OSError, RuntimeError) as error:
            first, *rest = str(error).splitlines()
            rows += [("BAD", name, first), *(("", "", line.strip()) for line in rest)]
    broken = any(row[0] == "BAD" for row in rows)
    if world is None or world.rank == 0 or broken:
        print(f"rank {world.rank} of {world.size}\n{table(rows)}" if world else table(rows))
    return int(broken)


def _installed(*packages: str) -> Iterator[str]:
    for package in packages:
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def _fbgemm() -> str:
    found = list(_installed("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-genai"))
    if not found:
        return f"none; only the int8 and int4 codecs need it: {fbgemm.install_command()}"
    cpu_among_others = len(found) > 1 and any("-cpu" in package for package in found)
    if cpu_among_others or len({package.split()[1] for package in found}) > 1:
        raise ImportError(
            f"{' and '.join(found)} overwrite each other. Run:\n{fbgemm.install_command()}"
        )
    fbgemm.kernels(gpu=torch.cuda.is_available())
    return " and ".join(found)


def _compiler() -> str:
    if path := shutil.which(native.compiler()[0]):
        return path
    raise OSError(f"no {native.compiler()[0]}, which torch.compile needs: install g++, or set CXX")


def _devices() -> str:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return ", ".join([f"{os.cpu_count()} CPU cores", *gpus])


def _shared_memory() -> str:
    native.load("shm")
    descriptor, offer = memory_file.create(layout := memory_file.Layout(2))
    try:
        if memory_file.join(offer, layout) is None:
            raise OSError("/proc does not show this process's memory, so the same-host path is off")
    finally:
        os.close(descriptor)
    return (
        "switched off by DISTHOOKS_SAME_HOST=0"
        if os.environ.get("DISTHOOKS_SAME_HOST") == "0"
        else "works"
    )


def _transports(world: comms.World) -> list[tuple[str, Callable[[], str]]]:
    def through_backend(value: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := value.clone())
        return total

    def trial(all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> str:
        value = torch.full((1024,), world.rank + 1.0, device=world.device)
        all_reduce(value)
        started = time.perf_counter()
        total = float(all_reduce(value)[0])
        micros = (time.perf_counter() - started) * 1e6
        if abs(total / (world.size * (world.size + 1) / 2) - 1) > 0.02:
            raise RuntimeError(f"an all-reduce gave {total}")
        return f"an all-reduce of 4 KiB took {micros:.0f} us"

    def same_host() -> str:
        result = trial(comms.all_reduce)
        communicator = communicator_for(world.group("dp").group_name, world.device.type)
        return (
            result
            if communicator.links.shared_memory
            else f"these ranks share no memory; on the backend, {result}"
        )

    def int8() -> str:
        usable = torch.ones(1, device=world.device)
        try:
            fbgemm.kernels(gpu=world.device.type != "cpu")
        except ImportError:
            usable.zero_()
        if float(through_backend(usable)) < world.size:
            return "not tried, as a rank lacks FBGEMM"
        return trial(lambda value: comms.all_reduce(value, codec="int8"))

    return [
        (dist.get_backend(), lambda: trial(through_backend)),
        ("same host", same_host),
        ("int8", int8),
    ]
