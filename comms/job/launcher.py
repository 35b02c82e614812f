"""Reads this process's place in the job from the environment of torchrun or srun."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    host: str = ""
    port: int = 0


def read_placement(env: Mapping[str, str]) -> Placement:
    """This rank's place. torchrun's variables come first, as srun often launches torchrun."""
    # The script that sbatch runs has Slurm's variables too, but is not one of the ranks.
    in_step = "SLURM_STEP_ID" in env or "SLURM_STEP_NODELIST" in env
    directed = env.get("MASTER_ADDR") and env.get("ENVIRONMENT") != "BATCH"
    if "RANK" not in env and "SLURM_PROCID" in env and (in_step or directed):
        return _from_slurm(env)
    if "RANK" in env or "WORLD_SIZE" in env:
        if missing := [name for name in _TORCHRUN if not env.get(name)]:
            present = [name for name in _TORCHRUN if name not in missing]
            raise RuntimeError(
                f"the environment is half set: it has {', '.join(present)} but not "
                f"{', '.join(missing)}. Launch with torchrun, or set all four, or none"
            )
        rank, size = _rank_and_size(env, "RANK", "WORLD_SIZE")
        local_rank = local_rank_in(env)
        return Placement(rank, size, local_rank, env["MASTER_ADDR"], _port(env))
    return Placement()


def local_rank_in(env: Mapping[str, str]) -> int | None:
    name = next((name for name in ("LOCAL_RANK", "SLURM_LOCALID") if name in env), None)
    return _number(env, name) if name else None


def _from_slurm(env: Mapping[str, str]) -> Placement:
    sizes = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE")
    tasks = next((name for name in sizes if name in env), "SLURM_NTASKS")
    rank, size = _rank_and_size(env, "SLURM_PROCID", tasks)
    if "WORLD_SIZE" in env and _number(env, "WORLD_SIZE") != size:
        raise RuntimeError(
            f"WORLD_SIZE={env['WORLD_SIZE']}, but {tasks}={size}. Have srun start one task for "
            "each rank, or set RANK in each"
        )
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    host = env.get("MASTER_ADDR") or first_host(nodes)
    if not host and size > 1:
        raise RuntimeError("srun set no SLURM_STEP_NODELIST: set MASTER_ADDR to rank 0's host")
    if env.get("MASTER_PORT"):
        port = _port(env)
    else:  # Differs between the jobs and steps that share a host, and is not an ephemeral port.
        job, step = (int(env.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = 20000 + (job * 16 + step) % 10000
    return Placement(rank, size, local_rank_in(env), host, port)


def first_host(nodes: str) -> str:
    """`gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _rank_and_size(env: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(env, rank_name), _number(env, size_name)
    if rank >= size:
        raise RuntimeError(f"{rank_name}={rank} is not below {size_name}={size}")
    return rank, size


def _port(env: Mapping[str, str]) -> int:
    port = _number(env, "MASTER_PORT")
    if port > 65535:
        raise RuntimeError(f"MASTER_PORT={port} is not a port number")
    return port


def _number(env: Mapping[str, str], name: str) -> int:
    if not env.get(name, "").isdecimal():
        raise RuntimeError(f"{name} must be a whole number, but is {env.get(name)!r}")
    return int(env[name])
