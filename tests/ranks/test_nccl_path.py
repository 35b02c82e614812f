"""The calls that NCCL gets, held to the limits in its source.

Gloo carries them here, through the same `ProcessGroup` methods that reach NCCL.
"""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comms
import disthooks
from comms import compat
from disthooks.parallel.replicated import gradients
from tests.helpers import cpu_only, needs_fbgemm, on_ranks
from tests.ranks.test_stack import assert_trains, mlp
from tests.ranks.test_transports import compressed_collectives, exact_collectives, run

pytestmark = cpu_only
NCCL_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
COLLECTIVES = {"allreduce_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"}


class Limits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "comms":
            with self, enable_reentrant_dispatch():  # A mode is off inside an op.
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if op.namespace == "c10d":
            # NCCL is given a pointer and a count. Its reduce-scatter does not even check.
            assert all(tensor.is_contiguous() for tensor in tensors), op
            assert len({tensor.dtype for tensor in tensors}) == 1, op
            assert tensors[0].dtype in NCCL_DTYPES, op
            # NVLink SHARP refuses NCCL's own average.
            ops = (
                arg for arg in args if isinstance(arg, torch.ScriptObject) and arg._has_method("op")
            )
            assert all(each.op() != int(dist.ReduceOp.AVG) for each in ops), op
        self.seen.add(op.__name__.split(".")[0])
        return op(*args, **(kwargs or {}))


def take_gloo_for_nccl():
    compat.is_gloo = lambda group, device: False
    compat.is_nccl = lambda group, device: True


def as_on_nccl(program):
    take_gloo_for_nccl()
    with Limits() as limits:
        program(["backend"])
    return limits.seen


def odd_dtypes(routes):
    size = dist.get_world_size()
    x = torch.arange(2 * size) * (1 + 2j)
    assert torch.equal(run("all_reduce", [x], "sum")[0], size * x)
    assert torch.equal(run("reduce_scatter", [x], "sum")[0], size * x.chunk(size)[dist.get_rank()])
    assert run("all_reduce", [torch.tensor(48000.0).half()], "avg") == [48000]
    with pytest.raises(ValueError, match="not by 'product'"):
        comms.all_reduce(x, "product")
    for dtype in (torch.int16, torch.float8_e4m3fn, torch.complex64):
        x = torch.arange(size).to(dtype)
        assert run("all_gather", [x])[0].tolist() == x.tolist() * size
        (swapped,) = run("all_to_all", [x], splits=[1] * 2 * size)
        assert swapped.tolist() == [dist.get_rank()] * size


@pytest.mark.parametrize("program", [exact_collectives, odd_dtypes])
def test_exact_collectives(program):
    for seen in on_ranks(as_on_nccl, 3, program):
        assert seen >= COLLECTIVES


@needs_fbgemm
@pytest.mark.parametrize("size", [2, 3])
def test_compressed_collectives(size):
    for seen in on_ranks(as_on_nccl, size, compressed_collectives):
        assert seen >= {"alltoall_base_", "_allgather_base_"}


def average_alone(routes):
    x = torch.randn(1000)
    assert torch.equal(run("reduce_scatter", [x], "avg")[0], x)


def test_a_reduce_scatter_over_one_rank_stays_away_from_nccl():
    assert on_ranks(as_on_nccl, 1, average_alone)[0].isdisjoint(COLLECTIVES)


def scaled_in_the_graph(passes, check_ranks):
    take_gloo_for_nccl()
    gradients._scales_freely = lambda spec: False  # as on a GPU
    os.environ["DISTHOOKS_SAME_HOST"] = "0"
    model = disthooks.data_parallel(mlp())
    compiled = disthooks.HookRegistry(passes, check_ranks=check_ranks).compile(model)
    _, code = run_and_get_code(assert_trains, model, lambda x: compiled(x).backward(x), 1e-5)
    return set(re.findall(r"(?:op=|all_reduce_?\.default\(.*')(sum|avg)", "".join(code)))


@pytest.mark.parametrize(("passes", "check_ranks"), [("default", True), ("", False)])
def test_a_gpus_gradients_are_scaled_and_then_summed(passes, check_ranks):
    assert on_ranks(scaled_in_the_graph, 3, passes, check_ranks) == [{"sum"}] * 3
