"""Plain collectives under the kernel on c10d's ops, beside what stock PyTorch makes of them."""

import functools
import gc
import signal
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim.optimizer import _global_optimizer_post_hooks

from comms.dispatch.plain.arguments import OPS
from comms.job import state
from comms.polling import wait_briefly
from tests.attached import calls_made
from tests.helpers import as_under_run, cpu_only, on_ranks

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


def gather_into_one_tensor():
    as_under_run()
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = torch.zeros(size, 2) if rank == 1 else None
    dist.gather_single(torch.full((1, 2), float(rank)), whole, 1)
    return None if whole is None else whole.tolist()


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_a_gather_into_one_tensor_fills_the_roots():
    assert on_ranks(gather_into_one_tensor, 3) == [None, [[0, 0], [1, 1], [2, 2]], None]


def test_every_op_that_takes_a_process_group_is_watched():
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("c10d::")]
    with_group = {
        schema.name.removeprefix("c10d::")
        for schema in schemas
        if "process_group" in [each.name for each in schema.arguments]
    }
    assert "allreduce_" in with_group and with_group <= set(OPS)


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
