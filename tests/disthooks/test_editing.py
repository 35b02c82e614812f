"""Adding and changing collectives through the context, on a fake world of four."""

import itertools
import operator
from collections import Counter

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import comms
from disthooks import HookRegistry, PassError, data_parallel, pipeline
from disthooks.compat import inductor
from disthooks.driver.runner import Runner, Settings
from disthooks.graph import order
from disthooks.testing import apply_passes
from tests.helpers import all_gather, all_reduce, all_to_all, c10d, collectives

pytestmark = pytest.mark.usefixtures("fake_groups")
aten = torch.ops.aten
X = torch.ones(8, 4)


def two(x):
    return all_reduce(x * 2), all_reduce(x * 3)


def after(passes, function=two, *inputs):
    return collectives(apply_passes(passes, function, *(inputs or [X])).after)


def behind(earlier, hook, function=two, then=""):
    """The collectives, when `hook` runs after the built-in pass `earlier`."""
    steps = [*pipeline.parse([earlier, then]), pipeline.make_step(hook, after=earlier)]
    module = inductor.trace(function, [X])
    Runner(
        Settings(tuple(pipeline.in_order(steps)), reproduce=False), module.graph, "inference"
    ).stage("post")
    return collectives(module)


def test_what_a_collective_tells():
    comms.init_comms({"dp": 2, "tp": 2})
    ours = comms.init_comms().group("tp").group_name
    theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")).get_group("a").group_name

    def program(x):
        sums = [all_reduce(x, group=group) for group in (ours, theirs, "pair")]
        return sums, all_to_all(x, [1, 2, 3, 4], [2] * 4)

    found = after("", program)
    assert [(each.group_name, each.group_size) for each in found] == [
        ("tp", 2), ("a", 2), ("pair", 2), ("0", 4),
    ]  # fmt: skip
    assert [each.splits for each in found[2:]] == [None, ((1, 2, 3, 4), (2, 2, 2, 2))]
    assert {(each.device.type, each.codec, each.parameters) for each in found} == {
        ("cpu", None, ())
    }


def parameters_seen(compile_model):
    seen, hooks = [], HookRegistry("bucket")
    hooks.register(
        lambda graph, ctx: seen.extend(c.parameters for c in ctx.collectives()), after="bucket"
    )
    blocks = [torch.nn.Sequential(torch.nn.Linear(4, n, bias=False)) for n in (4, 4, 2)]
    model = data_parallel(torch.nn.Sequential(*blocks))
    compile_model(hooks, model)(X).backward(X[:, :2])
    return seen


def test_parameters_have_full_names_unless_blocks_share_the_graph():
    whole = parameters_seen(lambda hooks, model: hooks.compile(model))
    assert whole == [("2.0.weight", "1.0.weight", "0.0.weight")]
    torch._dynamo.reset()
    apart = parameters_seen(lambda hooks, m: torch.nn.Sequential(*map(hooks.compile, m)))
    assert set(apart) == {("2.0.weight",), ("0.weight",)}


def test_emit_places_itself_and_takes_after_like():
    def add(graph, ctx):
        first, second = ctx.collectives()
        ctx.update(first, codec="bf16", same_host=True)
        late = ctx.emit("reduce_scatter", second.wait, like=first)
        largest = ctx.emit("all_reduce", first.input, like=first, op="max")
        gathered, _ = ctx.emit("all_gather", [late, largest], like=second)
        swapped = ctx.emit("all_to_all", gathered, like=second)
        assert [each.meta["val"].shape for each in (late, swapped)] == [(2, 4), (8, 4)]

    assert [(each.kind, each.op, each.codec, each._spec.route) for each in after(add)] == [
        ("all_reduce", "max", None, "same_host"),
        ("all_reduce", "sum", "bf16", "same_host"),
        ("all_reduce", "sum", None, "backend"),
        ("reduce_scatter", "sum", "bf16", "same_host"),
        ("all_gather", None, None, "backend"),
        ("all_to_all", None, None, "backend"),
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ctx, c: ctx.emit("allreduce", c.input, like=c), "did you mean 'all_reduce'"),
        (lambda ctx, c: ctx.emit("all_reduce", c.input, like=c, op="mean"), "strings sum, avg"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like=c, op="sum"), "takes no op"),
        (lambda ctx, c: ctx.emit("all_reduce", c.input, like=c.node), "expected a Collective"),
        (lambda ctx, c: ctx.emit("all_reduce", X, like=c), "takes nodes"),
        (lambda ctx, c: ctx.emit("all_reduce", [], like=c), "cannot carry 0"),
        (lambda ctx, c: ctx.emit("all_reduce", [c.input, half(ctx, c)], like=c), "one dtype"),
        (lambda ctx, c: ctx.emit("reduce_scatter", rows(ctx, c, 3), like=c), "4 ranks divide"),
        (lambda ctx, c: ctx.emit("all_to_all", c.input, like=c, splits=([1] * 4,) * 2), "send 4"),
        (lambda ctx, c: ctx.emit("broadcast", c.input, like=c), "needs root=.* 0 to 3, not None"),
        (lambda ctx, c: ctx.emit("broadcast", c.input, like="pair", root=2), "0 to 1, not 2"),
        (lambda ctx, c: ctx.emit("broadcast", c.input, like=c, root=0, op="sum"), "takes no op"),
        (lambda ctx, c: ctx.emit("permute", c.input, like=c), "needs to="),
        (lambda ctx, c: ctx.emit("permute", c.input, like=c, to=1), "a list that has each place"),
        (lambda ctx, c: ctx.emit("permute", c.input, like="pair", to=[1, 1]), "0 to 1 once"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like=c, root=0), "takes no root"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like=c, to=[0]), "takes no to="),
        (lambda ctx, c: ctx.emit("all_reduce", c.input, like=c, dim=1), "takes no dim"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like=c, dim=-3), "has no dim -3"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like=c, dim=None), "a whole number"),
        (lambda ctx, c: ctx.emit("all_to_all", narrow(ctx, c), like=c, dim=1), "in dimension 1"),
        (lambda ctx, c: ctx.update(c, codec="int9"), "no codec 'int9'"),
        (lambda ctx, c: (ctx.replace(c, c.input), ctx.update(c, alone=True)), "replaced already"),
        (lambda ctx, c: ctx.replace(c, rows(ctx, c, 4)), r"was float32\[8, 4\]"),
        (lambda ctx, c: ctx.call(torch.Tensor.add_, c.input, 1), "must not mutate"),
        (lambda ctx, c: ctx.emit("all_reduce", c.input, like="pair"), "no op for this all_reduce"),
        (lambda ctx, c: ctx.emit("all_gather", c.input, like="pear"), "did you mean 'pair'"),
        (lambda ctx, c: ctx.call(lambda x: x if x.sum() > 0 else -x, c.input), "use torch.where"),
        (lambda ctx, c: ctx.call(torch.sign, c.parts[0]), "such as part.input"),
        (lambda ctx, c: c.input + c.input, "A node is not a tensor"),
        (
            lambda ctx, c: ctx.emit(c.kind, ctx.call(torch.Tensor.char, c.input), like=c, op="avg"),
            "torch.int8 cannot be averaged",
        ),
        (lambda ctx, c: ctx.call(aten.mul_.Tensor, c.input, 2), "must not mutate"),
        (lambda ctx, c: ctx.replace(c.input, half(ctx, c)), "emit a new collective"),
        (lambda ctx, c: ctx.update(c, same_host="no"), "True or False"),
        (lambda ctx, c: (p := c.parts[0], ctx.replace(p, p.input), p.nbytes), "has been replaced"),
        (lambda ctx, c: ctx.call(torch.add, c.input, X), "not real tensors"),
        (lambda ctx, c: ctx.reorder([c.node]), "each of the graph's nodes once"),
        (lambda ctx, c: ctx.reorder(swapped(c.node, c.wait)), "which it depends on"),
    ],
)
def test_a_bad_edit_names_its_cause(edit, message):
    with pytest.raises(PassError, match=message):
        after(lambda graph, ctx: edit(ctx, ctx.collectives()[0]))


def half(ctx, collective):
    return ctx.call(aten._to_copy.default, collective.input, dtype=torch.half)


def rows(ctx, collective, count):
    return ctx.call(aten.slice.Tensor, collective.input, 0, 0, count)


def narrow(ctx, collective):
    return ctx.call(aten.slice.Tensor, collective.input, 1, 0, 3)


def swapped(one, other):
    return [{one: other, other: one}.get(node, node) for node in one.graph.nodes]


@pytest.mark.parametrize("dynamic", [False, True])
def test_call_takes_any_function_of_tensors(dynamic):
    def work(x, rows):
        mean, rest = x.softmax(0).mean(1, keepdim=True), x.half().T.reshape(rows, -1)
        return mean, torch.nn.functional.silu(rest)[:, :1]

    def whole(x):
        mean, rest = work(x, len(x))
        return (x + x) * mean + rest.float()

    def rebuild(graph, ctx):
        (old,) = graph.find_nodes(op="call_function", target=aten.sin.default)
        (x,) = old.all_input_nodes
        mean, rest = ctx.call(work, x, ctx.sizes(x)[0])
        scaled = ctx.call(operator.mul, ctx.call(aten.add, x, x), mean)
        rest = ctx.call(
            aten._to_copy.default, rest, dtype=torch.float32
        )  # Inductor refuses it raw.
        ctx.replace(old, ctx.call(torch.add, scaled, other=rest))

    compiled = HookRegistry([rebuild]).compile(lambda x: x.sin(), dynamic=dynamic)
    for x in (torch.randn(8, 4), torch.randn(6, 4))[: 1 + dynamic]:
        torch.testing.assert_close(compiled(x), whole(x), atol=2e-3, rtol=2e-3)


def test_emit_takes_the_root_and_the_targets_of_like():
    def add(graph, ctx):
        x = ctx.collectives()[0].input
        ctx.emit("broadcast", x, like="0", root=2)
        ctx.emit("permute", x, like="0", to=[1, 2, 3, 0])
        for each in ctx.collectives():
            ctx.emit(each.kind, x, like=each)

    found = Counter((c.kind, c.root, c.to) for c in after(add, all_reduce))
    assert found == {
        ("all_reduce", None, None): 2,
        ("broadcast", 2, None): 2,
        ("permute", None, (1, 2, 3, 0)): 2,
    }


def test_only_permutes_with_the_same_targets_are_joined():
    def add(graph, ctx):
        for part in ctx.parts():
            moved = [ctx.emit("permute", part.input, like="pair", to=t) for t in ([1, 0], [0, 1])]
            ctx.replace(part, ctx.call(torch.add, *moved))

    found = after([add, "merge,bucket"])
    assert sorted((c.to, len(c.inputs)) for c in found) == [((0, 1), 2), ((1, 0), 2)]


@pytest.mark.parametrize(
    ("length", "guards"),
    [
        (lambda n: n, 1),
        (lambda n: n + -n % 2, 1),
        (lambda n: 4 * n, 0),
        (lambda n: n + -n % 4, 0),
        (lambda n: n + (4 - n % 4) % 4, 0),
        (lambda n: n + 8 - n % 8, 0),
        (lambda n: (n + 3) // 4 * 4, 0),
    ],
)
@pytest.mark.parametrize(("kind", "op"), [("reduce_scatter", "sum"), ("all_to_all", None)])
def test_only_a_length_that_may_not_divide_gets_a_guard(length, guards, kind, op):
    class Done(Exception):
        pass

    def scatter(graph, ctx):
        x = ctx.call(lambda x: x.new_ones(3, length(x.shape[0]), 5), ctx.parts()[0].input)
        known = x.meta["val"].fake_mode.shape_env.guards
        before = len(known)
        ctx.emit(kind, x, like="0", op=op, dim=1)
        raise Done(f"{len(known) - before} guards: {[each.expr for each in known[before:]]}")

    with pytest.raises(PassError, match=f"Done: {guards} guards"):
        HookRegistry([scatter]).compile(all_reduce, dynamic=True)(torch.ones(12))


@pytest.mark.parametrize(
    "collective",
    [
        lambda x: c10d.broadcast(x, 0, "0"),
        lambda x: c10d.all_reduce_coalesced([x], "sum", "0")[0],
    ],
)
def test_readers_of_a_result_keep_the_strides_that_were_traced(collective):
    graph = apply_passes("same_host", lambda x: c10d.wait_tensor(collective(x.T)), X).after.graph
    assert "comms" in str(graph)
    assert graph.output_node().args[0][0].meta["val"].stride() == X.T.stride()


def test_a_collective_that_a_hook_has_coalesced_stays_so():
    def coalesce(graph, ctx):
        parts = ctx.parts()
        with graph.inserting_before(graph.output_node()):
            inputs = [part.input for part in parts]
            both = graph.call_function(c10d.all_reduce_coalesced.default, (inputs, "sum", "0"))
            picks = [graph.call_function(operator.getitem, (both, index)) for index in (0, 1)]
            waits = [graph.call_function(c10d.wait_tensor.default, (each,)) for each in picks]
        ctx.replace(parts, waits)

    assert "all_reduce_coalesced" in apply_passes([coalesce, "default"], two, X).after.code


def test_reorder_crosses_no_fence():
    def mutate(x, y):
        x.add_(1)
        return y * 2

    def delay(graph, ctx):
        (fence,) = filter(ctx.is_fence, graph.nodes)
        ctx.reorder(swapped(fence.prev, fence))

    with pytest.raises(PassError, match="one of them has an effect"):
        apply_passes(delay, mutate, X.clone(), X)


def test_later_passes_respect_an_update():
    def program(x):
        return [all_reduce(x * n) for n in range(2, 7)]

    def choose(graph, ctx):
        exact, apart, remote, *_ = ctx.collectives()
        ctx.update(exact, codec=None)
        ctx.update(apart, alone=True)
        ctx.update(remote, same_host=False)

    found = after([choose, "default,compress:codec=bf16:min_kb=0"], program)
    assert [(len(each.inputs), each.codec, each._spec.route) for each in found] == [
        (1, None, "same_host"),
        (1, "bf16", "same_host"),
        (1, "bf16", "backend"),
        (2, "bf16", "same_host"),
    ]


def test_updating_a_part_leaves_the_rest_of_its_bucket_exact():
    def encode(graph, ctx):
        ctx.update(ctx.parts()[0], codec="bf16")

    for found in (after([encode, "bucket"]), behind("bucket", encode)):
        assert [(each._origin.indices, each.codec) for each in found] == [
            ((0,), "bf16"),
            ((1,), None),
        ]


def in_halves(graph, ctx):
    part = ctx.parts()[0]
    halves = [ctx.call(aten.slice.Tensor, part.input, 0, at, at + 4) for at in (0, 4)]
    sums = [ctx.emit("all_reduce", each, like=part.collective) for each in halves]
    ctx.replace(part.result, ctx.call(aten.cat.default, sums))


def test_a_split_is_neither_undone_nor_blamed_on_later_passes():
    def uneven(graph, ctx):
        part = ctx.parts()[0]
        pieces = [ctx.call(aten.slice.Tensor, part.input, 0, *at) for at in ((0, 3), (3, 8))]
        sums = [ctx.emit("all_reduce", each, like=part.collective) for each in pieces]
        ctx.replace(part.result, ctx.call(aten.cat.default, sums))

    found = after([uneven, lambda graph, ctx: None, "merge,bucket,overlap"])
    assert [(each.nbytes, each._origin.changed_by, each._origin.notes) for each in found] == [
        (48, ("uneven",), ("piece 1",)),
        (80, ("uneven",), ("piece 2",)),
        (128, (), ()),
    ]


def test_a_helper_collective_is_no_split():
    def rescale(graph, ctx):
        for part in ctx.parts():
            scale = ctx.emit("all_reduce", ctx.call(torch.abs, part.input), like=part)
            ctx.update(scale, codec=None)
            total = ctx.emit("all_reduce", ctx.call(torch.div, part.input, scale), like=part)
            ctx.replace(part, ctx.call(torch.mul, total, scale))

    found = after([rescale, "bucket,compress:codec=bf16:min_kb=0"])
    assert [(len(each.inputs), each.codec) for each in found] == [(2, None), (2, "bf16")]


def test_a_pass_does_the_same_after_bucket():
    for found in (after([in_halves, "bucket"]), behind("bucket", in_halves)):
        assert [(each.nbytes, each._origin.indices) for each in found] == [
            (64, (0,)), (64, (0,)), (128, (1,)),
        ]  # fmt: skip


def test_a_pass_that_expects_one_tensor_is_told_what_to_change(caplog):
    def double(graph, ctx):
        for each in ctx.collectives():
            with graph.inserting_after(each.wait):
                graph.call_function(aten.mul.Tensor, (each.wait, 2))

    assert len(after([double, "bucket"])) == 1
    with pytest.raises(PassError, match=r'(?s)gives a list of results.*`parts`.*before="bucket"'):
        behind("bucket", double)
    behind("bucket", lambda graph, ctx: ctx.collectives()[0].input)
    assert "saw only the first of its tensors" in caplog.text


@pytest.mark.parametrize("change", [half, lambda ctx, c: rows(ctx, c, 4)])
def test_an_input_of_a_bucket_cannot_change_its_type(change):
    def by_hand(graph, ctx):
        (bucket,) = ctx.collectives()
        bucket.node.replace_input_with(bucket.input, change(ctx, bucket))

    with pytest.raises(PassError, match=r"gives float32\[8, 4\], but its input"):
        behind("bucket", by_hand)


def test_replacing_a_node_erases_only_what_it_alone_needed():
    def program(x):
        shared = all_reduce(x @ x.T)
        return (all_reduce(x.T @ x).sum() + shared).relu(), shared

    def cut(graph, ctx):
        (relu,) = graph.find_nodes(op="call_function", target=aten.relu.default)
        ctx.replace(relu, ctx.parts()[0].result)

    graph = apply_passes(cut, program, X).after.graph
    assert [node.name for node in graph.nodes][1:-1] == [
        "permute",
        "mm",
        "all_reduce",
        "wait_tensor",
    ]


def test_independent_sets():
    def program(x):
        return all_reduce(all_reduce(x) * 2), all_gather(x, 4)

    def look(graph, ctx):
        first, second, third = found = ctx.collectives()
        assert ctx.independent(found) == [[first, third], [second]]
        assert ctx.predecessors(first.wait) == [first.node]

    assert len(after(look, program)) == 3


def test_move_and_depends_survey_the_graph_once(monkeypatch):
    surveys, survey = [], order.Dependencies._survey

    def program(x):
        return [all_reduce(x * n) for n in range(2, 22)]

    def reverse(graph, ctx):
        monkeypatch.setattr(order.Dependencies, "_survey", lambda s: surveys.append(survey(s)))
        monkeypatch.delattr(order.Dependencies, "edges")
        found = ctx.collectives()
        for earlier, later in itertools.pairwise(found):
            assert not ctx.depends(later, earlier)
            ctx.move(later, before=earlier)

    assert [each._origin.indices[0] for each in after(reverse, program)] == [*range(20)][::-1]
    assert len(surveys) == 1


def test_a_built_in_pass_is_validated_like_any_other(monkeypatch):
    def impatient(self, graph, ctx):
        first = ctx.collectives()[0]
        first.wait.replace_all_uses_with(first.node)

    monkeypatch.setattr(pipeline.Overlap, "apply", impatient)
    with pytest.raises(PassError, match=r"'overlap'.*only its wait may read it"):
        after("overlap")
