"""PowerSGD with error feedback: sends two thin matrices P and Q in place of each large gradient.

    hooks = disthooks.HookRegistry("default,power_sgd.PowerSGD:rank=2:exact_steps=10")

It gives the gradients of PyTorch's `powerSGD_hook`, within rounding. To compare the two, compile
the model as one graph, and give DDP one bucket. Both then draw the same first Q:

    ddp = DistributedDataParallel(model, bucket_cap_mb=10_000)
    state = PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=10)
    ddp.register_comm_hook(state, powerSGD_hook)
"""

import functools
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from disthooks import Part, Pass, PassContext


@dataclass(frozen=True)
class PowerSGD(Pass):
    rank: int = 1  # the columns of P and Q
    exact_steps: int = 1000  # PyTorch's start_powerSGD_iter
    min_compression_rate: float = 2
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError(f"rank must be 1 or more, not {self.rank}")

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        by_shape: dict[tuple[int, int], list[Part]] = {}  # PyTorch draws them in this order.
        for part in ctx.parts("all_reduce"):
            x = part.input.meta["val"]
            if not (part.parameters and part.nbytes and x.dim() > 1):
                ctx.skip(part, "it is not the gradient of a matrix")
                continue
            rows, columns = int(x.shape[0]), int(x.numel() // x.shape[0])
            if (rows + columns) * self.rank * self.min_compression_rate < rows * columns:
                by_shape.setdefault((rows, columns), []).append(part)
            else:
                ctx.skip(part, "P and Q would save too little")
        parts = [part for alike in by_shape.values() for part in alike]
        heights = [columns for (_, columns), alike in by_shape.items() for _ in alike]
        for index, part in enumerate(parts):
            options = (heights, self.rank, self.seed, index)
            first_q = ctx.call(torch.ops.examples.first_q.default, part.input, *options)
            ctx.warm_up(part, self.exact_steps)
            compress(part, first_q, ctx)
            ctx.count("compressed")


def compress(part: Part, first_q: Node, ctx: PassContext) -> None:
    error = ctx.state(part, "error", scaled=True)  # what this rank has not yet sent
    last_q = ctx.state(part, "q", first_q)
    m = ctx.call(lambda gradient, error: (gradient + error).flatten(1), part.input, error)
    p = ctx.call(lambda m, q: m @ orthogonal(q), m, last_q)
    p = ctx.call(orthogonal, ctx.emit("all_reduce", p, like=part))
    q = ctx.emit("all_reduce", ctx.call(lambda m, p: m.T @ p, m, p), like=part)
    mean = ctx.call(lambda p, q, like: (p @ q.T).view(like.shape), p, q, part.input)
    ctx.set_state(error, ctx.call(lambda m, mean: m.reshape(mean.shape) - mean, m, mean))
    ctx.set_state(last_q, q)
    ctx.replace(part, mean)


def orthogonal(matrix: Tensor) -> Tensor:
    precise = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    return torch.linalg.qr(precise).Q.to(matrix.dtype)


# All ranks must draw the same numbers, and leave the model's own random numbers alone.
@torch.library.custom_op("examples::first_q", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def first_q(like: Tensor, heights: list[int], rank: int, seed: int, index: int) -> Tensor:
    return draw(tuple(heights), rank, seed, like.dtype, like.device)[index].clone()


first_q.register_fake(lambda like, heights, rank, seed, index: like.new_empty(heights[index], rank))


@functools.cache
def draw(
    heights: tuple[int, ...], rank: int, seed: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    cpu = torch.Generator("cpu").manual_seed(numpy.random.RandomState(seed).randint(10**9))
    drawn = (torch.randn(n, rank, generator=cpu, dtype=dtype, device="cpu") for n in heights)
    return [each.to(device) for each in drawn]
