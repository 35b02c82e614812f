"""Replicas step on equal gradients, whatever has written them, and on those of the same model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from tests.helpers import (
    all_reduce,
    assert_same_on_all_ranks,
    cpu_only,
    graphs_compiled,
    messages_logged,
    on_ranks,
    started,
)
from tests.ranks.sums import is_odd
from tests.ranks.test_like_ddp import Net, batch, loss


def by_autograd_grad(run, model):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss(run(batch(0))), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def through_data_on_one_rank(run, model):
    loss(run(batch(0))).backward()
    if is_odd():
        model.b.weight.grad.data.mul_(2)


def in_a_hook_of_the_node(run, model):
    def negate(*gradients):
        model.a.weight.grad.numpy()[:] *= -1 if is_odd() else 1

    node = torch.autograd.graph.get_gradient_edge(model.a.weight).node
    node.register_hook(negate)
    loss(run(batch(0))).backward()


class Own(torch.optim.Optimizer):
    """Unlike PyTorch's, it compiles into one graph."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad


def steps_on_the_average():
    def check(write, how, step, kind=torch.optim.SGD):
        model = disthooks.data_parallel(Net())
        run, optimizer, expected = how(model), kind(model.parameters(), 1.0), []

        def closure():
            optimizer.zero_grad()
            write(run, model)
            expected[:] = [p.detach() - all_reduce(p.grad, "avg") for p in model.parameters()]

        step(optimizer, closure)
        for parameter, value in zip(model.parameters(), expected, strict=True):
            torch.testing.assert_close(parameter.detach(), value, msg=write.__name__)
            assert_same_on_all_ranks(parameter)

    def plainly(optimizer, closure):
        closure(), optimizer.step()

    for how in (lambda model: model, disthooks.HookRegistry().compile):
        for write in (by_autograd_grad, through_data_on_one_rank):
            with messages_logged() as warnings:
                check(write, how, plainly)
            assert sum("had different gradients" in each for each in warnings) == 1
            check(write, how, lambda optimizer, closure: optimizer.step(closure))
        check(in_a_hook_of_the_node, how, plainly)
    check(by_autograd_grad, how, lambda optimizer, closure: optimizer.step(closure=closure))

    def compiled(optimizer, closure):
        closure()
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=type(optimizer) is Own)()

    for kind in (torch.optim.SGD, Own):
        check(by_autograd_grad, how, compiled, kind)


def local_steps():
    """Local SGD, with a number of steps for each rank."""
    for how in (lambda model: model, disthooks.HookRegistry().compile):
        mine, theirs = disthooks.data_parallel(Net()), Net()
        for run in (how(mine), DistributedDataParallel(theirs)):
            optimizer = torch.optim.SGD(run.parameters(), 0.1)
            for step in range(2 + dist.get_rank()):
                with run.no_sync():
                    loss(run(batch(step))).backward()
                optimizer.step(), optimizer.zero_grad()
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict())


def large_gradients():
    """Changes to every value, and to one, in each width of float."""

    def move_one(gradient):
        gradient[5], gradient[3000] = 0, 2

    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        model = disthooks.data_parallel(nn.Linear(4084, 1, bias=False, dtype=dtype))
        for change in (torch.Tensor.neg_, lambda gradient: gradient.mul_(2), move_one):
            model.weight.grad = torch.ones_like(model.weight)
            if is_odd():
                change(model.weight.grad[0])
            torch.optim.SGD(model.parameters(), 0.0).step()
            assert_same_on_all_ranks(model.weight.grad)


def hooks_with_no_optimizer():
    def scale(parameter):
        parameter.grad.data.mul_(1 + dist.get_rank())

    for how in (lambda model: model, disthooks.HookRegistry().compile):
        model = disthooks.data_parallel(Net())
        model.a.weight.register_post_accumulate_grad_hook(scale)
        loss(how(model)(batch(0))).backward()
        assert_same_on_all_ranks(model.a.weight.grad)


def ordinary_steps():
    """They give DDP's weights, and no gradient travels twice."""

    def scaled_and_clipped(run, optimizer):
        scaler = torch.amp.GradScaler(batch(0).device.type, 4.0)
        with run.no_sync():
            scaler.scale(loss(run(batch(0)))).backward()
        scaler.scale(loss(run(batch(1)))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(run.parameters(), 0.1)
        scaler.step(optimizer)
        run.zero_grad(set_to_none=False)

    def shared_out(parameters):  # Some ranks get no parameter.
        return ZeroRedundancyOptimizer(list(parameters)[:1], torch.optim.SGD, lr=0.1)

    def own_share(parameters):
        return torch.optim.SGD(list(parameters)[dist.get_rank() :: dist.get_world_size()], 0.1)

    for make in (lambda parameters: torch.optim.AdamW(parameters, 0.1), shared_out, own_share):
        mine, theirs = disthooks.data_parallel(Net()), Net()
        before = started()
        for run in (disthooks.HookRegistry().compile(mine), DistributedDataParallel(theirs)):
            optimizer = make(run.parameters())
            for _ in range(2):
                scaled_and_clipped(run, optimizer)
        assert started() - before == 2 * 2  # a bucket and a checksum
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict())


def a_gradient_on_some_ranks():
    model = disthooks.data_parallel(Net())
    loss(model(batch(0))).backward()
    if is_odd():
        model.b.weight.grad = None
    with pytest.raises(comms.RankMismatchError, match=r"b\.weight.* has none on rank"):
        torch.optim.SGD(model.parameters(), 1.0).step()


def equal_replicas():
    for case in (
        steps_on_the_average,
        local_steps,
        large_gradients,
        hooks_with_no_optimizer,
        ordinary_steps,
        a_gradient_on_some_ranks,
    ):
        case()


@cpu_only
@pytest.mark.parametrize("ranks", [2, "aab"])
def test_replicas_step_on_equal_gradients(ranks):
    on_ranks(equal_replicas, ranks)


def swapped(what, compiles, first_swap):
    """Returns the error, after checking the gradients of each step before it."""
    comms.init_comms(timeout=60)
    twins = [Net(), Net()]
    for model in [nn.ModuleList(twins)] if what == "blocks" else twins:
        disthooks.data_parallel(model)
    calls = list(map(disthooks.HookRegistry().compile, twins)) if compiles else twins
    loss((plain := Net())(torch.ones(1, 4))).backward()
    with pytest.raises(comms.RankMismatchError) as caught:
        for step in range(first_swap + 1):
            for index in (1, 0) if step == first_swap and is_odd() else (0, 1):
                twins[index].zero_grad()
                loss(calls[index](torch.ones(1, 4) * (1 + index))).backward()
                expected = plain.a.weight.grad * (1 + index) ** 2
                torch.testing.assert_close(twins[index].a.weight.grad, expected)
    assert (step, graphs_compiled()) == (first_swap, compiles)
    return str(caught.value)


@pytest.mark.parametrize(
    ("what", "compiles", "first_swap", "ranks"),
    [
        ("models", False, 3, 2),
        ("models", True, 0, "aab"),
        ("models", True, 3, "aab"),
        ("blocks", True, 3, "ab"),
    ],
)
def test_twins_are_told_apart(what, compiles, first_swap, ranks):
    for message in on_ranks(swapped, ranks, what, compiles, first_swap):
        assert ("weight of model 2" if what == "models" else "1.a.weight") in message
