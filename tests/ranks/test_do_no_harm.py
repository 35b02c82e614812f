"""Jobs that stock PyTorch finishes, whatever becomes of their timeouts, stores and monitors."""

import gc
import os
import pickle
import signal
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms import compat
from comms.agreement import monitor, store
from comms.job import state, waiting
from comms.job.job import Attachment
from comms.polling import wait_briefly
from comms.watch.lateness import Lateness
from tests.helpers import all_reduce, cpu_only, free_port, messages_logged, on_ranks, outcomes
from tests.ranks.sums import are_right, inputs, is_odd, two_sums
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


def start_again(**how):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", rank=rank, world_size=size, **how)


def sum_is_right(group=None, numel=4, dtype=torch.float32):
    total = comms.all_reduce(torch.ones(numel, dtype=dtype), group=group)
    return total.unique().tolist() == [dist.get_world_size(group)]


def change_timeouts():
    monitor.TICK, waiting.DIAGNOSIS_SECONDS = 0.1, 0.5
    groups = [None, dist.new_group(timeout=timedelta(minutes=30))]
    compat.set_timeout(dist.group.WORLD, 60)
    assert all(map(sum_is_right, groups))
    for group, world_timeout in zip(groups, (3600, 0.1), strict=True):
        dist.barrier(groups[1])
        compat.set_timeout(dist.group.WORLD, world_timeout)
        time.sleep(2 * is_odd())
        assert sum_is_right(group)
    compat.set_timeout(dist.group.WORLD, 0.3)
    if not is_odd():
        with pytest.raises(comms.PeerError, match=r"in 0\.3 s"):
            sum_is_right()
    dist.barrier(groups[1])


@pytest.mark.parametrize("hosts", ["aa", "abb"])
def test_a_wait_has_the_timeout_that_its_group_has_then(hosts):
    on_ranks(change_timeouts, hosts)


def at_a_store_that_goes_away(port):
    """Gives a function that takes it away. Rank 0 holds the server, apart from its client."""
    store.PATIENCE = 0.2
    server = []
    if dist.get_rank() == 0:
        server.append(dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False))
    dist.barrier()
    start_again(store=dist.TCPStore("127.0.0.1", port))

    def take_away():
        dist.barrier()
        server.clear()
        dist.barrier()

    return take_away


def lose_the_store(port, when, launcher_says_so):
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(launcher_says_so)
    take_away = at_a_store_that_goes_away(port)
    with messages_logged() as warnings:
        if when != "before the job":
            state.current()
        if when == "after a collective":
            assert sum_is_right()
        take_away()
        for _ in range(2):
            time.sleep(1.2 * (dist.get_rank() == 0))
            # Each of these needs a link that has not been used before.
            assert sum_is_right() and sum_is_right(dtype=torch.uint8, numel=200_000)
        assert are_right(disthooks.HookRegistry().compile(two_sums)(*inputs()))
        with pytest.raises(comms.RankMismatchError):
            comms.all_reduce(torch.ones(4), "max" if dist.get_rank() % 2 else "sum")
        assert wait_briefly(lambda: warnings, 30)
    dist.barrier()
    return warnings


@pytest.mark.parametrize(
    ("hosts", "when", "launcher_says_so"),
    [
        ("aaa", "after a collective", True),
        ("abc", "after a collective", False),
        ("aabb", "before any collective", True),
        ("ab", "before the job", True),
    ],
)
def test_a_job_outlives_its_store(hosts, when, launcher_says_so):
    for (warning,) in on_ranks(lose_the_store, hosts, free_port(), when, launcher_says_so):
        assert "the job's store is gone" in warning


def die_without_a_store(port):
    take_away = at_a_store_that_goes_away(port)
    assert sum_is_right()
    take_away()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    sum_is_right()


def test_a_death_is_still_noticed_without_the_store():
    first, _, last = outcomes(die_without_a_store, 3, free_port())
    for outcome in (first, last):
        assert 1 in outcome.error.ranks and "died" in str(outcome.error)


def break_watching(part, on_nccl):
    if on_nccl:
        take_gloo_for_nccl()
    monitor.TICK, optimizer = 0.1, torch.optim.SGD([torch.zeros(1)], 1)
    with messages_logged() as warnings:
        assert sum_is_right()
        if is_odd():
            owner = monitor.Monitor if part == "monitor" else Lateness
            owner.tick = mock.Mock(side_effect=KeyError("a fault of ours"))
            assert wait_briefly(lambda: warnings, 30)
        for numel in (5, 6):  # New sizes, which would wait for votes.
            time.sleep(1.2 * (dist.get_rank() == 0))
            assert sum_is_right(numel=numel) and sum_is_right(dist.new_group(), numel)
            optimizer.step()
    assert state.current().is_monitored() == (part != "monitor")
    dist.barrier()
    return warnings


@pytest.mark.parametrize(
    ("part", "on_nccl"), [("monitor", False), ("monitor", True), ("lateness", False)]
)
def test_a_job_outlives_a_fault_in_watching_it(part, on_nccl):
    *healthy, (warning,) = on_ranks(break_watching, 3, part, on_nccl)
    assert "goes on" in warning and healthy == [[], []]


def folds(port, folder):
    """As in k-fold training. Rank 0 hosts each fold's store, unless that is a file."""
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    rank, size, held = dist.get_rank(), dist.get_world_size(), []
    waiting_room = dist.PrefixStore("folds", compat.default_store())
    for fold in range(4):
        store = folder and compat.default_store()
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()
        # Ranks let go in turn. If two do so at once, PyTorch's FileStore can leave its file behind.
        waiting_room.wait([f"{fold} destroyed {peer}" for peer in range(rank)])
        del store
        held.append((len(os.listdir("/proc/self/fd")), threading.active_count()))
        for stage in ("destroyed", "looked"):
            waiting_room.set(f"{fold} {stage} {rank}", "")
            waiting_room.wait([f"{fold} {stage} {peer}" for peer in range(size)])
            if folder and stage == "destroyed":
                assert not os.listdir(folder)
        method = f"file://{folder}/store" if folder else "env://"
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=size)
        assert sum_is_right()
    assert held[-1] <= held[1], held


@pytest.mark.parametrize(("hosts", "in_a_file"), [("aa", False), ("abb", False), ("abb", True)])
def test_the_group_can_be_made_again_and_again(hosts, in_a_file, tmp_path):
    on_ranks(folds, hosts, free_port(), tmp_path if in_a_file else None)


def train_and_destroy():
    def fold(attach):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
        if attach:
            disthooks.HookRegistry().attach(model)
        else:
            model.register_comm_hook(*comms.ddp_hook(group=dist.group.WORLD))
        model(torch.randn(4, 4)).sum().backward()
        pickle.dumps(model)

    disthooks.HookRegistry()
    start_again(store=dist.PrefixStore("again", compat.default_store()))
    gc.disable()
    group = weakref.ref(dist.group.WORLD)
    fold(attach=True), fold(attach=False)
    dist.barrier()
    dist.destroy_process_group()
    return group() is None


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_destroyed_group_is_freed_without_the_garbage_collector(hosts):
    assert on_ranks(train_and_destroy, hosts) == [True, True]


def outlast_the_stores_host(port):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    start_again()
    assert sum_is_right()
    time.sleep(2 * is_odd())
    dist.destroy_process_group()


def test_nothing_is_printed_if_rank_0_ends_its_store_first(capfd):
    on_ranks(outlast_the_stores_host, 3, free_port())
    assert capfd.readouterr().err == ""


def train_at_a_file(path):
    monitor.TICK = 0.05
    start_again(init_method=f"file://{path}")
    compiled, sizes = disthooks.HookRegistry().compile(lambda x: all_reduce(x)), []
    for _ in range(3):
        for _ in range(10):
            assert compiled(torch.ones(1)) == dist.get_world_size()
            time.sleep(0.03)
        sizes.append(sum(each.stat().st_size for each in Path(path).parent.iterdir()))
    assert sizes[1] == sizes[2]
    with pytest.raises(comms.RankMismatchError, match=r"rank 2 +all_reduce max"):
        comms.all_reduce(torch.ones(1), "max") if is_odd() else compiled(torch.ones(1))


def test_a_file_store_does_not_grow_and_still_gives_a_diagnosis(tmp_path):
    on_ranks(train_at_a_file, "aab", tmp_path / "store")


def attach_from_threads():
    class Slow(Attachment):
        def __init__(self, job):
            time.sleep(0.1)

    job, made = state.current(), []
    threads = [threading.Thread(target=lambda: made.append(job.attachment(Slow))) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    return len(made), len(set(made))


def test_threads_share_one_attachment():
    assert on_ranks(attach_from_threads, 1) == [(4, 1)]
