"""What a tensor-parallel model saves for its backward pass: `python -m tests.measure.saved`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import disthooks
from disthooks.testing import run_ranks
from launch.models import Block
from tests.tensor_parallel import saved_bytes, tensor_mesh

WIDTH = 256


def megabytes():
    """4 blocks on 4 x 512 tokens. The figure includes a rank's weights."""
    mesh, plan = tensor_mesh(), {f"*.{name}": ColwiseParallel() for name in ("qkv", "up")}
    plan |= {f"*.{name}": RowwiseParallel() for name in ("out", "down")}
    model = parallelize_module(nn.Sequential(*(Block(WIDTH) for _ in range(4))), mesh, plan)
    x, found = torch.randn(4, 512, WIDTH, requires_grad=True), {}
    for passes in ("default", "default,sequence_parallel"):
        found[passes] = saved_bytes(disthooks.HookRegistry(passes).compile(model), x) / 2**20
    dist.barrier()
    return found


if __name__ == "__main__":
    for size in (2, 4):
        for passes, saved in run_ranks(megabytes, size, timeout=900)[0].items():
            print(f"{size} ranks, {passes}: {saved:.1f} MiB")
