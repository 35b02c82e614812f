"""Under `no_sync`, a sharded model sends no gradients, and loses none."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import disthooks
from disthooks.parallel.sharded.no_sync import has_unsent
from tests.helpers import cpu_only, on_ranks, relative_error
from tests.sharded import KEPT, batches, flat, pair, running, sent_by, stack, whole

pytestmark = pytest.mark.usefixtures("shared_graphs")


def backward(run, model, reference, x, syncs):
    with contextlib.nullcontext() if syncs else model.no_sync():
        run(x[dist.get_rank()]).square().sum().backward()
    (reference(x).square().sum() / len(x)).backward()


def assert_equal_gradients(model, reference):
    gradients = (flat(p.grad for p in each.parameters()) for each in (model, reference))
    assert relative_error(*gradients) < 1e-5


def traffic(how):
    model, reference = pair(lambda: stack(2, 128), **KEPT)
    run, x = running(how, model), batches(4, 128).requires_grad_()
    trained = sum(p.to_local().nbytes for p in model.parameters())
    backward(run, model, reference, x, True)
    order = (False, False, True, False, True)
    sent = [sent_by(lambda s=syncs: backward(run, model, reference, x, s)) for syncs in order]
    assert sent == pytest.approx([trained * syncs for syncs in order], abs=2000)
    assert_equal_gradients(model, reference)


@cpu_only
@pytest.mark.parametrize("how", ["hooks", "blocks", "eager"])
def test_only_the_last_micro_batch_sends_gradients(how):
    on_ranks(traffic, "ab", how)


def irregular(how, options):
    model, reference = pair(stack, **options)
    run, x = running(how, model), batches(4, 7)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3) for each in (model, reference)]

    backward(run, model, reference, x, False)  # No pass that sends follows.
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        nn.utils.clip_grad_norm_(each.parameters(), 1)
        optimizer.step()
    assert relative_error(flat(model.parameters()), flat(reference.parameters())) < 1e-6

    for discard in (nn.Module.zero_grad, lambda each: each.zero_grad(False), set_to_none):
        backward(run, model, reference, x, False)
        discard(model), discard(reference)
        backward(run, model, reference, 2 * x, True)
        assert_equal_gradients(model, reference)

    # Neither `autograd.grad` nor a hook may get what is withheld, or zeros.
    backward(run, model, reference, x, False)
    (expected,) = torch.autograd.grad(reference(x).sum() / len(x), reference[0].up.weight)
    with model.no_sync():
        (mine,) = torch.autograd.grad(run(x[dist.get_rank()]).sum(), model[0].up.weight)
    torch.testing.assert_close(whole(mine), expected)
    seen = []
    for each in (model, reference):
        each[1].up.weight.register_hook(seen.append)
    backward(run, model, reference, x, False)
    torch.testing.assert_close(whole(seen[0]), seen[1])
    backward(run, model, reference, x, True)
    assert_equal_gradients(model, reference)


def set_to_none(model):
    for parameter in model.parameters():
        parameter.grad = None


@pytest.mark.parametrize(("how", "options"), [("hooks", {}), ("hooks", KEPT), ("eager", {})])
def test_reading_discarding_and_hooks_give_the_plain_values(how, options):
    on_ranks(irregular, 3, how, options)


def beside_other_models():
    """A replicated model shares the graph, and a copy has a flag of its own."""
    first, plain_first = pair(stack)
    last, plain_last = pair(lambda: nn.Linear(7, 7), shard=False)
    twin, reference = copy.deepcopy(first), nn.Sequential(plain_first, plain_last)
    for sharded in (first, twin):
        run, x = (
            disthooks.HookRegistry().compile(both := nn.Sequential(sharded, last)),
            batches(4, 7),
        )
        both.zero_grad(), reference.zero_grad()
        backward(run, sharded, reference, x, False)
        assert has_unsent(sharded[0].up.weight)
        backward(run, last, reference, x, False)
        backward(run, last, reference, x, True)
        assert_equal_gradients(both, reference)


def test_each_model_follows_its_own_no_sync():
    on_ranks(beside_other_models, 2)
