"""data_parallel beside stock DDP, in jobs that do more than forward, backward and step."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import disthooks
from tests.helpers import (
    assert_same_on_all_ranks,
    c10d,
    on_ranks,
)
from tests.ranks.sums import is_odd


class Net(nn.Module):
    """Matmuls alone, which compile quickly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, x, breaks=False, swaps=False):
        if swaps:
            return self.a(self.b(self.c(x)))
        x = self.a(x)
        if breaks:
            torch._dynamo.graph_break()
        return self.c(self.b(x))


def batch(step, rows=3):
    generator = torch.Generator(torch.empty(0).device).manual_seed(step * 10 + dist.get_rank())
    return torch.randn(rows, 4, generator=generator)


def loss(output):
    return output.square().sum()


def assert_like_ddp(job, hooks):
    """`job(run, model, step)` takes one step."""
    torch.compiler.reset()
    mine, theirs = disthooks.data_parallel(Net()), Net()
    runs = [(hooks.compile(mine), mine), (DistributedDataParallel(theirs), theirs)]
    for step in range(4):
        for run, model in runs:
            model.zero_grad()
            job(run, model, step)
        for ours, ddps in zip(mine.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, ddps.grad, msg=f"{job.__name__}, step {step}")
            assert_same_on_all_ranks(ours.grad)


def hook_registered_late(run, model, step):
    output = run(batch(step))
    if step == 1:
        model.b.weight.register_hook(lambda g: g.clamp(-0.1, 0.1) * (1 + dist.get_rank()))
    loss(output).backward()


def hook_on_one_rank(run, model, step):
    seen = []
    with contextlib.ExitStack() as stack:
        if is_odd():
            stack.enter_context(model.a.weight.register_hook(lambda g: seen.append(g) or g.sign()))
        loss(run(batch(step))).backward()
    assert len(seen) == is_odd()


def hook_and_a_use_outside(run, model, step):
    if step == 0 and is_odd():
        model.c.weight.register_hook(torch.tanh)
    (loss(run(batch(step))) + loss(model.c.weight * batch(step, 1))).backward()


def hook_and_accumulation(run, model, step):
    if step == 0:
        model.a.weight.register_hook(torch.tanh)
    for micro in range(3):
        run.require_backward_grad_sync = micro == 2
        loss(run(batch(step + micro))).backward()


def saliency_on_one_rank(run, model, step):
    if step == 1 and is_odd():
        x = batch(9).requires_grad_()
        with (
            run.no_sync() if isinstance(run, DistributedDataParallel) else contextlib.nullcontext()
        ):
            torch.autograd.grad(loss(run(x)), x)
    loss(run(batch(step))).backward()


def empty_batch(run, model, step):
    loss(run(batch(step, 0 if step == 2 and is_odd() else 3))).backward()


def called_twice(run, model, step):
    loss(run(batch(step)) * run(batch(step + 1))).backward()


def graph_break_on_one_rank(run, model, step):
    loss(run(batch(step), is_odd())).backward()


def late_graph_break(run, model, step):
    loss(run(batch(step), is_odd() and step == 2)).backward()


def one_rank_goes_eager(run, model, step):
    with torch.compiler.set_stance("force_eager" if is_odd() and step > 0 else "default"):
        loss(run(batch(step))).backward()


def accepted_graphs_meet(run, model, step):
    loss(run(batch(step), swaps=step == 1 or (step > 1 and is_odd() == (step == 2)))).backward()


def accepted_break_on_one_rank(run, model, step):
    loss(run(batch(step), step == 0 or (step == 2 and is_odd()))).backward()


def eager_on_all_ranks_then_by_turns(run, model, step):
    eager = step == 0 or (step > 1 and is_odd() == (step == 2))
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        loss(run(batch(step))).backward()


def local_values_in_grad(run, model, step):
    model.a.weight.grad = batch(step, 4)
    loss(run(batch(step))).backward()
    model.b.weight.grad.data += batch(step, 4)
    loss(run(batch(step + 1))).backward()


def noise_after_accumulation(run, model, step):
    def add_noise(parameter):
        parameter.grad += batch(step, 4)

    with model.b.weight.register_post_accumulate_grad_hook(add_noise):
        loss(run(batch(step))).backward()


def prehook_of_the_node(run, model, step):
    node = torch.autograd.graph.get_gradient_edge(model.b.weight).node
    with node.register_prehook(lambda gradients: (gradients[0] * (1 + dist.get_rank()),)):
        loss(run(batch(step))).backward()


def assert_hooks_see_the_same(hooks):
    """The parts of a gradient change from step to step."""
    jobs = (empty_batch, called_twice, empty_batch, empty_batch, use_outside, graph_break_and_tie)
    for hooked in (True, is_odd()):
        torch.compiler.reset()
        mine, theirs, seen = disthooks.data_parallel(Net()), Net(), ([], [])
        runs = [(hooks.compile(mine), mine), (DistributedDataParallel(theirs), theirs)]
        for (run, model), calls in zip(runs, seen, strict=True):
            if hooked:
                model.c.weight.register_hook(lambda g, calls=calls: calls.append(g + 0) or g.tanh())
            for step, job in enumerate(jobs):  # The gradients add up.
                job(run, model, step)
        assert len(seen[1]) == len(jobs) * hooked
        torch.testing.assert_close(*seen)
        torch.testing.assert_close(mine.c.weight.grad, theirs.c.weight.grad)


def use_outside(run, model, step):
    (loss(model.c.weight * batch(step, 1)) + loss(run(batch(step)))).backward()


def graph_break_and_tie(run, model, step):
    loss(run(model.c(batch(step)), True)).backward()


def jobs_like_ddp(passes):
    assert_hooks_see_the_same(disthooks.HookRegistry(passes))
    for job in (
        hook_registered_late,
        hook_on_one_rank,
        hook_and_a_use_outside,
        hook_and_accumulation,
        saliency_on_one_rank,
        empty_batch,
        called_twice,
        graph_break_on_one_rank,
        late_graph_break,
        one_rank_goes_eager,
        accepted_graphs_meet,
        accepted_break_on_one_rank,
        eager_on_all_ranks_then_by_turns,
        local_values_in_grad,
        noise_after_accumulation,
        prehook_of_the_node,
    ):
        assert_like_ddp(job, disthooks.HookRegistry(passes))


@pytest.mark.parametrize(("size", "passes"), [(3, "default"), (2, "default,-same_host")])
def test_jobs_give_ddps_gradients(size, passes):
    on_ranks(jobs_like_ddp, size, passes)


def sum_then_divide(graph, ctx):
    for each in ctx.collectives():
        with graph.inserting_before(each.node):
            start = graph.call_function(c10d.all_reduce.default, (each.input, "sum", each.group))
            total = graph.call_function(c10d.wait_tensor.default, (start,))
            ctx.replace(
                each, graph.call_function(torch.ops.aten.div.Tensor, (total, ctx.world_size))
            )


def rewritten_by_a_hook():
    for job in (hook_and_accumulation, saliency_on_one_rank, called_twice):
        assert_like_ddp(job, disthooks.HookRegistry([sum_then_divide, "default"]))


def test_all_reduces_that_a_hook_has_rewritten():
    on_ranks(rewritten_by_a_hook, 2)
