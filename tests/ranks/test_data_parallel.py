"""data_parallel against one process on the whole batch."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import comms
import disthooks
from tests.helpers import assert_same_on_all_ranks, on_ranks, outcomes, relative_error, started


class Model(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk = quirk
        self.first, self.middle, self.last, self.frozen, self.unused = (
            nn.Linear(8, 8, bias=False) for _ in range(5)
        )
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("noise", torch.randn(3))

    def forward(self, x):
        x = self.frozen(self.first(x))
        if self.quirk == "graph break":
            torch._dynamo.graph_break()
        if self.quirk == "torch.func":
            x = x + torch.func.grad(lambda x: self.middle(x).square().sum())(x)
        if self.quirk in ("checkpoint", "reentrant"):
            x = checkpoint(self.middle, x, use_reentrant=self.quirk == "reentrant")
        else:
            x = self.middle(self.middle(x))
        return self.last(x)


def assert_gradients_match(model, reference, tolerance):
    for (name, mine), whole in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (mine.grad is None) == (whole.grad is None), name
        if mine.grad is not None:
            assert relative_error(mine.grad, whole.grad) < tolerance, name
            assert_same_on_all_ranks(mine.grad)


def train(quirk, how):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = Model(quirk)
    keys = list(model.state_dict())
    assert disthooks.data_parallel(model) is model
    assert list(model.state_dict()) == keys
    assert model.last.weight is model.first.weight
    assert_same_on_all_ranks(model.noise)
    reference = copy.deepcopy(model)
    assert type(reference) is Model
    compiled = {
        "hooks": disthooks.HookRegistry("").compile,
        "plain": torch.compile,
        "eager": lambda m: m,
    }[how](model)
    torch.manual_seed(9)

    def backward(module, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=quirk == "autocast"):
            loss = module(x).float().square().mean()
        (
            loss + (module.middle.weight * x.mean()).sum() if quirk == "outside use" else loss
        ).backward()

    # Plain; with accumulation; and on top of gradients that were not cleared.
    for micro_batches, clear in ((1, True), (3, True), (2, False)):
        if clear:
            model.zero_grad(), reference.zero_grad()
        before = started()
        for number, x in enumerate(torch.randn(micro_batches, size, 4, 8), 1):
            with compiled.no_sync() if number < micro_batches else contextlib.nullcontext():
                backward(compiled, x[rank])
            backward(reference, x)
        assert_gradients_match(model, reference, 2e-2 if quirk == "autocast" else 1e-5)
        if how == "hooks" and quirk != "outside use":
            # The buffer twice, and each trained parameter once. The first pass finds out which
            # gradients come from two graphs.
            assert started() - before == 2 + 2 + (quirk == "graph break" and before == 0)


@pytest.mark.parametrize(
    ("quirk", "how", "size"),
    [
        ("", "hooks", 3),
        ("graph break", "hooks", 2),
        ("checkpoint", "hooks", 2),
        ("autocast", "hooks", 2),
        ("torch.func", "hooks", 2),
        ("outside use", "hooks", 2),
        ("", "plain", 2),
        ("", "eager", 3),
        ("reentrant", "eager", 2),
    ],
)
def test_gradients(quirk, how, size):
    on_ranks(train, size, quirk, how)


def layouts_and_late_changes():
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 2)).to(
        memory_format=torch.channels_last
    )
    model[0].requires_grad_(False)
    reference = copy.deepcopy(disthooks.data_parallel(model))
    compiled, x = disthooks.HookRegistry().compile(model), torch.randn(2, 3, 5, 5)
    for module in (model, reference):
        module.requires_grad_(True)
    compiled(x[rank : rank + 1]).mean().backward()
    reference(x).mean().backward()
    assert_gradients_match(model, reference, 1e-5)
    assert started() == 1

    torch.save(model, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]) is nn.Conv2d
    with pytest.raises(ValueError, match="already applied"):
        disthooks.data_parallel(nn.Sequential(model), dist.new_group())
    model[1] = nn.Conv2d(4, 2, 2)
    with pytest.raises(RuntimeError, match=r"1\.weight, 1\.bias joined the model after"):
        model(x).sum().backward()


def test_layouts_and_late_changes():
    on_ranks(layouts_and_late_changes, 2)


def other_uses_of_autograd():
    model = disthooks.data_parallel(nn.Linear(4, 4, bias=False))
    compiled, x = disthooks.HookRegistry().compile(model), torch.ones(2, 4, requires_grad=True)
    ones = torch.ones(2, 4)
    with model.no_sync():
        compiled(x).backward(ones * (1 + 2 * dist.get_rank()))
    torch.autograd.grad(compiled(x), x, ones)
    assert model.weight.grad.unique() == 2 * (1 + 2 * dist.get_rank())
    own = torch.autograd.grad(compiled(x), model.weight, ones * dist.get_rank())
    assert own[0].unique() == 2 * dist.get_rank()  # as under DDP
    assert started() == 0
    model.weight.register_hook(lambda gradient: gradient * 10)
    compiled(x).backward(ones)
    assert model.weight.grad.unique() == 4 + 20
    model.weight.backward(torch.full((4, 4), 2.0 * dist.get_rank()))
    assert model.weight.grad.unique() == 24 + 10


def test_accumulated_gradients_survive_autograd_grad_and_hooks():
    on_ranks(other_uses_of_autograd, 2)


def different_models():
    disthooks.data_parallel(nn.Linear(2, 3 + dist.get_rank()))


def test_different_models_are_named():
    for outcome in outcomes(different_models, 2):
        assert isinstance(outcome.error, comms.RankMismatchError)
        assert "rank 1  weight torch.float32 [4, 2]" in str(outcome.error)
