"""data_parallel beside stock DDP, in jobs that do more than forward, backward and step."""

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
    c10d,
    graphs_compiled,
    on_ranks,
    started,
    warnings_logged,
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


def jobs_like_ddp(passes):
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
    with warnings_logged() as warnings:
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
        with warnings_logged() as warnings:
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


def a_refusal_passes():
    """Gradients return to the graphs, and taking turns between two does not fill the store."""
    model = disthooks.data_parallel(Net())
    compiled, keys = disthooks.HookRegistry().compile(model), []
    for step in range(300):
        x, in_graph = batch(step).requires_grad_(), []
        x.register_hook(lambda _, in_graph=in_graph: in_graph.append(started()))
        loss(compiled(x, step == 0 and is_odd(), step % 2 == 1)).backward()
        assert step < 4 or in_graph == [started()]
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
        a_refusal_passes,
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
