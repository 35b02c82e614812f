"""Hangs and bad gradients over NCCL, on ranks that share one GPU."""

import math
import os
import signal

import pytest
import torch
import torch.distributed as dist

from comms import PeerError, RankMismatchError
from comms.agreement import readings, status
from tests.gpu.helpers import join_over_nccl, on_ranks
from tests.helpers import as_under_run, messages_logged, outcomes
from tests.ranks import test_bad_gradients
from tests.ranks.test_hangs import load_a_batch


def begin():
    """Gives two groups that are connected, so that a collective on them blocks only the GPU."""
    status.LONG_WAIT, readings.STOCK_PATIENCE = 6.0, 3.0
    join_over_nccl()
    as_under_run()
    groups = [dist.new_group() for _ in range(2)]
    for group in groups * 2:
        sum_and_read(group)
    return groups


def sum_and_read(group):
    dist.all_reduce(x := torch.ones(4), group=group)
    return x.sum().item()


def one_is_busy():
    group, _ = begin()
    with messages_logged() as messages:
        if dist.get_rank() == 2:
            load_a_batch()
        assert sum_and_read(group) == 12
    return messages


def test_a_busy_rank_is_named_while_the_others_read_a_result():
    (text,), *_ = on_ranks(one_is_busy, 3)
    assert "for rank 2, which is busy elsewhere" in text and "in load_a_batch" in text


def stuck(how):
    groups, rank = begin(), dist.get_rank()
    if how == "dead" and rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum_and_read(groups[how == "circle" and rank == 2])


@pytest.mark.parametrize(
    ("how", "kind", "text"),
    [("circle", RankMismatchError, "wait for each other"), ("dead", PeerError, "rank 2 died")],
)
def test_a_rank_in_a_synchronization_gets_the_error_and_no_value(how, kind, text):
    for outcome in outcomes(stuck, 3, how, timeout=90)[:2]:
        assert isinstance(outcome.error, kind) and text in str(outcome.error), outcome


def poisoned(folder):
    join_over_nccl()
    return test_bad_gradients.train_on_rank(folder, "ddp", {(5, 1): math.nan}, {}, False)


def test_the_first_nan_of_stock_ddp_is_named(tmp_path):
    (text,), *_ = on_ranks(poisoned, 3, tmp_path)
    assert "step 5, in the gradient of gain, before averaging, on rank 1 alone" in text
