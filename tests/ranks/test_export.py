"""`export` takes what `torch.export` takes, and gives the module's values."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import comms
import disthooks
from tests.helpers import all_reduce, messages_logged, on_ranks, use_device_of
from tests.sharded import batches


def is_rewritten(program):
    return any(str(node.target).startswith("comms.all_reduce") for node in program.graph.nodes)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.ReLU())

    def forward(self, x, *, extra, scale=1):
        return {"sum": all_reduce(self.inner(all_reduce(x))) + all_reduce(extra["y"] * scale)}


class Summing(nn.Module):
    def forward(self, x):
        return all_reduce(x.sin()).cos()


class Doubling(nn.Module):
    def forward(self, x):
        return (2 * x).full_tensor()


def with_keywords_and_a_preserved_signature(strict):
    model, x = Outer(), batches(4, 6)[dist.get_rank()]
    keywords = {"extra": {"y": x + 1}, "scale": 3}
    program = disthooks.HookRegistry().export(
        model, (x,), keywords, strict=strict, preserve_module_call_signature=("inner",)
    )
    assert is_rewritten(program)
    unflattened = torch.export.unflatten(program)
    for run in (program.module(), unflattened):
        torch.testing.assert_close(run(x, **keywords), model(x, **keywords))
    unflattened.inner = model.inner = nn.Tanh()
    torch.testing.assert_close(unflattened(x, **keywords), model(x, **keywords))


def with_a_collective_in_a_submodule(strict, preserved):
    model, x = Outer(), batches(4, 6)[dist.get_rank()]
    model.inner.insert(1, Summing())
    program = disthooks.HookRegistry().export(
        model, (x,), {"extra": {"y": x}}, strict=strict, preserve_module_call_signature=preserved
    )
    assert is_rewritten(program) != bool(preserved)
    expected = model(x, extra={"y": x})
    torch.testing.assert_close(torch.export.unflatten(program)(x, extra={"y": x}), expected)


def with_dtensor_weights(mesh, strict):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)), torch.randn(4, 8)
    expected = model(x)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    program = disthooks.HookRegistry().export(model, (x,), strict=strict)
    assert is_rewritten(program)
    torch.export.save(program, file := io.BytesIO())
    for run in (torch.export.load(file).module(), model):
        torch.testing.assert_close(run(x) + 0, expected)


def with_a_dtensor_argument(mesh, strict):
    inputs = batches(4, 6)
    x = DTensor.from_local(inputs[dist.get_rank()], mesh, [Shard(0)])
    program = disthooks.HookRegistry().export(Doubling(), (x,), strict=strict)
    torch.testing.assert_close(program.module()(x), 2 * inputs.flatten(0, 1))


def export_all(strict):
    use_device_of(world := comms.init_comms())
    torch.utils._pytree.register_constant(DTensorSpec)
    with messages_logged() as messages:
        with_keywords_and_a_preserved_signature(strict)
        with_dtensor_weights(world.mesh, strict)
        with_a_collective_in_a_submodule(strict, ())
        assert not messages
        with_a_collective_in_a_submodule(strict, ("inner",))
        with_a_dtensor_argument(world.mesh, strict)
    signature, subclass = messages
    assert "no passes and no check, because they would change inner" in signature
    assert "no passes and no check, because PyTorch cannot" in subclass


@pytest.mark.parametrize(("ranks", "strict"), [(3, False), ("ab", True)])
def test_export_takes_what_torch_export_takes(ranks, strict):
    on_ranks(export_all, ranks, strict)
