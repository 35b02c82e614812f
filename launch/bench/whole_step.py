"""The data-parallel workload as a whole step: forward, backward, clipping and fused AdamW."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from bench.case import Step
from bench.workloads import Variants, blocks, by_block, hooked, local_input

_adamw = functools.partial(torch.optim.AdamW, lr=1e-4, fused=True)


def _zero(parameters: list[nn.Parameter]) -> Any:
    return ZeroRedundancyOptimizer(
        parameters, torch.optim.AdamW, parameters_as_bucket_view=True, **_adamw.keywords
    )


def _stepping(model: Any, x: Tensor, make_optimizer: Callable[..., Any]) -> Step:
    """It has taken two steps, so that the output by which variants are compared shows updates."""
    parameters = list(model.parameters())
    optimizer = make_optimizer(parameters)

    def step() -> list[Tensor]:
        output = model(x)
        output.square().mean().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [output]

    step(), step()
    return step


def whole_step(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The codec is for the gradients, and with kept weights for their differences too."""
    model, x = blocks(world, width), local_input(world, 2, 64, width)

    def ddp(megabytes: int) -> Any:
        options: Any = {"bucket_cap_mb": megabytes, "gradient_as_bucket_view": True}
        return torch.compile(DistributedDataParallel(copy.deepcopy(model), **options))

    def ours(*own_passes: str, **form: Any) -> Any:
        return hooked(disthooks.data_parallel(copy.deepcopy(model), **form), codec, *own_passes)

    weights = [f"compress:codec={codec}:phase=forward"] if codec else []
    ways: dict[str, tuple[Callable[[], Any], Callable[..., Any]]] = {
        "floor": (lambda: torch.compile(copy.deepcopy(model)), _adamw),
        "DDP": (lambda: ddp(25), _adamw),
        "DDP, 4 MB buckets": (lambda: ddp(4), _adamw),
        "DDP, ZeRO": (lambda: ddp(4), _zero),
        "FSDP2, kept": (lambda: by_block(model, world.mesh, reshard_after_forward=False), _adamw),
        "disthooks, replicas": (ours, _adamw),
        "disthooks, resharded": (lambda: ours(shard=True), _adamw),
        "disthooks": (lambda: ours(*weights, shard=True, reshard_after_forward=False), _adamw),
    }
    return {
        name: functools.partial(lambda make, optimizer: _stepping(make(), x, optimizer), *way)
        for name, way in ways.items()
    }


WORKLOADS: dict[str, Callable[..., Variants]] = {"whole_step": whole_step}
