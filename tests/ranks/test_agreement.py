"""Ranks that disagree get an error before their collectives run."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import comms
import disthooks
from comms import PeerError, RankMismatchError
from comms.agreement.neighbours import Audit
from comms.job import state
from tests.helpers import (
    all_reduce,
    all_to_all,
    c10d,
    cache_hits,
    cpu_only,
    on_ranks,
    outcomes,
)
from tests.ranks.sums import are_right, broken_in_two, inputs, is_odd, two_sums


def swap(graph, ctx):
    first, second = ctx.collectives()
    ctx.move(second, before=first)


def swap_by_hand(graph, ctx):
    first, second = ctx.collectives()
    first.node.args, second.node.args = second.node.args, first.node.args
    graph.output_node().args = ((second.wait, first.wait),)


def drop(graph, ctx):
    last = ctx.collectives()[-1]
    ctx.replace(last, last.input)


def add(graph, ctx):
    last = ctx.collectives()[-1]
    with graph.inserting_before(graph.output_node()):
        again = graph.call_function(c10d.all_reduce.default, (last.wait, "sum", "0"))
        graph.output_node().replace_input_with(
            last.wait, graph.call_function(c10d.wait_tensor.default, (again,))
        )


def alter(graph, ctx):
    ctx.collectives()[0].node.update_arg(1, "max")


def hook_on_one_rank(hook, check, passes="same_host"):
    hooks = disthooks.HookRegistry(passes, check_ranks=check)

    @hooks.register
    def my_hook(graph, ctx):
        if ctx.rank == ctx.world_size - 1:
            hook(graph, ctx)

    return are_right(hooks.compile(two_sums)(*inputs()))


def other_program(odd_one, check, passes=""):
    program = odd_one if is_odd() else two_sums
    return are_right(disthooks.HookRegistry(passes, check_ranks=check).compile(program)(*inputs()))


def other_op(a, b):
    return all_reduce(a, "max"), all_reduce(b)


def other_dtype(a, b):
    return all_reduce(a.view(torch.int32)).view(torch.float32), all_reduce(b)


def other_size(a, b):
    return all_reduce(a[:2]), all_reduce(b)


def pipelines(check):
    hooks = disthooks.HookRegistry(
        "" if is_odd() else "compress:codec=bf16:min_kb=0", check_ranks=check
    )
    return are_right(hooks.compile(two_sums)(*inputs()))


def hook_and_graph_break(check):
    """Falling back cures the break, and must leave what the hook did."""
    hooks = disthooks.HookRegistry(check_ranks=check)
    hooks.register(lambda graph, ctx: ctx.rank or swap(graph, ctx), name="my_hook")
    return are_right(hooks.compile(broken_in_two if is_odd() else two_sums)(*inputs()))


def uncompiled(check):
    compiled = disthooks.HookRegistry(check_ranks=check).compile(two_sums)
    return are_right((two_sums if is_odd() else compiled)(*inputs()))


def groups_in_other_order(check):
    one, other = (dist.new_group().group_name for _ in range(2))
    one, other = (other, one) if is_odd() else (one, other)
    program = lambda a, b: (all_reduce(a, group=one), all_reduce(b, group=other))  # noqa: E731
    return are_right(
        disthooks.HookRegistry("overlap", check_ranks=check).compile(program)(*inputs())
    )


def splits(check):
    program = lambda a, b: all_to_all(a, [3, 1] if is_odd() else [2, 2], [2, 2])  # noqa: E731
    return (
        bool(disthooks.HookRegistry("", check_ranks=check).compile(program)(*inputs()).eq(1).all())
        and not is_odd()
    )


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x, right):
        return self.right(x) if right else self.left(x)


def parameters(check):
    model = disthooks.HookRegistry(check_ranks=check).compile(disthooks.data_parallel(Heads()))
    model(inputs()[is_odd()], is_odd()).backward(torch.ones(4, 4))
    # Each head's gradient is 4 or 400 on its one rank, and nothing on the other.
    return (model.right if is_odd() else model.left).weight.grad[0, 0] in (2, 4, 200, 400)


def gradient_pieces(check):
    def in_halves(graph, ctx):
        for part in ctx.parts():
            halves = ctx.call(torch.chunk, part.input, 2)
            order = (1, 0) if is_odd() else (0, 1)
            means = {at: ctx.emit("all_reduce", halves[at], like=part) for at in order}
            ctx.replace(part, ctx.call(torch.cat, [means[0], means[1]]))

    model = disthooks.data_parallel(nn.Linear(1, 2, bias=False))
    hooks = disthooks.HookRegistry([in_halves], check_ranks=check)
    hooks.compile(model)(torch.ones(1, 1)).backward(torch.tensor([[1.0, 3.0]]))
    return model.weight.grad.flatten().tolist() == [1, 3]


DISAGREEMENTS = {
    "swap": (
        hook_on_one_rank,
        [swap],
        ["collective 0 of group 'dp'", "out of order", "changed by pass 'my_hook'"],
    ),
    "swap by hand": (hook_on_one_rank, [swap_by_hand], ["collective 0", "'my_hook'"]),
    "drop": (hook_on_one_rank, [drop], ["collective 1", "nothing", "'my_hook'"]),
    "add": (hook_on_one_rank, [add], ["followed by 1 added", "'my_hook'"]),
    "alter": (
        hook_on_one_rank,
        [alter],
        ["all_reduce sum float32[16]", "all_reduce max float32[16]", "helpers.py:"],
    ),
    "op": (other_program, [other_op], ["all_reduce max"]),
    "dtype": (other_program, [other_dtype], ["int32[16]"]),
    "size": (other_program, [other_size], ["float32[8]"]),
    "splits": (splits, [], ["expects [3, 1] sends [2, 2]"]),
    "pipelines": (pipelines, [], ["different pipelines", "'compress:codec=bf16"]),
    "hook and graph break": (hook_and_graph_break, [], ["out of order", "'my_hook'"]),
    "uncompiled": (uncompiled, [], ["rank 1  all_reduce, uncompiled"]),
    "group order": (
        groups_in_other_order,
        [],
        ["order of their groups", "of group '1'", "of group '2'"],
    ),
    "pieces": (gradient_pieces, [], ["(piece 1)", "(piece 2)"]),
    "parameters": (parameters, [], ["of left.weight", "of right.weight"]),
}


def disagree(name, check, timeout=60):
    comms.init_comms(timeout=timeout)
    scenario, arguments, _ = DISAGREEMENTS[name]
    try:
        return scenario(*arguments, check)
    except RankMismatchError as error:
        error.was_warm = cache_hits() > 0
        raise


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_a_disagreement_raises_on_every_hooked_rank_cold_and_warm(name):
    if name == "uncompiled" and torch.cuda.device_count() > 1:
        pytest.skip("on NCCL, this ends at the timeout")
    for warm in (False, True):
        results = outcomes(disagree, 2, name, True)
        for outcome in results[:1] if name == "uncompiled" else results:
            assert isinstance(outcome.error, RankMismatchError), outcome
            assert outcome.error.was_warm or not warm
            for text in DISAGREEMENTS[name][2]:
                assert text in str(outcome.error)


# What ends the others when nothing checks them. The rest finish, with wrong values.
HANGS, ABORTS = r"PeerError\(.rank \d (stalled|exited)", "killed by SIGABRT"
FAILURES = dict.fromkeys(["drop", "add", "pipelines", "uncompiled"], HANGS)
FAILURES |= {"size": ABORTS, "hook and graph break": ABORTS, "splits": r"enforce fail.*alltoallv"}


def disagree_unchecked(*names):
    os.environ["DISTHOOKS_SAME_HOST"] = "0"  # Its headers would catch some of them.
    are_correct = {}
    for name in names:
        torch._dynamo.reset()
        are_correct[name] = disagree(name, False, timeout=3 if name in FAILURES else 60)
    return are_correct


@cpu_only
@pytest.mark.parametrize("name", [*FAILURES, "the rest"])
def test_each_goes_wrong_without_the_check(name):
    if name in FAILURES:
        results = outcomes(disagree_unchecked, 2, name, grace=2)
        assert any(re.search(FAILURES[name], repr(each.error)) for each in results), results
    else:
        rest = [name for name in DISAGREEMENTS if name not in FAILURES]
        assert on_ranks(disagree_unchecked, 2, *rest) == [dict.fromkeys(rest, False)] * 2


def disagree_in_a_full_vote():
    Audit.run = lambda audit, ledgers, statuses: (
        None
    )  # It may speak up while a rank is still compiling.
    disagree("alter", True)


def test_the_message_groups_ranks():
    for outcome in outcomes(disagree_in_a_full_vote, 3):
        lines = str(outcome.error).splitlines()
        assert lines[0] == "ranks disagree on collective 0 of group 'dp'"
        assert lines[1].startswith("  ranks 0-1  all_reduce sum float32[16]  helpers.py:")
        assert lines[2].startswith("  rank 2     all_reduce max float32[16]  helpers.py:")
        assert lines[2].endswith(", changed by pass 'my_hook'")


def disagree_ahead_of_rank_1():
    comms.init_comms(timeout=60)
    while dist.get_rank() == 1 and not state.current().verdict:
        time.sleep(0.05)
    comms.all_reduce(torch.ones(1), "max" if is_odd() else "sum")


def test_a_rank_that_is_still_on_its_way_is_listed_and_raises_too():
    for outcome in outcomes(disagree_ahead_of_rank_1, 3):
        assert isinstance(outcome.error, RankMismatchError)
        assert "rank 1  not there yet\n  rank 2  all_reduce max" in str(outcome.error)


def crossed_groups(late):
    comms.init_comms(timeout=60)
    pair = dist.new_group([0, 1])
    while late and dist.get_rank() == 2 and not state.current().verdict:
        time.sleep(0.05)

    def program(a, b):
        if dist.get_rank() == 0:
            return all_reduce(a), all_reduce(b, group=pair.group_name)
        return (all_reduce(b, group=pair.group_name) if dist.get_rank() == 1 else b), all_reduce(a)

    disthooks.HookRegistry("").compile(program)(*inputs())


@pytest.mark.parametrize("late", [False, True])
def test_ranks_that_wait_for_each_other_on_different_groups(late):
    for outcome in outcomes(crossed_groups, 3, late):
        assert isinstance(outcome.error, RankMismatchError), outcome
        assert "order of their groups' collectives" in str(outcome.error)
        rows = str(outcome.error).partition("The stack of")[0].splitlines()[1:]
        assert [row.split()[:2] for row in rows] == [["rank", "0"], ["rank", "1"]]


def outsider():
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        comms.all_reduce(torch.ones(1 + dist.get_rank()), group=pair)
    comms.all_reduce(torch.ones(1))


def test_a_rank_outside_the_group_learns_why_its_peers_stopped():
    errors = [outcome.error for outcome in outcomes(outsider, 3)]
    assert [type(error) for error in errors] == [RankMismatchError, RankMismatchError, PeerError]
    assert errors[2].ranks == [0, 1]
