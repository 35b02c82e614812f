"""Collectives on ranks that share one GPU."""

import functools
import time

import pytest
import torch
import torch.distributed as dist

import comms
from comms import compat
from comms.job import state, teardown
from tests.gpu.helpers import join_over_nccl, on_ranks, over_nccl
from tests.helpers import CLUSTERS
from tests.ranks import test_hosts, test_transports
from tests.ranks.test_cuda_graphs import on_gpus


def test_hooked_collectives_replay_in_cuda_graphs():
    on_ranks(on_gpus, min(torch.cuda.device_count(), 2))  # Gloo's work cannot be recorded.


def test_collectives_over_nccl():
    programs = (test_transports.exact_collectives, test_transports.compressed_collectives)
    on_ranks(over_nccl, 3, *(functools.partial(each, ["same_host"]) for each in programs))


@pytest.mark.parametrize("hosts", CLUSTERS)
def test_the_route_between_hosts_over_nccl(hosts):
    on_ranks(over_nccl, hosts, test_hosts.compressed_collectives, test_hosts.each_byte_leaves_once)


def test_two_ranks_replay_in_cuda_graphs_over_nccl():
    on_ranks(over_nccl, 2, on_gpus)


def fail_behind_a_stuck_collective():
    """On rank 0, a kernel of our communicator is queued behind one of the user's that is stuck."""
    join_over_nccl()
    world, job, store = comms.init_comms(), state.current(), compat.default_store()
    comms.all_reduce(x := torch.ones(5000), codec="bf16")
    near = test_hosts.links().hierarchy.near
    for takes_part in (True, world.rank == 0):  # NCCL connects in the first round.
        torch.cuda.synchronize()
        if takes_part:
            dist.all_reduce(x)
            near.all_reduce([x], "sum", 0, 1).work.wait()
    if world.rank:
        store.wait(["rank 0 has left"])
    began = time.monotonic()
    with pytest.raises(MemoryError), world:
        raise MemoryError
    store.set("rank 0 has left", "")
    assert not job.teardown.is_stuck and time.monotonic() - began < teardown.DEADLINE


def test_a_rank_that_fails_aborts_all_its_communicators():
    on_ranks(fail_behind_a_stuck_collective, "aabb")
