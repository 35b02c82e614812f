import os
import time

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms import PeerError, RankMismatchError
from comms.agreement import status
from comms.dispatch.communicator import communicator_for
from comms.job import state
from tests.helpers import cpu_only, messages_logged, on_ranks, outcomes

pytestmark = cpu_only


def own_world():
    dist.destroy_process_group()
    with comms.init_comms({"dp": -1, "tp": 2, "pp": 1}) as world:
        assert comms.init_comms() is world is comms.init_comms({"dp": 2, "tp": 2, "pp": 1})
        with pytest.raises(ValueError, match="already made the mesh"):
            comms.init_comms({"tp": 2, "dp": 2, "pp": 1})
        assert world.mesh["tp"].size() == 2
        members = dist.get_process_group_ranks(world.group("dp"))
    assert not dist.is_initialized()
    with comms.init_comms() as second:
        assert comms.all_reduce(torch.ones(1), group=second.group("dp")) == 4
    return world.rank, world.local_rank, world.size, members


def test_a_mesh_and_a_second_world():
    assert on_ranks(own_world, 4) == [
        (rank, rank, 4, [rank % 2, rank % 2 + 2]) for rank in range(4)
    ]


def adopt():
    theirs = dist.new_group()
    with comms.init_comms({"a": 2, "b": 1}) as world:
        ours = world.group("b")
    dist.all_reduce(total := torch.ones(1), group=theirs)
    return float(total), ours in dist.distributed_c10d._world.pg_names


def test_only_its_own_groups_are_destroyed():
    assert on_ranks(adopt, 2) == [(2, False)] * 2


def timeouts():
    with comms.init_comms():
        assert communicator_for("0").timeout == 1800  # the adopted group's own
    with comms.init_comms({"a": 1, "b": 2}, timeout=77) as world:
        assert comms.compat.timeout_of(world.group("a")) == communicator_for("0").timeout == 77


def test_the_timeout_reaches_every_group():
    on_ranks(timeouts, 2)


def different_meshes():
    comms.init_comms({"dp": 1, "tp": 3} if dist.get_rank() == 2 else None)


def test_ranks_ask_for_different_meshes():
    for outcome in outcomes(different_meshes, 3):
        assert isinstance(outcome.error, RankMismatchError)
        assert "ranks 0-1  {'dp': 3}\n  rank 2     {'dp': 1, 'tp': 3}" in str(outcome.error)


def one_never_joins():
    dist.destroy_process_group()
    if os.environ["RANK"] != "1":
        comms.init_comms(timeout=2)


def test_a_rank_that_never_joins_is_named():
    for outcome in outcomes(one_never_joins, 3)[::2]:
        assert isinstance(outcome.error, PeerError)
        assert outcome.error.ranks == [1]
        assert "rank 1 of 3 never joined" in str(outcome.error)


def one_joins_late():
    status.LONG_WAIT = 1.0
    time.sleep(3 * (dist.get_rank() == 1))
    with messages_logged() as messages, comms.init_comms():
        return messages


def test_a_rank_that_is_late_to_join_is_named_once():
    logged = [each for own in on_ranks(one_joins_late, 3) for each in own]
    assert logged == ["disthooks: init_comms is still waiting for rank 1"]


class SmallStore(dist.Store):
    """Has the methods of PyTorch's store for etcd."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)

    def check(self, keys):
        return self.inner.check(keys)


class StoreWithoutClone(SmallStore):
    def compare_set(self, key, expected, value):
        return self.inner.compare_set(key, expected, value)


def on_a_store(kind):
    rank, size = dist.get_rank(), dist.get_world_size()
    store = kind(dist.PrefixStore("own", comms.compat.default_store()))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    with messages_logged() as warnings, comms.init_comms():
        assert comms.all_reduce(torch.ones(1)) == size
        assert comms.all_reduce(torch.ones(5000), codec="bf16").eq(size).all()
        model = disthooks.data_parallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        assert next(model.parameters()).grad.item() == pytest.approx((size - 1) / 2)
        if kind is StoreWithoutClone:
            state.current().monitor.store.delete("a key")
            with pytest.raises(RankMismatchError):
                comms.all_reduce(torch.ones(1), "max" if rank else "sum")
    return sum("ranks are not checked" in each for each in warnings)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_are_checked_through_a_store_without_clone(size):
    assert on_ranks(on_a_store, size, StoreWithoutClone) == [0] * size


@pytest.mark.parametrize("size", [2, 3])
def test_a_job_runs_unchecked_on_a_store_like_etcds(size):
    assert on_ranks(on_a_store, size, SmallStore) == [1] * size


def install_before_the_group():
    rank, size, store = dist.get_rank(), dist.get_world_size(), comms.compat.default_store()
    dist.destroy_process_group()

    def begins_a_job(name):
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(name, store), rank=rank, world_size=size
        )
        job = state.latest
        is_monitored = bool(job and job.is_monitored())
        dist.barrier()
        dist.destroy_process_group()
        return is_monitored

    with disthooks.HookRegistry().install():
        begun = [begins_a_job("first"), begins_a_job("second")]
    return [*begun, begins_a_job("third")]


def test_installed_hooks_join_each_default_group_as_it_is_made():
    assert on_ranks(install_before_the_group, 3) == [[True, True, False]] * 3
