import os

import pytest
import torch
import torch.distributed as dist

import comms
from comms import PeerError, RankMismatchError
from comms.job import state
from tests.helpers import cpu_only, on_ranks, outcomes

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
        assert state.current().timeout == 1800  # the adopted group's own
    with comms.init_comms({"a": 1, "b": 2}, timeout=77) as world:
        assert comms.compat.timeout_of(world.group("a")) == state.current().timeout == 77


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
