"""Reads from the link's own counter how many bytes one collective sends out of a host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor

import comms
import disthooks
from bench import link

_VALUES = 3 << 20  # Groups of 4, 6 and 8 ranks all divide them.
_REPEATS = 3


def _all_reduce(x: Tensor, group: Any) -> Tensor:
    return collectives.all_reduce(x, "sum", group)


def _all_gather(x: Tensor, group: Any) -> Tensor:
    return collectives.all_gather_tensor(x[: len(x) // group.size()], 0, group)


def _reduce_scatter(x: Tensor, group: Any) -> Tensor:
    return collectives.reduce_scatter_tensor(x, "sum", 0, group)


_CASES = {
    "all-reduce": (_all_reduce, torch.float32, "default"),
    "all-reduce, int8 of fp32": (_all_reduce, torch.float32, "default,compress"),
    "all-reduce, int8 of bf16": (_all_reduce, torch.bfloat16, "default,compress"),
    "all-gather": (_all_gather, torch.float32, "default"),
    "reduce-scatter": (_reduce_scatter, torch.float32, "default"),
}


def count_bytes() -> dict[str, dict[str, float]]:
    world = comms.init_comms()
    torch.manual_seed(world.rank)
    found = {}
    for name, (collective, dtype, passes) in _CASES.items():
        x, group = torch.randn(_VALUES).to(dtype), dist.group.WORLD
        steps = {"disthooks": disthooks.HookRegistry(passes).compile(collective, dynamic=False)}
        exact = collective(x.float(), group)
        error = (steps["disthooks"](x, group) - exact).norm() / exact.norm()
        if not error < (1e-6 if passes == "default" else 0.03):
            raise SystemExit(f"{name} computes other values: relative error {error:.2g}")
        steps |= {"stock": collective} if passes == "default" else {}
        found[name] = {
            variant: _bytes_of(functools.partial(step, x, group)) / x.nbytes
            for variant, step in steps.items()
        }
    return found


def _bytes_of(step: Callable[[], Tensor]) -> float:
    """Of the host that sends more."""
    dist.barrier()
    before = link.bytes_sent()
    dist.barrier()
    for _ in range(_REPEATS):
        step().sum()  # Using a result waits for it.
    dist.barrier()
    dist.all_reduce(most := torch.tensor(link.bytes_sent() - before), dist.ReduceOp.MAX)
    return int(most) / _REPEATS
