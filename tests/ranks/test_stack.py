"""The training styles and tools that users already have."""

import copy
import logging
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from tests.helpers import (
    assert_same_on_all_ranks,
    graphs_compiled,
    needs_fbgemm,
    on_ranks,
    relative_error,
    started,
    use_device_of,
)


class Layer(nn.Linear):
    """Dynamo does not start compiling in a module of torch's own."""

    def forward(self, x):
        return x @ self.weight.T


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(128, 128, bias=False) for _ in range(3)))


def assert_trains(model, forward, tolerance):
    reference, size = mlp(), dist.get_world_size()
    for x in torch.randn(3, size, 4, 128):
        model.zero_grad(), reference.zero_grad()
        forward(x[dist.get_rank()])
        reference(x).backward(x / size)
        for mine, whole in zip(model.parameters(), reference.parameters(), strict=True):
            gradient = mine.grad.full_tensor() if isinstance(mine.grad, DTensor) else mine.grad
            assert relative_error(gradient, whole.grad) < tolerance
            assert_same_on_all_ranks(gradient)


def ddp_hook():
    for codec, view in ((None, False), (None, True), ("int8", False), ("int8", True)):
        model = DistributedDataParallel(mlp(), bucket_cap_mb=0.05, gradient_as_bucket_view=view)
        model.register_comm_hook(*comms.ddp_hook(codec))
        before = started()
        assert_trains(model, lambda x, model=model: model(x).backward(x), 0.015 if codec else 1e-5)
        assert started() - before > 3


@needs_fbgemm
@pytest.mark.parametrize("size", [2, 3])
def test_ddp_hook(size):
    on_ranks(ddp_hook, size)


def stock_style(style):
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("disthooks").addHandler(handler)
    with comms.init_comms() as world, disthooks.HookRegistry().install():
        use_device_of(world)
        model = mlp()
        if style == "python reducer":
            torch._dynamo.config.optimize_ddp = "python_reducer"
            torch._dynamo.config.compiled_autograd = True
        if style == "FSDP2":
            for layer in model:
                layer.compile()
                fully_shard(layer, mesh=world.mesh)
            compiled = fully_shard(model, mesh=world.mesh)
        else:
            compiled = torch.compile(DistributedDataParallel(model))
        step = lambda x: compiled(x).backward(x)  # noqa: E731
        assert_trains(model, torch.compile(step) if style == "python reducer" else step, 1e-5)
        seen = started()
        assert graphs_compiled()
    return seen, [text for text in warnings if "seen no collective" in text]


@pytest.mark.parametrize("style", ["DDP", "python reducer", "FSDP2"])
def test_stock_styles_train_and_hidden_collectives_are_mentioned_once(style):
    (seen, first), (also_seen, second) = on_ranks(stock_style, 2, style)
    assert (seen > 0) == (also_seen > 0) == (style == "python reducer")
    assert len(first + second) == (0 if seen else 1)
    assert all("data_parallel" in text for text in first + second)


def tools(folder):
    model = disthooks.data_parallel(mlp())
    compiled = disthooks.HookRegistry("default,compress").compile(model)
    x = torch.ones(4, 128)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.amp.GradScaler(x.device.type),
    )
    before, scale = copy.deepcopy(model.state_dict()), scaler.get_scale()

    def step(x):
        optimizer.zero_grad()
        scaler.scale(compiled(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    step(x * 1e38 if dist.get_rank() == 1 else x)  # One rank overflows, so all must skip the step.
    assert scaler.get_scale() == scale / 2
    torch.testing.assert_close(model.state_dict(), before)
    with torch.profiler.profile() as profile:
        step(x)
    names = {event.key for event in profile.key_averages()}
    assert {
        "comms::check",
        "comms::all_reduce",
    } <= names
    assert any(re.match("fbgemm::Float.*ToFused8BitRowwiseQuantized", name) for name in names)
    assert not torch.equal(model[0].weight, before["0.weight"])

    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(restored := mlp().state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(restored, model.state_dict())


@needs_fbgemm
def test_grad_scaler_profiler_and_checkpoints(tmp_path):
    on_ranks(tools, 2, tmp_path)
