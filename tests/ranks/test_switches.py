"""PyTorch's own switches, which change how a hooked graph is generated or called."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

import disthooks
from tests.helpers import all_gather, all_reduce, on_ranks


def program(x):
    first, second = all_reduce(x @ x), all_reduce(x @ x.T)
    return first, second, all_reduce(first @ second), x.T @ x, all_gather(second, 2)


def equals_eager(hooks, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    reference = copy.deepcopy(model)
    compiled = hooks.compile(program, options=options)
    trained = hooks.compile(disthooks.data_parallel(model), options=options)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        x = torch.randn(8, 8)
        torch.testing.assert_close(compiled(x), program(x))
        model.zero_grad(), reference.zero_grad()
        trained(x).sum().backward(), reference(x).sum().backward()
        for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, all_reduce(theirs.grad) / 2)


def profiled(passes):
    with torch.profiler.profile(record_shapes=True) as profile:
        equals_eager(disthooks.HookRegistry(passes))
    return [e.input_shapes for e in profile.events() if e.name == "comms::all_reduce"]


@pytest.mark.parametrize("passes", ["default", "default,-same_host"])
def test_the_first_call_can_be_profiled(passes):
    """It is the call in which torch checks that no op returns its input."""
    for shapes in on_ranks(profiled, 2, passes):
        assert shapes.count([[8, 8]]) == 2


def through_cpp():
    hooks = disthooks.HookRegistry("default,-same_host")
    equals_eager(hooks, cpp_wrapper=True)
    op = "max" if dist.get_rank() else "sum"
    with pytest.raises(RuntimeError, match="max") as caught:
        hooks.compile(lambda x: all_reduce(x, op), options={"cpp_wrapper": True})(torch.ones(2))
    assert "RankMismatchError" in repr(caught.value)  # Later torch keeps its name, not its class.


def test_cpp_wrapper():
    refused = pytest.raises(RuntimeError, match=r"cpp_wrapper needs torch 2\.12")
    with refused if torch.__version__ < "2.12" else contextlib.nullcontext():
        on_ranks(through_cpp, 2)
