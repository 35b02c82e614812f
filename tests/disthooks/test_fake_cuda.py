import re

import pytest
import torch
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from comms.spec import parse_spec
from disthooks import pipeline
from disthooks.compat import tracing
from disthooks.compat.tracing import fake_world
from disthooks.driver.runner import Runner, Settings
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    collectives,
    needs_fbgemm,
    reduce_scatter,
)


@needs_fbgemm
@pytest.mark.parametrize("size", [8, 64])
def test_every_pass_on_fake_cuda_tensors(size):
    def program(x, *weights):
        gathered = [all_gather(weight, size) for weight in weights]
        y = all_reduce(x @ gathered[0]) + all_reduce(x @ gathered[1])
        return reduce_scatter(y, size), all_to_all(x, [64 // size] * size, [64 // size] * size)

    with fake_world(1, size, {}):
        with FakeTensorMode():
            # 8 MiB each once gathered: too large for a CPU's bucket, and not for a GPU's.
            shapes = [(64, 2048), *[(2048 // size, 2048)] * 2]
            module = make_fx(program)(
                *(torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
            )
        runner = Runner(
            Settings(tuple(pipeline.in_order(pipeline.parse("default,compress")))),
            module.graph,
            "inference",
        )
        runner.stage("post")
        found = [
            (each.kind, len(each.inputs), each._spec.codec, each._spec.device)
            for each in collectives(module)
        ]
        runner.finish()
    kinds = {"all_gather": 2, "all_reduce": 1, "reduce_scatter": 1, "all_to_all": 1}
    assert found == [(kind, count, "int8", "cuda") for kind, count in kinds.items()]
    work = [node for node in module.graph.nodes if node.op == "call_function"]
    # Only the check, which comes first, must stay out of a CUDA graph.
    assert [
        node for node in work if torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ())
    ] == work[:1]
    assert all(
        value.is_cuda
        for node in work[1:]
        for value in torch.utils._pytree.tree_leaves(node.meta["val"])
    )


def finished(program, passes="default", check_ranks=True, symbolic=False, **options):
    with fake_world(1, 8, {}), config.patch({"triton.cudagraphs": True, **options}):
        with tracing.new_fake_mode() as mode:
            rows = tracing.new_symbol(mode) if symbolic else 64
            module = make_fx(program)(*(torch.empty(n, 64, device="cuda") for n in (rows, 64)))
        settings = Settings(tuple(pipeline.in_order(pipeline.parse(passes))), (), None, check_ranks)
        runner = Runner(settings, module.graph, "inference")
        runner.stage("post")
        runner.finish()
    return [node for node in module.graph.nodes if node.op == "call_function"]


def overlappable(x, w):
    return all_reduce(x), w @ w


def through_the_host(x, w):
    return all_reduce(x), torch.ops.aten._to_copy(w @ w, device=torch.device("cpu"))


def names(nodes):
    return [str(node.target) for node in nodes if re.search("comms|c10d|mm", str(node.target))]


def test_under_cuda_graphs_collectives_overlap_and_avoid_the_custom_all_reduce(caplog):
    nodes = finished(overlappable)
    assert names(nodes)[1:] == ["comms.all_reduce.start", "aten.mm.default", "comms.wait.default"]
    assert parse_spec(nodes[1].args[1]).recorded
    assert not caplog.text


@pytest.mark.parametrize(
    ("program", "options", "warning"),
    [
        (through_the_host, {}, "aten._to_copy.default cuts a CUDA graph"),
        (overlappable, {"custom_should_partition_ops": ["aten::mm"]}, "aten.mm.default cuts"),
        (overlappable, {"symbolic": True}, "a collective that is symbolic"),
    ],
)
def test_a_cut_ends_the_overlap_and_says_so(program, options, warning, caplog):
    assert names(finished(program, **options))[1:] == [
        "comms.all_reduce.default",
        "aten.mm.default",
    ]
    assert warning in caplog.text


def test_a_cut_also_ends_the_overlap_of_pytorchs_own_ops():
    assert "wait_tensor" in names(finished(through_the_host, "overlap", check_ranks=False))[1]


def test_losing_cuda_graphs_altogether_is_not_silent(caplog):
    finished(overlappable, check_ranks=False, graph_partition=False)
    assert not caplog.text
    finished(overlappable, graph_partition=False)
    assert "graph_partition = True" in caplog.text
