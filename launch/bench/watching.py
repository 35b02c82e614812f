"""Workloads for what it costs to watch a job, and for how true its profile is."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from models import Block
from torch import nn

import comms
import disthooks
from bench.case import Step
from bench.workloads import Variants, blocks, local_input, training, training_each


def _three_ways(make: Callable[[disthooks.HookRegistry, Any], Step]) -> Variants:
    """Here the floor communicates, with `check_ranks=False`.

    Each variant has a group of its own, since a group's first collective decides if it is profiled.
    """

    def variant(check_ranks: bool, folder: str) -> Step:
        hooks = disthooks.HookRegistry(check_ranks=check_ranks)
        with mock.patch.dict(os.environ, DISTHOOKS_PROFILE=folder):
            step = make(hooks, dist.new_group())
            step()
        return step

    return {
        "floor": functools.partial(variant, False, ""),
        "disthooks, always on": functools.partial(variant, True, ""),
        "disthooks, profiled": functools.partial(variant, True, os.environ["BENCH_SCRATCH"]),
    }


def _sharing_weights(model: nn.Module) -> Any:
    """A step's time depends on where the weights lie in memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach()) for p in model.parameters()})


def watched_decode(world: comms.World, codec: str | None, width: int = 512) -> Variants:
    alone = nn.Sequential(*(Block(width, world.size) for _ in range(8))).to(world.device)
    x = torch.randn(1, 1, width, device=world.device)

    def make(hooks: disthooks.HookRegistry, group: Any) -> Step:
        for block in (model := _sharing_weights(alone)):
            block.combine = lambda share: collectives.all_reduce(share, "sum", group)
        compiled = hooks.compile(model)
        return torch.no_grad()(lambda: [compiled(x)])

    return _three_ways(make)


def watched_training(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    model, x = blocks(world, width), local_input(world, 2, 64, width)

    def make(hooks: disthooks.HookRegistry, group: Any) -> Step:
        return training(hooks.compile(disthooks.data_parallel(_sharing_weights(model), group)), x)

    return _three_ways(make)


def _beside_floor(passes: str, world: comms.World, codec: str | None, width: int = 384) -> Variants:
    model, x = blocks(world, width), local_input(world, 2, 64, width)
    models = {
        "floor": lambda: torch.compile(model),
        "DDP": lambda: torch.compile(nn.parallel.DistributedDataParallel(copy.deepcopy(model))),
        "disthooks, profiled": lambda: disthooks.HookRegistry(passes).compile(
            disthooks.data_parallel(copy.deepcopy(model))
        ),
    }
    return training_each(models, x)


WORKLOADS: dict[str, Callable[..., Variants]] = {
    "watched_decode": watched_decode,
    "watched_training": watched_training,
    "plain": lambda *arguments: _beside_floor("", *arguments),
    "default": lambda *arguments: _beside_floor("default", *arguments),
}
