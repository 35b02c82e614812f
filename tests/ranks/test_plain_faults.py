"""Plain collectives where ranks disagree, die, leave or time out."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import comms
from comms import PeerError, RankMismatchError, compat
from comms.agreement import monitor
from comms.agreement.diagnosis import Verdict
from comms.job import state
from tests.helpers import as_under_run, cpu_only, on_ranks, outcomes
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


def disagree(how):
    as_under_run()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    group = mesh.get_group()
    for step in range(4):
        odd, x = step == 2 and dist.get_rank() == 1, torch.ones(4)
        if how == "op":
            dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, group)
        elif how == "root":
            dist.broadcast(x, int(odd), group)
        elif how == "parts":
            group.allreduce_coalesced([x[: 1 + odd], x[1 + odd :]]).wait()
        elif how == "size":
            dist.all_reduce(x[: 4 - odd], group=group, async_op=True).wait()
        elif how == "bools":
            dist.all_reduce(x > 0, dist.ReduceOp.MIN if odd else dist.ReduceOp.MAX, group)
        elif how == "splits":
            dist.all_to_all_single(x.clone(), x, [2, 2], [2 - odd, 2 + odd], group)
        elif not odd:
            dist.all_reduce(x, group=group)
        assert how == "last" or step < 2 or odd, "a value was returned"
        if how != "last":
            dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        *(("skip", 3), ("skip", "aabb"), ("op", "ab"), ("root", 3), ("size", 2), ("parts", 2)),
        *(("bools", 2), ("splits", "ab")),
    ],
)
def test_ranks_that_disagree_get_an_error(how, ranks):
    for outcome in outcomes(disagree, ranks, how):
        assert isinstance(outcome.error, RankMismatchError), outcome
        assert "of group 'dp'" in str(outcome.error) and "test_plain_faults.py:" in str(
            outcome.error
        )


def test_a_rank_that_ends_one_collective_short():
    first, _, last = outcomes(disagree, 3, "last")
    for outcome in (first, last):
        assert isinstance(outcome.error, RankMismatchError), outcome
        assert "rank 1" in str(outcome.error) and "finished without it" in str(outcome.error)


def skip_on_nccl(steps):
    """Gloo stands in for NCCL. Rank 1 gives another op once the first uses are over."""
    take_gloo_for_nccl()
    as_under_run()
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in range(4):
        weight.grad = torch.ones(4)
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[
            :: -1 if (step, dist.get_rank()) == (2, 1) else 1
        ]:
            dist.all_reduce(weight.grad, op)
        optimizer.step()
        (steps / f"{dist.get_rank()}-{step}").touch()


def test_on_nccl_a_mismatch_comes_before_the_optimizer_steps(tmp_path):
    for outcome in outcomes(skip_on_nccl, 3, tmp_path):
        assert isinstance(outcome.error, RankMismatchError), outcome
    assert {each.name[-1] for each in tmp_path.iterdir()} == {"0", "1"}


def skip_beside_a_graphs_collective():
    as_under_run()
    for step in range(3):
        if (step, dist.get_rank()) != (1, 1):
            dist.all_reduce(torch.ones(3))
        comms.all_reduce(torch.ones(5))


def test_a_skipped_collective_is_found_where_the_next_is_not_plain():
    for outcome in outcomes(skip_beside_a_graphs_collective, 3):
        assert isinstance(outcome.error, RankMismatchError), outcome
        assert "test_plain_faults.py:" in str(outcome.error)


def lose_a_peer(waits_by):
    as_under_run()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(3)
    work = dist.all_reduce(torch.ones(3), async_op=True)
    work.get_future().wait() if waits_by == "future" else work.wait()


@pytest.mark.parametrize(("waits_by", "kind"), [("wait", PeerError), ("future", RuntimeError)])
def test_a_dead_peer_is_named(waits_by, kind):
    error = outcomes(lose_a_peer, 2, waits_by)[0].error
    assert isinstance(error, kind) and "rank 1 died" in str(error)


def catch_a_timeout(used_before, waits_by):
    """Rank 1 misses a health check on a group with a short timeout. The job goes on."""
    as_under_run()
    monitor.TICK, side = 0.1, dist.new_group()
    for _ in range(3 * used_before):
        dist.all_reduce(torch.ones(3), group=side)
    dist.barrier()
    compat.set_timeout(side, 0.5)
    while dist.get_rank() == 1 and not state.current().group_verdicts:
        time.sleep(0.05)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"rank 1 stalled: no answer in 0\.5 s"):
            work = dist.all_reduce(torch.ones(3), group=side, async_op=waits_by != "call")
            work and (work.get_future() if waits_by == "future" else work).wait()
    for group in (None, dist.new_group()):
        dist.all_reduce(x := torch.ones(3), group=group)
        assert x[0] == comms.all_reduce(torch.ones(3), group=group)[0] == dist.get_world_size()
    assert not any(each.is_midway() for each in state.current().communicators.values())


@pytest.mark.parametrize(
    ("ranks", "used_before", "waits_by"),
    [(3, True, "call"), (2, False, "wait"), ("aab", True, "future"), ("ab", False, "call")],
)
def test_a_timeout_ends_only_its_own_group(ranks, used_before, waits_by):
    on_ranks(catch_a_timeout, ranks, used_before, waits_by, timeout=60)


def hear_of_a_timeout_twice():
    as_under_run()
    monitor.TICK, side, job = 0.1, dist.new_group(), state.current()
    dist.barrier()
    compat.set_timeout(side, 0.5)
    if dist.get_rank() == 0:
        with pytest.raises(PeerError, match="rank 1 stalled"):
            dist.all_reduce(torch.ones(1), group=side)
        (ledger,) = job.group_verdicts
        job.accept(Verdict(False, [0, 1], "ranks 0-1 stalled", ledger))
        with pytest.raises(PeerError, match="rank 1 stalled"):
            dist.all_reduce(torch.ones(1), group=side)
    dist.barrier()


def test_a_group_keeps_the_first_account_of_its_timeout():
    on_ranks(hear_of_a_timeout_twice, 2, timeout=60)


def miss_a_health_check(own_timeout):
    """Rank 1 has gone on to the default group, and waits there for rank 0."""
    as_under_run()
    monitor.TICK, side, options = 0.1, dist.new_group(), dist.AllreduceOptions()
    dist.all_reduce(torch.ones(1), group=side)
    dist.barrier()
    if own_timeout:
        options.timeout = timedelta(seconds=2)
    else:
        compat.set_timeout(side, 2)
    if dist.get_rank() != 1:
        with pytest.raises(PeerError, match="rank 1 stalled: no answer in 2 s"):
            side.allreduce([torch.ones(1)], options).wait()
    dist.all_reduce(x := torch.ones(1))
    return x.item()


@pytest.mark.parametrize(("ranks", "own_timeout"), [(2, False), (3, True)])
def test_a_circle_of_waits_that_a_short_timeout_ends_is_no_deadlock(ranks, own_timeout):
    assert on_ranks(miss_a_health_check, ranks, own_timeout, timeout=60) == [ranks] * ranks


def outlive_a_peer():
    as_under_run()
    monitor.TICK, side, survivors = 0.1, dist.new_group(), dist.new_group([0, 1])
    dist.barrier()
    if dist.get_rank() == 2:
        return None
    with pytest.raises(RuntimeError, match="timed out"):  # The job's end must not fail on it.
        dist.barrier(side, async_op=True).wait(timedelta(milliseconds=10))
    with pytest.raises(RankMismatchError, match="finished without it"):
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(x := torch.ones(1), group=survivors)
    return x.item()


def test_a_rank_that_ends_normally_ends_only_the_groups_that_wait_for_it():
    assert on_ranks(outlive_a_peer, 3, timeout=60) == [2, 2, None]
