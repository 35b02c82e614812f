"""The form that each built-in pass gives a graph, on a fake world of four."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from disthooks import HookRegistry, Instrument, data_parallel, pipeline
from disthooks.compat import inductor
from disthooks.driver.runner import Runner, Settings
from disthooks.graph import order
from disthooks.graph.collectives import find_collectives
from disthooks.testing import apply_passes
from launch.ring_all_gather import ring_all_gather
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    c10d,
    collectives,
    reduce_scatter,
)

pytestmark = pytest.mark.usefixtures("fake_groups")
A, B, C = (torch.ones(8, 8) for _ in range(3))


def after(passes, function, *inputs):
    return collectives(apply_passes(passes, function, *inputs).after)


def sizes(passes, function, *inputs):
    return [len(each.inputs) for each in after(passes, function, *inputs)]


def broadcast(x):
    return c10d.wait_tensor(c10d.broadcast(x, 0, "0"))


@torch.library.custom_op("tests::note", mutates_args=())
def note(x: torch.Tensor, number: int) -> None:
    pass


note.register_fake(lambda x, number: None)
torch.fx.node.has_side_effect(torch.ops.tests.note.default)


def fenced(a, b):
    first = all_reduce(a)
    note(a, 1)
    return first + all_reduce(b)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: (all_reduce(a), all_reduce(b.T), all_reduce(b[0])), [3]),
        (
            lambda a, b: (
                all_gather(a, 4),
                reduce_scatter(a, 4),
                all_gather(b, 4),
                reduce_scatter(b, 4),
            ),
            [2, 2],
        ),
        (
            lambda a, b: (
                all_reduce(a),
                all_reduce(b, "max"),
                all_reduce(b, group="pair"),
                all_reduce(b.long()),
            ),
            [1] * 4,
        ),
        (lambda a, b: (all_reduce(all_reduce(a) @ b), all_reduce(b)), [2, 1]),
        # Two buckets here would each need the other's result.
        (
            lambda a, b: (all_reduce(all_reduce(a), "max"), all_reduce(all_reduce(b, "max"))),
            [1, 2, 1],
        ),
        (lambda a, b: (all_to_all(a, [2] * 4, [2] * 4), all_to_all(b, [2] * 4, [2] * 4)), [1, 1]),
        (
            lambda a, b: (
                all_reduce(a),
                c10d.wait_tensor(c10d.broadcast(a, 0, "0")),
                all_reduce(b),
            ),
            [1, 1, 1],
        ),
        (lambda a, b: (c10d.wait_tensor(all_reduce(a)), all_reduce(b)), [2]),
        (fenced, [1, 1]),
        (lambda a, b: (broadcast(a), broadcast(b)), [1, 1]),
        (
            lambda a, b: list(map(c10d.wait_tensor, c10d.all_reduce_coalesced([a, b], "sum", "0"))),
            [2],
        ),
    ],
)
def test_bucket(function, expected):
    assert sizes("bucket", function, A, B) == expected


def test_bucket_size():
    inputs = [torch.ones(n << 8) for n in (400, 400, 400, 2000, 10)]
    buckets = sizes("bucket:max_mb=1", lambda *xs: [all_reduce(x) for x in xs], *inputs)
    assert buckets == [2, 1, 2]  # The last joins the third, past the one that fits no bucket.


class Sums(torch.nn.Module):
    """Its gradients have these sizes, in the order in which backward gives them."""

    def __init__(self, kib):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(n << 8) for n in reversed(kib))

    def forward(self, x):
        for weight in self.weights:
            x = (x * weight).sum()
        return x


@pytest.mark.parametrize(
    ("kib", "expected"),
    [
        ([128] * 23, [8, 8, 4, 2, 1]),
        ([128] * 8, [8]),  # All fit one bucket.
        ([512, 512, 512, 1, 1], [1, 1, 3]),  # A few small ones do not make a bucket.
    ],
)
@pytest.mark.slow
def test_buckets_of_gradients_get_smaller_towards_the_end(kib, expected):
    found = []

    def record(graph, ctx):
        found.extend(len(each.inputs) for each in ctx.collectives())

    hooks = HookRegistry("bucket:max_mb=1")
    hooks.register(record, after="bucket")
    model = data_parallel(Sums(kib))
    hooks.compile(model)(torch.ones(())).backward()
    assert found == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b, c: all_reduce(a) + all_reduce(b), 1),
        (
            lambda a, b, c: (
                (all_reduce(a).T + c + all_reduce(b)).flatten() + all_reduce(c.flatten())
            ),
            1,
        ),
        (lambda a, b, c: reduce_scatter(a, 4).view(16) + reduce_scatter(b.view(64), 4), 1),
        (lambda a, b, c: (all_gather(a, 4), all_gather(a, 4)), 1),
        (lambda a, b, c: all_reduce(a, group="lone"), 0),
        (lambda a, b, c: all_reduce(a, "max") + all_reduce(b, "max"), 2),
        (lambda a, b, c: all_reduce(a) + all_reduce(b, group="pair"), 2),
        (lambda a, b, c: all_reduce(a) + all_reduce(b[0]), 2),
        (lambda a, b, c: torch.add(all_reduce(a), all_reduce(b), alpha=2), 2),
        (lambda a, b, c: ((first := all_reduce(a)) + all_reduce(b), first), 2),
        (lambda a, b, c: reduce_scatter(a[:, :2], 4).T + reduce_scatter(b[:, :2], 4), 2),
        # On other ranks, the lone group's collective is a real one.
        (lambda a, b, c: all_reduce(all_reduce(a), group="lone") + all_reduce(b), 2),
        (lambda a, b, c: fenced(a, b), 2),
        # On the root, these may be broadcasts of different tensors, or of the first sum.
        (lambda a, b, c: (broadcast(a), broadcast(a)), 2),
        (lambda a, b, c: all_reduce(a) + broadcast(c) + all_reduce(b), 3),
    ],
)
def test_merge(function, expected):
    assert len(after("merge", function, A, B, C)) == expected


@pytest.mark.parametrize("name", ["merge", "bucket", "compress:codec=bf16", "same_host", "overlap"])
def test_each_collective_is_changed_or_has_a_reason(name):
    def program(a, b, big):
        untouchable = all_to_all(a.int(), [2] * 4, [2] * 4), all_reduce(b.double(), "max")
        lone, repeated = all_reduce(a, group="lone"), [all_gather(big, 4) for _ in range(2)]
        results = [
            broadcast(big),
            *untouchable,
            lone,
            *repeated,
            all_reduce(a) + all_reduce(b),
            all_reduce(a @ b),
        ]
        return all_reduce(sum(each.sum() for each in results))

    class Tally(Instrument):
        def before(self, graph, info):
            self.origins = {each.node: each._origins for each in find_collectives(graph)}

        def after(self, graph, info):
            same = [c for c in find_collectives(graph) if self.origins.get(c.node) == c._origins]
            alone = [c for c in same if not order.hides_behind_work(c.node, c.wait)]
            self.found = (sorted(map(repr, alone)), sorted(skip.what for skip in info.skipped))

    module = inductor.trace(program, [A, B, torch.ones(1 << 15)])
    steps = tuple(pipeline.parse(name))
    Runner(Settings(steps, (tally := Tally(),)), module.graph, "inference").stage("post")
    left_alone, explained = tally.found
    assert left_alone
    assert left_alone == explained


def generated_order(passes, function, *inputs):
    """What the generated code does: s(tart), w(ait), r(un both) and m(atmul)."""
    torch._dynamo.reset()
    _, (code,) = run_and_get_code(HookRegistry(passes).compile(function), *inputs)
    words = re.findall(
        r"= torch.ops.comms.(?:\w+\.(start)|(wait)|(?:all|reduce|permute)\w*)|kernels\.(mm)", code
    )
    return "".join("".join(word)[:1] or "r" for word in words)


def prefetch(x, *shards):
    for shard in shards:
        x = x @ all_gather(shard, 4)
    return x


@pytest.mark.parametrize("rows", [8, 4096])
def test_overlap_survives_into_the_generated_code(rows):
    x, shards = torch.ones(rows, 512), [torch.ones(128, 512) for _ in range(3)]
    assert generated_order("overlap:max_in_flight_mb=0", prefetch, x, *shards) == "rmrmrm"
    assert generated_order("overlap", prefetch, x, *shards) == "ssswmwmwm"
    assert generated_order("overlap:max_in_flight_mb=2", prefetch, x, *shards) == "sswmswmwm"

    def late(x, w):
        unrelated = x @ w @ w
        return unrelated, reduce_scatter(w @ w.T, 4)

    graph = apply_passes("overlap", late, x, torch.ones(512, 512)).after.graph
    steps = [str(node.target) for node in graph.nodes if re.search("mm|c10d", str(node.target))]
    assert [step.split(".")[1][0] for step in steps] == list("mrmmw")
    assert generated_order("overlap", late, x, torch.ones(512, 512)) == "msmmw"


def hops_first(x, w):
    pieces = [x]
    for _ in range(3):
        pieces.append(all_to_all(pieces[-1], [0, 0, 0, 8], [0, 8, 0, 0]))
    return [piece @ w for piece in reversed(pieces)]


@pytest.mark.parametrize("passes", ["overlap", "overlap:max_in_flight_mb=0", "default"])
def test_overlap_hides_each_hop_of_a_ring(passes):
    def gathers(x, w):
        return all_gather(x, 4) @ w.T

    assert generated_order(passes, hops_first, A, B) == "smwsmwsmwm"
    assert generated_order([ring_all_gather, passes], gathers, A, B) == "smwsmwsmwm"
    chained = generated_order(
        [ring_all_gather, passes], lambda x, w: gathers(gathers(x, w), w), A, B
    )
    assert chained == "smwsmwsmwm" * 2


def test_overlap_keeps_a_rings_work_behind_a_fence():
    def program(x, w):
        last = all_to_all(all_to_all(x, [2] * 4, [2] * 4), [2] * 4, [2] * 4)
        note(w, 1)
        return x @ w, last

    graph = apply_passes("overlap", program, A, B).after.graph
    assert [node.name for node in graph.nodes][-3:-1] == ["note", "mm"]


def test_overlap_crosses_no_fence_to_get_under_its_cap():
    def program(a, b):
        first, second = (c10d.all_reduce(x, "sum", "0") for x in (a, b))
        note(a, 1)
        return c10d.wait_tensor(first), c10d.wait_tensor(second)

    graph = apply_passes("overlap:max_in_flight_mb=0", program, A, B).after.graph
    assert [node.name for node in graph.nodes][-2] == "note"


def test_overlap_keeps_random_numbers_in_order():
    def program(a):
        first = torch.rand(3)
        return first, all_reduce(torch.rand(5) @ torch.ones(5, 5))

    graph = apply_passes("overlap", program, A).after.graph
    assert [node.args[0] for node in graph.nodes if node.target is torch.ops.aten.rand.default] == [
        [3],
        [5],
    ]


def test_a_buffer_is_overwritten_only_if_nothing_else_reads_it():
    def program(a, b):
        shared = a @ b
        return all_reduce(a @ a), all_reduce(a, "max"), all_reduce(shared, "min"), shared

    _, (code,) = run_and_get_code(HookRegistry().compile(program), A, B)
    assert re.findall(r"donated=(\d)", code) == ["1", "0", "0"]


def test_symbolic_sizes_add_no_recompile():
    def program(x, w):
        return all_reduce(x @ w) + all_reduce(x), all_reduce(w), all_reduce(w @ w), all_gather(x, 4)

    compiled = HookRegistry("default,compress:codec=bf16:min_kb=1").compile(program)
    for rows in (3, 1000, 17):
        x = torch.ones(rows, 8)
        torch._dynamo.mark_dynamic(x, 0)
        assert compiled(x, A)[3].shape == (4 * rows, 8)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_gather_is_reused_only_where_that_holds_no_memory():
    def at_once(x, shard):
        return x @ all_gather(shard, 4).T, x @ all_gather(shard, 4).T.relu()

    def much_later(x, shard):
        return (x @ all_gather(shard, 4).T).relu() @ all_gather(shard, 4)

    assert len(after("merge", at_once, A, B)) == 1
    assert len(after("merge", much_later, A, B)) == 2


def test_merge_leaves_two_parameters_with_one_gradient_apart():
    class Twins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (torch.nn.Parameter(torch.ones(8, 8)) for _ in range(2))

        def forward(self, x):
            return x @ (self.left + self.right)

    found, hooks = [], HookRegistry("merge")
    hooks.register(lambda graph, ctx: found.extend(ctx.collectives()), after="merge")
    hooks.compile(data_parallel(Twins()))(A).backward(A)
    assert len(found) == 2


@pytest.mark.parametrize(
    ("dtype", "op", "left"),
    [(torch.int64, "avg", 2), (torch.int64, "sum", 1), (torch.bfloat16, "avg", 1)],
)
def test_averages_of_integers_are_not_merged(dtype, op, left):
    def program(a, b):
        return all_reduce(a, op) + all_reduce(b, op)

    assert len(after("merge", program, A.to(dtype), B.to(dtype))) == left
