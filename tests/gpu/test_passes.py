"""The passes that cut, the ring's collectives and a pass's state, on ranks that share one GPU."""

import functools

import pytest

from tests import tensor_parallel
from tests.gpu.helpers import join_over_nccl, on_ranks, over_nccl
from tests.ranks import test_kinds, test_pass_state
from tests.ranks.test_sequence_parallel import BOTH
from tests.tensor_parallel import counted


def split_model(name):
    join_over_nccl()
    return getattr(tensor_parallel, name)(BOTH)


@pytest.mark.parametrize(("name", "size"), [("llama", 3), ("blocks", 2), ("experts", 2)])
def test_chunk_and_sequence_parallel_match_the_whole_model(name, size):
    for record in on_ranks(split_model, size, name):
        assert counted(record, "chunked")
        assert bool(counted(record, "cut by tokens")) == (name != "experts")


def test_broadcasts_and_permutes_over_nccl():
    on_ranks(over_nccl, 3, functools.partial(test_kinds.copies, "default"))


def test_the_state_of_a_pass_over_nccl():
    on_ranks(over_nccl, 2, test_pass_state.micro_batches, test_pass_state.with_grad_scalers)
