"""What sharding cannot honour gets an error, never another value."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import disthooks
from tests.helpers import assert_same_on_all_ranks, on_ranks, outcomes
from tests.sharded import Block, pair, stack


def shard(model):
    return disthooks.data_parallel(model, shard=True)


def assign_data(module):
    module.weight.data = module.weight.data * 2


def after_a_break(module):
    kept = module.weight
    torch._dynamo.graph_break()
    kept.data.mul_(2)


WRITES = {
    "no_grad": torch.no_grad()(lambda module: module.weight.clamp_(-0.1, 0.1)),
    "data": lambda module: module.weight.data.mul_(2),
    "a view's data": lambda module: module.weight.t().data.zero_(),
    "assigned": assign_data,
    "hook": lambda module: module.weight.register_hook(lambda gradient: gradient * 0),
    "after a break": after_a_break,
    "max_norm": lambda module: nn.functional.embedding(
        torch.tensor([0]), module.weight, max_norm=0.1
    ),
}


class Writing(nn.Linear):
    def forward(self, x):
        self.write(self)
        return super().forward(x)


def write_in_forward(compiled):
    for name, write in WRITES.items():
        torch._dynamo.reset()
        model = nn.Sequential(Writing(4, 4))
        model[0].write = write
        run = disthooks.HookRegistry().compile(shard(model)) if compiled else shard(model)
        with pytest.raises(RuntimeError, match=r"the forward pass changes .* of 0\.weight"):
            run(torch.ones(4))
            pytest.fail(name)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_forward_pass_that_writes_to_a_weight(compiled):
    on_ranks(write_in_forward, 2, compiled)


class Caching(nn.Linear):
    kept = None

    def forward(self, x):
        self.kept = self.weight.t() if self.kept is None else self.kept
        return x @ self.kept


class SettingGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight.grad = gradient.t() @ x
        return gradient @ weight, None


class OwnGradient(nn.Linear):
    def forward(self, x):
        return SettingGrad.apply(x, self.weight)


def late_errors():
    x = torch.ones(2, 7)
    with pytest.raises(RuntimeError, match="sets the grad of a sharded weight"):
        shard(OwnGradient(7, 7))(x).sum().backward()

    optimizer = torch.optim.SGD((model := Block()).parameters())
    shard(model)(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"still uses up\.weight .* Make optimizers after"):
        optimizer.step()

    model, outside = Block(), Block()
    outside.up.weight = model.up.weight
    shard(model)
    with pytest.raises(RuntimeError, match=r"still uses up\.weight"):
        outside(x)

    (model := shard(stack(1))).append(nn.Linear(7, 7))
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"1\.weight of Sequential.* joined the model after"):
        torch.optim.SGD(model.parameters()).step()

    (model := shard(Caching(7, 7)))(x).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="cannot keep one from an earlier step"):
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="cannot keep one from an earlier"), torch.no_grad():
        model(x)

    with pytest.raises(TypeError, match="sparse gradient of weight"):
        shard(nn.Embedding(4, 4, sparse=True))(torch.tensor([0])).sum().backward()
    with pytest.raises(ValueError, match="DistributedDataParallel cannot wrap"):
        nn.parallel.DistributedDataParallel(shard(Block()))


def test_stale_late_and_sparse_parameters_and_ddp():
    on_ranks(late_errors, 2)


def sharded_again_within_replicas():
    world = disthooks.init_comms({"replica": 2, "shard": 2})
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    x = torch.arange(12.0).view(3, 4) ** (1 + dist.get_rank() / 4)

    def step():
        model.zero_grad()
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    disthooks.data_parallel(model, world.group("shard"), shard=True)
    disthooks.data_parallel(model, world.group("replica"))
    step()
    disthooks.data_parallel(model.append(nn.Linear(4, 4)), world.group("shard"), shard=True)
    with pytest.raises(RuntimeError, match=r"2\.weight, 2\.bias joined the model after"):
        step()
    disthooks.data_parallel(model, world.group("replica"))
    step()
    model.eval()(x)
    for tensor in (*(each.full_tensor() for each in model.parameters()), model[1].running_mean):
        assert_same_on_all_ranks(tensor)


def test_a_layer_that_is_sharded_late_must_be_replicated_too():
    on_ranks(sharded_again_within_replicas, "aabb")


def refused_at_once():
    overlapping, aliased, hooked = Block(), Block(), Block()
    overlapping.down.weight = nn.Parameter(overlapping.up.weight.t())
    aliased.register_buffer("head", aliased.up.weight.data[:2])
    hooked.up.bias.register_hook(lambda gradient: gradient * 2)
    for model, message in (
        (overlapping, "share memory"),
        (aliased, "share memory"),
        (hooked, r"up\.bias has a hook"),
        (disthooks.data_parallel(Block()), "without shard=True"),
        (nn.LazyLinear(3), "has no values yet"),
    ):
        before = list(model.parameters())
        with pytest.raises(ValueError, match=message):
            shard(model)
        assert list(map(id, model.parameters())) == list(map(id, before))
    with pytest.raises(ValueError, match="is sharded across the ranks"):
        disthooks.data_parallel(shard(Block()))
    with pytest.raises(disthooks.RankMismatchError, match="different models"):
        shard(Block(4 + dist.get_rank()))


def test_a_model_that_cannot_be_sharded_is_left_as_it_was():
    on_ranks(refused_at_once, 2)


def other_blocks(compiled):
    model, _ = pair(stack)
    block = model[dist.get_rank()]
    return (disthooks.HookRegistry().compile(block) if compiled else block)(torch.ones(7))


@pytest.mark.parametrize("compiled", [False, True])
def test_ranks_that_run_different_blocks_do_not_mix_their_shards(compiled):
    for outcome in outcomes(other_blocks, 2, compiled):
        assert "RankMismatchError" in str(outcome)
        assert "0.up.weight" in str(outcome) and "1.up.weight" in str(outcome)


def other_models(make_second):
    first = shard(Block())
    return (first, make_second(first))[dist.get_rank()](torch.ones(7))


def another(model):
    return shard(Block())


@pytest.mark.parametrize("make_second", [copy.deepcopy, another])
def test_nor_do_ranks_that_run_different_models(make_second):
    for outcome in outcomes(other_models, 2, make_second):
        assert "RankMismatchError" in str(outcome)


def step(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), **options).step()


LATE_WRITES = {
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "clamp": lambda model: model.down.weight.clamp_(-0.1, 0.1),
    "data": lambda model: model.down.weight.data.clamp_(-0.1, 0.1),
    "assigned": lambda model: assign_data(model.down),
    "row": lambda model: model.down.weight[0].zero_(),
    "shard": lambda model: model.down.weight.to_local().zero_(),
    "initializer": lambda model: model.down.reset_parameters(),
    "load": lambda model: model.load_state_dict(Block().state_dict()),
}


def loaded(model):
    model.load_state_dict(Block().state_dict(), assign=True)
    return model


def emptied(model):
    return model.to_empty(device=torch.get_default_device())


def frozen(model):
    return model.requires_grad_(False)


def write_before_backward(compiled):
    hooks = disthooks.HookRegistry()
    for prepare in (lambda model: model, copy.deepcopy, loaded, emptied, frozen):
        for name, write in LATE_WRITES.items():
            model = prepare(shard(Block()))
            run = hooks.compile(model) if compiled else model
            output = run(torch.ones(2, 7, requires_grad=True))
            with torch.no_grad():
                write(model)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                output.sum().backward()
                pytest.fail(f"{name}, {prepare}")


@pytest.mark.parametrize(("ranks", "compiled"), [(2, False), ("ab", True)])
def test_a_write_between_forward_and_backward(ranks, compiled):
    on_ranks(write_before_backward, ranks, compiled)


def read_norm_alone():
    model = shard(Block())
    norm = model.up.weight.norm()
    return model(torch.ones(7)) if dist.get_rank() else norm.item()


def test_a_rank_that_reads_a_norm_alone_gets_no_part_of_it():
    for outcome in outcomes(read_norm_alone, 2):
        assert "RankMismatchError" in str(outcome)
