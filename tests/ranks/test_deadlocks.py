"""The end of a job whose wait can never end: a deadlock, or a dead peer."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from comms import PeerError, RankMismatchError
from comms.job import release
from tests import stalling_gpu
from tests.helpers import (
    cpu_only,
    on_ranks,
    outcomes,
)
from tests.ranks.test_hangs import begin, summing

pytestmark = cpu_only


def deadlock(backend, how):
    begin(backend)
    rank, x = dist.get_rank(), torch.ones(3)
    steps = [summing(how, dist.new_group()) for _ in range(2)]
    for step in steps * 2:
        step()
    (idle := ThreadPoolExecutor()).submit(id, idle).result()  # It cannot end a wait.
    if how == "recv":
        dist.recv(x, (rank + 1) % dist.get_world_size())
    elif how == "queued":  # The hosts start the same calls, and only the streams are stuck.
        synchronize, torch.cpu.synchronize = torch.cpu.synchronize, lambda: None
        for step in steps[:: 1 if rank else -1]:
            step()
        synchronize()
    else:
        steps[bool(rank)]()
    torch.cpu.synchronize()
    raise AssertionError("the script has gone on, with values that an abort left")


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        *(("gloo", how) for how in ("plain", "compiled", "recv")),
        ("stock", "plain"),
        *(("nccl", how) for how in ("plain", "compiled", "recv", "queued", "barrier")),
    ],
)
def test_a_deadlock_ends_the_job(backend, how, shared_graphs):
    for outcome in outcomes(deadlock, 3, backend, how):
        assert isinstance(outcome.error, RankMismatchError), outcome
        text = str(outcome.error)
        assert "wait for each other" in text and re.search(r"rank 0 +waits for ranks? 1", text)
        assert "in deadlock" in text


def outlast_a_circle(how):
    """Ranks 0 and 1 each wait to receive from the other, and stock PyTorch gets out of that."""
    begin("gloo")
    dist.barrier()
    rank = dist.get_rank()
    if how == "timeout":  # Rank 0's timeout closes the connection that rank 1 waits on.
        side = dist.new_group(timeout=timedelta(seconds=5 + 9 * rank))
        with pytest.raises(RuntimeError, match=r"Timed out|Connection closed"):
            dist.recv(torch.ones(1), 1 - rank, side)
    elif rank == 0:
        feed = lambda: (time.sleep(5), dist.send(torch.ones(1), 1))  # noqa: E731
        threading.Thread(target=feed, daemon=True).start()
        dist.recv(torch.ones(1), 1)
    else:
        dist.recv(x := torch.ones(1), 0)
        dist.send(x, 0)
    dist.all_reduce(x := torch.ones(1))
    return x.item()


@pytest.mark.parametrize("how", ["timeout", "daemon"])
def test_a_circle_that_stock_pytorch_gets_out_of_ends_no_job(how):
    assert on_ranks(outlast_a_circle, 2, how, timeout=90) == [2, 2]


def die(backend, how):
    begin(backend)
    step = summing(how)
    step()
    time.sleep(0.5)
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.recv(torch.ones(1), 2) if how == "recv" else step()
    torch.cpu.synchronize()
    raise AssertionError("the script has gone on, with values that an abort left")


@pytest.mark.parametrize(
    ("backend", "how"),
    [("gloo", "recv"), *(("nccl", how) for how in ("plain", "compiled", "recv", "barrier"))],
)
def test_a_dead_peer_ends_the_job(backend, how, shared_graphs):
    for outcome in outcomes(die, 3, backend, how)[:2]:
        assert isinstance(outcome.error, PeerError), outcome
        assert str(outcome.error).startswith("rank 2 died\n") and "for rank 2 in" in str(
            outcome.error
        )


def die_ahead_of_a_group():
    begin("gloo")
    release.GRACE = 1.0
    dist.barrier()
    time.sleep(0.5)
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.new_group()


def test_a_dead_peer_ends_a_wait_in_new_group(capfd):
    for rank, outcome in enumerate(outcomes(die_ahead_of_a_group, 3)[:2]):
        assert str(outcome.error) == f"rank {rank} exited with 1"
    assert re.search(r"rank 2 died\n.* for rank 2 in the making of group", capfd.readouterr().err)


def the_abort_fails():
    release.GRACE, stalling_gpu.Nccl.abort = 1.0, lambda nccl: None
    die("nccl", "plain")


def test_a_rank_exits_if_nothing_can_free_it():
    for rank, outcome in enumerate(outcomes(the_abort_fails, 3)[:2]):
        assert str(outcome.error) == f"rank {rank} exited with 1"
