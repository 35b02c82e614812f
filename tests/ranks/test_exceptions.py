"""An exception inside a graph, such as running out of memory, must not derail the ranks."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import comms
import disthooks
from comms.dispatch.communicator import communicator_for
from comms.dispatch.ops import Started
from comms.job import state
from tests.helpers import all_reduce, both_routes, on_ranks, outcomes
from tests.ranks.sums import is_odd

_failing = set()


@torch.library.custom_op("tests::may_fail", mutates_args=())
def may_fail(x: torch.Tensor, place: str) -> torch.Tensor:
    if place in _failing:
        _failing.clear()
        raise torch.OutOfMemoryError(place)
    return x.clone()


may_fail.register_fake(lambda x, place: torch.empty_like(x))
may_fail.register_autograd(
    lambda ctx, gradient: (may_fail(gradient, f"backward {ctx.place}"), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "place", inputs[1]),
)


def step(x):
    first = all_reduce(may_fail(x, "before"))
    return may_fail(all_reduce(may_fail(first, "between")), "after")


def with_a_fence(x, count):
    """The mutation gives each all-reduce a check of its own."""
    first = all_reduce(x)
    torch.ops.tests.bump(count)
    return all_reduce(may_fail(first, "between"))


@torch.library.custom_op("tests::bump", mutates_args=["count"])
def bump(count: torch.Tensor) -> None:
    count += 1


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)

    def forward(self, x):
        return super().forward(x)


def training(passes, whole):
    """Layers of one size, so that nothing but the check can tell their gradients apart."""
    torch.manual_seed(0)
    layers = disthooks.data_parallel(nn.ModuleList(Block() for _ in range(3)))
    hooks = disthooks.HookRegistry(f"{passes},-bucket")
    a, b, c = layers if whole else map(hooks.compile, layers)

    def forward(x):
        return c(b(may_fail(a(x), "between")))

    def run(x):
        layers.zero_grad()
        (hooks.compile(forward) if whole else forward)(x.requires_grad_()).backward(x.detach())
        return torch.stack([layer.weight.grad for layer in layers])

    return run


def programs(passes):
    hooks = disthooks.HookRegistry(passes)
    return {
        "graph": (hooks.compile(step), "between"),
        "fence": (lambda x: hooks.compile(with_a_fence)(x, torch.zeros(1)), "between"),
        "exported": (lambda x: exported(passes)(x), "between"),
        "backward": (training(passes, whole=True), "backward between"),
        "blocks": (training(passes, whole=False), "backward between"),
    }


def exported(passes, made={}):  # noqa: B006
    if passes not in made:
        module = type("Step", (nn.Module,), {"forward": lambda self, x: step(x)})()
        made[passes] = disthooks.HookRegistry(passes).export(module, (torch.ones(4, 4),)).module()
    return made[passes]


def run_steps(run, place, fails, retries=False):
    expected = run(torch.ones(4, 4))
    for number in range(4):
        _failing.update([place] if fails and number == 1 else [])
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.testing.assert_close(run(torch.ones(4, 4)), expected)
            continue
        if retries:
            torch.testing.assert_close(run(torch.ones(4, 4)), expected)


def harmless(passes):
    for run, place in programs(passes).values():
        run_steps(run, place, fails=True)
    gc.collect()
    assert not state.current().attachment(Started).items
    assert not communicator_for("0", torch.empty(0).device.type).orphans
    for run, _ in map(programs(passes).get, ("graph", "exported")):
        run_steps(run, "before", is_odd(), retries=True)
        run_steps(run, "after", is_odd())
    assert comms.all_reduce(torch.ones(1)) == dist.get_world_size()


@pytest.mark.parametrize(("size", "passes"), [(2, "default"), (3, "default,-same_host")])
def test_a_skip_on_all_ranks_and_a_retry_on_one_go_on(size, passes):
    on_ranks(harmless, size, passes)


def skip_on_one_rank(name, passes):
    comms.init_comms(timeout=60)
    run_steps(*programs(passes)[name], fails=is_odd())


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        *((name, "default,-same_host") for name in ("fence", "exported", "backward", "blocks")),
        ("graph", "default"),
    ],
)
def test_a_skip_on_one_rank_is_an_error_before_any_wrong_value(name, passes):
    for outcome in outcomes(skip_on_one_rank, 2, name, passes):
        assert isinstance(outcome.error, comms.RankMismatchError), outcome
        assert "stopped by an exception before collective" in str(outcome.error)


def retry_while_accumulating(passes):
    model = disthooks.data_parallel(Block())
    run = disthooks.HookRegistry(passes).compile(lambda x: model(may_fail(x, "first")))
    x = torch.ones(1, 4, requires_grad=True)
    with model.no_sync():
        run(x).backward(torch.full((1, 4), 2.0 * dist.get_rank()))
    _failing.add("backward first")
    with pytest.raises(torch.OutOfMemoryError):
        run(x).backward(torch.ones(1, 4))
    run(x).backward(torch.ones(1, 4))
    return model.weight.grad.unique().item()


@both_routes
def test_a_failed_backward_keeps_what_had_accumulated(passes):
    assert on_ranks(retry_while_accumulating, 2, passes) == [2, 2]
