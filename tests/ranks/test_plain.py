"""Plain collectives under the kernel on c10d's ops, beside what stock PyTorch makes of them."""

import functools
import gc
import os
import signal
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks

import comms
from comms import PeerError, RankMismatchError, compat
from comms.agreement import monitor
from comms.job import state
from comms.polling import wait_briefly
from disthooks.compat import events
from tests.attached import Net, assert_alike, batch, calls_made, train
from tests.helpers import as_under_run, cpu_only, on_ranks, outcomes
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


def values(*shape, dtype=torch.float32):
    """Small whole numbers, so that any order of adding them gives the same."""
    generator = torch.Generator().manual_seed(dist.get_rank() + sum(shape))
    return torch.randint(1, 4, shape, generator=generator).to(dtype)


def every_collective(asynchronous):
    """Yields each call's outputs and its work."""
    rank, size, options = dist.get_rank(), dist.get_world_size(), {"async_op": asynchronous}
    ops, last = dist.ReduceOp, size - 1
    for dtype, op in [
        *((torch.float32, op) for op in (ops.SUM, ops.AVG, ops.MIN, ops.MAX, ops.PRODUCT)),
        *((dtype, ops.SUM) for dtype in (torch.bfloat16, torch.float64, torch.complex64)),
        *((torch.int8, ops.SUM), (torch.uint8, ops.MAX), (torch.bool, ops.MAX)),
        *[(torch.int64, ops.BXOR)] * (not asynchronous),
    ]:
        yield (x := values(5, 3, dtype=dtype)), dist.all_reduce(x, op, **options)
    x = values(9) > 1
    yield x.view(torch.uint8), dist.all_reduce(x, **options)
    for shape in [(), (0,), (1,), (7, 3), (100_003,)]:
        yield (x := values(*shape)), dist.all_reduce(x, **options)
        yield (x := values(*shape)), dist.broadcast(x, last, **options)
        x = values(*shape)
        yield x if rank == 1 else [], dist.reduce(x, 1, **options)
        rooms = functools.partial(lambda shape: [torch.zeros(shape) for _ in range(size)], shape)
        yield (out := rooms()), dist.all_gather(out, values(*shape), **options)
        out = rooms() if rank == last else None
        yield out or [], dist.gather(values(*shape), out, last, **options)
        parts, x = list(values(size, *shape)), torch.zeros(shape)
        yield x, dist.scatter(x, parts if rank == 1 else None, 1, **options)
        x = torch.zeros(shape)
        yield x, dist.reduce_scatter(x, [each.clone() for each in parts], **options)
    yield (x := values(4, 6).T), dist.all_reduce(x, **options)
    yield (x := values(4, 6).requires_grad_()), dist.broadcast(x, 0, **options)
    with torch.inference_mode():
        x = values(9)
    yield x, dist.all_reduce(x, **options)
    whole = values(size * 3, 2)
    yield whole, dist.all_gather_into_tensor(whole, whole.chunk(size)[rank], **options)
    whole, part = values(size * 3, 2), torch.zeros(3, 2)
    yield [whole, part], dist.reduce_scatter_tensor(part, whole, **options)
    yield (out := torch.zeros(size * 3, 2)), dist.all_to_all_single(out, whole, **options)
    sent, received = ([(a * 2 + b) % 3 for a, b in each] for each in both_ways(rank, size))
    out, x = torch.zeros(sum(received), 5), values(sum(sent), 5)
    yield out, dist.all_to_all_single(out, x, received, sent, **options)
    both = [values(3), values(2, 2)]
    yield both, dist.group.WORLD.allreduce_coalesced(both)
    yield [], dist.barrier(**options)


def both_ways(rank, size):
    return [(rank, peer) for peer in range(size)], [(peer, rank) for peer in range(size)]


def all_results():
    found, size, group = [], dist.get_world_size(), dist.group.WORLD
    for outputs, work in every_collective(False):
        found.append(outputs)
        work and work.wait()
    started = list(every_collective(True))
    for outputs, work in reversed(started):
        assert work.wait()
        found.append(outputs)
    found += [
        functional.all_reduce(values(6), "sum", group) + 0,
        functional.all_reduce(values(6) * (1 + 2j), "sum", group) + 0,
        functional.all_gather_tensor(values(2, 3), 1, group) + 0,
        functional.reduce_scatter_tensor(values(size * 2), "sum", 0, group) + 0,
        functional.broadcast(values(3), 1, group) + 0,
        [x + 0 for x in functional.all_gather_into_tensor_coalesced([values(2), values(5)], group)],
        distribute_tensor(values(7, 4), dist.init_device_mesh("cpu", (size,)), [Shard(0)]),
    ]
    found[-1] = found[-1].full_tensor()
    dist.all_gather_object(names := [None] * size, "x" * dist.get_rank())
    return found, names


def like_stock():
    stock, names = all_results()
    state.current()
    watched = all_results()
    as_under_run()
    first = all_results()
    with calls_made() as calls:
        again = all_results()
    for found, its_names in (watched, first, again):
        torch.testing.assert_close(found, stock, rtol=1e-6, atol=0)
        assert its_names == names
    return [name for name in calls if name.startswith("gloo:")]


@pytest.mark.parametrize("ranks", [2, 3, "ab", "aabb", "abaca", "abcd"])
def test_every_collective_gives_stocks_values(ranks):
    for on_gloo in on_ranks(like_stock, ranks):
        assert isinstance(ranks, str) or on_gloo == ["gloo:all_to_all"]  # for the bitwise op


def ways_of_waiting():
    as_under_run()
    rank, size = dist.get_rank(), dist.get_world_size()

    def late_start():
        dist.barrier()
        time.sleep(0.1 * (rank == 0))
        x = torch.ones(3)
        return x, dist.all_reduce(x, async_op=True)

    x, work = late_start()
    assert work.get_future().then(lambda done: done.value()[0] * 2).wait()[0] == 2 * size
    x, work = late_start()
    while not work.is_completed():
        time.sleep(0.001)
    assert x[0] == size and work.result()[0] is x
    x, work = late_start()
    assert work.wait(timedelta(seconds=30)) and x[0] == size
    x = late_start()[0]  # Nothing waits for it but a barrier.
    dist.barrier()
    assert x[0] == size

    # A peer may need a message before it starts the same collective.
    x = torch.ones(3)
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=10))
        dist.send(torch.ones(1), 1)
    assert work.wait() and x[0] == size
    if rank == 0:
        assert dist.recv(torch.zeros(1)) == 1
    elif rank == 1:
        dist.send(torch.ones(1), 0)

    gone = weakref.ref(x)
    del x, work
    dist.all_reduce(torch.ones(3), async_op=True).wait()
    assert wait_briefly(lambda: (gc.collect(), gone())[1] is None, 10)  # A thread may be ending.
    late_start()  # The job's end waits for it.


@pytest.mark.parametrize("ranks", [3, "aab"])
def test_ways_of_waiting(ranks):
    on_ranks(ways_of_waiting, ranks)


def what_stock_accepts():
    as_under_run()
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(x := torch.ones((2, 6) if rank else (12,)))
    assert (x == size).all()
    dist.broadcast(x := torch.zeros(8, dtype=torch.uint8) if rank else torch.ones(2), 0)
    assert x.view(torch.float32).tolist() == [1, 1]
    dist.all_reduce(x := torch.ones(3).to_sparse())
    assert x.to_dense().tolist() == [size] * 3
    with pytest.raises((RuntimeError, ValueError)):
        dist.all_gather([torch.ones(2)] * (size + 1), torch.ones(2))
    with pytest.raises((RuntimeError, ValueError)):
        dist.all_gather_into_tensor(torch.zeros(size, dtype=torch.int32), torch.ones(1))
    assert dist.barrier(async_op=True).get_future().wait() == []
    dist.monitored_barrier()

    def often(group, sums):
        for _ in range(50):
            dist.all_reduce(x := torch.ones(100), group=group)
            sums.append(float(x.mean()))

    sums, groups = [], [None, None, None, dist.new_group()]
    threads = [threading.Thread(target=often, args=(group, sums)) for group in groups]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sums == [size] * 200

    if rank == 0:  # PyTorch refuses it, so it is none of the job's.
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.ones(2)] * (size + 1), torch.ones(2))
    with torch.autocast("cpu"):
        dist.reduce_scatter(x := torch.zeros(2).half(), [torch.ones(2).half()] * size)
    assert x.tolist() == [size] * 2
    time.sleep(0.1 * (rank == 1))
    work = dist.reduce_scatter_tensor(x := torch.zeros(1), whole := torch.ones(size), async_op=True)
    whole.zero_()
    assert work.wait() and x == size

    def on_alarm(*_):
        dist.all_reduce(x := torch.full((2,), 5.0))
        sums.append(float(x[0]))

    signal.signal(signal.SIGALRM, on_alarm)
    dist.barrier()
    time.sleep(0.6) if rank else signal.setitimer(signal.ITIMER_REAL, 0.2)
    dist.all_reduce(x := torch.ones(4))
    if rank:
        on_alarm()
    assert x[0] == size and sums[-1] == 5 * size

    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    dist.broadcast(weight.detach(), 0)
    loss.backward()  # Autograd has seen no write.
    for _ in range(3):
        group = dist.new_group()
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x == size
        dist.barrier()
        dist.destroy_process_group(group)
    dist.barrier()
    assert len(state.current().communicators) == 2  # the default group's, and the threads'


@pytest.mark.parametrize("ranks", [3, "aab"])
def test_what_stock_accepts_still_runs(ranks):
    on_ranks(what_stock_accepts, ranks)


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
        assert "of group 'dp'" in str(outcome.error) and "test_plain.py:" in str(outcome.error)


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
        assert "test_plain.py:" in str(outcome.error)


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


def destroy_under_a_first_call():
    as_under_run()
    group = dist.new_group()
    time.sleep(0.3 * (dist.get_rank() == 1))
    work = dist.all_reduce(x := torch.ones(3), group=group, async_op=True)
    dist.destroy_process_group(group)
    del group
    dist.barrier()
    return work.wait() and x[0].item()


@pytest.mark.parametrize("hosts", ["ab", "aba"])
def test_a_group_may_be_destroyed_while_its_first_call_is_in_flight(hosts):
    assert on_ranks(destroy_under_a_first_call, hosts, timeout=60) == [len(hosts)] * len(hosts)


def many_futures():
    as_under_run()
    dist.barrier()
    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0)
    futures = [dist.all_reduce(torch.ones(2), async_op=True).get_future() for _ in range(200)]
    threads = threading.active_count()
    if dist.get_rank() == 0:
        dist.send(torch.zeros(1), 1)
    assert [each.wait()[0].tolist() for each in futures] == [[2, 2]] * 200
    return threads


def test_futures_that_are_not_due_have_no_thread():
    assert on_ranks(many_futures, 2)[0] < 10


def ddp(prepare=lambda model: None, **options):
    model = DistributedDataParallel(Net(), **options)
    prepare(model)
    return train(model)


def power_sgd(model):
    options = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(options, powerSGD_hook.powerSGD_hook)


def uneven_ddp():
    model = DistributedDataParallel(Net())
    with model.join(divide_by_initial_world_size=False):
        return train(model, steps=2 + dist.get_rank())


def with_an_optimizer(model, optimizer, after_backward=lambda model: None):
    losses = {}
    for step in range(3):
        optimizer.zero_grad()
        (loss := model(batch(step))).backward()
        after_backward(model)
        optimizer.step()
        losses[step] = loss.detach()
    return losses


def fsdp1():
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
    return with_an_optimizer(model, torch.optim.SGD(model.parameters(), 0.01))


def zero():
    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    return with_an_optimizer(model, optimizer)


def by_hand():
    def average(model):
        works = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]
        assert all(work.wait() for work in works)

    return with_an_optimizer(model := Net(), torch.optim.SGD(model.parameters(), 0.001), average)


def frameworks():
    built_in = dist.BuiltinCommHookType.FP16_COMPRESS
    jobs = {
        ddp: 2e-6,
        functools.partial(ddp, find_unused_parameters=True, bucket_cap_mb=0.05): 2e-6,
        functools.partial(
            ddp, lambda m: m.register_comm_hook(None, default_hooks.allreduce_hook)
        ): 2e-6,
        functools.partial(ddp, lambda m: m._register_builtin_comm_hook(built_in)): 0.05,
        functools.partial(ddp, power_sgd): 1e-3,
        **dict.fromkeys((uneven_ddp, fsdp1, zero, by_hand), 1e-5),
    }
    stock = [job() for job in jobs]
    for mode in (state.current, as_under_run):
        mode()
        with calls_made() as calls:
            for (job, tolerance), expected in zip(jobs.items(), stock, strict=True):
                assert_alike(job(), expected, tolerance)
        events.use_hooks_in_python(events.import_now)
    return [name for name in calls if name.startswith("gloo:")]


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_frameworks_that_we_have_no_adapter_for(ranks):
    on_gloo = on_ranks(frameworks, ranks)
    assert ranks == "aab" or on_gloo == [[], []]


def end_the_job():
    def ours():
        kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::send", "BackendSelect")
        hooks = _global_optimizer_post_hooks
        return kernel, len(hooks), vars(dist.Work)["is_completed"], threading.active_count()

    before = ours()
    as_under_run()
    time.sleep(0.1 * dist.get_rank())
    dist.all_reduce(torch.ones(3), async_op=True).wait()
    assert all(now != then for now, then in zip(ours(), before, strict=True))
    dist.destroy_process_group()
    assert ours() == before


def test_nothing_outlives_the_job():
    on_ranks(end_the_job, 2)
