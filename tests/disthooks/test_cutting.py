"""The form that `chunk` and `sequence_parallel` give a graph, on a fake world of four."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import layer_norm

import comms
from disthooks import HookRegistry, pipeline
from disthooks.cli import main
from disthooks.compat import inductor
from disthooks.driver.runner import Runner, Settings
from tests.helpers import all_gather, all_reduce, all_to_all, collectives, reduce_scatter
from tests.tensor_parallel import Record

pytestmark = pytest.mark.usefixtures("fake_groups")
X, W = torch.ones(2, 8, 16), torch.ones(16, 16)
CHUNK = "chunk:min_kb=0:pieces=2"
_SHOWN = ("mm", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "wait", "cat")


def through(passes, module):
    steps = tuple(pipeline.in_order(pipeline.parse(passes)))
    Runner(Settings(steps, (record := Record(),)), module.graph, "inference").stage("post")
    return module, record


def outline(passes, function, *inputs):
    module, _ = through(passes, inductor.trace(function, inputs))
    names = (str(node.target).split(".")[1:2] for node in module.graph.nodes)
    return " ".join(word for name in names for word in _SHOWN if name and name[0].startswith(word))


def reasons(passes, function, *inputs):
    _, record = through(passes, inductor.trace(function, inputs))
    return record.reasons[passes.partition(":")[0]]


def norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True))


@pytest.mark.parametrize("more", ["", ",overlap"])
def test_pieces_are_carried_into_the_next_collective(more):
    def block(x, w):
        return all_reduce(norm(x + all_reduce(x @ w)) @ w)

    assert outline(CHUNK + more, block, X, W) == (
        "mm all_reduce mm all_reduce wait mm all_reduce wait mm all_reduce wait wait cat"
    )


def test_work_that_mixes_tokens_gets_them_joined():
    def block(x, w):
        return all_reduce((all_reduce(x) @ w).cumsum(1) @ w)

    assert outline(CHUNK, block, X, W) == (
        "all_reduce all_reduce wait mm wait mm cat mm all_reduce mm all_reduce wait wait cat"
    )


def test_a_matmul_that_no_piece_needs_hides_the_collective():
    def backward(x, w):
        return w @ w, all_reduce(x @ w) @ w

    assert outline(f"{CHUNK},overlap", backward, X, W).startswith(
        "mm all_reduce mm all_reduce mm wait mm wait mm"
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: all_reduce(x @ w, group="lone"), "one rank"),
        (lambda x, w: all_reduce((x @ w).flatten()), "no rows"),
        (lambda x, w: all_reduce(x[:1, :1] @ w), "a single row"),
        (lambda x, w: all_reduce(x.sin()), "no matmul is next"),
        (lambda x, w: w @ all_reduce(w), "no matmul is next"),
        (lambda x, w: all_reduce((x @ w).flip(1)), "no matmul is next"),
        (lambda x, w: (all_reduce(x @ w), w @ w), "overlap can hide it"),
    ],
)
def test_why_chunk_leaves_a_collective(function, reason):
    (given,) = reasons(CHUNK, function, X, W)
    assert reason in given


@pytest.mark.parametrize(
    ("function", "kb"),
    [
        (lambda x, w: all_reduce(x @ w), 1),
        (lambda x, w: reduce_scatter(x.view(16, 16) @ w, 4), 1),
        (lambda x, w: all_gather(x, 4) @ w, 4),
        (lambda x, w: all_to_all(x.view(16, 16), [4] * 4, [4] * 4) @ w, 1),
    ],
)
def test_min_kb(function, kb):
    assert reasons(f"chunk:min_kb={kb}", function, X, W) == []
    assert reasons(f"chunk:min_kb={kb + 0.1}", function, X, W) == ["it is smaller than min_kb"]


@pytest.mark.parametrize("option", ["pieces=1", "pieces=65", "pieces=2.5", "min_kb=-1"])
def test_bad_options(option):
    with pytest.raises(ValueError, match=option.partition("=")[0]):
        HookRegistry(f"chunk:{option}")


def test_the_residual_stream_stays_cut_between_blocks():
    def blocks(x, w):
        x = all_reduce(x)
        return layer_norm(x + all_reduce(norm(x) @ w), (16,), w[0], w[1]) @ w

    module, _ = through("sequence_parallel", inductor.trace(blocks, (X, W)))
    kinds = [each.kind for each in collectives(module) if each.op != "max"]
    assert kinds == ["reduce_scatter", "all_gather"] * 2
    roots = module.graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default)
    assert [each.meta["val"].shape for each in roots] == [(4, 1)] * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: norm(all_reduce(x, "max")), "no sum or average"),
        (lambda x: norm(all_reduce(x[:, :1])), "as in decoding"),
        (lambda x: norm(all_reduce(x[0, :3])), "fewer tokens"),
        (lambda x: (x - all_reduce(x)).square().sum(-1), "no norm follows"),
        (lambda x: (norm(y := all_reduce(x)), y.cumsum(1)), "needed whole"),
    ],
)
def test_why_sequence_parallel_leaves_an_all_reduce(function, reason):
    (given,) = reasons("sequence_parallel", function, X)
    assert reason in given


@pytest.mark.parametrize(
    ("passes", "advised"),
    [
        ("default", ["chunk", "sequence_parallel"]),
        ("default,sequence_parallel", ["chunk"]),
        ("default,chunk", []),
    ],
)
def test_the_report_recommends_them(passes, advised, tmp_path, capsys):
    hooks = HookRegistry(passes, dump_dir=tmp_path, check_ranks=False)
    hooks.compile(lambda x, w: all_reduce(x @ w) @ w)(torch.ones(1 << 14, 16), W)
    main(["report", str(tmp_path)])
    advice = capsys.readouterr().out.partition("Exposed")[2]
    assert [name for name in ("chunk", "sequence_parallel") if name in advice] == advised


def test_both_on_fake_cuda_tensors():
    def block(x, w):
        return norm(x + all_reduce(x @ w)) @ w

    with FakeTensorMode():
        inputs = (torch.empty(n, 2048, dtype=torch.bfloat16, device="cuda") for n in (1001, 2048))
        module = make_fx(block)(*inputs)
    _, record = through("default,sequence_parallel,chunk", module)
    assert record.counts["inference"]["chunked"] == 2
    values = (node.meta.get("val") for node in module.graph.nodes)
    assert all(each.is_cuda for each in values if isinstance(each, torch.Tensor))


def test_a_hook_may_have_the_name_of_a_pass_that_the_pipeline_lacks():
    def sequence_parallel(graph, ctx):
        ctx.count("own")

    hooks = HookRegistry(instruments=[record := Record()])
    hooks.register(sequence_parallel, after="bucket")
    hooks.compile(lambda x: layer_norm(all_reduce(x), (16,)))(X)
    assert record.counts["inference"]["own"] == 1
    assert "cut by tokens" not in record.counts["inference"]
    with pytest.raises(ValueError, match="twice"):
        HookRegistry(["sequence_parallel", sequence_parallel])


def halves(x):
    return torch.cat([x[: len(x) // 2], x[len(x) // 2 :]])


def padded(x):
    rows = 4 * comms.unknown_size((x.shape[0] + 3) // 4)
    return torch.cat([x, x.new_zeros(rows - x.shape[0], *x.shape[1:])]).narrow(0, 0, x.shape[0])


@pytest.mark.parametrize(("work", "graphs"), [(halves, 3), (padded, 1)])
def test_a_guard_that_call_adds_is_named(work, graphs, caplog):
    def rework(graph, ctx):
        (part,) = ctx.parts()
        ctx.replace(part, ctx.emit("all_reduce", ctx.call(work, part.input), like=part))

    hooks = HookRegistry([rework], instruments=[record := Record()], check_ranks=False)
    run = hooks.compile(lambda x: all_reduce(x) + 1, dynamic=True)
    for rows in (8, 7, 2):
        assert run(torch.ones(rows, 5)).shape == (rows, 5)
    assert len(record.graphs) == graphs
    assert ("the pass 'rework' has added the guard Eq(" in caplog.text) == (graphs > 1)


def test_arithmetic_on_a_size_that_a_later_guard_fixes():
    def pad_and_compare(graph, ctx):
        (part,) = ctx.parts()
        rows = ctx.call(
            lambda x: torch.nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 4)), part.input
        )
        total = ctx.emit("all_reduce", rows, like=part)
        ctx.count("two rows", bool(part.input.meta["val"].shape[0] == 2))
        ctx.replace(part, ctx.call(lambda x, n: x[:n], total, ctx.sizes(part.input)[0]))

    hooks = HookRegistry([pad_and_compare], check_ranks=False)
    assert hooks.compile(lambda x: all_reduce(x) + 1, dynamic=True)(X[0, :2]).shape == (2, 16)
