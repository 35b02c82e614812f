"""`chunk` on real ranks, against the whole model or against eager."""

import functools

import pytest
import torch
import torch.distributed as dist

from tests import tensor_parallel
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    messages_logged,
    on_ranks,
    reduce_scatter,
)
from tests.tensor_parallel import compiled, counted

CHUNK = "default,chunk:min_kb=0:pieces=3"


@pytest.mark.parametrize("size", [2, 3])
def test_llama(size):
    for record in on_ranks(tensor_parallel.llama, size, CHUNK):
        assert counted(record, "chunked") == {"forward": 3, "backward": 2}


@pytest.mark.parametrize("size", [2, 3])
def test_layer_norm_and_biases(size):
    for record in on_ranks(tensor_parallel.blocks, size, CHUNK):
        assert counted(record, "chunked") == {"forward": 2, "backward": 2}


def test_dtensors_own_sequence_parallelism():
    program = functools.partial(tensor_parallel.blocks, CHUNK, [(2, 9)], by_sequence=True)
    for record in on_ranks(program, 3):
        assert counted(record, "chunked") == {"forward": 4, "backward": 4}


@pytest.mark.parametrize("size", [2, 3])
def test_experts(size):
    for record in on_ranks(tensor_parallel.experts, size, CHUNK):
        assert counted(record, "chunked") == {"forward": 2, "backward": 2}
        assert len(record.graphs) == 2


def every_kind(x, w):
    size = dist.get_world_size()
    gathered = all_gather(all_reduce(x @ w).sin(), size)
    own = reduce_scatter((gathered @ w).relu() @ w, size) + x
    return own.softmax(-1) @ w


def one_graph_for_all_sizes(passes):
    torch.manual_seed(dist.get_rank())
    run, record = compiled(passes, every_kind)
    w = torch.randn(8, 8, requires_grad=True)
    for tokens in (10, 2, 3, 4, 64, 5, 101):
        x = torch.randn(2, tokens, 8)
        torch._dynamo.mark_dynamic(x, 1)
        with torch.no_grad():
            torch.testing.assert_close(run(x, w), every_kind(x, w), rtol=1e-4, atol=1e-4)
    assert counted(record, "chunked") == {"inference": 3} and len(record.graphs) == 1


@pytest.mark.parametrize("passes", [CHUNK, "chunk:min_kb=1"])
def test_symbolic_sizes_take_one_graph(passes):
    on_ranks(one_graph_for_all_sizes, 3, passes)


def sizes_that_are_symbolic_on_one_rank():
    def program(x, w):
        return all_reduce(x @ w).relu() @ w

    torch.manual_seed(rank := dist.get_rank())
    for tokens in (67, 5):  # Of the second, only the rank with a symbolic size makes pieces.
        run, record = compiled("default,chunk:min_kb=1", program)
        x, w = torch.randn(tokens, 8), torch.randn(8, 8)
        if rank == 1:
            torch._dynamo.mark_dynamic(x, 0)
        with messages_logged() as warnings:
            torch.testing.assert_close(run(x, w), program(x, w), rtol=1e-4, atol=1e-4)
        assert bool(counted(record, "chunked")) == (tokens == 67 or rank == 1)
        assert ("without merge, chunk and bucket" in "".join(warnings)) == (
            tokens == 5 and rank == 1
        )


def test_ranks_need_not_agree_on_which_sizes_are_symbolic():
    on_ranks(sizes_that_are_symbolic_on_one_rank, 2)


def test_between_hosts():
    on_ranks(tensor_parallel.blocks, "aab", CHUNK)


def gated_expert(x, w, counts):
    sent = counts.tolist()
    received = all_to_all(counts, [1, 1], [1, 1]).tolist()
    gate, up = (all_to_all(x, received, sent) @ w).chunk(2, -1)
    return all_to_all((gate.relu() * up) @ w[:4], sent, received)


def data_dependent_sizes():
    torch.manual_seed(dist.get_rank())
    run, record = compiled(CHUNK, gated_expert)
    for first in (11, 0, 2):
        arguments = torch.randn(11, 8), torch.randn(8, 8), torch.tensor([first, 11 - first])
        torch.testing.assert_close(run(*arguments), gated_expert(*arguments), rtol=1e-4, atol=1e-4)
    assert counted(record, "chunked") == {"inference": 2}


def test_ops_that_ask_whether_a_size_is_negative():
    on_ranks(data_dependent_sizes, 2)


def empty_batch():
    run, _ = compiled(CHUNK, lambda x, w: all_reduce(x @ w))
    assert run(torch.ones(2, 0, 8), torch.ones(8, 8)).shape == (2, 0, 8)


def test_an_empty_batch():
    on_ranks(empty_batch, 2)
