"""The calls that NCCL gets, held to the limits in its source.

Gloo carries them here, through the same `ProcessGroup` methods that reach NCCL.
"""

import contextlib
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comms
import disthooks
from comms import compat
from comms.codecs import CODECS, kernels_for
from comms.dispatch import eager
from comms.transport.backend import Backend
from disthooks.parallel import gradients
from tests.helpers import cpu_only, needs_fbgemm, on_ranks, relative_error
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


class Streams:
    """Stands in for `torch.cuda`, and notes what is queued on which stream."""

    def __init__(self):
        self.log, self.current = [], "compute"

    def note(self, what):
        self.log.append(f"{self.current}: {what}")

    def current_stream(self, device=None):
        return self.current

    def Stream(self, priority):
        return mock.Mock(wait_stream=lambda other: self.log.append(f"side: follow {other}"))

    def Event(self):
        return mock.Mock(
            record=lambda: self.note("record"),
            wait=lambda stream: self.log.append(f"{stream}: wait event"),
        )

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = "side"
        yield
        self.current = "compute"

    def watch(self, owner, name):
        real = getattr(owner, name)

        def noted(*args, **kwargs):
            self.note(name)
            return real(*args, **kwargs)

        setattr(owner, name, noted)


def what_is_queued():
    take_gloo_for_nccl()
    os.environ["DISTHOOKS_SAME_HOST"] = "0"
    x, streams = torch.randn(5000, generator=torch.Generator().manual_seed(0)), Streams()
    kernels = kernels_for(CODECS["int8"], x)
    for owner, names in (
        (kernels, ["encode", "recode", "decode"]),
        (Backend, ["all_to_all_into", "all_gather_into"]),
        (dist.Work, ["wait"]),
    ):
        for name in names:
            streams.watch(owner, name)
    with mock.patch("torch.get_device_module", return_value=streams):
        pending = eager.call_for(x, "avg", None, "int8").pending([x])
        at_start, streams.log = streams.log, []
        assert relative_error(pending.result()[0], x) < 0.015
    return at_start, streams.log


@needs_fbgemm
def test_both_hops_are_queued_at_the_start_and_the_wait_is_one_event():
    hops = ["follow compute", "wait", "recode", "all_gather_into", "wait", "record"]
    at_start = ["compute: encode", "compute: all_to_all_into", *(f"side: {each}" for each in hops)]
    at_wait = ["compute: wait event", "compute: decode"]
    assert on_ranks(what_is_queued, 3) == [(at_start, at_wait)] * 3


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


def ddp_hook_on_a_stream():
    take_gloo_for_nccl()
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
