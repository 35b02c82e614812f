"""The message about a long wait."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import disthooks
from comms.agreement import device_waits, monitor, readings, status
from comms.job import state
from comms.polling import wait_briefly
from disthooks.cli.report import report_on
from tests import stalling_gpu
from tests.helpers import (
    all_reduce,
    as_under_run,
    cpu_only,
    environment,
    free_port,
    messages_logged,
    on_ranks,
    torchrun,
)

pytestmark = cpu_only
LONG = 2.5


def begin(backend):
    """`backend` is "gloo", "nccl" for the model of a GPU, or "stock" where we only watch."""
    monitor.TICK, status.LONG_WAIT, readings.STOCK_PATIENCE = 0.1, LONG, 1.5
    device_waits.QUIET_SECONDS = 0.5
    nccl = stalling_gpu.install() if backend == "nccl" else None
    state.current() if backend == "stock" else as_under_run()
    return nccl


def summing(style, group=None):
    """A function that returns once its all-reduce has ended, as one that reads the result does."""
    name = (group or dist.group.WORLD).group_name
    compiled = disthooks.HookRegistry().compile(lambda x: all_reduce(x, group=name))

    def step():
        if style == "compiled":
            compiled(torch.ones(4))
        elif style == "barrier":
            dist.barrier(group)
        elif style == "async":
            dist.all_reduce(torch.ones(4), group=group, async_op=True).wait()
        else:
            dist.all_reduce(torch.ones(4), group=group)
        torch.cpu.synchronize()

    return step


def has_been_told():
    return state.current().monitor.store.read("pauses")


def load_a_batch():
    """Sticks until the job has been told."""
    assert wait_briefly(has_been_told, 60)
    time.sleep(0.5)


def _hearing(job, *args):
    with messages_logged() as messages:
        job(*args)
        dist.barrier()
        time.sleep(0.5)
    return [each for each in messages if "attached to" not in each]


def heard(job, ranks, *args):
    """All that the job logs. Rank 0 does that while it is well."""
    first, *others = on_ranks(_hearing, ranks, job, *args, timeout=90)
    assert not any(others)
    return first


def one_is_busy(backend, style):
    begin(backend)
    step = summing(style)
    for number in range(4):
        if number == 2 and dist.get_rank() == 2:
            load_a_batch()
        step()


@pytest.mark.parametrize(
    ("backend", "style", "ranks"),
    [
        *(("gloo", "plain", 3), ("gloo", "compiled", "aab"), ("stock", "plain", 3)),
        *(("nccl", "plain", 3), ("nccl", "async", "aab"), ("nccl", "compiled", 3)),
    ],
)
def test_a_busy_rank_is_named_with_its_stack(backend, style, ranks, shared_graphs):
    (text,) = heard(one_is_busy, ranks, backend, style)
    assert re.search(r"ranks 0-1 have waited \d+ s for rank 2, which is busy elsewhere", text)
    row = r"ranks 0-1  wait for rank 2 in collective 2 of group '0': all_reduce.*\[4\]  \w+.py:\d+"
    assert re.search(row, text), text
    assert re.search(
        r"stack of rank 2.*in one_is_busy\n.*test_hangs.py:\d+ in load_a_batch", text, re.S
    )


def a_chain(backend, style):
    """Ranks 0 and 1 wait for rank 2, which waits for rank 3."""
    begin(backend)
    rank, groups = dist.get_rank(), [dist.new_group(each) for each in ([2, 3], [0, 1, 2])]
    steps = [summing(style, each) for each in groups if isinstance(each, dist.ProcessGroup)]
    for number in range(3):
        if number == 2 and rank == 3:
            load_a_batch()
        for step in steps:
            step()


@pytest.mark.parametrize(
    ("backend", "style"), [("gloo", "plain"), ("gloo", "compiled"), ("nccl", "plain")]
)
def test_a_chain_is_followed_across_groups(backend, style):
    (text,) = heard(a_chain, "aabb", backend, style)
    assert "s for rank 3, which is busy elsewhere" in text
    assert "ranks 0-1  wait for rank 2 in collective 2" in text
    assert "rank 2     waits for rank 3 in another collective, " in text
    assert text.count("The stack of") == 1 and "load_a_batch" in text


def a_pipeline(backend):
    begin(backend)
    rank, x = dist.get_rank(), torch.ones(3)
    for number in range(3):
        if rank:
            dist.recv(x, None if number == 0 and backend != "nccl" else rank - 1)
        elif number == 2:
            load_a_batch()
        if rank < 2:
            dist.send(x, rank + 1)
    torch.cpu.synchronize()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_sends_and_receives_are_followed(backend):
    (text,) = heard(a_pipeline, 3, backend)
    assert "s for rank 0, which is busy elsewhere" in text
    assert "rank 2  waits for rank 1 in message 2 of group '0': recv from rank 1 float32[3]" in text


def stock_ddp(backend):
    begin(backend)
    torch.cpu.synchronize()
    model = DistributedDataParallel(
        torch.nn.Linear(4, 4), init_sync=False, find_unused_parameters=True
    )
    for number in range(4):
        if number == 3 and dist.get_rank() == 1:
            load_a_batch()
        model(torch.ones(4)).sum().backward()
        torch.cpu.synchronize()


@pytest.mark.parametrize("backend", ["stock", "nccl"])
def test_a_wait_of_ddp_in_cpp_is_seen(backend):
    (text,) = heard(stock_ddp, 3, backend)
    assert re.search(r"ranks 0, 2 have waited \d+ s for rank 1, which is busy", text), text


def late_for_a_group(backend, on_a_thread):
    begin(backend)
    dist.new_group([0, 1])
    if dist.get_rank() == 2:
        load_a_batch()
    with ThreadPoolExecutor() as pool:
        pool.submit(dist.new_group, [1, 2]).result() if on_a_thread else dist.new_group([1, 2])
    dist.barrier()


@pytest.mark.parametrize(("backend", "on_a_thread"), [("gloo", False), ("stock", True)])
def test_a_wait_in_new_group_is_followed(backend, on_a_thread):
    (text,) = heard(late_for_a_group, "aab", backend, on_a_thread)
    assert "s for rank 2, which is busy elsewhere" in text and "load_a_batch" in text
    row = "rank 1  waits for rank 2 in the making of group '2': new_group of ranks 1-2"
    assert row in text and (on_a_thread or f"{row}  test_hangs.py:" in text), text


def only_members_make_a_group():
    """Rank 2 has then made one group more than rank 1, so they give the next different names."""
    begin("gloo")
    if dist.get_rank() == 2:
        dist.new_group([2])
    with messages_logged() as messages:
        if dist.get_rank():
            with pytest.raises(dist.DistError):
                dist.new_group([1, 2], timedelta(seconds=4 * LONG))
        dist.barrier()
    return messages


def test_ranks_that_count_their_groups_differently_are_told_so():
    (text,), *_ = on_ranks(only_members_make_a_group, 3)
    assert "in a circle of waits among ranks 1-2" in text and "must call new_group" in text
    assert "rank 1  waits for rank 2 in the making of group '1'" in text
    assert "rank 2  waits for rank 1 in the making of group '2'" in text


def the_link_fails(style):
    nccl, step = begin("nccl"), summing(style)
    step()
    nccl.link_is_up.clear()
    threading.Thread(target=lambda: (load_a_batch(), nccl.link_is_up.set()), daemon=True).start()
    step()


@pytest.mark.parametrize("style", ["plain", "compiled"])
def test_with_all_present_it_is_the_link_or_the_device(style, shared_graphs):
    (text,) = heard(the_link_fails, 3, style)
    assert "although all ranks are present" in text and "Look at the link" in text
    assert "ranks 0-2  wait in collective 1 of group" in text and "stack of ranks 0-2" in text


def freeze(backend, frozen, folder):
    os.environ["DISTHOOKS_PROFILE"] = str(folder)
    begin(backend)
    pids, log, step = folder / "pid", folder / "log", summing("plain")
    logging.getLogger("disthooks").addHandler(logging.FileHandler(log))

    def thaw():
        """Only once the message is out. Before that, rank 0 would wake up and log it itself."""
        assert wait_briefly(log.read_text, 60)
        load_a_batch()
        os.kill(int(pids.read_text()), signal.SIGCONT)

    with messages_logged() as messages:
        step()
        if dist.get_rank() == frozen:
            pids.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        elif dist.get_rank() == 1:
            threading.Thread(target=thaw, daemon=True).start()
        step()
        time.sleep(0.5)
    return messages


@pytest.mark.parametrize(("backend", "frozen"), [("gloo", 0), ("nccl", 2)])
def test_a_frozen_rank_is_named_even_if_it_is_rank_0(backend, frozen, tmp_path):
    by_rank = on_ranks(freeze, 3, backend, frozen, tmp_path)
    text, *more = (each for own in by_rank for each in own)
    assert not more, (text, more)
    assert f"for rank {frozen}, which is dead or frozen" in text and not by_rank[frozen]
    report = next(report_on(tmp_path, None, None, None)).split("\n\n")[1]
    assert report.startswith("A pause: ranks") and "This wait ended after" in report


def evaluate():
    for _ in range(8):
        time.sleep(LONG / 8)
        time.sleep(LONG / 8)


def pauses_and_then_sticks():
    begin("gloo")
    for number in range(4):
        if dist.get_rank() == 0 and number < 3:
            evaluate()
        elif dist.get_rank() == 0:
            time.sleep(2 * LONG)
        dist.barrier()


def test_a_pause_that_recurs_is_reported_once_and_hides_no_other():
    texts = heard(pauses_and_then_sticks, 3)
    assert ["in evaluate" in each for each in texts] == [True, False], "\n".join(texts)


def a_known_pause_does_not_end():
    begin("gloo")
    for seconds in (1.8 * LONG, 5 * LONG):
        time.sleep(seconds * (dist.get_rank() == 1))
        dist.barrier()


def test_a_known_pause_is_reported_again_if_it_lasts_much_longer():
    first, second = (int(re.search(r"(\d+) s", t)[1]) for t in heard(a_known_pause_does_not_end, 2))
    assert first < second


def healthy(backend):
    begin(backend)
    side, rank, step = dist.new_group(), dist.get_rank(), summing("plain")
    step()
    # A listener and a checkpoint's thread wait all the while, beside the steps.
    beside = lambda: dist.recv(torch.ones(1), 1) if rank == 0 else dist.barrier(side)  # noqa: E731
    if has_thread := backend == "gloo" and rank != 1:
        (thread := threading.Thread(target=beside)).start()
    for _ in range(20):
        time.sleep(LONG / 10)
        step()
    if rank == 1:  # It compiles for long, and then takes a little more time.
        torch.compile(lambda x: x + 1, backend=lambda g, _: time.sleep(2 * LONG) or g)(
            torch.ones(2)
        )
        time.sleep(LONG / 4)
    step()
    if backend == "gloo":
        if rank == 1:
            dist.send(torch.ones(1), 0)
        dist.barrier(side) if rank < 2 else None
        thread.join() if has_thread else None
    time.sleep(2 * LONG)  # All ranks work, and none waits.


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_healthy_job_hears_nothing(backend):
    assert heard(healthy, 3, backend) == []


def in_a_helper():
    begin("gloo")
    dist.barrier()
    with ThreadPoolExecutor() as pool:
        if dist.get_rank() == 0:
            pool.submit(lambda: dist.recv(torch.ones(1), 1, tag=7)).result()
        else:
            load_a_batch()
            dist.send(torch.ones(1), 0, tag=7)


def test_a_helpers_wait_counts_while_the_script_waits_for_it():
    (text,) = heard(in_a_helper, 2)
    assert "rank 0  waits for rank 1 in message 0 of group '0': recv from rank 1 with tag 7" in text


SCRIPT = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
from comms.agreement import monitor, status
monitor.TICK, status.LONG_WAIT = 0.1, 2.0

def next_batch():
    if sys.argv[1] == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    while not any("busy" in text for text in profiles()):
        time.sleep(0.1)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)

def profiles():
    import glob
    return [open(path).read() for path in glob.glob("out/*/*/profile.json")]

for step in range(5):
    if step == 3 and dist.get_rank() == 0:
        next_batch()
    dist.all_reduce(torch.ones(4))
"""


def test_the_report_of_a_killed_job_opens_with_the_hang(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = ("-m", "disthooks", "run", "--profile", "out", "train.py", "stick")
    log = torchrun(3, *job, cwd=tmp_path, status=1).stderr
    assert log.count("which is busy elsewhere") == 1
    page = tmp_path / "page.html"
    text, _ = report_on(tmp_path / "out", None, page, None)
    assert re.search(r"A wait had not ended: ranks 1-2 .*train.py:\d+ in next_batch", text, re.S)
    assert text.index("A wait had") < text.index("step") and "in &lt;module&gt;" in page.read_text()


def test_a_frozen_rank_0_that_hosts_the_store_is_named(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command, log = (
        [sys.executable, "-m", "disthooks", "run", "train.py", "freeze"],
        tmp_path / "log",
    )
    with log.open("w") as errors:
        ranks = [
            subprocess.Popen(
                command, cwd=tmp_path, env=environment(RANK=n, **shared), stderr=errors
            )
            for n in range(2)
        ]
    try:
        assert wait_briefly(lambda: "Rank 0 hosts it" in Path(log).read_text(), 120)
        assert re.search(
            r"rank 1 has waited \d+ s in collective 3 .* train.py:\d+", log.read_text()
        )
    finally:
        for each in ranks:
            each.kill()
            each.wait()
