"""Uncompiled scripts that know nothing of disthooks. Each team runs the same code."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from models import Block
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile

from bench.case import Case, Step, checked_error, reference, values

_RATE = 0.01
_COUNTED_STEPS = 2


def _blocks(width: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(4)))


def _batch(width: int, seed: int) -> Tensor:
    return torch.randn(2, 64, width, generator=torch.Generator().manual_seed(seed))


def _training(
    model: nn.Module,
    x: Tensor,
    optimizer: torch.optim.Optimizer | None = None,
    after_backward: Callable[[Tensor], object] = lambda loss: None,
) -> Step:
    optimizer = optimizer or torch.optim.SGD(model.parameters(), _RATE)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        after_backward(loss.detach())
        optimizer.step()
        return [each.grad for each in model.parameters() if each.grad is not None]

    return step


def _fsdp1(width: int) -> Step:
    model = FullyShardedDataParallel(
        _blocks(width), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.device("cpu")
    )
    return _training(model, _batch(width, dist.get_rank()))


def _zero(width: int) -> Step:
    model = nn.parallel.DistributedDataParallel(_blocks(width))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=_RATE)
    return _training(model, _batch(width, dist.get_rank()), optimizer)


def _tensor_parallel(width: int) -> Step:
    """DTensor splits each block's MLP."""
    model, mesh = _blocks(width), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return _training(model, _batch(width, 0))


def _by_hand(width: int) -> Step:
    """An asynchronous all-reduce for each gradient, and a blocking one for the loss."""
    model = _blocks(width)

    def average(loss: Tensor) -> None:
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        works = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
        for gradient, work in zip(gradients, works, strict=True):
            work.wait()
            gradient /= dist.get_world_size()
        dist.all_reduce(loss)

    return _training(model, _batch(width, dist.get_rank()), after_backward=average)


_TRAINING = {
    "FSDP1": _fsdp1,
    "ZeRO": _zero,
    "Tensor parallel": _tensor_parallel,
    "By hand": _by_hand,
}


def _counted(job: dict[str, Any], title: str) -> Case:
    """A training step, with the number of Gloo's collectives in it as the facts."""
    step = _TRAINING[title](job["width"] or 256)
    for _ in range(3):
        found = values(step)
    checked_error(title, found, reference(job["scratch"], title, found))
    all_threads = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with profile(activities=[ProfilerActivity.CPU], experimental_config=all_threads) as profiler:
        for _ in range(_COUNTED_STEPS):
            step()
    count = sum(event.name.startswith("gloo:") for event in profiler.events() or ())
    return Case(title, {"step": step}, count / _COUNTED_STEPS)


def _sum_in_place(share: Tensor) -> Tensor:
    dist.all_reduce(share)
    return share


def _sum_functionally(share: Tensor) -> Tensor:
    return collectives.all_reduce(share, "sum", dist.group.WORLD)  # type: ignore[arg-type]


def _decode(job: dict[str, Any], title: str, combine: Callable[[Tensor], Tensor]) -> Case:
    """Tensor parallel: 8 blocks, one token, 16 all-reduces."""
    width = job["width"] or 512
    x = _batch(width, 0)[:1, :1]
    torch.manual_seed(dist.get_rank())
    alone = nn.Sequential(*(Block(width, dist.get_world_size()) for _ in range(8)))
    # One set of weights for both: this step's time depends on where they lie in memory.
    model = copy.deepcopy(alone, {id(parameter): parameter for parameter in alone.parameters()})
    for block in model:
        block.combine = combine  # type: ignore[assignment]
    name = "stock" if job["team"] == "stock" else "disthooks"
    steps = {
        "floor": torch.no_grad()(lambda: [alone(x)]),
        name: torch.no_grad()(lambda: [model(x)]),
    }
    found = values(steps[name])
    error = checked_error(name, found, reference(job["scratch"], title, found))
    return Case(title, steps, {name: error})


def _calls() -> Case:
    """Gloo sends nothing for an empty tensor, which leaves the cost of the call itself."""

    def start_and_wait(value: Tensor) -> None:
        dist.all_reduce(value, async_op=True).wait()

    steps: dict[str, Callable[[], object]] = {}
    for size, value in {"empty": torch.zeros(0), "1 KiB": torch.zeros(256)}.items():
        steps[f"{size}, blocking"] = partial(dist.all_reduce, value)
        steps[f"{size}, async_op"] = partial(start_and_wait, value)
    return Case("calls", steps)


def cases(job: dict[str, Any]) -> Iterator[Case]:
    dist.init_process_group("gloo")
    if job["workload"] == "gloo_left":
        for title in _TRAINING:
            yield _counted(job, title)
    elif job["workload"] == "eager_decode":
        yield _decode(job, "", _sum_in_place)
        yield _decode(job, "functional collectives", _sum_functionally)
    else:
        yield _calls()
        for title in ("FSDP1", "By hand"):
            yield _counted(job, title)
