"""Ranks that die, freeze or disagree in the middle of the route between hosts."""

import contextlib
import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms import compat
from comms.transport.gloo import Gloo
from comms.transport.shared_memory import SharedMemory
from tests.helpers import (
    all_reduce,
    cpu_only,
    free_port,
    on_ranks,
    outcomes,
)

pytestmark = cpu_only
STEPS = {
    "reduce": (SharedMemory, "reduce_shares"),
    "exchange": (Gloo, "all_to_all_into"),
    "second hop": (Gloo, "gather_shares"),
    "share": (SharedMemory, "gather_shares"),
    "set-up": (compat, "backend_beside"),
}


def lose_rank(victim, step, how, timeout):
    comms.init_comms(timeout=timeout)
    x = torch.ones(5000)
    if step != "set-up":
        comms.all_reduce(x, codec="bf16")
    time.sleep(0.6)  # Statuses are half a second old.
    if dist.get_rank() == victim:
        setattr(*STEPS[step], lambda *args: os.kill(os.getpid(), how))
    for _ in range(3):  # A rank may get its last result without the victim.
        comms.all_reduce(x, codec="bf16")


def assert_blamed(results, victim, text):
    for outcome in (*results[:victim], *results[victim + 1 :]):
        assert isinstance(outcome.error, comms.PeerError), outcome
        assert outcome.error.ranks == [victim]
        assert f"rank {victim} {text}" in str(outcome.error)


@pytest.mark.parametrize(
    ("hosts", "victim", "step"),
    [
        *(("aabb", 3, step) for step in ("reduce", "exchange", "share", "set-up")),
        ("cbcabc", 3, "second hop"),  # alone on its host
        ("cbcabc", 5, "share"),  # in no lane
    ],
)
def test_a_killed_rank_is_named_whichever_step_it_was_in(hosts, victim, step):
    assert_blamed(outcomes(lose_rank, hosts, victim, step, signal.SIGKILL, 600), victim, "died")


def test_a_frozen_rank_is_named_at_the_timeout():
    results = outcomes(lose_rank, "aabb", 2, "share", signal.SIGSTOP, 6, grace=3)
    assert_blamed(results, 2, "stalled: no answer in 6 s")


def leave_while_a_peer_is_late(error):
    comms.init_comms()
    for _ in range(2):
        comms.all_reduce(torch.ones(5000))
    if dist.get_rank() == 2:
        signal.signal(signal.SIGALRM, mock.Mock(side_effect=error))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    time.sleep(dist.get_rank() == 3)
    with contextlib.suppress(SystemExit):  # The job is then closed with no cause, as at exit.
        comms.all_reduce(torch.ones(5000))


@pytest.mark.parametrize(
    ("error", "text"),
    [(ValueError("no"), "ValueError: no"), (SystemExit, "it exited in the middle")],
)
def test_a_rank_that_leaves_in_the_first_step_says_why(error, text):
    assert_blamed(outcomes(leave_while_a_peer_is_late, "aabb", error), 2, f"failed: {text}")


def outlast_rank_zero(port):
    dist.destroy_process_group()
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    with comms.init_comms():
        comms.all_reduce(torch.ones(4))
        if dist.get_rank() == 2:
            share = SharedMemory.gather_shares
            SharedMemory.gather_shares = lambda *args: time.sleep(3) or share(*args)
        return comms.all_reduce(torch.ones(4)).tolist()


def test_the_stores_host_may_finish_while_other_hosts_still_share():
    assert on_ranks(outlast_rank_zero, "abb", free_port()) == [[3] * 4] * 3


def disagree_later():
    hooks, x = disthooks.HookRegistry(), torch.ones(4)
    total, peak = (hooks.compile(f) for f in (all_reduce, lambda x: all_reduce(x, "max")))
    total(x), peak(x)
    with pytest.raises(comms.RankMismatchError, match="disagree on collective 2"):
        for _ in itertools.count():
            peak(x) if dist.get_rank() in (0, 1) else total(x)


def test_hosts_that_disagree_get_an_error():
    on_ranks(disagree_later, "aabb", timeout=100)
