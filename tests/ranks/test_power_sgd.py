"""launch/power_sgd.py against PyTorch's own hook for DDP, on 3 ranks."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import disthooks
from launch.power_sgd import PowerSGD
from tests.helpers import assert_same_on_all_ranks, cache_hits, cpu_only, messages_logged, on_ranks

EXACT_STEPS = 2


def network():
    """Two matrices have one shape, with another between them. The last is too small to compress."""
    torch.manual_seed(0)
    widths = [20, 24, 20, 24, 2]
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))


def accumulate(model, step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    model.zero_grad()
    if step % 2:
        with model.no_sync():
            model(torch.randn(8, 20, generator=generator)).square().sum().backward()
    model(torch.randn(8, 20, generator=generator)).square().sum().backward()


def train_beside_ddp(rank, after):
    ours, hooks = network(), disthooks.HookRegistry()
    ddp = DistributedDataParallel(copy.deepcopy(ours), bucket_cap_mb=10_000)
    state = PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=EXACT_STEPS)
    ddp.register_comm_hook(state, powerSGD_hook)
    hooks.register(PowerSGD(rank=rank, exact_steps=EXACT_STEPS), after=after)
    compiled = hooks.compile(disthooks.data_parallel(ours))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (ours, ddp)]
    for step in range(8):
        accumulate(compiled, step), accumulate(ddp, step)
        for mine, theirs in zip(ours.parameters(), ddp.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-3, atol=1e-4)
            assert_same_on_all_ranks(mine.grad)
        is_thin = torch.linalg.matrix_rank(ours[0].weight.grad, rtol=1e-4) == rank
        assert is_thin == (step >= EXACT_STEPS)
        for optimizer in optimizers:
            optimizer.step()


def with_a_cold_and_a_warm_cache(rank, after):
    with messages_logged() as warnings:
        train_beside_ddp(rank, after)
        torch._dynamo.reset()
        hits = cache_hits()
        train_beside_ddp(rank, after)
    assert cache_hits() > hits
    assert not warnings


@cpu_only
@pytest.mark.parametrize(("rank", "after"), [(1, ()), (3, "bucket")])
def test_it_matches_the_hook_of_pytorch(rank, after):
    on_ranks(with_a_cold_and_a_warm_cache, 3, rank, after)
