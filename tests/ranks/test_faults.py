"""Peers that die, stall or fail, and what a job leaves behind."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms import PeerError
from tests.helpers import CLUSTERS, all_reduce, cpu_only, environment, free_port, on_ranks, outcomes

pytestmark = cpu_only


def lose_rank_2(passes, how, steps, timeout):
    comms.init_comms(timeout=timeout)
    step = comms.all_reduce
    if passes is not None:
        step = disthooks.HookRegistry(passes).compile(lambda x: all_reduce(x))
    for _ in range(steps):
        step(torch.ones(4))
    time.sleep(1.2)  # Statuses are half a second old.
    if dist.get_rank() == 2:
        if how == "raise":
            raise ValueError("out of data")
        if how == "sleep":
            time.sleep(100)
        if how != "return":
            os.kill(os.getpid(), how)
        return
    step(torch.ones(4))


def assert_blamed(results, text):
    for outcome in (*results[:2], *results[3:]):
        assert isinstance(outcome.error, PeerError), outcome
        assert outcome.error.ranks == [2]
        assert text in str(outcome.error)


@pytest.mark.parametrize(("passes", "steps"), [("default", 3), ("", 3), ("default", 0)])
def test_a_killed_peer_is_named_without_waiting_for_the_timeout(passes, steps):
    results = outcomes(lose_rank_2, 3, passes, signal.SIGKILL, steps, 600)
    assert_blamed(results, "rank 2 died")
    assert f"collective {steps} of group 'dp': all_reduce sum float32[4]" in str(results[0].error)
    assert bool(re.search("rank 2 +last started collective 2", str(results[0].error))) == bool(
        steps
    )


@pytest.mark.parametrize(("passes", "how"), [("default", signal.SIGSTOP), ("", "sleep")])
def test_a_stalled_peer_is_named_at_the_timeout(passes, how):
    assert_blamed(
        outcomes(lose_rank_2, 3, passes, how, 2, 8, grace=3), "rank 2 stalled: no answer in 8 s"
    )


@pytest.mark.parametrize(
    ("passes", "how", "text"),
    [
        ("", "raise", "rank 2 failed: ValueError: out of data"),
        ("default", "return", "rank 2 exited"),
    ],
)
def test_a_peer_that_leaves_says_why(passes, how, text):
    assert_blamed(outcomes(lose_rank_2, 3, passes, how, 2, 600), text)


@pytest.mark.parametrize("hosts", CLUSTERS)
@pytest.mark.parametrize(
    ("how", "timeout", "text"),
    [
        (signal.SIGKILL, 600, "rank 2 died"),
        ("sleep", 8, "rank 2 stalled"),
        ("raise", 600, "rank 2 failed: ValueError: out of data"),
        ("return", 600, "rank 2 exited"),
    ],
)
def test_the_same_faults_on_several_hosts(hosts, how, timeout, text):
    grace = 3 if how == "sleep" else 20
    assert_blamed(outcomes(lose_rank_2, hosts, None, how, 2, timeout, grace=grace), text)


def fail_in_a_pass(failing, survive):
    hooks = disthooks.HookRegistry()

    @hooks.register
    def fragile(graph, ctx):
        if ctx.rank in failing:
            raise KeyError("oops")

    try:
        hooks.compile(lambda x: all_reduce(x))(torch.ones(4))
    except disthooks.PassError:
        if not survive:
            time.sleep(6)  # Its peers must hear of it while it is still alive.
            raise
    time.sleep(2.5 * dist.get_rank())
    return float(comms.all_reduce(torch.ones(())))


def test_a_pass_error_reaches_the_peers():
    results = outcomes(fail_in_a_pass, 3, [2], False)
    assert_blamed(results, "rank 2 failed: PassError: pass 'fragile' on rank 2")
    assert isinstance(results[2].error, disthooks.PassError)


def test_ranks_that_all_survive_a_pass_error_carry_on():
    assert on_ranks(fail_in_a_pass, 2, [0, 1], True) == [2, 2]


def leftovers():
    def resources():
        with open("/proc/self/maps") as maps:
            return [
                thread.name for thread in threading.enumerate()
            ], "memfd:disthooks" in maps.read()

    before = resources()
    with comms.init_comms():
        comms.all_reduce(torch.ones(4))
        assert resources() != before
    assert resources() == before


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_closing_leaves_nothing_behind(ranks):
    on_ranks(leftovers, ranks)


JOB = """
import signal, sys, time, torch, comms
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
world = comms.init_comms()
comms.all_reduce(torch.ones(4))
print("ready", flush=True)
if world.rank == int(sys.argv[1]):
    time.sleep(100)
comms.all_reduce(torch.ones(4))
"""


@pytest.fixture
def start_job():
    """Two ranks without torchrun, so that rank 0 hosts the store. One sleeps; the other waits."""
    processes = []

    def start(sleeper, **extra):
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **extra}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        for rank in range(2):
            command = [sys.executable, "-c", JOB, str(sleeper)]
            processes.append(
                subprocess.Popen(command, env=environment(RANK=rank, **shared), **pipes)
            )
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
        return processes

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("same_host", [1, 0])
def test_ctrl_c_ends_a_waiting_rank(start_job, same_host):
    waiter, _ = start_job(sleeper=1, DISTHOOKS_SAME_HOST=same_host)
    time.sleep(0.5)
    waiter.send_signal(signal.SIGINT)
    assert waiter.communicate(timeout=30)[1].rstrip().endswith("KeyboardInterrupt")


def test_the_death_of_the_stores_host_names_it(start_job):
    host, waiter = start_job(sleeper=0)
    host.kill()
    assert "PeerError: rank 0 died" in waiter.communicate(timeout=30)[1]
