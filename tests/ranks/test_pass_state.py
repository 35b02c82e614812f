"""`ctx.state` on real ranks, against eager."""

import copy
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import disthooks
from comms.training.replicas.gradient import by_parameter
from disthooks.cli.replay import replay
from disthooks.testing import apply_passes
from tests.helpers import (
    all_reduce,
    cache_hits,
    cpu_only,
    graphs_compiled,
    messages_logged,
    on_ranks,
)
from tests.ranks.test_cuda_graphs import record_on_the_cpu
from tests.stateful import (
    HoldBack,
    Reference,
    assert_identical,
    batch,
    hooked,
    states_of,
    two_layers,
)

pytestmark = pytest.mark.usefixtures("shared_graphs")


def start(hook=None, model=None, **options):
    model = model or two_layers()
    reference = Reference(model, exact_steps=getattr(hook, "exact_steps", 0))
    return model, hooked(model, hook, **options), reference


def micro_batches():
    model, compiled, reference = start()
    for _ in range(3):
        before = states_of(model)
        for x in (batch(), batch()):
            with model.no_sync():
                compiled(x).sum().backward()
            reference.model(x).sum().backward()
            torch.testing.assert_close(model[0].weight.grad, reference.model[0].weight.grad)
        assert_identical(states_of(model), before)
        reference.step_beside(compiled)


def gradients_that_are_only_returned():
    model, compiled, reference = start()
    reference.step_beside(compiled)
    x = batch()
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x).sum(), [*model.parameters()]),
        torch.autograd.grad(reference.model(x).sum(), [*reference.model.parameters()]),
    )
    reference.step_beside(compiled)


def copies():
    """A copy runs the same graph as a plain model. A second `data_parallel` keeps the state."""
    model, compiled, reference = start()
    reference.step_beside(compiled)
    twin, x = copy.deepcopy(model), batch()
    hooks = disthooks.HookRegistry()
    hooks.register(HoldBack())
    hooks.compile(twin)(x).sum().backward(), reference.model(x).sum().backward()
    reference.check(twin)
    Reference(twin).step_beside(hooked(twin))
    disthooks.data_parallel(model)
    reference.step_beside(compiled)


def warm_cache():
    start()[1](batch()).sum().backward()
    torch._dynamo.reset()
    hits, (_, compiled, reference) = cache_hits(), start()
    for _ in range(3):
        reference.step_beside(compiled)
    assert cache_hits() == hits + 1


def other_batch_sizes():
    """One rank alone compiles again, with symbolic sizes."""
    _, compiled, reference = start()
    reference.step_beside(compiled)
    graphs = graphs_compiled()
    for rows in (5, 3, 6):
        reference.step_beside(compiled, rows if dist.get_rank() else 3)
    assert graphs_compiled() == graphs + dist.get_rank()


def memory():
    """Between steps, a state takes the memory of one value."""
    model, compiled, reference = start()
    reference.step_beside(compiled)
    values = by_parameter[id(model[0].weight)].carried.values
    old = weakref.ref(values["hold_back.error"].tensor)
    reference.step_beside(compiled)
    assert old() is None


def fail(gradient):
    raise ZeroDivisionError


def a_backward_pass_that_raises():
    """It does so once the graph has given the next values."""
    model, compiled, reference = start()
    for _ in range(2):
        x = batch().requires_grad_()
        x.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            compiled(x).sum().backward()
        model.zero_grad()
        reference.step_beside(compiled)


def steps_and_graphs():
    checks = [micro_batches, gradients_that_are_only_returned, copies, memory, warm_cache]
    for check in (*checks, other_batch_sizes, a_backward_pass_that_raises):
        check()


def test_only_a_step_that_averages_advances_the_state():
    on_ranks(steps_and_graphs, 2)


def blocks():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(3)))
    reference, hooks = Reference(model), disthooks.HookRegistry()
    hooks.register(HoldBack())
    disthooks.data_parallel(model)
    for index, block in enumerate(model):
        model[index] = hooks.compile(block)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        reference.step_beside(model)
    assert graphs_compiled() == 2  # The first block's input has no gradient.
    assert ("2.0.weight", "hold_back.error") in states_of(model)


def tied_weights():
    model = two_layers()
    model[1].weight = model[0].weight
    _, compiled, reference = start(model=model, after="bucket")
    for _ in range(3):
        reference.step_beside(compiled)
    assert {parameter for parameter, _ in states_of(model)} == {"0.weight", "0.bias"}


def two_passes():
    model, hooks = two_layers(), disthooks.HookRegistry()
    hooks.register(HoldBack(), name="first")
    hooks.register(HoldBack(), name="second", after="bucket")
    reference, compiled = Reference(model, times=2), hooks.compile(disthooks.data_parallel(model))
    for _ in range(3):
        reference.step_beside(compiled)


def each_has_its_own():
    blocks(), tied_weights(), two_passes()


def test_each_parameter_and_each_pass_has_its_own():
    on_ranks(each_has_its_own, 2)


def blend(graph, ctx):
    """Mixes the mean with the last step's, and with the first step's, which it never sets."""
    for part in ctx.parts():
        last, first = ctx.state(part, "last"), ctx.state(part, "first", part.result)
        ctx.set_state(last, part.result)
        ctx.replace(part, ctx.call(lambda *terms: sum(terms), part.result, last, first))


def states_of_results():
    model, compiled, reference = start(blend, stage="pre")
    reference.errors, means = [], []
    for _ in range(3):
        x = batch()
        compiled(x).sum().backward(), reference.model(x).sum().backward()
        reference.average()
        means.append(reference.model[0].weight.grad)
        last = means[-2] if means[1:] else 0
        torch.testing.assert_close(model[0].weight.grad, means[-1] + last + means[0])
        model.zero_grad(), reference.model.zero_grad()


def test_a_state_may_hold_a_result_that_the_pass_replaces():
    on_ranks(states_of_results, 2)


def scaled_steps(fused, clips):
    """The scale grows after each good step. In a bad one, one bias overflows on one rank."""
    model, compiled, reference = start(HoldBack(exact_steps=1))
    scaler = torch.amp.GradScaler(model[0].weight.device.type, init_scale=4.0, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
    plain = torch.optim.SGD(reference.model.parameters(), lr=0.1)
    for overflows in (True, False, True, False, False, True, True, False, False):
        before, x = states_of(model), batch()
        if overflows and dist.get_rank() == 1:
            model[0].bias.grad = torch.full_like(model[0].bias, torch.inf)
        scaler.scale(compiled(x).sum()).backward()
        if clips:
            scaler.unscale_(optimizer)
        if not (clips and overflows):  # A script may leave out the step itself.
            scaler.step(optimizer)
        scaler.update()
        if overflows:
            assert_identical(states_of(model), before)
        else:
            reference.model(x).sum().backward()
            reference.average()
            plain.step()
        optimizer.zero_grad(), plain.zero_grad()
        torch.testing.assert_close([*model.parameters()], [*reference.model.parameters()])
    return scaler


def with_grad_scalers():
    with messages_logged() as warnings:
        scalers = [scaled_steps(*how) for how in ((False, False), (True, False), (True, True))]
        model, compiled, reference = start(HoldBack(exact_steps=1))  # No scaler is this model's.
        for _ in range(4):
            reference.step_beside(compiled)
            torch.optim.SGD(model.parameters()).step()
    assert not warnings
    assert [each.get_scale() for each in scalers] == [8] * 3


def test_a_skipped_step_changes_nothing_and_the_error_follows_the_scale():
    on_ranks(with_grad_scalers, 2)


def recorded():
    """Returns the ops that would be in CUDA graphs."""
    names = set()

    def record(piece, metadata):
        def run(arguments):
            with torch.profiler.profile() as profile:
                results = piece(arguments)
            names.update(event.name for event in profile.events())
            return results

        return run

    record_on_the_cpu()
    torch._inductor.utils.set_customized_partition_wrappers(record)
    _, compiled, reference = start()
    for _ in range(3):
        reference.step_beside(compiled)
    return names


@cpu_only
def test_no_cuda_graph_holds_a_read_or_a_write():
    for names in on_ranks(recorded, 2):
        assert "comms::all_reduce" in names
        assert not [name for name in names if "state" in name]


def misuse(graph, ctx):
    if not (parts := ctx.parts()):
        return
    part, other, *_ = parts
    state, rows = ctx.state(part, "error"), ctx.sizes(part.input)[0]
    ctx.set_state(state, part.input)
    norms = ctx.call(lambda a, b: a.norm() + b.norm(), part.input, other.input)
    joined = ctx.emit("all_reduce", norms, like=part)
    (joined,) = (each for each in ctx.parts() if each.result is joined)
    for text, call in {
        "has asked for the error of 1.weight already": lambda: ctx.state(part, "error"),
        "is an identifier": lambda: ctx.state(part, "a.b"),
        "belongs to a Part": lambda: ctx.state(part.collective, "a"),
        "holds the gradients of several": lambda: ctx.state(joined, "a"),
        "node of a tensor, not Tensor": lambda: ctx.state(part, "a", torch.ones(1)),
        "leave those out": lambda: ctx.state(part, "a", part.input, shape=[rows]),
        "must be numbers": lambda: ctx.state(part, "a", shape=[state]),
        "cannot follow": lambda: ctx.state(part, "a", dtype=torch.int8, scaled=True),
        "its next value already": lambda: ctx.set_state(state, part.input),
        "not a node that ctx.state": lambda: ctx.set_state(part.input, part.input),
        r"cannot be float32\[\]": lambda: ctx.set_state(ctx.state(part, "b"), norms),
        "whole number": lambda: ctx.warm_up(part, -1),
    }.items():
        with pytest.raises((TypeError, ValueError), match=text):
            call()
    raise ZeroDivisionError("all were refused")


def compile_with(hook, shard, folder):
    hooks = disthooks.HookRegistry([hook], dump_dir=folder)
    hooks.compile(disthooks.data_parallel(two_layers(), shard=shard))(batch()).sum().backward()


def on_every_part(graph, ctx):
    for part in ctx.parts():
        ctx.state(part, "error")


@pytest.mark.parametrize(
    ("hook", "shard", "text"),
    [(misuse, False, "all were refused"), (on_every_part, True, "is sharded.*shard=True")],
)
def test_what_cannot_have_state_is_refused(hook, shard, text, tmp_path):
    with pytest.raises(disthooks.PassError, match=text):
        on_ranks(compile_with, 2, hook, shard, tmp_path)


def test_apply_passes_has_no_gradients_to_keep_state_for():
    before, after = apply_passes([HoldBack()], all_reduce, torch.ones(2))
    assert before.code == after.code
    with pytest.raises(disthooks.PassError, match=r"holds no gradient.*backward graph"):
        apply_passes([on_every_part], all_reduce, torch.ones(2))


def by_the_norm(graph, ctx):
    """Has each gradient depend on all the others, and changes no value."""
    if parts := ctx.parts():
        zero = ctx.call(lambda *all: sum(g.norm() for g in all) * 0, *(p.input for p in parts))
        for part in parts:
            ctx.replace(
                part, ctx.emit("all_reduce", ctx.call(torch.add, part.input, zero), like=part)
            )


def behind_another_pass():
    model, hooks = two_layers(), disthooks.HookRegistry([by_the_norm, HoldBack()])
    reference, compiled = Reference(model), hooks.compile(disthooks.data_parallel(model))
    for _ in range(3):
        reference.step_beside(compiled)


def test_a_gradient_that_depends_on_the_others_keeps_its_state():
    on_ranks(behind_another_pass, 2)


def dumped(folder):
    os.environ["DISTHOOKS_DUMP"] = str(folder)
    _, compiled, reference = start(HoldBack(exact_steps=1))
    for _ in range(3):
        reference.step_beside(compiled)


def test_a_dump_shows_the_state_and_can_be_replayed(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TEST_SHARED_GRAPHS")
    on_ranks(dumped, 2, tmp_path / "dump")
    assert replay(tmp_path / "dump", None, None, tmp_path / "again", False) == 0
    assert "ranks 0-1 agree" in capsys.readouterr().out
    for folder in ("dump", "again"):
        (text,) = (tmp_path / folder).glob("rank0/*/*backward/*hold_back.txt")
        assert text.read_text().count("hold_back.error") == 6  # a read and a write for each


def keep_the_largest_with_noise(graph, ctx):
    def largest(x):
        kept, place = torch.zeros_like(x).flatten(), x.flatten().argmax(0, keepdim=True)
        kept[place] = 1 + torch.rand(1, device=x.device)
        return kept.view_as(x)

    for part in ctx.parts():
        ctx.replace(part, ctx.call(largest, part.result))


def random_and_in_place():
    torch.manual_seed(0)
    compiled = hooked(layer := nn.Linear(4, 1, bias=False), keep_the_largest_with_noise)
    drawn = set()
    for _ in range(3):
        compiled(torch.tensor([[1.0, 2, 9, 3]])).sum().backward()
        *zeros, value = layer.weight.grad[0, [0, 1, 3, 2]].tolist()
        assert zeros == [0] * 3 and 1 <= value < 2
        drawn.add(value), layer.zero_grad()
    assert len(drawn) == 3


def test_a_call_may_draw_random_numbers_and_write_to_its_own_tensors():
    on_ranks(random_and_in_place, 2)


def a_step_late(graph, ctx):
    for part in ctx.parts():
        last = ctx.state(part, "last", scaled=True)
        ctx.set_state(last, part.result)
        ctx.replace(part, ctx.call(torch.clone, last))


def misused():
    compiled = hooked(model := two_layers(), a_step_late)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with messages_logged() as warnings:
        for passes in (1, 2):
            assert not warnings
            for _ in range(passes):
                compiled(batch()).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert "under no_sync" in warnings[0]
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match=r"a_step_late\.last has kept an infinity"):
        for factor in (1, torch.inf, 1):
            scaler.scale(compiled(batch()).sum() * factor).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


@cpu_only
def test_accumulating_without_no_sync_and_hiding_an_overflow_are_not_silent():
    on_ranks(misused, 2)
