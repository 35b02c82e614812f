"""The peak memory of a training step with AdamW, for each way to spread a model over the ranks."""

import gc
from collections.abc import Callable
from typing import Any

import memory
import torch
import torch.distributed as dist
from torch import nn

import comms
import disthooks
from bench.workloads import blocks, by_block, hooked, local_input

_STEPS = 5


def measure_peaks(width: int) -> dict[str, list[float]]:
    """MiB in each step on the fullest rank, over what it holds once the model is gone again."""
    world = comms.init_comms()
    x = local_input(world, 2, 64, width)

    def shard_by_block(model: nn.Module) -> nn.Module:
        shards = disthooks.data_parallel(model, shard=True)
        return nn.Sequential(*(hooked(block, None) for block in shards.children()))

    def kept(model: nn.Module) -> Any:
        return hooked(disthooks.data_parallel(model, shard=True, reshard_after_forward=False), None)

    def peaks(wrap: Callable[[nn.Module], Any]) -> list[float]:
        model = wrap(blocks(world, width, depth=16))
        optimizer, found = torch.optim.AdamW(model.parameters()), []
        for _ in range(2 + _STEPS):
            gc.collect()
            memory.reset_peak(world.device)
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(memory.peak(world.device))
        return found[2:]

    variants: dict[str, Callable[[nn.Module], Any]] = {
        "FSDP2": lambda model: by_block(model, world.mesh),
        "disthooks": lambda model: hooked(disthooks.data_parallel(model, shard=True), None),
        "disthooks, block by block": shard_by_block,
        "FSDP2, kept": lambda model: by_block(model, world.mesh, reshard_after_forward=False),
        "disthooks, kept": kept,
    }
    results = {}
    for name, wrap in variants.items():
        found = torch.tensor(peaks(wrap), device=world.device)
        torch.compiler.reset()
        gc.collect()
        dist.all_reduce(found.sub_(memory.in_use(world.device)), dist.ReduceOp.MAX)
        results[name] = found.tolist()
    return results
