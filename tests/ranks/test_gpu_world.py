"""Joining and leaving a job of GPUs. The ranks are real, and their GPUs are stand-ins."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
from comms import compat
from tests.helpers import cpu_only, on_ranks, outcomes

pytestmark = cpu_only


def close_as_on_a_gpu(op):
    importlib.import_module("torch._inductor.cudagraph_trees")
    dist.destroy_process_group()
    world = comms.init_comms()
    world.device = torch.device("cuda")
    with contextlib.suppress(comms.RankMismatchError):
        comms.all_reduce(torch.ones(1), op if world.rank else "sum")
    calls = mock.Mock()
    calls.reset.side_effect = torch.compiler.reset
    calls.abort.side_effect = compat.abort_group
    torch.compiler.reset, compat.abort_group = calls.reset, calls.abort
    world.close()
    assert not dist.is_initialized()
    return [name for name, _, _ in calls.mock_calls]


@pytest.mark.parametrize(("op", "calls"), [("sum", ["reset"]), ("max", ["reset", "abort"])])
def test_closing_frees_cuda_graphs_first_and_waits_for_no_lost_collective(op, calls):
    assert on_ranks(close_as_on_a_gpu, 2, op) == [calls] * 2


def leave_as_on_a_gpu(error, adopt, in_finally):
    if not adopt:
        dist.destroy_process_group()
    world = comms.init_comms({"a": 1, "b": 2})
    world.device, calls = torch.device("cuda"), mock.Mock()
    with (
        mock.patch.object(compat, "abort_group", calls.abort),
        mock.patch.object(dist, "destroy_process_group", calls.destroy),
        pytest.raises(type(error)),
        contextlib.closing(world) if in_finally else world,
    ):
        raise error
    return {name for name, _, _ in calls.mock_calls}


def ways_of_leaving():
    ways = [
        (SystemExit(0), True, False),
        (GeneratorExit(), True, False),
        (StopIteration(), True, True),
        (SystemExit(3), True, False),
        (MemoryError(), True, False),
        (MemoryError(), True, True),
        (MemoryError(), False, False),
    ]
    return [leave_as_on_a_gpu(*way) for way in ways]


def test_a_rank_that_fails_waits_for_no_other_on_its_way_out():
    assert on_ranks(ways_of_leaving, 2) == [[{"destroy"}] * 3 + [{"abort"}] * 4] * 2


def join_with_gpus(uuids, backend, guesses=False):
    """`uuids` has, for each rank, the GPUs that it sees."""
    mine = uuids[dist.get_rank()]
    dist.destroy_process_group()
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(mine),
        "set_device": lambda index: None,
        "get_device_properties": lambda device: mock.Mock(uuid=mine[device.index]),
    }
    start, asked = dist.init_process_group, []

    def without_nccl(backend, device_id, **options):
        asked.extend([backend, str(device_id)] if device_id else [backend])
        start("cpu:gloo" if backend == "nccl" else backend, **options)

    nccl = {"is_nccl_available": lambda: True, "is_backend_available": lambda name: True}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(dist, init_process_group=without_nccl, **nccl),
        mock.patch.object(compat, "nccl_may_guess_its_gpu", lambda: guesses),
    ):
        world = comms.init_comms(backend=backend)
    assert comms.all_reduce(torch.ones(1), group=world.group("dp")) == len(uuids)
    return *asked, str(world.device)


@pytest.mark.parametrize(
    ("uuids", "backend", "indices"),
    [
        (["A", "A"], "cpu:gloo,cuda:gloo", [0, 0]),  # `make demo` with one GPU
        (["AB", "AB", "AB"], "cpu:gloo,cuda:gloo", [0, 1, 0]),  # Rank 1 shares with no one.
        (["A", "B"], "nccl", [0, 0]),  # A scheduler shows each rank its own.
        (["AB", "AB"], "nccl", [0, 1]),
    ],
)
def test_ranks_that_share_a_gpu_use_gloo(uuids, backend, indices, capfd):
    expected = [(backend, f"cuda:{index}") for index in indices]
    assert on_ranks(join_with_gpus, len(uuids), uuids, None) == expected
    assert capfd.readouterr().err.count("share a GPU") == (backend != "nccl")


def test_an_nccl_that_would_guess_its_gpu_is_told():
    told = [("nccl", "cuda:0", "cuda:0"), ("nccl", "cuda:1", "cuda:1")]
    assert on_ranks(join_with_gpus, 2, ["AB", "AB"], None, True) == told


def test_nccl_on_a_shared_gpu_is_refused_by_name():
    for outcome in outcomes(join_with_gpus, 2, ["A", "A"], "nccl"):
        assert "ranks 0-1 share a GPU, which NCCL refuses" in str(outcome.error)
