import os
import time

import pytest
import torch
import torch.distributed as dist

from disthooks.testing import run_ranks


def add_ranks(offset):
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    print("hello from", dist.get_rank(), flush=True)
    return total + offset + dist.get_rank()


def test_results_come_back_by_rank(capfd):
    assert run_ranks(add_ranks, 3, 10) == [13, 14, 15]
    assert "hello from" in capfd.readouterr().out


def stumble():
    if dist.get_rank() == 1:
        raise KeyError("lost")
    dist.barrier()


def test_the_first_failure_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match=r"(?s)lost.*On rank 1.*in stumble"):
        run_ranks(stumble, 2)


def hang_here():
    time.sleep(600)


def test_a_hang_shows_every_stack():
    with pytest.raises(TimeoutError, match=r"(?s)rank 0.*in hang_here.*rank 1.*in hang_here"):
        run_ranks(hang_here, 2, timeout=5)


def test_a_crash_is_named():
    with pytest.raises(RuntimeError, match="rank 0 was killed by SIGABRT"):
        run_ranks(os.abort, 1)


def test_a_lambda_is_refused():
    with pytest.raises(TypeError, match="module-level function"):
        run_ranks(lambda: 1, 2)
