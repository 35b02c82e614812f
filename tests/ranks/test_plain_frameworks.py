"""Whole training jobs whose collectives are plain, beside stock PyTorch."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from comms.job import state
from disthooks.compat import events
from tests.attached import Net, assert_alike, batch, calls_made, train
from tests.helpers import as_under_run, cpu_only, on_ranks

pytestmark = cpu_only


def ddp(prepare=lambda model: None, **options):
    model = DistributedDataParallel(Net(), **options)
    prepare(model)
    return train(model)


def power_sgd(model):
    options = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(options, powerSGD_hook.powerSGD_hook)


def uneven_ddp():
    model = DistributedDataParallel(Net())
    with model.join(divide_by_initial_world_size=False):
        return train(model, steps=2 + dist.get_rank())


def with_an_optimizer(model, optimizer, after_backward=lambda model: None):
    losses = {}
    for step in range(3):
        optimizer.zero_grad()
        (loss := model(batch(step))).backward()
        after_backward(model)
        optimizer.step()
        losses[step] = loss.detach()
    return losses


def fsdp1():
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
    return with_an_optimizer(model, torch.optim.SGD(model.parameters(), 0.01))


def zero():
    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    return with_an_optimizer(model, optimizer)


def by_hand():
    def average(model):
        works = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]
        assert all(work.wait() for work in works)

    return with_an_optimizer(model := Net(), torch.optim.SGD(model.parameters(), 0.001), average)


def frameworks():
    built_in = dist.BuiltinCommHookType.FP16_COMPRESS
    jobs = {
        ddp: 2e-6,
        functools.partial(ddp, find_unused_parameters=True, bucket_cap_mb=0.05): 2e-6,
        functools.partial(
            ddp, lambda m: m.register_comm_hook(None, default_hooks.allreduce_hook)
        ): 2e-6,
        functools.partial(ddp, lambda m: m._register_builtin_comm_hook(built_in)): 0.05,
        functools.partial(ddp, power_sgd): 1e-3,
        **dict.fromkeys((uneven_ddp, fsdp1, zero, by_hand), 1e-5),
    }
    stock = [job() for job in jobs]
    for mode in (state.current, as_under_run):
        mode()
        with calls_made() as calls:
            for (job, tolerance), expected in zip(jobs.items(), stock, strict=True):
                assert_alike(job(), expected, tolerance)
        events.use_hooks_in_python(events.import_now)
    return [name for name in calls if name.startswith("gloo:")]


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_frameworks_that_we_have_no_adapter_for(ranks):
    on_gloo = on_ranks(frameworks, ranks)
    assert ranks == "aab" or on_gloo == [[], []]
