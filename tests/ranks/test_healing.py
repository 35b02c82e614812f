"""Ranks whose programs agree, but whose graphs make `merge` or `bucket` decide differently."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import comms
import disthooks
from comms.dispatch.communicator import Communicator
from tests.helpers import all_reduce, both_routes, cache_hits, messages_logged, on_ranks, outcomes
from tests.ranks.sums import are_right, broken_in_two, inputs, is_odd, two_sums
from tests.ranks.test_like_ddp import Net, batch, loss


def chained(a, b):
    first = all_reduce(a)
    return first, all_reduce(torch.addmm(b, first, first, alpha=0))


def logs_a_term(a, b, logs):
    first, second = all_reduce(a), all_reduce(b)
    return first + second, first if logs else None


def repeats_or_sums(a, b):
    """Both become one all-reduce of the same size, which stands for the same two."""
    return (all_reduce(a), all_reduce(a)) if is_odd() else (all_reduce(a) + all_reduce(b),)


def bucket_behind_plain_ones(a, b):
    a = all_reduce(all_reduce(a, "max"), "min")
    if is_odd():
        torch._dynamo.graph_break()
    first = all_reduce(a)
    if is_odd():
        torch._dynamo.graph_break()
    return first, all_reduce(b)


def heal(passes):
    size, hooks = dist.get_world_size(), disthooks.HookRegistry(passes)
    pair = dist.new_group([0, size - 1])

    def two_groups(a, b):
        """Rank 0 asks its pair about a bucket, while the other waits for it on the whole group."""
        a, b = two_sums(a, b)
        if is_odd():
            torch._dynamo.graph_break()
        if dist.get_rank() in (0, size - 1):
            a, b = (all_reduce(x, "max", pair.group_name) for x in (a, b))
        return a, b

    with messages_logged() as warnings:
        for _ in range(2):
            for odd_one in (broken_in_two, chained):
                assert are_right(hooks.compile(odd_one if is_odd() else two_sums)(*inputs()))
            for program in (bucket_behind_plain_ones, two_groups):
                assert are_right(hooks.compile(program)(*inputs()))
            for logs in (is_odd(), False):  # A graph that has fallen back meets a new one.
                total, _ = hooks.compile(logs_a_term)(*inputs(), logs)
                assert total.unique() == 101 * size
            got, expected = hooks.compile(repeats_or_sums)(*inputs()), repeats_or_sums(*inputs())
            torch.testing.assert_close(got, expected)
    assert len(warnings) == 1
    assert "without merge and bucket" in warnings[0]
    return cache_hits()


@pytest.mark.parametrize(("size", "passes"), [(3, "default"), (2, "default,-same_host")])
def test_ranks_fall_back_to_a_shared_form_cold_and_warm(size, passes):
    cold, warm = (on_ranks(heal, size, passes) for _ in range(2))
    assert sum(warm) > sum(cold)


def symbolic_on_one_rank():
    step = disthooks.HookRegistry().compile(two_sums)
    for rows in (4, 5, 6):
        a, b = torch.ones(rows, 3), torch.full((rows, 3), 100.0)
        if is_odd():
            torch._dynamo.mark_dynamic(a, 0)
        assert are_right(step(a, b))


def test_a_size_that_is_symbolic_on_one_rank():
    on_ranks(symbolic_on_one_rank, 2)


def train_through_a_fallback():
    """The backward graph counts on the layouts that Inductor chose for the forward's results."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, 1) for _ in range(2)))

    def step(x):
        y = model(x) * torch.tensor([[2.0], [3.0], [4.0]])
        sums = [funcol.all_reduce(each.detach(), "sum", dist.group.WORLD) for each in (y, x)]
        return (y * (sums[0] + sums[1])).sum(), sums[0].max() if is_odd() else None

    x = torch.randn(2, 8, 3, 3) + dist.get_rank()
    expected = torch.autograd.grad(step(x)[0], model.parameters())
    disthooks.data_parallel(model)
    with disthooks.HookRegistry().install(), messages_logged() as warnings:
        torch.compile(step)(x)[0].backward()
    assert len(warnings) == 1
    for parameter, own in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, all_reduce(own, "avg"), rtol=1e-4, atol=1e-3)


def test_training_through_a_fallback():
    on_ranks(train_through_a_fallback, 2)


def refused_once():
    """One rank alone breaks its graph, in the first step only."""
    proposals, propose = [], Communicator.propose
    Communicator.propose = lambda *args: proposals.append(args) or propose(*args)
    model, plain = disthooks.data_parallel(Net()), Net()
    run = disthooks.HookRegistry().compile(model)
    with messages_logged() as warnings:
        for step in range(10):
            before = len(proposals)
            model.zero_grad(), plain.zero_grad()
            loss(run(batch(step), is_odd() and step == 0)).backward()
            loss(plain(batch(step))).backward()
            for mine, own in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(mine.grad, all_reduce(own.grad, "avg"))
            assert (len(proposals) > before) == (step == 0 or (step == 1 and is_odd()))
    (warning,) = warnings
    assert "the ranks' backward graphs differ" in warning


def test_a_refused_backward_graph_is_not_proposed_again():
    on_ranks(refused_once, "aab")


def logs_later(passes):
    comms.init_comms(timeout=60)
    step = disthooks.HookRegistry(passes).compile(logs_a_term)
    return [step(*inputs(), n == 1 and is_odd())[0].unique().item() for n in range(3)]


@both_routes
def test_peers_that_are_already_under_way_get_the_smallest_cure(passes):
    for outcome in outcomes(logs_later, 2, passes):
        assert isinstance(outcome.error, comms.RankMismatchError)
        (advice,) = (line for line in str(outcome.error).splitlines() if "the pipeline" in line)
        cure = advice.split()[-1]
        assert cure.endswith(",-merge")
    assert on_ranks(logs_later, 2, cure) == [[202] * 3] * 2
