"""`merge` leaves alone the sums whose value it would change."""

import pytest
import torch
import torch.distributed as dist

import disthooks
from tests.helpers import all_reduce, on_ranks


def large_terms():
    def program(a, b):
        return all_reduce(a) + all_reduce(b)

    rank = dist.get_rank()
    a = torch.full((4,), (40_000, -30_000, 0)[rank], dtype=torch.float16)
    inputs = (a, a.clone())
    torch.testing.assert_close(disthooks.HookRegistry().compile(program)(*inputs), program(*inputs))


@pytest.mark.parametrize("ranks", [3, "ab"])
def test_a_float16_sum_does_not_overflow_where_eager_does_not(ranks):
    on_ranks(large_terms, ranks)
