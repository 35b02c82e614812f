"""`disthooks doctor`: what is installed, what works, and how to mend the rest."""

import os
import platform
import shutil
from collections.abc import Callable

import torch
import torch.distributed as dist

import comms
from comms import fbgemm, native
from comms.transport import memory_file
from disthooks.cli import versions
from disthooks.cli.trials import Trials
from disthooks.dump.layout import table


def examine() -> int:
    """Returns 1 if anything is broken."""
    checks: list[tuple[str, Callable[[], str]]] = [
        ("disthooks", versions.ours),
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
        checks += Trials(world).checks()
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


def _fbgemm() -> str:
    found = versions.installed(*versions.FBGEMM)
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
