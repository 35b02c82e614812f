"""Broadcasts, permutes, coalesced collectives and `dim=`, against eager on real ranks."""

import inspect
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import comms
import disthooks
from disthooks.cli import main
from tests.helpers import (
    all_gather,
    all_reduce,
    assert_same_on_all_ranks,
    c10d,
    cache_hits,
    cpu_only,
    graphs_compiled,
    needs_fbgemm,
    on_ranks,
    outcomes,
    relative_error,
    started,
)

aten = torch.ops.aten


def of_all_ranks(x, group=None):
    everyone = [torch.empty_like(x.contiguous()) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, x.contiguous(), group)
    return everyone


def negate(*tensors):
    return [-each for each in tensors]


def hooked(passes, emit, function=negate, **options):
    """`function`, with `emit(ctx, inputs)` in place of its negations."""

    def hook(graph, ctx):
        old = graph.find_nodes(op="call_function", target=aten.neg.default)
        ctx.replace(old, emit(ctx, [node.args[0] for node in old]))

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(dist.get_rank())
    return disthooks.HookRegistry([hook, passes]).compile(function, **options)


def copies(passes, unsorted=False):
    """Each alone and in a bucket, short and long, with one graph for all sizes."""
    group = dist.new_group([3, 0, 2], sort_ranks=False) if unsorted else dist.group.WORLD
    if (me := dist.get_rank(group)) < 0:
        return
    size = group.size()
    root, to = size - 1, [1, 2, 0, *range(3, size)]

    def emit(ctx, inputs):
        a, b, c, d, e, f, g = inputs
        return [
            ctx.emit("broadcast", a, like=group, root=root),
            *ctx.emit("broadcast", [b, c], like=group, root=0),
            ctx.emit("permute", d, like=group, to=to),
            *ctx.emit("permute", [e, f], like=group, to=to),
            ctx.emit("permute", g, like=group, to=range(size)),
        ]

    compiled = hooked(passes, emit)
    for rows in (3, 700):
        inputs = [torch.randn(rows, 67), torch.randn(5, 3).T, torch.randn(())]
        inputs += [
            torch.randn(rows, 67),
            torch.randn(rows),
            torch.randn(0, 2),
            torch.arange(5) + me,
        ]
        for index in (0, 3, 4):
            torch._dynamo.mark_dynamic(inputs[index], 0)
        kept, sources = [x.clone() for x in inputs], [root, 0, 0, *[to.index(me)] * 3, me]
        results = compiled(*inputs)
        for index, (x, result, source) in enumerate(zip(inputs, results, sources, strict=True)):
            expected = of_all_ranks(x, group)[source]
            if "compress" in passes and rows == 700 and index == 3:
                assert 0 < relative_error(result, expected) < 0.02
            else:
                assert torch.equal(result, expected), index
        assert all(map(torch.equal, inputs, kept))
    assert graphs_compiled() == 1


def copies_under(*pipelines):
    for passes in pipelines:
        copies(passes)


@needs_fbgemm
@pytest.mark.parametrize("hosts", ["aaa", "abab", "aba"])
def test_broadcast_and_permute(hosts, shared_graphs):
    backend = ["default,compress,-same_host"] if hosts != "aba" else []
    on_ranks(copies_under, hosts, "default", "default,compress", *backend)


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="old torch"
)
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_on_a_subgroup_whose_ranks_are_not_sorted(hosts):
    on_ranks(copies, hosts, "default", True)


def encoded_broadcast():
    def emit(ctx, inputs):
        results = ctx.emit("broadcast", inputs, like=dist.group.WORLD, root=1)
        ctx.update(results[0], codec="int8")
        return results

    for passes in ("default", ""):
        compiled, inputs = hooked(passes, emit), [torch.randn(70, 67), torch.randn(9)]
        for x, result in zip(inputs, compiled(*inputs), strict=True):
            assert 0 < relative_error(result, of_all_ranks(x)[1]) < 0.02
            assert_same_on_all_ranks(result)


@needs_fbgemm
@pytest.mark.parametrize("hosts", ["aa", "aba"])
def test_a_broadcast_with_a_codec_gives_all_ranks_the_same_bits(hosts):
    on_ranks(encoded_broadcast, hosts)


def disagree(kind, on, passes):
    odd = dist.get_rank() == 1
    options = {"root": int(odd and on == "argument")}
    if kind == "permute":
        options = {"to": [2, 0, 1] if odd and on == "argument" else [1, 2, 0]}
    compiled = hooked(
        passes, lambda ctx, xs: ctx.emit(kind, xs, like="0", **options), dynamic=on == "size"
    )
    compiled(torch.ones(4))
    compiled(torch.ones(5 + odd))


@pytest.mark.parametrize(
    ("kind", "on", "hosts", "passes", "words"),
    [
        ("broadcast", "argument", "aba", "default", "broadcast with root 1 float32[4]"),
        ("broadcast", "size", "aaa", "", "broadcast with root 0 float32[6]"),
        ("permute", "argument", "aaa", "default", "permute to [2, 0, 1] float32[4]"),
        ("permute", "size", "aba", "default", "permute to [1, 2, 0] float32[6]"),
    ],
)
def test_ranks_that_disagree_are_told(kind, on, hosts, passes, words):
    for outcome in outcomes(disagree, hosts, kind, on, passes):
        assert isinstance(outcome.error, comms.RankMismatchError), outcome
        assert words in str(outcome.error)


def other_dimensions():
    me, size = dist.get_rank(), dist.get_world_size()
    group, received, sent = dist.group.WORLD, [me + 1] * size, [1, 2, 3]

    def hook(graph, ctx):
        (x,) = graph.find_nodes(op="call_function", target=aten.neg.default)
        new = [
            ctx.emit("all_gather", [x, x], like=group, dim=-1)[1],
            ctx.emit("reduce_scatter", x, like=group, op="sum", dim=1),
            ctx.emit("all_to_all", x, like=group, dim=-2),
            ctx.emit("all_to_all", x, like=group, dim=2, splits=(received, sent)),
        ]
        ctx.update(new[1], same_host=False)
        assert [dict(each.options) for each in ctx.collectives()].count({"same_host": False}) == 1
        ctx.replace(graph.output_node().args[0][1:], new)

    def program(x):
        shapes = (x.repeat(1, 1, size), x[:, ::size], x, x.repeat(1, 1, 2)[..., : sum(received)])
        return -x, *(each + n for n, each in enumerate(shapes, 1))

    compiled = disthooks.HookRegistry([hook, "default"]).compile(program)
    torch.manual_seed(me)
    for length in (6, 12):
        torch._dynamo.mark_dynamic(x := torch.randn(2, length, 6), 1)
        everyone = of_all_ranks(-x)
        expected = (
            torch.cat(everyone, -1),
            sum(everyone).chunk(size, 1)[me],
            torch.cat([each.chunk(size, 1)[me] for each in everyone], 1),
            torch.cat([each.split(sent, 2)[me] for each in everyone], 2),
        )
        torch.testing.assert_close(compiled(x)[1:], expected)
    assert graphs_compiled() == 1


def test_other_dimensions_than_the_first():
    on_ranks(other_dimensions, 3)


def in_two_steps(graph, ctx, pad=False):
    for part in ctx.parts("all_reduce"):
        x, size = part.input, part.collective.group_size
        if pad:
            x = ctx.call(lambda x, n: torch.cat([x, x.new_zeros(2 * n + -x.shape[0] % n)]), x, size)
        whole = ctx.emit("all_gather", ctx.emit("reduce_scatter", x, like=part), like=part)
        ctx.replace(part, ctx.call(aten.slice.Tensor, whole, 0, 0, ctx.sizes(part.input)[0]))


def padded(graph, ctx):
    in_two_steps(graph, ctx, pad=True)


class SumsBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(
        lambda ctx, gradient: all_reduce(gradient * torch.arange(len(gradient)))
    )


def uneven_lengths():
    compiled = disthooks.HookRegistry([padded]).compile(lambda x: all_reduce(x), dynamic=True)
    for length in (7, 8, 9, 12):
        assert compiled(torch.ones(length)).tolist() == [2] * length
    assert graphs_compiled() == 1

    hooks = disthooks.HookRegistry([in_two_steps])
    refusal = r"(?s)'in_two_steps'.*2 ranks divide.* is now 7\. Pad it to a multiple of 2"
    compiled = hooks.compile(lambda x: all_reduce(x), dynamic=True)
    for length in (6, 10):
        assert compiled(torch.ones(length)).tolist() == [2] * length
    assert graphs_compiled() == 2
    with pytest.raises(disthooks.PassError, match=refusal):
        compiled(torch.ones(7))

    compiled = hooks.compile(lambda x: SumsBackward.apply(x), dynamic=True)
    compiled(x := torch.ones(6, requires_grad=True)).backward(torch.ones(6))
    assert x.grad.tolist() == [0, 2, 4, 6, 8, 10]
    with pytest.raises(disthooks.PassError, match=refusal):
        compiled(torch.ones(7, requires_grad=True)).backward(torch.ones(7))

    compiled = hooks.compile(lambda x: all_reduce(x[x > 0]).sum(), fullgraph=True)
    assert [compiled(torch.arange(8.0) - n).item() for n in (1, 3)] == [42, 20]
    with pytest.raises(ValueError, match=r"2 ranks divide, but got the shape \[5\]"):
        compiled(torch.arange(8.0) - 2)


def test_a_symbolic_length_that_the_ranks_do_not_divide():
    on_ranks(uneven_lengths, 2)


def own_program(a, b, n):
    world = dist.group.WORLD
    sums = funcol.all_reduce_coalesced([a.T, b, n], "sum", world)
    copy = funcol.broadcast(a.T, 1, world)
    gathered = funcol.all_gather_into_tensor_coalesced([a, b], world)
    scattered = funcol.reduce_scatter_tensor_coalesced([a, b], "sum", [0, 0], world)
    moved = funcol.permute_tensor(b, [1, 2, 0], world)
    # Only the root has anything to send.
    empty = torch.zeros_like(b)
    both = [funcol.broadcast(b * k if dist.get_rank() == 2 else empty, 2, world) for k in (2, 3)]
    return [each + 1 for each in (*sums, copy, *gathered, scattered[1], moved, *both)]


def own_collectives():
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(6, 4), torch.randn(3), torch.randn(())
    expected = own_program(*inputs)
    for passes, options, count in (
        ("default", {}, 7),
        ("default,compress:codec=bf16", {"dynamic": True}, None),
        ("default", {"check_ranks": False}, 0),
        ("", {"check_ranks": False}, 0),
    ):
        seen, before = [], started()

        def look(graph, ctx, seen=seen):
            seen.extend((c.kind, c.root, c.group_rank, len(c.inputs)) for c in ctx.collectives())

        torch._dynamo.reset()
        hooks = disthooks.HookRegistry([look, passes], check_ranks=options.pop("check_ranks", True))
        torch.testing.assert_close(hooks.compile(own_program, **options)(*inputs), expected)
        kinds = [("all_reduce", None)] * 3 + [("broadcast", 1)] + [("all_gather", None)] * 2
        kinds += [("reduce_scatter", None)] * 2 + [("all_to_all", None)] + [("broadcast", 2)] * 2
        assert seen == [(*each, dist.get_rank(), 1) for each in kinds]
        assert count is None or started() - before == count


@cpu_only
def test_a_programs_own_broadcasts_permutes_and_coalesced_collectives():
    on_ranks(own_collectives, 3)


def own_disagreement(what):
    odd, world = dist.get_rank() == 1, dist.group.WORLD
    program = {
        "root": lambda x: funcol.broadcast(x, int(odd), world) + 1,
        "to": lambda x: funcol.permute_tensor(x, [1, 0] if odd else [0, 1], world) + 1,
        "parts": lambda x: funcol.all_reduce_coalesced(list(x.split(3 + odd)), "sum", world)[0] + 1,
    }[what]
    disthooks.HookRegistry().compile(program)(torch.ones(6))


@pytest.mark.parametrize("what", ["root", "to", "parts"])
def test_a_programs_own_are_checked(what):
    for outcome in outcomes(own_disagreement, 2, what):
        assert isinstance(outcome.error, comms.RankMismatchError), outcome


def pass_around(graph, ctx):
    for part in ctx.parts("all_gather"):
        moved = ctx.emit("permute", part.input, like=part, to=[1, 0])
        pieces = [part.input, moved][:: -1 if part.collective.group_rank else 1]
        ctx.replace(part, ctx.call(torch.cat, pieces))


class Copies(torch.nn.Module):
    def forward(self, x):
        return c10d.wait_tensor(c10d.broadcast(x, 1, "0")) + 1, all_gather(x * 2, 2) + 1


def recorded():
    x, hooks = torch.arange(4.0) + dist.get_rank(), disthooks.HookRegistry([pass_around, "default"])
    compiled = hooks.compile(Copies())
    for _ in range(3):
        torch.testing.assert_close(compiled(x), Copies()(x))


def test_dumps_replay_and_profiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DISTHOOKS_DUMP", dumps := str(tmp_path / "dumps"))
    monkeypatch.setenv("DISTHOOKS_PROFILE", profile := str(tmp_path / "profile"))
    on_ranks(recorded, 2)
    monkeypatch.delenv("DISTHOOKS_DUMP"), monkeypatch.delenv("DISTHOOKS_PROFILE")
    for command in ("report", "replay"):
        assert main([command, dumps]) == 0
        text = capsys.readouterr().out
        assert "ranks 0-1 agree on their collectives" in text
        assert "broadcast with root 1 float32[4]" in text
    assert main(["report", profile]) == 0
    text = capsys.readouterr().out
    assert "broadcast" in text and "permute" in text


def exported():
    x, hooks = torch.arange(4.0) + dist.get_rank(), disthooks.HookRegistry([pass_around, "default"])
    shapes = [{0: torch.export.Dim("rows", min=2)}]
    program = hooks.export(Copies(), (x,), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    loaded, before = torch.export.load(file), started()
    assert all(f"comms.{kind}" in str(loaded.graph) for kind in ("broadcast", "permute"))
    torch.testing.assert_close(loaded.module()(x.repeat(2)), Copies()(x.repeat(2)))
    assert started() - before == 2


def test_export():
    on_ranks(exported, 2)


def holding_groups():
    """Two groups of the same ranks give two graphs, and the first group finds its own again."""
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    for group, hits in ((first, 0), (second, 0), (first, 1)):
        compiled = hooked(
            "default", lambda ctx, xs, g=group: ctx.emit("broadcast", xs, like=g, root=1)
        )
        assert compiled(torch.full((2,), dist.get_rank()))[0].tolist() == [1, 1]
        assert cache_hits() == hits


def test_a_pass_that_holds_a_group_is_cached():
    on_ranks(holding_groups, 2)
