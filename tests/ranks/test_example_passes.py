"""The passes in launch/, against eager on 3 ranks, both ahead of `bucket` and behind it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import disthooks
from launch.nan_guard import nan_guard
from tests.helpers import all_reduce, all_to_all, messages_logged, on_ranks

PLACES = [(), "bucket"]


def with_hook(hook, after):
    """Also returns a list that gains the kind of each tensor's collective, as the graph ends up."""
    hooks, kinds = disthooks.HookRegistry(), []
    hooks.register(hook, after=after)
    hooks.register(
        lambda graph, ctx: kinds.extend(p.collective.kind for p in ctx.parts()), after="overlap"
    )
    torch._dynamo.reset()
    torch.manual_seed(dist.get_rank())
    return hooks, kinds


class Model(nn.Sequential):
    def forward(self, x):
        return self[0](x)


def guards():
    for after in PLACES:
        hooks, _ = with_hook(nan_guard, after)
        model = disthooks.data_parallel(Model(nn.Linear(4, 4)))
        reference, compiled, x = copy.deepcopy(model), hooks.compile(model), torch.randn(2, 4)
        compiled(x).backward(x), reference(x).backward(x)
        for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, all_reduce(theirs.grad) / 3)
        poisoned = x * (torch.nan if dist.get_rank() == 1 else 1)  # It reaches the weight alone.
        with pytest.raises(
            FloatingPointError, match=r"passes\.py:\d+, for the gradient of 0\.weight,"
        ):
            compiled(poisoned).backward(x)
        with pytest.raises(FloatingPointError, match=r"the all_reduce at helpers\.py:\d+ gave"):
            hooks.compile(lambda a, b: (all_reduce(a), all_reduce(b)))(x, poisoned)


def by_other_kinds(graph, ctx):
    """An all-reduce is an all-to-all, a sum, and an all-gather."""
    for part in ctx.parts("all_reduce"):
        like, (_, *rest) = part.collective, ctx.sizes(part.input)
        terms = ctx.emit("all_to_all", part.input, like=like)
        terms = ctx.call(torch.ops.aten.reshape.default, terms, [like.group_size, -1, *rest])
        mine = ctx.call(torch.ops.aten.sum.dim_IntList, terms, [0])
        whole = ctx.emit("all_gather", mine, like=like)
        whole = ctx.call(torch.ops.aten.reshape.default, whole, ctx.sizes(part.input))
        ctx.replace(part.result, whole)


def symbolic_sizes():
    def program(x):
        return all_reduce(x), all_to_all(x[:3], [1] * 3, [1] * 3)

    hooks, kinds = with_hook(by_other_kinds, ())
    compiled = hooks.compile(program, dynamic=True)
    for rows in (6, 12):
        x = torch.randn(rows, 5)
        torch.testing.assert_close(compiled(x), program(x))
    assert kinds == ["all_to_all", "all_gather", "all_to_all"]


def scale(graph, ctx):
    """Multiplies the output by the number of ranks, and divides the gradients by twice that."""
    if ctx.phase == "forward":
        (wave,) = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        ranks = ctx.emit("all_reduce", ctx.call(torch.ones_like, wave), like="dp", op="sum")
        ctx.replace(wave, ctx.call(torch.mul, wave, ranks))
    if gradients := [part for part in ctx.parts() if part.parameters]:
        both = [node for part in gradients for node in (part.input, part.result)]
        norm = ctx.call(lambda *all: sum(each.square().sum() for each in all) * 0 + 2, *both)
        norm = ctx.emit("all_reduce", norm, like=gradients[0], op="sum")
        for part in gradients:
            ctx.replace(part, ctx.call(torch.div, part.result, norm))


class SumsBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: all_reduce(gradient))


class Wave(Model):
    def forward(self, x):
        return self[0](SumsBackward.apply(x)).sin()


def added_collectives():
    """One that is computed from gradients runs only with them, and apart from the program's own."""
    disthooks.init_comms()
    for after in PLACES:
        hooks, _ = with_hook(scale, after)
        model = disthooks.data_parallel(Wave(nn.Linear(4, 4)))
        reference, compiled = copy.deepcopy(model), hooks.compile(model)
        x, y = (torch.ones(2, 4, requires_grad=True) for _ in range(2))
        with model.no_sync():
            compiled(x).backward(torch.ones(2, 4))
        reference(y).backward(torch.ones(2, 4))
        torch.testing.assert_close(x.grad, y.grad)
        torch.testing.assert_close(compiled(x), 3 * reference(y))
        compiled(x).backward(torch.ones(2, 4))
        for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, 2 * theirs.grad / 6)
        with messages_logged() as warnings:
            for _ in range(2):
                (compiled(x) + compiled(x)).backward(torch.ones(2, 4))
        assert after or any("does not apply to them" in each for each in warnings)


@pytest.mark.parametrize("check", [guards, symbolic_sizes, added_collectives])
def test_it_equals_eager(check):
    on_ranks(check, 3)
