"""data_parallel leaves a model as it is, and steps aside where it must."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import comms
import disthooks
from tests.helpers import (
    assert_same_on_all_ranks,
    both_routes,
    graphs_compiled,
    messages_logged,
    on_ranks,
    started,
)
from tests.ranks.sums import is_odd
from tests.ranks.test_like_ddp import Net, batch, loss


class Meddling(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        with torch.no_grad():
            self.bias.mul_(0.5)
        return super().forward(x) * self.weight.scale * isinstance(self.bias, nn.Parameter)


def real_parameters():
    model = Meddling(4, 4)
    model.weight.scale = 8.0
    reference = copy.deepcopy(disthooks.data_parallel(model))
    reference.weight.scale = 8.0
    assert type(model) is Meddling
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(
        disthooks.HookRegistry().compile(model)(batch(0)), reference(batch(0))
    )
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def one_graph_for_all_blocks():
    model = disthooks.data_parallel(nn.Sequential(*(Net() for _ in range(10))))
    plain, before = Net(), graphs_compiled()
    with disthooks.HookRegistry().install():
        for block in (*model, plain):
            block.compile(fullgraph=True)
        for run in (model, plain):
            loss(run(batch(0).requires_grad_())).backward()
    assert (graphs_compiled() - before, started()) == (1, 10)
    for parameter in model.parameters():
        assert_same_on_all_ranks(parameter.grad)
    loss((eager := Net())(batch(0))).backward()
    torch.testing.assert_close(plain.a.weight.grad, eager.a.weight.grad)


def shards_are_refused():
    mesh = comms.init_comms().mesh
    cut = parallelize_module(Net(), mesh, {"b": ColwiseParallel()})
    for model, name in ((cut, "b.weight"), (fully_shard(Net(), mesh=mesh), "a.weight")):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=f"^{name} is sharded"):
            disthooks.data_parallel(model)
        torch.testing.assert_close(model.b.weight.to_local(), before["b.weight"].to_local())
        assert not hasattr(model, "no_sync")


def wrapped_in_ddp():
    model, reference = disthooks.data_parallel(Net()), DistributedDataParallel(Net())
    compiled, before = disthooks.HookRegistry().compile(model), started()
    loss(compiled(batch(0))).backward()  # Its graph has the all-reduces.
    model.zero_grad()
    with messages_logged() as warnings:
        ddp = DistributedDataParallel(compiled)
    assert ["DistributedDataParallel has wrapped" in each for each in warnings] == [True]
    for syncs in (False, True):
        for run in (ddp, reference):
            with contextlib.nullcontext() if syncs else run.no_sync():
                loss(run(batch(syncs))).backward()
        torch.testing.assert_close(model.a.weight.grad, reference.module.a.weight.grad)
    assert started() - before == 1


def misses_are_reported():
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x, True, use_reentrant=False)

    for kind, expected in ((Net, 0), (Checkpointed, 1)):
        compiled = disthooks.HookRegistry().compile(disthooks.data_parallel(kind()))
        with messages_logged() as warnings:
            for step in range(3):
                loss(compiled(batch(step))).backward()
        assert len(warnings) == expected
    assert "100% of the gradient bytes" in warnings[0]
    assert "checkpointed block" in warnings[0]


def applied_again():
    first, second = disthooks.data_parallel(Net()), Net()
    second.a = first.a
    disthooks.data_parallel(second)
    first.c = nn.Linear(4, 4, bias=False)
    disthooks.data_parallel(first)
    for model in (first, second):
        reference = DistributedDataParallel(copy.deepcopy(model))
        for run in (disthooks.HookRegistry().compile(model), reference):
            run.zero_grad()
            loss(run(batch(0))).backward()
        for ours, ddps in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, ddps.grad)


def a_scalar_parameter():
    model = nn.Module()
    model.scale = nn.Parameter(torch.tensor(0.0))
    disthooks.data_parallel(model)
    step = disthooks.HookRegistry("").compile(lambda x: (x * model.scale.exp()).sum())
    step(torch.full((3,), 2.0 * dist.get_rank())).backward()
    assert model.scale.grad == 3


def a_refusal_lasts():
    """Only the refused graph loses its all-reduces, and taking turns does not fill the store."""
    model = disthooks.data_parallel(Net())
    compiled, keys = disthooks.HookRegistry().compile(model), []
    for step in range(300):
        x, in_graph = batch(step).requires_grad_(), []
        x.register_hook(lambda _, in_graph=in_graph: in_graph.append(started()))
        loss(compiled(x, step == 0 and is_odd(), step % 2 == 1)).backward()
        assert (in_graph == [started()]) == (step % 2 == 1)
        keys.append(dist.distributed_c10d._get_default_store().num_keys())
    assert keys[-1] < keys[150] + 20


def models_are_left_alone():
    one_graph_for_all_blocks()
    for case in (
        real_parameters,
        shards_are_refused,
        wrapped_in_ddp,
        misses_are_reported,
        applied_again,
        a_scalar_parameter,
        a_refusal_lasts,
    ):
        torch.compiler.reset()
        case()


def test_models_are_left_alone():
    on_ranks(models_are_left_alone, 2)


def blocks_in_another_order(passes):
    comms.init_comms(timeout=60)
    model = disthooks.data_parallel(nn.ModuleList([Net(), Net()]))
    first, second = map(disthooks.HookRegistry(passes).compile, model[:: 1 if is_odd() else -1])
    loss(second(first(batch(0).requires_grad_()))).backward()
    for parameter in model.parameters():
        assert_same_on_all_ranks(parameter.grad)
    return model[0].a.weight.grad


@both_routes
def test_blocks_that_share_a_graph_are_told_apart(passes):
    nets, gradients = [Net(), Net()], []
    for rank in range(2):
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(rank))
        first, second = nets[:: 1 if rank else -1]
        gradients += torch.autograd.grad(loss(second(first(x))), nets[0].a.weight)
    torch.testing.assert_close(on_ranks(blocks_in_another_order, 2, passes)[0], sum(gradients) / 2)
