"""The calls that NCCL and FBGEMM's CUDA kernels get, held to the limits in their source.

Gloo carries them here, through the same `ProcessGroup` methods that reach NCCL.
"""

import contextlib
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comms
from comms import codecs, compat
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
            with self:  # A mode is off inside an op.
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if op.namespace == "c10d":
            # NCCL is given a pointer and a count. Its reduce-scatter does not even check.
            assert all(tensor.is_contiguous() for tensor in tensors), op
            assert len({tensor.dtype for tensor in tensors}) == 1, op
            assert tensors[0].dtype in NCCL_DTYPES, op
        if op.namespace == "fbgemm":
            (rows,) = tensors
            assert rows.is_contiguous(), op
            assert 0 < len(rows) <= codecs._MAX_ROWS, op
            assert (rows.dim(), rows.shape[1] % 4, rows.data_ptr() % 4) == (2, 0, 0), op
            assert rows.dtype in (torch.float32, torch.uint8), op
        self.seen.add(op.__name__.split(".")[0])
        return op(*args, **(kwargs or {}))


def as_on_nccl(program):
    compat.is_gloo = lambda group, device: False
    codecs._MAX_ROWS = 100
    with Limits() as limits:
        program(["backend"])
    return limits.seen


def odd_dtypes(routes):
    size = dist.get_world_size()
    x = torch.arange(2 * size) * (1 + 2j)
    assert torch.equal(run("all_reduce", [x], "sum")[0], size * x)
    assert torch.equal(run("reduce_scatter", [x], "sum")[0], size * x.chunk(size)[dist.get_rank()])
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
        assert len([name for name in seen if "Rowwise" in name]) == 4


def average_alone(routes):
    x = torch.randn(1000)
    assert torch.equal(run("reduce_scatter", [x], "avg")[0], x)


def test_a_reduce_scatter_over_one_rank_stays_away_from_nccl():
    assert on_ranks(as_on_nccl, 1, average_alone)[0].isdisjoint(COLLECTIVES)


def ddp_hook_on_a_stream():
    compat.is_gloo = lambda group, device: False
    os.environ["DISTHOOKS_SAME_HOST"] = "0"
    model = DistributedDataParallel(mlp(), bucket_cap_mb=0.05)
    state, hook = comms.ddp_hook("bf16")

    def leaves_no_step_for_later(state, bucket):
        future = hook(state, bucket)
        assert future.done()
        return future

    model.register_comm_hook(state, leaves_no_step_for_later)
    assert_trains(model, lambda x: model(x).backward(x), 0.005)


def test_the_ddp_hook_queues_all_its_steps_at_once():
    on_ranks(ddp_hook_on_a_stream, 3)


def close_as_on_a_gpu(op):
    importlib.import_module("torch._inductor.cudagraph_trees")
    dist.destroy_process_group()
    world = comms.init_comms()
    world.device = torch.device("cuda")
    with contextlib.suppress(comms.RankMismatchError):
        comms.all_reduce(torch.ones(1), op if world.rank else "sum")
    calls = mock.Mock()
    calls.reset.side_effect = torch.compiler.reset
    calls.abort.side_effect = compat.abort_all_groups
    torch.compiler.reset, compat.abort_all_groups = calls.reset, calls.abort
    world.close()
    assert not dist.is_initialized()
    return [name for name, _, _ in calls.mock_calls]


@pytest.mark.parametrize(("op", "calls"), [("sum", ["reset"]), ("max", ["reset", "abort"])])
def test_closing_frees_cuda_graphs_first_and_waits_for_no_lost_collective(op, calls):
    assert on_ranks(close_as_on_a_gpu, 2, op) == [calls] * 2
