import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from disthooks import pipeline
from disthooks.compat.tracing import fake_world
from disthooks.runner import Run, Settings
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
        run = Run(
            Settings(tuple(pipeline.in_order(pipeline.parse("default,compress")))),
            module.graph,
            "inference",
        )
        run.stage("post")
        found = [
            (each.kind, len(each.inputs), each._spec.codec, each._spec.device)
            for each in collectives(module)
        ]
        run.seal()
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
